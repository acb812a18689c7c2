"""The arrays that go into a call, and the `Array`s that come out."""

import gc

import numpy as np
import pytest
import torch
from networks import function_of

import ferrule as fr
from ferrule.runtime import dlpack

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


FORMS = {
    "fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "spaced": lambda x: x.repeat(2, 1)[:, ::2],
    "big-endian": lambda x: x.astype(">f4"),
    "big-endian-integers": lambda x: x.astype(">i2"),
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "read-only": read_only,
    "float64": lambda x: x.astype(np.float64),
    "bfloat16": lambda x: x.astype("bfloat16"),
    "uint8": lambda x: x.astype(np.uint8),
    "list": lambda x: x.tolist(),
    "memoryview": memoryview,
    "dlpack": lambda x: OnlyDLPack(x[::-1].copy()[::-1]),
    "read-only-dlpack": lambda x: OnlyDLPack(read_only(x)),
}
TORCH_FORMS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "offset-and-spaced": lambda x: torch.cat([x, x]).repeat_interleave(2, 1)[3:, 1::2],
    "float64": lambda x: x.double(),
    "bfloat16-transposed": lambda x: x.bfloat16().T.contiguous().T,
    "int32": lambda x: x.int(),
    "requires-gradient": lambda x: x.clone().requires_grad_(),
}


def doubling(device, dtype="float32"):
    return function_of(lambda x: x + x, ("rows", 4), device, dtype)


def on_device(array, device):
    return torch.tensor(array, device="cuda" if device == "gpu" else "cpu")


@pytest.mark.parametrize("form", FORMS)
def test_any_host_array_is_an_input(form, device):
    np.testing.assert_array_equal(doubling(device)(FORMS[form](GRID)).numpy(), GRID * 2, strict=True)


@pytest.mark.parametrize("form", TORCH_FORMS)
def test_any_tensor_on_the_device_is_an_input(form, device):
    x = TORCH_FORMS[form](on_device(GRID, device))
    np.testing.assert_array_equal(doubling(device)(x).numpy(), GRID * 2, strict=True)


def test_repeated_empty_and_scalar_tensors(device):
    x = on_device(GRID, device)
    assert np.array_equal(doubling(device)(x[1].expand(3, 4)), [GRID[1] * 2] * 3)
    assert doubling(device)(x[:0]).shape == (0, 4)
    assert function_of(lambda x: x + 1, (), device)(x[1, 1].double()).item() == 6


def test_no_integer_is_changed_by_a_conversion(device):
    for dtype, value in (("int32", 2**31), ("uint64", -1), ("float32", 2**24 + 1), ("float16", 70_000)):
        run, values = doubling(device, dtype), np.full((1, 4), value)
        for x in (values, on_device(values, device)):
            with pytest.raises(fr.DataTypeError, match=f"input 'x': .*not fit in {dtype}"):
                run(x)
    assert doubling(device, "int8")(on_device(np.full((1, 4), -64), device))[0, 0] == -128


def test_a_masked_array_is_refused():
    with pytest.raises(fr.DataTypeError, match=r"input 'x': .*mask"):
        doubling("cpu")(np.ma.masked_less(GRID, 3))


def test_results_outlive_later_calls_and_their_executable(device):
    run, x = doubling(device), GRID.copy()
    first = run(x)
    second = run(first)
    run(x * 0)
    del run
    gc.collect()
    assert np.array_equal([x, first, second], [GRID, GRID * 2, GRID * 4])


def test_a_result_shares_no_memory_with_an_input_or_a_weight(device):
    graph, x = fr.Graph(), np.ones(2, np.float32)
    w = graph.parameter("w", (2,), 1)
    results = fr.InferenceGraph(graph, device=device, outputs={"x": graph.input("x", (2,)), "w": w}).execute({"x": x})
    for result in results.values():
        torch.from_dlpack(result).zero_()
    assert list(x) == list(w.numpy()) == [1, 1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int64", "uint8", "bool"])
def test_pytorch_takes_a_result_where_it_is(dtype, device):
    result = function_of(lambda x: x.astype(dtype), GRID.shape, device)(GRID)
    assert (result.dtype, result.device) == (dtype, fr.Device(device))
    shared = torch.from_dlpack(result)
    assert torch.from_dlpack(result).data_ptr() == shared.data_ptr()
    del result
    gc.collect()
    expected = on_device(GRID, device).to(getattr(torch, dtype))
    assert (shared.dtype, shared.device) == (expected.dtype, expected.device)
    assert torch.equal(shared, expected)


def test_an_array_reads_like_one_of_numpys(device):
    y = doubling(device)(GRID)
    assert (y.shape, y.ndim, len(y), y[1, 2], list(y)[2][0]) == ((3, 4), 2, 3, 12, 16)
    assert np.asarray(y, np.int8).dtype == np.int8
    assert np.array_equal(np.from_dlpack(y, device="cpu"), GRID * 2)
    np.array(y)[...] = 0
    assert y[2, 3] == 22
    with pytest.raises(fr.ShapeError, match=r"shape \(3, 4\)"):
        float(y)
    with pytest.raises(fr.OutOfRangeError, match="index 3"):
        y[3]


def test_an_array_computes_and_compares_as_numpys_do(device):
    y, total = doubling(device)(GRID), function_of(lambda x: x.sum(), GRID.shape, device)(GRID)
    assert total == 66 and total != 65 and 65 < total <= 66 and sum([total, total]) / 2 == 66
    assert np.array_equal(1 - abs(-y) ** 2 / y[0, 1], 1 - 2 * GRID**2)
    assert np.array_equal(y == 4, GRID == 2) and (y == doubling(device)(GRID)).all() and y in {y}
    tensor = fr.Graph().input("x", ())
    assert (total * tensor).eval({"x": 2}, device=device) == 132


def test_an_array_of_one_element_is_a_number(device):
    total = function_of(lambda x: x.sum() / 4, GRID.shape, device)(GRID)
    assert (float(total), total.item(), int(total), bool(total), f"{total:.2f}") == (16.5, 16.5, 16, True, "16.50")
    assert repr(total) == f"Array(16.5, float32, {fr.Device(device)})"
    with pytest.raises(fr.DataTypeError, match="no axes"):
        len(total)


@pytest.mark.gpu
def test_an_array_on_a_gpu_can_feed_the_cpu_but_a_tensor_cannot():
    assert np.array_equal(doubling("cpu")(doubling("gpu")(GRID)), GRID * 4)
    with pytest.raises(fr.DeviceError, match="input 'x': the array is on another device"):
        doubling("cpu")(on_device(GRID, "gpu"))


def test_the_memory_of_a_large_result_is_reused_only_when_no_view_of_it_is_left():
    graph = fr.Graph()
    graph.output("y", graph.input("x", (300, 300)) + 1)
    inference = fr.InferenceGraph(graph, device="cpu")

    def run(number):
        return inference.execute({"x": np.full((300, 300), number)})["y"]

    row, shared = np.asarray(run(0))[7:][0], torch.from_dlpack(run(1))
    addresses = {np.asarray(run(number)).ctypes.data for number in range(2, 6)}
    assert len(addresses) == 1
    assert (row == 1).all()
    assert (shared == 2).all()


@pytest.mark.parametrize("kind", ["read-only", "copied"])
def test_what_dlpack_says_cannot_be_written_is_not(kind, device):
    target = read_only(GRID) if kind == "read-only" else GRID.copy()
    lent = OnlyDLPack(target)
    if kind == "copied":
        lent.__dlpack__ = lambda **options: target.__dlpack__(copy=True, **options)
    graph = fr.Graph()
    graph.output("y", graph.input("x", GRID.shape) + 1)
    with pytest.raises(fr.ArgumentError, match="read-only"):
        fr.InferenceGraph(graph, device=device).execute({"x": lent}, out={"y": lent})
    with pytest.raises(fr.FerruleError, match="read-only"):
        fr.kernels.Identity(device="cpu").encode(fr.kernels.CommandBuffer("cpu"), GRID + 1, lent)
    assert np.array_equal(target, GRID)


def test_a_capsule_of_another_version_or_none_at_all():
    capsule, lent = GRID.__dlpack__(max_version=(1, 0)), OnlyDLPack(GRID)
    dlpack._versioned_in(capsule).major = 2
    for given, message in [(capsule, "version 2 of DLPack"), (None, "no capsule")]:
        lent.__dlpack__ = lambda given=given, **options: given
        with pytest.raises(fr.DataTypeError, match=message):
            doubling("cpu")(lent)


def test_an_empty_result_is_shared_without_an_address(device):
    empty = function_of(lambda x: x * 2, (0, 3), device)(np.ones((0, 3)))
    capsule = empty.__dlpack__()
    assert dlpack._tensor_in(capsule).data is None
    assert torch.from_dlpack(empty).shape == np.from_dlpack(empty, device="cpu").shape == (0, 3)
