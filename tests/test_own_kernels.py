"""A user's kernel as one of the family: on arrays and in graphs, with gradients and windows, saved and cached."""

import numpy as np
import pytest
import torch
from harness import Case, Named, assert_close, check, integers, lowered, normal
from user_kernels import kernel_of, run

import ferrule as fr
from ferrule import lang
from ferrule.backends.cpu.backend import CpuCompiler
from ferrule.backends.cpu.targets import TARGETS
from ferrule.core.settings import Settings
from ferrule.runtime.compiling import compile_function
from ferrule.runtime.device import backend_of

kernels = fr.kernels


def each(k, view):
    """The flat positions of this task's lanes."""
    return k.task(lang.ceildiv(view.size, k.lanes)) * k.lanes + k.lane


class Scale(kernels.UserKernel, kernels.UnaryKernel):
    """It is its own gradient."""

    def __init__(self, factor=2.0, **options):
        super().__init__(**options)
        self.factor = factor

    def code(self, k, x, y):
        i = each(k, x)
        y.reshape(-1)[i] = x.reshape(-1)[i] * self.factor

    def gradient(self, dy, y, x):
        return Scale(self.factor)(dy)


class LogSumExp(kernels.UserKernel):
    def result(self, x):
        return x.shape[:-1], x.dtype

    def code(self, k, x, y):
        x, y, lowest = x.reshape(y.size, x.shape[-1]), y.reshape(-1), lang.Limits[x.dtype].min
        row = k.task(x.shape[0])
        peaks = k.variable(lowest, per_lane=True)
        with k.loop(0, x.shape[1], k.lanes) as start:
            peaks.value = lang.maximum(peaks.value, x.load(row, start + k.lane, fill=lowest))
        peak, total = peaks.value.max(), k.variable(0.0, per_lane=True)
        with k.loop(0, x.shape[1], k.lanes) as start:
            total.value += lang.exp(x.load(row, start + k.lane, fill=lowest) - peak)
        y[row] = peak + lang.log(total.value.sum())

    def gradient(self, dy, y, x):
        return dy.reshape(*dy.shape, 1) * fr.exp(x.astype("float32") - y.reshape(*y.shape, 1))


class Polar(kernels.UserKernel):
    """Results of two types, and an integer source."""

    def result(self, r, angle, turns):
        return [r, (r.shape, "bool"), angle]

    def code(self, k, r, angle, turns, x, positive, y):
        i = each(k, r)
        x[i], positive[i], y[i] = r[i] * lang.cos(angle[i] * turns[i]), r[i] > 0, r[i] * lang.sin(angle[i] * turns[i])

    def gradient(self, dy, y, r, angle, turns):
        return (dy[0] * y[0] + dy[2] * y[2]) / r, (dy[2] * y[0] - dy[0] * y[2]) * turns, None


class Pool(kernels.UserKernel, kernels.UnaryKernel):
    """The sum of the squares in each window of a matrix."""

    def result(self, x):
        return x.shape[:2], x.dtype

    def code(self, k, x, y):
        row, block = k.task(x.shape[0], lang.ceildiv(x.shape[1], k.lanes))
        column = block * k.lanes + k.lane
        y[row, column] = sum(x[row, column, *tap] ** 2 for tap in np.ndindex(x.shape[2:]))

    def gradient(self, dy, y, x):
        return 2 * x * dy[:, :, None, None]


def torch_polar(r, angle, turns):
    return r * torch.cos(angle * turns), r > 0, r * torch.sin(angle * turns)


def torch_pool(x, mode):
    padded = torch.nn.functional.pad(x[None], (2, 2, 0, 1), mode)[0]
    return (padded.unfold(0, 2, 1).unfold(1, 5, 2)[..., ::2] ** 2).sum((2, 3))


def pool(edge_mode):
    return Pool(kernel_sizes=(2, 3), strides=(1, 2), dilation_rates=(1, 2), edge_mode=edge_mode)


N = Named("n", 37)
POLAR = [normal(N, mean=3), normal(N), integers(N, high=3)]
CASES = [
    Case("named-axes", LogSumExp(), lambda x: x.logsumexp(-1), [normal(Named("batch", 3), 2, Named("width", 70))]),
    Case("bfloat16", LogSumExp(), lambda x: x.logsumexp(-1), [normal(5, 33, dtype="bfloat16")]),
    Case("among-others", lambda x: Scale(3)(fr.tanh(x).T)[1:] @ x, lambda x: 3 * x.tanh().T[1:] @ x, [normal(5, 9)]),
    Case("broadcast", lambda x: Scale()(fr.broadcast_to(x, (3, 40))), lambda x: 2 * x.expand(3, 40), [normal(3, 1)]),
    Case(
        "scalar-and-empty", lambda x, e: (Scale()(x), Scale()(e)), lambda x, e: (2 * x, 2 * e), [normal(), normal(0, 3)]
    ),
    Case("several-results", Polar(), torch_polar, POLAR),
    Case("one-of-several", lambda *xs: Polar()(*xs)[2], lambda *xs: torch_polar(*xs)[2], POLAR),
    Case("second-gradient", lambda x: fr.gradient(LogSumExp()(x), x), lambda x: x.softmax(-1), [normal(3, 7)]),
    Case("strides", Scale(offsets=(2, 1), strides=(-1, 3)), lambda x: 2 * x[:3].flip(0)[:, 1::3], [normal(4, N)]),
    Case("taps", pool("zero"), lambda x: torch_pool(x, "constant"), [normal(4, 9)]),
    Case("mirrored-taps", pool("mirror"), lambda x: torch_pool(x, "reflect"), [normal(Named("rows", 4), 9)]),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, device):
    check(case, device)


def test_kernels_compile_for_other_processors():
    cuda = pytest.importorskip("ferrule.backends.cuda.compiler", reason="NVIDIA's packages are not installed")

    def code(k, x, y):
        v = x[k.lane]
        with k.loop(v.max().astype("int32")) as i, k.when(v > i):
            y[lang.shuffle(k.lane, v.astype("int8"))] = lang.shuffle_down(v, i) + lang.shuffle_up(v > 0, 1)

    for case in (CASES[0], Case("lanes", kernel_of(code), None, [normal(N, dtype="float16").constant()])):
        for compiler in (cuda.CudaCompiler("sm_90"), CpuCompiler(TARGETS["neon"])):
            assert {code[:4] for code in compile_function(*lowered(case), compiler, Settings.read()).code} == {
                b"\x7fELF"
            }


def test_on_arrays_a_new_size_compiles_nothing(device, capsys):
    kernel = LogSumExp(device=device, options="verbose")
    for shape in [(3, 70), (1000, 5), (2, 100_000)]:
        x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        assert_close(kernel(x).numpy(), torch.tensor(x).double().logsumexp(-1))
    assert capsys.readouterr().err.count("compiled") <= 1
    assert kernel(np.zeros((2, 0), np.float32)).numpy().tolist() == [-np.inf] * 2


def test_fixed_shapes_are_python_integers(device):
    class Reverse(kernels.UserKernel):
        fixed_shapes = True

        def code(self, k, x, y):
            for i in range(x.size):
                y[i] = x[x.size - 1 - i]

    for length in (3, 5):
        assert Reverse(device=device)(np.arange(length)).numpy().tolist() == [*range(length)][::-1]


@pytest.mark.parametrize(
    "rule",
    [
        lambda x: (x.shape if x.shape[0] % 2 else (x.shape[0] // 2,), x.dtype),
        lambda x: ((2 if x.shape[0] == 4 else x.shape[0],), x.dtype),
        lambda x: ((x.shape[0] if x.shape[0] > 4 else 2,), x.dtype),
    ],
)
def test_a_shape_rule_may_look_at_the_numbers(rule, device):
    kernel = kernel_of(copy, rule, device=device)
    assert [kernel(np.arange(length)).numpy().tolist() for length in (4, 5)] == [[0, 1], [0, 1, 2, 3, 4]]


def test_a_shape_rule_that_changes_its_mind_is_refused():
    extra = [9]
    kernel = kernel_of(copy, lambda x: ((x.shape[0] + extra[0],), x.dtype), device="cpu")
    assert kernel(np.ones(3)).shape == (12,)
    extra[0] = 0
    with pytest.raises(fr.ShapeError, match=r"gave \(4,\), but before that \(13,\)"):
        kernel(np.ones(4))


def test_on_arrays_sizes_are_checked_at_each_call():
    kernel = kernel_of(lambda k, x, y: y.__setitem__(k.task(x.size * x.size), 1), device="cpu")
    assert kernel(np.zeros(2)).numpy().tolist() == [1, 1]
    with pytest.raises(fr.ShapeError, match="2,147,483,647 tasks"):
        kernel(np.zeros(2**16))


def test_it_inherits_what_kernels_have(device):
    x = np.arange(12, dtype=np.float32).reshape(3, 4)[::-1, ::-2]
    kernel, cmd = Scale(3.0, device=device), kernels.CommandBuffer(device)
    destination = kernels.Array(device, kernels.ArrayDescriptor("float16", (3, 2)))
    _, state = kernel.encode(cmd, x, destination, return_state=True)
    twin = kernels.Kernel.deserialize(kernel.serialize(), device)
    kernel.factor = -1.0
    dx = kernels.UnaryGradientKernel(device=device).encode(cmd, x, x + 1, state)
    negated = kernel.encode(cmd, destination)
    cmd.commit()
    cmd.wait_until_completed()
    for actual, expected in [(destination, 3 * x), (dx, 3 * x + 3), (negated, -3 * x), (twin(x), 3 * x)]:
        np.testing.assert_array_equal(actual.numpy(), expected)
    assert LogSumExp().destination_descriptor(x).shape == (3,)


def test_a_call_on_arrays_picks_one_result(device):
    arrays = np.float32([2, -3]), np.float32([0, 0]), np.int32([1, 1])
    assert Polar(device=device, result_index=1)(*arrays).numpy().tolist() == [True, False]
    with pytest.raises(fr.ArgumentError, match=r"3 results.*Set result_index"):
        Polar(device=device)(*arrays)
    with pytest.raises(fr.OutOfRangeError, match="result_index is 3"):
        Polar(device=device, result_index=3)(*arrays)


@pytest.mark.parametrize(("dtype", "values", "factor"), [("int4", [1, -2, 3], 2), ("unorm8", [0, 0.2, 0.4], 2.5)])
def test_types_that_only_arrays_have(dtype, values, factor, device):
    x = kernels.Array(device, kernels.ArrayDescriptor(dtype, (3,)))
    kernels.Identity(device=device)(np.float32(values), destination=x)
    y = Scale(factor, device=device)(x)
    assert y.dtype == dtype
    np.testing.assert_allclose(y.numpy().astype(np.float32), np.multiply(values, factor), atol=1 / 255)


def launches(code, shape):
    case = Case("", kernel_of(code), None, [normal(*shape).constant()])
    return len(compile_function(*lowered(case), CpuCompiler(TARGETS["avx2"]), Settings.read()).step)


def in_blocks(k, x, y):
    row, block = k.task(x.shape[0], lang.ceildiv(x.shape[1], 256))
    with k.loop(0, 256, k.lanes) as start:
        y[row, block * 256 + start + k.lane] = 1


def test_a_result_that_is_plainly_covered_is_not_cleared():
    assert launches(in_blocks, (Named("rows", 3), Named("n", 700))) == launches(in_blocks, (3, 700)) == 1


@pytest.mark.parametrize("named", [False, True])
def test_what_no_task_writes_is_zero(named, device):
    def code(k, x, *ys):
        rows, columns = x.shape
        row = k.task(rows)
        ys[0][row, k.lane] = ys[1][row + 1, k.lane] = ys[2][row, 2 * k.lane] = 1
        with k.loop(columns // k.lanes) as block:
            ys[3][row, block * k.lanes + k.lane] = 1
        with k.loop(columns) as column:
            ys[4][row, row] = 1
            with k.when(column > 1):
                ys[5][row, column] = 1
            with k.loop(rows - 3):
                ys[6][row, column] = 1

    row, column = np.indices((3, 40))
    expected = [
        column < 32,
        (column < 32) & (row > 0),
        column % 2 == 0,
        column < 32,
        row == column,
        column > 1,
        0 * row,
    ]
    actual = run(code, np.zeros((3, 40), np.float32), result=lambda x: [x] * 7, device=device, named=named)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_training_and_files(precision, device, tmp_path):
    graph = fr.Graph(seed=0)
    hidden = fr.layers.FullyConnected(6, name="fc")(graph.input("x", ("batch", 4)))
    loss = graph.output("loss", LogSumExp(label="lse")(Scale(0.5)(hidden) + Scale(-2.0)(hidden)).mean())
    feed = {"x": np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)}
    weight, bias = (torch.tensor(x, requires_grad=True) for x in graph.state_dict().values())
    (-1.5 * (torch.tensor(feed["x"]) @ weight.T + bias)).logsumexp(-1).mean().backward()

    training = fr.TrainingGraph(graph, loss, fr.optimizers.SGD(1.0), device=device, precision=precision)
    training.save(tmp_path / "run")
    resumed = fr.TrainingGraph.load(tmp_path / "run", device=device, kernels=[Scale, LogSumExp()])
    for run_ in (training, resumed):
        run_.execute(feed)
        assert_close(run_.graph.state_dict()["fc.weight"], weight - weight.grad, precision and 1.6e-2)


def test_a_file_says_which_kernel_it_needs(tmp_path):
    graph = fr.Graph()
    graph.output("y", kernels.Identity()(Scale(5.0)(graph.input("x", (2,)))))
    graph.copy().save(tmp_path / "graph")
    for given in ((), [LogSumExp]):
        with pytest.raises(fr.FileFormatError, match=r"graph: .*'Scale'.* your own.*kernels="):
            fr.Graph.load(tmp_path / "graph", kernels=given)
    for given in (Scale, ["Scale"], [int]):
        with pytest.raises(fr.DataTypeError, match="kernels must be a list"):
            fr.Graph.load(tmp_path / "graph", kernels=given)

    successor = type("Scale", (Scale,), {"code": lambda self, k, x, y: y.__setitem__(k.lane, x[k.lane] + self.factor)})
    for kind, expected in [(Scale, [5, 10]), (successor, [6, 7])]:
        fr.Graph.load(tmp_path / "graph", kernels=[kind]).save(tmp_path / "again")
        loaded = fr.Graph.load(tmp_path / "again", kernels=[kind])
        assert fr.InferenceGraph(loaded).execute({"x": [1, 2]})["y"].numpy().tolist() == expected


def test_the_cache_goes_by_the_trace_and_a_name_stays_text(empty_cache, device, monkeypatch):
    compiler, units = backend_of(fr.Device(device)).compiler, []
    build = compiler.compile
    monkeypatch.setattr(compiler, "compile", lambda given: build(units.append(unit) or unit for unit in given))

    def added(number, label):
        graph = fr.Graph()
        kernel = kernel_of(lambda k, x, y: y.__setitem__(k.lane, x[k.lane] + number), label=label)
        return kernel(graph.input("x", (1,))).eval({"x": [-0.0]}, device=device).numpy()[0]

    assert [str(added(number, "same")) for number in (1.0, 2.0, 0.0, -0.0)] == ["1.0", "2.0", "0.0", "-0.0"]
    assert len(units) == 4
    assert added(1.0, "another") == 1 and len(units) == 4
    assert added(3.0, '*/ "\n} KERNEL ; @hostile') == 3 and "hostile" not in units[4]


def gradient_of(kernel):
    x = fr.Graph().input("x", (3,))
    return fr.InferenceGraph(x.graph, outputs={"dx": fr.gradient(kernel(x), x)})


def copy(k, x, y):
    y[k.lane] = x[k.lane]


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (kernels.UserKernel(), "has no code"),
        (kernel_of(lambda k, x: None), "takes 2 positional arguments but 3"),
        (kernel_of(copy, lambda x: x.shape), r"must return \(shape, dtype\)"),
        (kernel_of(copy, ((-1,), "float32")), "at least 0"),
        (kernel_of(copy, ((3,), "text")), "not a data type"),
        (kernel_of(copy, ((3,), "complex64")), "no tensor can have it"),
        (kernel_of(copy, (fr.Graph().input("x", ("other",)).shape, "float32")), "axis that no source has"),
        (kernel_of(copy), "no gradient. Define"),
        (kernel_of(copy, gradient=lambda dy, y, x: [dy, dy]), "1 sources, but the gradient returned 2"),
        (kernel_of(copy, gradient=lambda dy, y, x: dy[1:]), r"shape \(3,\), but its gradient has \(2,\)"),
        (kernel_of(copy, gradient=lambda dy, y, x: 1.0), "expected a tensor"),
        (kernel_of(copy, gradient=lambda dy, y, x: dy * dy.graph.parameter("w", (3,))), "not the parameter 'w'"),
        (kernel_of(copy, gradient=lambda dy, y, x: dy.graph.random_normal((3,))), "not random numbers"),
        (Scale(edge_mode="clamp"), "edge_mode has no effect"),
        (Scale(dilation_rates=2), "dilation_rates has no effect"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_mistake_in_the_class_names_the_kernel(kernel, message):
    with pytest.raises(fr.FerruleError, match=f"^{type(kernel).__name__}: .*{message}"):
        gradient_of(kernel)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda k, x: k.when(x[0] > 1), "Write `with k.when"),
        (lambda k, x: bool(k.when(x[0] > 1)), "Write `with k.when"),
        (lambda k, x: list(k.loop(3)), "Write `with k.loop"),
        (lambda k, x: np.exp(x[0]), "those in fr.lang"),
    ],
)
def test_habits_from_python_and_numpy_are_refused(mistake, message):
    def code(k, x, y):
        mistake(k, x)
        y[0] = x[0]

    with pytest.raises(fr.FerruleError, match=message):
        kernel_of(code, device="cpu")(np.ones(2))
