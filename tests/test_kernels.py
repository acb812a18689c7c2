"""The values and gradients of the array kernels, beside NumPy's and PyTorch's, through views of every kind."""

import numpy as np
import pytest
import torch
from guards import guarded
from harness import assert_close, to_torch
from strided import LAYOUTS, assert_same, draw, places, random_shape, view

import ferrule as fr
from ferrule import kernels as k
from ferrule.runtime import direct

PADS = {
    "zero": "constant",
    "constant": "constant",
    "clamp": "edge",
    "mirror": "reflect",
    "mirror_with_edge": "symmetric",
}


@pytest.fixture
def generator():
    return np.random.default_rng(0)


@pytest.fixture
def fenced(device):
    """The device, whose allocations now lie between guards."""
    with guarded(device):
        yield device


def floats(values):
    return np.array(values, np.float32)


def run_into_view(generator, kernel, sources, expected, layout=None, dtype=None):
    """The values that `kernel` writes into a view like `expected`, whose neighbours it must leave as they are."""
    destination = view(
        generator, draw(generator, expected.shape, dtype or expected.dtype), kernel.device, layout, dtype
    )
    before = np.array(destination.parent)
    assert kernel(*sources, destination=destination) is destination
    before[places(destination)] = destination.numpy()
    assert_same(destination.parent, before)
    return destination.numpy()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_products_of_views(fenced, generator, layout):
    for rows, depth, columns in [(37, 300, 70), (1, 1, 1), (5, 3, 130), (520, 2, 3)]:
        a, b, c = (draw(generator, shape, "float32") for shape in [(rows, depth), (depth, columns), (rows, columns)])
        alpha, beta = generator.normal(size=2)
        kernel = k.MatrixMultiplication(alpha=alpha, beta=beta, device=fenced)
        sources = [view(generator, x, fenced, layout) for x in (a, b, c)]
        expected = floats(alpha * np.float64(a) @ b + beta * c)
        assert_close(run_into_view(generator, kernel, sources, expected, layout), expected)


@pytest.mark.parametrize(
    "shapes, dtype",
    [
        ([(2, 1, 5, 7), (3, 7, 4), (4,)], "float32"),
        ([(3, 5, 7), (7, 4), (3, 1, 1)], "bfloat16"),
        ([(5, 7), (2, 7, 4), ()], "float16"),
        ([(5, 7), (7, 4), (5, 4)], "float64"),
    ],
)
def test_products_broadcast_and_have_gradients(fenced, generator, shapes, dtype):
    sources = [draw(generator, shape, dtype) for shape in shapes]
    a, b, c = tensors = [to_torch(x).requires_grad_() for x in sources]
    y, state = k.MatrixMultiplication(alpha=0.75, beta=-1.5, device=fenced)(*sources, return_state=True)
    expected, dy = 0.75 * a @ b - 1.5 * c, draw(generator, y.shape, dtype)
    expected.backward(to_torch(dy))
    assert y.dtype == dtype
    assert_close(y, expected)
    for index, tensor in enumerate(tensors):
        gradient = k.MatrixMultiplicationGradient(index, device=fenced)(*sources, source_gradient=dy, state=state)
        assert gradient.dtype == dtype
        assert_close(gradient, tensor.grad)


def test_product_edge_cases(device):
    product = k.MatrixMultiplication(device=device)
    a, c = floats([[1, 2], [3, 4]]), k.Array.from_numpy([[1.0, 1.0], [1.0, 1.0]], device=device)
    assert product(a, a, c, destination=c).numpy().tolist() == [[8, 11], [16, 23]]
    assert product(np.ones((2, 0), "f4"), np.ones((0, 3), "f4"), [1.0, 2.0, 3.0]).numpy().tolist() == [[1, 2, 3]] * 2
    assert product(np.ones((0, 2), "f4"), a).shape == (0, 2)
    strided = np.arange(12, dtype="f4").reshape(3, 4)[::-1, ::-2]
    assert product(strided, [[1.0], [10.0]]).numpy().ravel().tolist() == [101, 57, 13]
    product.beta = 0
    assert product(a, a, a * np.nan).numpy().tolist() == [[7, 10], [15, 22]]
    # 2049 is no float16, so only a single rounding, to the destination's type, keeps it.
    wide = k.Array(device, k.ArrayDescriptor("float32", (1, 1)))
    assert product(np.float16([[2048, 1]]), np.float16([[1], [1]]), destination=wide).item() == 2049


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "int4", "unorm1", "snorm16", "complex64", "uint64"])
def test_gather_matches_take(fenced, generator, dtype):
    for rank, kind in enumerate(["int8", "uint16", "int64"], start=1):
        x = draw(generator, random_shape(generator, rank), dtype)
        axis = int(generator.integers(-rank, rank))
        indices = generator.integers(-x.shape[axis] * (kind[0] == "i"), x.shape[axis], 19).astype(kind)
        sources = view(generator, x, fenced, dtype=dtype), view(generator, indices, fenced)
        expected = np.take(x, indices, axis)
        assert_same(
            run_into_view(generator, k.Gather(axis=axis, device=fenced), sources, expected, dtype=dtype), expected
        )


@pytest.mark.parametrize("axis, dtype", [(0, "float32"), (1, "float16"), (-1, "float32")])
def test_gather_gradient_adds_duplicates(fenced, generator, axis, dtype):
    x, indices = draw(generator, (6, 5, 37), dtype), generator.integers(-5, 5, 300)
    y, state = k.Gather(axis=axis, device=fenced)(x, indices, return_state=True)
    dy, expected = draw(generator, y.shape, dtype), np.zeros(x.shape)
    np.add.at(expected.swapaxes(0, axis), indices, np.float64(dy).swapaxes(0, axis))
    assert state.axis == axis
    assert_close(
        k.GatherGradient(device=fenced)(x, indices, source_gradient=view(generator, dy, fenced), state=state), expected
    )


def test_gather_examples_and_bad_indices(device):
    gather, x = k.Gather(device=device), floats([5, 6, 7])
    y, state = gather(x, [2, 0, 2], return_state=True)
    gradient = k.GatherGradient(device=device)(x, [2, 0, 2], source_gradient=[1.0, 2.0, 3.0], state=state)
    assert gradient.numpy().tolist() == [2, 0, 4]
    for bad in (3, -4, 2**40):
        with pytest.raises(IndexError, match=f"Gather: index {bad} is not in the range from -3 to 2"):
            gather(x, [0, bad, 1], destination=y)
    assert y.numpy().tolist() == [7, 5, 7]
    with pytest.raises(fr.OutOfRangeError):
        gather(x, np.uint64([2**64 - 1]))
    with pytest.raises(fr.OutOfRangeError):
        gather(floats([]), [0])
    assert gather(x, [1]).item() == 6
    assert gather(x, np.int64([])).shape == (0,)


def sliced(x, offsets, strides, shape, mode, fill):
    """By padding the source and its positions, whose number is -1 where there is none."""
    margin, numbers = 40, np.arange(x.size).reshape(x.shape)
    numbers = np.pad(numbers, margin, PADS[mode], **({"constant_values": -1} if PADS[mode] == "constant" else {}))
    picked = numbers[np.ix_(*(margin + o + s * np.arange(n) for o, s, n in zip(offsets, strides, shape, strict=True)))]
    return np.where(picked < 0, x.dtype.type(fill * (mode == "constant")), x.ravel()[picked]), picked


@pytest.mark.parametrize("mode", k.EdgeMode)
def test_slices_crop_and_pad(fenced, generator, mode):
    for dtype, strides in [("float32", (2, -1)), ("float32", (2, -1)), ("float32", (-3, 1)), ("int4", (1, 2))]:
        x = draw(generator, random_shape(generator, 2, 9), dtype)
        offsets, shape = generator.integers(-6, 7, 2).tolist(), generator.integers(1, 11, 2).tolist()
        kernel = k.StridedSlice(offsets=offsets, strides=strides, edge_mode=mode, edge_value=-3, device=fenced)
        expected, picked = sliced(x, offsets, strides, shape, mode, -3)
        assert_same(
            run_into_view(generator, kernel, [view(generator, x, fenced, "spaced")], expected, "spaced"), expected
        )
        if dtype == "float32":
            state, dy, total = (
                kernel.result_state(x, None, expected),
                draw(generator, shape, dtype),
                np.zeros(x.size + 1),
            )
            np.add.at(total, picked, dy)
            gradient = k.StridedSliceGradient(device=fenced)(x, source_gradient=dy, state=state)
            assert_close(gradient, total[:-1].reshape(x.shape))


def test_slices_run_to_the_far_edge(device, generator):
    x = draw(generator, (5, 7), "int16")
    for offsets, strides in [(None, (-2, 3)), ((3, 1), (-2, 3)), ((None, 9), (-2, 3))]:
        expected = x[tuple(slice(o, None, s) for o, s in zip(offsets or (None, None), strides, strict=True))]
        assert_same(k.StridedSlice(offsets=offsets, strides=strides, device=device)(x), expected)
    rows = {
        "zero": "0012300",
        "clamp": "1112333",
        "mirror": "3212321",
        "mirror_with_edge": "2112332",
        "constant": "9912399",
    }
    for mode, expected in rows.items():
        kernel = k.StridedSlice(offsets=-2, shape=(7,), edge_mode=mode, edge_value=9, device=device)
        assert "".join(map(str, kernel([1, 2, 3]))) == expected
    assert k.StridedSlice(offsets=-2, shape=(4,), edge_mode="mirror", device=device)([7]).numpy().tolist() == [7] * 4


@pytest.mark.parametrize("dtype", fr.DataType)
def test_copies_between_views(fenced, generator, dtype):
    for rank in (0, 2, 3):
        x = draw(generator, random_shape(generator, rank), dtype)
        source = view(generator, x, fenced, dtype=dtype)
        assert_same(run_into_view(generator, k.Identity(device=fenced), [source], x, dtype=dtype), x)


def test_large_and_unusual_copies(target, generator):
    identity = k.Identity(device=target)
    x = draw(generator, (301, 1030), "float32")
    source = k.Array.from_numpy(x, device=target)
    assert_same(identity(source.T), x.T)
    assert_same(identity(source.as_strided((70000, 2), (0, -7), 9)), np.broadcast_to(x[0, [9, 2]], (70000, 2)))
    codes = draw(generator, (64, 96), "int4")
    assert_same(identity(k.Array.from_numpy(codes, device=target).T), codes.T)


def test_sixteen_axes(device, generator):
    x = draw(generator, (2,) * 16, "int8")
    order = generator.permutation(16).tolist()
    assert_same(k.Identity(device=device)(k.Array.from_numpy(x, device=device).transpose(*order)), x.transpose(order))


def test_offsets_beyond_32_bits(tmp_path):
    """The file is sparse, so only the pages that are touched exist."""
    data = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=2**32 + 8)
    data[[2**31 + 7, -1]] = 3, 5
    assert k.Gather(device="cpu")(data, [2**31 + 7, -1, 7]).numpy().tolist() == [3, 5, 0]
    k.Identity(device="cpu")(np.uint8([1, 2, 4]), destination=data[:: 2**31 + 1])
    assert k.StridedSlice(strides=-(2**31) - 1, offsets=2**32 + 2, device="cpu")(data).numpy().tolist() == [4, 2, 1]


EDGE_FLOATS = [
    0,
    -0.0,
    0.5,
    -0.5,
    1,
    -1,
    1.5,
    2.5,
    -2.5,
    7.9,
    -8.9,
    300,
    65519,
    65520,
    1e-7,
    3e9,
    -3e19,
    np.inf,
    np.nan,
]


@pytest.mark.parametrize(
    "source, values, dtype, expected",
    [
        ("float32", [0.5, np.nan, -1, 2, 0.25], "unorm8", np.float32([128, 0, 0, 255, 64]) / 255),
        ("float32", [0.5, 0.51, 9], "unorm1", [0, 1, 1]),
        ("float16", [-2, -0.5, np.nan, 1], "snorm8", np.float32([-127, -64, 0, 127]) / 127),
        ("unorm8", np.arange(256) / 255, "unorm16", np.float32(np.arange(256) * 257) / 65535),
        ("unorm8", np.arange(256) / 255, "float64", np.arange(256) / 255),
        ("snorm16", np.arange(-32767, 32768) / 32767, "float16", np.arange(-32767, 32768) / 32767),
        ("float32", EDGE_FLOATS, "float16", EDGE_FLOATS),
        ("float32", EDGE_FLOATS, "bfloat16", EDGE_FLOATS),
        (
            "float64",
            [1 + 2**-11 + 2**-40, 1 + 2**-11, 1e300, -1e-300, np.nan],
            "float16",
            [1 + 2**-10, 1, np.inf, 0, np.nan],
        ),
        ("int32", [2**24 + 2**16 + 1, -3], "bfloat16", [2**24 + 2**17, -3]),
        ("float32", EDGE_FLOATS, "int4", np.clip(np.trunc(np.nan_to_num(EDGE_FLOATS)), -8, 7)),
        ("float32", EDGE_FLOATS, "uint2", np.clip(np.trunc(np.nan_to_num(EDGE_FLOATS)), 0, 3)),
        ("float32", EDGE_FLOATS, "int32", np.clip(np.trunc(np.nan_to_num(EDGE_FLOATS)), -(2**31), 2**31 - 1)),
        ("int64", [7, 8, -9, 2**40 + 3], "int4", [7, -8, 7, 3]),
        ("int4", [-8, -1, 7], "uint16", [65528, 65535, 7]),
        ("int2", [-2, -1, 1], "uint4", [14, 15, 1]),
        ("float32", [0, -0.0, np.nan, 1e-40], "bool", [0, 0, 1, 1]),
        ("bool", [0, 1], "snorm8", [0, 1]),
        ("complex64", [0, complex(-0.0, -0.0), 1j, 2], "bool", [0, 0, 1, 1]),
        ("int16", [-3, 4], "complex64", [-3, 4]),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_conversions(device, source, values, dtype, expected):
    result = k.Array(device, k.ArrayDescriptor(dtype, (len(values),)))
    shown = fr.DataType(source).numpy
    k.Identity(device=device)(
        view(np.random.default_rng(0), np.array(values).astype(shown), device, "contiguous", source), destination=result
    )
    assert_same(result, np.array(expected).astype(result.dtype.numpy))


def test_reshape_copies_and_has_a_gradient(device, generator):
    x = draw(generator, (4, 6), "float32")
    y, state = k.Identity(shape=(3, -1), device=device)(view(generator, x, device, "transposed"), return_state=True)
    assert_same(y, x.reshape(3, 8))
    assert_same(k.IdentityGradient(device=device)(x, source_gradient=y, state=state), x)


@pytest.mark.parametrize("mode, theirs", [("bilinear", "bilinear"), ("nearest", "nearest-exact")])
def test_resampling_matches_pytorch(fenced, generator, mode, theirs):
    for source, size in [((2, 5, 7, 3), (11, 4)), ((1, 9, 4, 3), (5, 37))]:
        x = draw(generator, source, "float32")
        tensor = to_torch(x).requires_grad_()
        expected = torch.nn.functional.interpolate(tensor.permute(0, 3, 1, 2), size, mode=theirs).permute(0, 2, 3, 1)
        kernel = k.Resample(mode=mode, edge_mode="clamp", shape=(None, *size, None), device=fenced)
        y, state = kernel(x, return_state=True)
        assert_close(y, expected)
        expected.backward(to_torch(dy := draw(generator, y.shape, "float32")))
        assert_close(k.ResampleGradient(device=fenced)(x, source_gradient=dy, state=state), tensor.grad)


def test_resampling_geometry(device):
    def row(values):
        return floats(values).reshape(1, 1, -1, 1)

    kernel = k.Resample(scale_transform=k.ScaleTransform(scale_x=2), edge_mode="clamp", device=device)
    assert kernel(row([0, 4])).numpy().ravel().tolist() == [0, 1, 3, 4]
    kernel.scale_transform = k.ScaleTransform(scale_x=2, translate_x=-2)  # The source from pixel 1 on.
    assert kernel(row([0, 4, 8])).numpy().ravel().tolist() == [3, 5, 7, 8, 8, 8]
    tile = k.Region(k.Origin(x=1), k.Size(2, 1, 1))
    assert kernel.source_region(row([0, 4, 8]), tile) == k.Region(k.Origin(x=1), k.Size(2, 2, 1))

    kernel.scale_transform, kernel.offset = k.ScaleTransform(), k.Offset(x=1)
    kernel.clip_rect = k.Region(k.Origin(x=2), k.Size(99, 1))
    destination = k.Array.from_numpy(row([9] * 5), device=device)
    assert kernel(row([1, 2, 3]), destination=destination).numpy().ravel().tolist() == [9, 9, 2, 3, 3]
    y, state = kernel(row([1, 2, 3, 4]), return_state=True)
    assert y.numpy().ravel().tolist() == [0, 0, 2, 3]
    gradient = k.ResampleGradient(device=device)(row([1, 2, 3, 4]), source_gradient=row([5, 6, 7, 8]), state=state)
    assert gradient.numpy().ravel().tolist() == [0, 7, 8, 0]


def test_channel_formats_and_rgba(device):
    grey = k.Array.from_numpy(np.reshape([0.2, 1], (1, 1, 2, 1)), "unorm8", device=device)
    kernel = k.Resample(scale_transform=k.ScaleTransform(), shape=(1, 1, 3, 4), device=device)
    assert kernel(grey).read_bytes() == bytes([51, 0, 0, 255, 255, 0, 0, 255, 0, 0, 0, 255])
    kernel.channel_format = "float16"
    assert_same(kernel(np.ones((1, 1, 2, 4), "f4"))[0, 0, 1:], np.float16([[1] * 4, [0] * 4]))
    assert [form.pixel_size(3) for form in list(k.ChannelFormat)[1:]] == [3, 6, 6, 12]


def test_a_new_size_compiles_nothing(device, generator, monkeypatch):
    def run_all(m, n, depth):
        a, b, indices = (
            draw(generator, (m, depth), "f4"),
            draw(generator, (n, depth), "f4"),
            generator.integers(0, m, n),
        )
        on_device = k.Array.from_numpy(b, device=device)
        assert_close(k.MatrixMultiplication(alpha=m + 0.5, device=device)(a, on_device.T), (m + 0.5) * a @ b.T)
        assert_same(k.Gather(axis=0, device=device)(a, indices), a[indices])
        assert_same(k.StridedSlice(offsets=(m // 2, 1), strides=(1, 2), device=device)(a), a[m // 2 :, 1::2])
        assert_same(k.Identity(device=device)(on_device.slice(1, 1, depth - 1).T), b[:, 1:].T)

    run_all(8, 8, 8)
    monkeypatch.setattr(direct, "compile_function", None)
    for sizes in [(1, 2, 3), (700, 33, 129), (64, 1025, 5)]:
        run_all(*sizes)


def test_long_axes_that_tasks_and_launches_share(target, generator):
    x, indices = draw(generator, (70001, 3), "float32"), generator.integers(0, 70001, 70001)
    gather, product = k.Gather(axis=0, device=target), k.MatrixMultiplication(device=target)
    assert_same(gather(view(generator, x, target, "spaced"), indices), x[indices])
    indices[-1] = 70001
    with pytest.raises(fr.OutOfRangeError, match="index 70001"):
        gather(view(generator, x, target, "spaced"), indices)
    sources = x, x[:3], np.float32(0)
    y, state = product(*sources, return_state=True)
    assert_close(y, np.float64(x) @ x[:3])
    total = k.MatrixMultiplicationGradient(2, device=target)(*sources, source_gradient=abs(x), state=state)
    assert_close(total, np.float64(abs(x)).sum())
