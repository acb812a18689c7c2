"""The public kernel language against NumPy: its toolkit, its control flow, and that nothing in it can go wrong."""

import math
import operator
import random

import numpy as np
import pytest
from harness import assert_close
from user_kernels import elementwise, kernel_of, run

import ferrule as fr
from ferrule import lang

LANE = np.arange(32)
INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]


def random_bits(dtype, *shape, seed=0):
    generator = np.random.default_rng(seed)
    if dtype == "bool":
        return generator.random(shape) < 0.5
    return generator.integers(0, 256, (*shape[:-1], shape[-1] * np.dtype(dtype).itemsize), np.uint8).view(dtype)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        *((name, np.iinfo(name).min, np.iinfo(name).max) for name in INTEGERS),
        *[("int4", -8, 7), ("uint4", 0, 15), ("int2", -2, 1), ("uint2", 0, 3), ("bool", False, True)],
    ],
)
def test_limits_of_integers(dtype, low, high):
    assert lang.Limits[dtype] == lang.Limits(min=low, max=high, finite_min=low, finite_max=high)


def test_limits_of_floats():
    largest = {lang.float16: 65504, lang.bfloat16: 3.3895313892515355e38, np.float32: 3.4028234663852886e38}
    for dtype, end in largest.items():
        assert lang.Limits[dtype] == lang.Limits(min=-math.inf, max=math.inf, finite_min=-end, finite_max=end)
    limits = lang.Limits[lang.complex64]
    assert (limits.min, limits.max) == (complex(-math.inf, -math.inf), complex(math.inf, math.inf))
    assert limits.finite_max == -limits.finite_min == complex(largest[np.float32], largest[np.float32])


def offsets_of(shape, strides):
    """NumPy's offset of each element, in row-major order."""
    return np.tensordot(np.array(strides, np.int64), np.indices(shape), 1).ravel() if shape else np.zeros(1, np.int64)


def test_locating_python_integers():
    generator = random.Random(0)
    for _ in range(100):
        shape = tuple(generator.randint(1, 4) for _ in range(generator.randint(0, 5)))
        a, b, c = ([generator.choice([0, 1, -1, 7, -30, 2**33]) for _ in shape] for _ in range(3))
        e = generator.randrange(math.prod(shape))
        expected = tuple(offsets_of(shape, strides)[e] for strides in (a, b, c))
        assert lang.elem_to_loc(e, shape, a) == expected[0]
        index = tuple(map(int, np.unravel_index(e, shape)))[::-1] if shape else ()
        if len(shape) in (1, 2, 3):
            fixed = getattr(lang, f"elem_to_loc_{len(shape)}")
            assert (fixed(index, a) if len(shape) > 1 else fixed(*index, *a)) == expected[0]
        if len(shape) >= 2:
            position = (*index[:2], e // (shape[-1] * shape[-2]))
            assert lang.elem_to_loc(position, shape, a) == expected[0]
            assert lang.elem_to_loc_2_nd(position, shape, a, b) == expected[:2]
            assert lang.elem_to_loc_3_nd(position, shape, a, b, c) == expected


@pytest.mark.parametrize("from_data", [False, True])
def test_locating_in_a_kernel_widens_before_it_multiplies(from_data, device):
    shape, strides = (3, 1, 4, 5), (2**30, 9, 0, -(2**29))

    def code(k, given, y):
        lengths, steps = ([given[n, axis] for axis in range(4)] for n in (0, 1)) if from_data else (shape, strides)
        e = (k.task(2) * k.lanes + k.lane).astype("int32")
        y[0, e] = lang.elem_to_loc(e, lengths, steps)
        y[1, e], y[2, e] = lang.elem_to_loc_2_nd((e % 5, e // 5 % 4, e // 20), lengths, steps, (20, 20, 5, 1))

    expected = offsets_of(shape, strides)
    actual = run(code, np.int32([shape, strides]), result=((3, 60), "int64"), device=device)
    np.testing.assert_array_equal(actual, [expected, expected, np.arange(60)])


@pytest.mark.parametrize(
    ("shape", "strides", "options"),
    [
        ((9, 2, 3, 4), (-(2**33), 0, 7, -1), {}),
        ((9, 2, 3, 4), (100, 0, 7, -1), {"offset_type": "int32"}),
        ((9, 2, 3, 4), (5, 0, 7, -1), {"rank": 0}),
        ((50, 1, 4), (-8, 3, 2), {"per_lane": True}),
        ((200,), (-3,), {}),
    ],
)
def test_a_cursor_follows_elem_to_loc(shape, strides, options, device):
    steps = np.int64([0, 1, 3, 4, 0, 29, 2, 24, 1, 55])

    def code(k, given, y):
        cursor = lang.LoopedElemToLoc(shape, strides, **options)
        e = k.variable(k.lane if "per_lane" in options else 0)
        cursor.next(e.value)
        with k.loop(len(steps)) as turn:
            for row, n in enumerate((given[turn], 1)):
                cursor.next(n)
                e.value += n
                y[turn, row, k.lane] = cursor.location(e.value)

    visited = np.stack([steps, np.ones_like(steps)], 1).cumsum().reshape(-1, 2, 1) + LANE * ("per_lane" in options)
    actual = run(code, steps, result=((len(steps), 2, 32), "int64"), device=device)
    np.testing.assert_array_equal(actual, offsets_of(shape, strides)[visited])


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "uint64"])
def test_ceildiv_does_not_overflow(dtype, device):
    top = np.iinfo(dtype).max
    pairs = [(n, m) for n in (0, 1, 6, 7, 8, top - 1, top) for m in (1, 2, 7, top - 1, top)]
    code = elementwise(lambda n, m: [lang.ceildiv(n, m), lang.ceildiv(n, 7)])
    actual = run(code, *np.array(pairs, dtype).T, result=((2, len(pairs)), dtype), device=device)
    assert actual.T.tolist() == [[-(-n // m), -(-n // 7)] for n, m in pairs]
    assert [lang.ceildiv(*pair) for pair in pairs] == actual[0].tolist()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_log1p(dtype, device):
    special = [-0.0, 0.0, -1, -1.5, np.inf, np.nan]
    x = np.concatenate([special, np.geomspace(1e-7, 6e4, 200), -np.geomspace(1e-7, 0.99, 100)]).astype(dtype)
    (actual,) = run(elementwise(lambda x: [lang.log1p(x)]), x, result=((1, len(x)), "float32"), device=device)
    np.testing.assert_array_equal(actual[:6], [0, 0, -np.inf, np.nan, np.inf, np.nan])
    assert np.signbit(actual[:2]).tolist() == [True, False]
    np.testing.assert_array_max_ulp(actual[6:], np.log1p(x[6:].astype(np.float64)).astype(np.float32), 4)


def shuffling(k, x, amounts, y):
    v, fill, delta = x[0, k.lane], x[1, k.lane], amounts[0]
    moved = [lang.shuffle_down(v, 3), lang.shuffle_up(v, 5), lang.shuffle_and_fill_up(v, fill, 7), lang.shuffle(v, 9)]
    moved += [lang.shuffle_down(v, delta), lang.shuffle_and_fill_up(v, fill, delta), lang.shuffle(v, amounts[k.lane])]
    moved += [lang.shuffle_up(v, 32), lang.shuffle(v, 31 - k.lane), lang.shuffle(v, delta)]
    for row, value in enumerate(moved):
        y[row, k.lane] = value


def check_shuffles(dtype, device):
    v, fill = x = random_bits(dtype, 2, 32)
    amounts = np.int32([11, *np.random.default_rng(0).integers(-99, 99, 31)])
    expected = [[*v[3:], *v[-3:]], [*v[:5], *v[:-5]], [*fill[-7:], *v[:-7]], [v[9]] * 32]
    expected += [[*v[11:], *v[-11:]], [*fill[-11:], *v[:-11]], v[amounts % 32], v, v[::-1], [v[11]] * 32]
    actual = kernel_of(shuffling, ((10, 32), dtype), device=device)(x, amounts).numpy()
    assert actual.dtype == x.dtype
    assert actual.tobytes() == np.array(expected, dtype).tobytes()


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "uint64", "bfloat16", "float64", "complex64"])
def test_shuffles_move_every_type_bit_for_bit(dtype, device):
    check_shuffles(dtype, device)


def test_shuffles_are_the_same_on_every_target(target):
    check_shuffles("float32", target)


def test_moving_a_float16_keeps_every_bit(device):
    every = np.arange(2**16, dtype=np.uint16)
    code = elementwise(lambda x: [lang.shuffle(lang.where(True, x, 0), 31 - x.bitcast("uint16") % 32)])
    actual = run(code, every.view(np.float16), result=((1, 2**16), "float16"), device=device)
    np.testing.assert_array_equal(actual.view(np.uint16)[0], every.reshape(-1, 32)[:, ::-1].ravel())


def test_lane_reductions(target):
    x = np.random.default_rng(0).normal(size=(3, 32)).astype(np.float32)
    x[1, 17], x[2] = np.nan, abs(x[2])

    def code(k, x, y):
        row = k.task(3)
        v = x[row, k.lane]
        small = k.constant(100, "int8")
        for column, value in enumerate([v.sum(), v.max(), v.min(), (v < 0).any(), (v > 0).all(), (v > 0).sum()]):
            y[row, column] = value
        y[row, 6] = small.sum()

    total = x
    while total.shape[1] > 1:  # The order that every device keeps to.
        total = np.add(*np.split(total, 2, axis=1))
    expected = [total[:, 0], x.max(1), x.min(1), (x < 0).any(1), (x > 0).all(1), (x > 0).sum(1), [3200] * 3]
    np.testing.assert_array_equal(run(code, x, result=((3, 7), "float32"), device=target).T, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64"])
def test_integer_arithmetic_never_traps(dtype, device):
    info = np.iinfo(dtype)
    numbers = [n for n in (info.min, -7, -1, 0, 1, 3, 70, info.max) if n >= info.min]
    a, b = np.array([(a, b) for a in numbers for b in numbers], dtype).T
    names = ["add", "sub", "mul", "floordiv", "mod", "lshift", "rshift", "xor", "lt", "eq"]
    functions = [*(getattr(operator, name) for name in names), lambda a, b: a * 3 // 2 % 5 - b]

    def one_at_a_time(k, a, b, y):
        i = k.task(a.size)
        for row, function in enumerate(functions):
            y[row, i] = function(a[i], b[i])

    for code in (one_at_a_time, elementwise(lambda a, b: [function(a, b) for function in functions])):
        actual = run(code, a, b, result=((len(functions), len(a)), dtype), device=device)
        np.testing.assert_array_equal(actual, np.array([function(a, b) for function in functions], dtype))


def test_every_function_of_floats(device):
    names = [
        name for name in lang.__all__ if isinstance(getattr(np, name, None), np.ufunc) and getattr(np, name).nin == 1
    ]
    assert len(names) > 20

    def functions(module, x, y):
        own = [getattr(module, name)(x + (name == "arccosh")) for name in names]
        return [*own, module.maximum(x, y), module.minimum(x, y), module.round(x * 9), x**y, abs(-x), x / y, x % y]

    x, y = np.random.default_rng(0).uniform(0.1, 0.9, (2, 40)).astype(np.float32)
    code = elementwise(lambda x, y: [*functions(lang, x, y), lang.erf(x), lang.fma(x, y, 2)])
    expected = np.array([*functions(np, x, y), [*map(math.erf, x)], x * y + 2])
    np.testing.assert_allclose(run(code, x, y, result=(expected.shape, "float32"), device=device), expected, 2e-6)


def test_types_promote_as_those_of_tensors_do(device):
    def code(k, half, small, y):
        h, n = half[k.lane], small[k.lane]
        types = [x.dtype for x in (h, h + h, n + 1, n + k.lane, n / n, n * h, n < h, lang.where(n, h, 0), lang.sqrt(4))]
        assert types == ["float16", "float32", "int8", "int64", "float32", "float32", "bool", "float16", "float32"]
        y[0, k.lane], y[1, k.lane] = h * h - 1, (h * h).astype(lang.float16) - 1
        y[2, k.lane] = (h * 1e30).astype("int8") + 1 / half.shape[0]

    half = np.float16([1.001, -3, np.nan])
    wide = half.astype(np.float32)
    actual = run(code, half, np.int8([1, 2, 3]), result=((3, 3), "float32"), device=device, named=True)
    expected = [wide * wide - 1, (half * half).astype(np.float32) - 1, np.float32([127, -128, 0]) + np.float32(1 / 3)]
    np.testing.assert_array_equal(actual, expected)


def test_complex_arithmetic(device):
    def functions(a, b):
        return [a + b, a - 2j, a * b, a / b, -a * 0.5, abs(a), a.real, b.imag, a == a, a != b]

    def code(k, x, y):
        a, b = x[0, k.lane], x[1, k.lane]
        total = k.variable(lang.complex(a.imag, 1))
        total.value += a.sum()
        for row, value in enumerate([*functions(a, b), total.value, x.load(2, 0, fill=lang.Limits[a.dtype].max)]):
            y[row, k.lane] = value

    a, b = x = np.random.default_rng(0).normal(size=(2, 64)).astype(np.float32).view(np.complex64)
    actual = kernel_of(code, ((12, 32), "complex64"), device=device)(x).numpy()
    np.testing.assert_allclose(actual[:-1], np.array([*functions(a, b), a.imag + 1j + a.sum()]), 1e-5)
    assert (actual[-1] == complex(math.inf, math.inf)).all()


@pytest.mark.parametrize("ends", [(5,), (-3, 20, 7), (9, -4, -5), (4, 4), (7, 2)], ids=str)
def test_loops_visit_what_range_does(ends, device):
    def code(k, given, y):
        from_data = [given[n] for n in range(min(len(ends), 2))] + list(ends[2:])
        for number, loop in enumerate([k.loop(*ends), k.loop(*ends, unroll=True), k.loop(*from_data)]):
            digits = k.variable(1)
            with loop as i:
                digits.value = digits.value * 100 + i
            y[number] = digits.value

    expected = 1
    for i in range(*ends):
        expected = expected * 100 + i
    assert run(code, np.int64(ends), result=((3,), "int64"), device=device).tolist() == [expected] * 3


def test_conditions_mask_lanes(target):
    """Each lane counts its own number's steps to 1, and the last lane of a row reports the longest."""

    def code(k, x, steps, longest):
        row = k.task(x.shape[0])
        n, count = k.variable(x[row, k.lane]), k.variable(0, "int32", per_lane=True)
        with k.loop(200), k.when((n.value > 1).any()), k.when(n.value > 1):
            before = n.value
            n.value = before // 2
            with k.when(before % 2):
                n.value = 3 * before + 1
            count.value += 1
        with k.when(k.lane % 3 != 0):
            steps[row, k.lane] = count.value
        with k.when(k.lane == 31):
            longest[row] = count.value.max()

    def collatz(n):
        return 0 if n == 1 else 1 + collatz(3 * n + 1 if n % 2 else n // 2)

    x = np.arange(1, 61, dtype=np.int32).reshape(2, 30)
    steps, longest = run(code, x, result=[(x.shape, "int32"), ((2,), "int32")], device=target)
    expected = np.vectorize(collatz)(x)
    np.testing.assert_array_equal(steps, expected * (np.arange(30) % 3 != 0))
    np.testing.assert_array_equal(longest, expected.max(1))


def test_rows_of_lengths_that_data_gives(device):
    """A product with a sparse matrix in compressed rows."""

    def code(k, starts, columns, entries, x, y):
        row = k.task(y.shape[0])
        total, end = k.variable(0.0, per_lane=True), starts[row + 1]
        with k.loop(starts[row], end, k.lanes) as first, k.when((at := first + k.lane) < end):
            total.value += entries[at] * x[columns[at]]
        y[row] = total.value.sum()

    generator = np.random.default_rng(0)
    matrix = generator.normal(size=(5, 90)).astype(np.float32) * (
        generator.random((5, 90)) < [[0.9], [0], [1], [0.1], [0.5]]
    )
    x, starts = generator.normal(size=90).astype(np.float32), np.cumsum([0, *(matrix != 0).sum(1)])
    arrays = (starts, matrix.nonzero()[1], matrix[matrix != 0], x)
    actual = run(
        code, *arrays, result=lambda starts, *_: ((starts.shape[0] - 1,), "float32"), device=device, named=True
    )
    assert_close(actual, matrix @ x)


WILD = np.int64([0, 1, -1, 5, 33, -20, 2**31, -(2**31), 2**32 + 1, 2**50, 3 * 2**50, 2**63 - 1, -(2**63), 2**63 - 9])


def random_index(generator):
    """A function of the task, the turn of a loop, the lane, and one uniform and one per-lane number from data."""
    factors = [generator.choice(choices) for choices in ([0, 1, -1], [0, 1, 32], [0, 1, 1, -1, 3], [0, 0, 1, 2**31])]
    gathered, shift, divisor = generator.random() < 0.2, generator.choice([0, 0, 2, -5]), generator.choice([1, 1, 1, 3])

    def index(*terms):
        at = sum(factor * term for factor, term in zip(factors, terms, strict=False)) + shift
        at = at + terms[-1] if gathered else at
        return at if divisor == 1 else at // divisor

    return index


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(12))
def test_no_index_leaves_its_array(seed, device):
    generator = random.Random(seed)
    shape = (generator.choice([0, 1, 3, 3, 40]), generator.choice([1, 2, 31, 64, 70]))
    x = np.arange(1, math.prod(shape) + 1).astype(generator.choice(["int16", "float32", "float64"])).reshape(shape)
    indices = [(random_index(generator), random_index(generator)) for _ in range(3)]

    def code(k, x, wild, read, written):
        task = k.task(wild.shape[0])
        with k.loop(3) as turn:
            terms = (task, turn, k.lane, wild[task], wild[k.lane])
            for number, (row, column) in enumerate(indices):
                read[number, task, turn, k.lane] = x.load(row(*terms), column(*terms), fill=-1)
                written[number, row(*terms), column(*terms)] = 1

    def result(x, wild):
        return [((3, wild.shape[0], 3, 32), x.dtype), ((3, *x.shape), x.dtype)]

    read, written = run(code, x, WILD, result=result, device=device, named=seed % 2)
    task, turn, lane = np.indices((len(WILD), 3, 32))
    terms = (task, turn, lane, WILD[task], np.pad(WILD, (0, 32))[lane])
    for number, (row, column) in enumerate(indices):
        i, j = row(*terms), column(*terms)
        inside = (i >= 0) & (i < shape[0]) & (j >= 0) & (j < shape[1])
        expected, hit = np.full(i.shape, -1, x.dtype), np.zeros(shape, x.dtype)
        expected[inside], hit[i[inside], j[inside]] = x[i[inside], j[inside]], 1
        np.testing.assert_array_equal(read[number], expected)
        np.testing.assert_array_equal(written[number], hit)


def test_lanes_that_cancel_in_an_offset_write_the_right_element(target):
    def code(k, x, y):
        y[k.lane - 5, 5 - k.lane] = x[k.lane - 3, 3 - k.lane] + x[1, 0] + k.lane.astype("float64")

    x = np.float64([[1], [2]])
    np.testing.assert_array_equal(run(code, x, device=target), [[7], [0]])


def test_an_index_past_32_bits(device):
    def code(k, x, y):
        y[k.lane] = x[x.size - 3 + k.lane]

    x = np.zeros(2**31 + 8, np.uint8)  # Only the pages that are touched take memory.
    x[-3:] = 1, 2, 3
    assert kernel_of(code, ((4,), "uint8"), device=device)(x).numpy().tolist() == [1, 2, 3, 0]


def test_a_later_write_of_a_task_wins(device):
    def code(k, x, y):
        y[k.lane] = -1
        y[31 - k.lane] = x[k.lane]
        y[4] = 99

    x = np.arange(32, dtype=np.float32)
    np.testing.assert_array_equal(run(code, x, device=device), np.where(LANE == 4, 99, x[::-1]))


def escaping(k, x, y):
    with k.loop(3) as i:
        last = x[i]
    y[0] = last


def escaping_counter(k, x, y):
    with k.loop(3) as i:
        following = i + 1
    y[following] = 0


def escaping_variable(k, x, y):
    with k.when(x[0] > 0):
        total = k.variable(0.0)
    y[0] = total.value


def assigning(initial, new):
    return lambda k, x, y: setattr(k.variable(initial), "value", new(k, x))


def masking_a_uniform_variable(k, x, y):
    total = k.variable(0)
    with k.when(k.lane < 3):
        total.value = 1


def entering(block):
    return lambda k, x, y: block(k, x).__enter__()


def storing(value, index=0):
    return lambda k, x, y: operator.setitem(y, index, value(k, x))


MISTAKES = [
    (escaping, ValueError, "outside the loop .* k.variable"),
    (escaping_counter, ValueError, "outside the loop"),
    (escaping_variable, ValueError, "outside the loop"),
    (lambda k, x, y: x[0], ValueError, r"never writes result 0 \(float32\[n\]\)"),
    (lambda k, x, y: 1 if x[0] > 0 else 2, TypeError, "Python's if.*k.when"),
    (lambda k, x, y: max(x[0], x[1]), TypeError, "fr.lang.maximum"),
    (lambda k, x, y: range(x.shape[0]), TypeError, "k.loop in place of range"),
    (lambda k, x, y: math.exp(x[0]), TypeError, "functions of fr.lang"),
    (lambda k, x, y: fr.exp(x[0]), TypeError, None),
    (lambda k, x, y: list(x), TypeError, "cannot be iterated"),
    (lambda k, x, y: x + 1, TypeError, "got a View"),
    (lambda k, x, y: x[0] + np.ones(32), TypeError, "passed as a source"),
    (lambda k, x, y: k.variable(0.0) + 1, TypeError, "variable has a .value"),
    (lambda k, x, y: x[0] & 1, TypeError, "takes integers or Booleans"),
    (lambda k, x, y: k.lane + k.constant(1, "uint64"), TypeError, "no integer type holds both"),
    (lambda k, x, y: k.constant(1, "int8") + 300, TypeError, "300 does not fit in int8"),
    (lambda k, x, y: k.lane * 2**70, TypeError, "does not fit in int64"),
    (lambda k, x, y: x[0].bitcast("int16"), TypeError, "bits of a float32"),
    (lambda k, x, y: x[0].astype("int4"), TypeError, "values cannot"),
    (lambda k, x, y: lang.complex(1, 2) < 1, TypeError, "but not less"),
    (storing(lambda k, x: 1j), TypeError, "complex number cannot become float32"),
    (lambda k, x, y: x[x[0]], TypeError, "index of source 0 .* must be an integer"),
    (lambda k, x, y: x[0, 0], ValueError, "each of its 1 axes"),
    (lambda k, x, y: x[:], ValueError, "one integer"),
    (lambda k, x, y: x.reshape(-1, 2), ValueError, "cannot reshape"),
    (lambda k, x, y: y[0], ValueError, "result 0 .* cannot be read"),
    (lambda k, x, y: operator.setitem(x, 0, 1), ValueError, "source 0 .* cannot be written"),
    (storing(lambda k, x: x[k.lane]), ValueError, "all 32 lanes would write"),
    (storing(lambda k, x: x[k.task(2**11) * 2**40]), ValueError, r"limit is 2\*\*50"),
    (assigning(0, lambda k, x: x[0]), TypeError, "variable takes int64, but got float32"),
    (assigning(0.0, lambda k, x: x[k.lane]), ValueError, "per_lane=True"),
    (masking_a_uniform_variable, ValueError, "per_lane=True"),
    (lambda k, x, y: (k.task(1), k.task(2)), ValueError, "just once"),
    (lambda k, x, y: (operator.setitem(y, 0, 1), k.task(x.size)), ValueError, "before any write"),
    (lambda k, x, y: k.task(x[0].astype("int64")), ValueError, "known before the kernel starts"),
    (storing(lambda k, x: k.task(2**31)), ValueError, "2,147,483,647 tasks"),
    (entering(lambda k, x: k.loop(k.lane)), ValueError, "differs from lane to lane"),
    (entering(lambda k, x: k.loop(0, 4, 0)), ValueError, "step must not be 0"),
    (entering(lambda k, x: k.loop(x.size, unroll=True)), ValueError, "fixed number of steps"),
    (lambda k, x, y: lang.shuffle_up(x[k.lane], -1), IndexError, "delta must be from 0 to 32"),
    (lambda k, x, y: lang.elem_to_loc(k.lane, (2, 3), (1,)), ValueError, "strides must have 2 entries"),
    (lambda k, x, y: lang.elem_to_loc((0, 0, 0), (2,), (1,)), ValueError, "two axes or more"),
    (lambda k, x, y: lang.LoopedElemToLoc((4, 2), (2**30, 1), offset_type="int32"), TypeError, "may not hold"),
    (lambda k, x, y: lang.ceildiv(x[0], 2), TypeError, "takes integers"),
]


@pytest.mark.parametrize(("code", "kind", "message"), MISTAKES, ids=[str(row[2]) for row in MISTAKES])
def test_a_mistake_is_reported_when_the_kernel_joins_a_graph(code, kind, message):
    graph = fr.Graph()
    x = graph.input("x", ("n",))
    with pytest.raises(kind, match=message) as caught:
        kernel_of(code, label="mine")(x)
    assert isinstance(caught.value, fr.FerruleError)
    assert str(caught.value).startswith("mine: ")
    assert len(graph.tensors) == 1


def test_values_belong_to_one_run_of_the_code():
    kept = []

    def code(k, x, y):
        kept.append(k.lane)
        y[kept[0]] = 1

    x = fr.Graph().input("x", (4,))
    with pytest.raises(fr.ArgumentError, match="kept from another run"):
        kernel_of(code)(kernel_of(code)(x))
    for stray in (lambda: kept[0] + 1, lambda: lang.exp(1.0)):
        with pytest.raises(fr.ArgumentError, match="only inside the `code` method"):
            stray()
