"""Data types, and the arrays of `fr.kernels`: their views, their bytes and their temporary kind."""

import copy

import ml_dtypes
import numpy as np
import pytest
import torch
from strided import LAYOUTS, assert_same, draw, packed, places, random_shape, view

import ferrule as fr
from ferrule import kernels as k
from ferrule.kernels import Array, ArrayDescriptor


def finish(cmd):
    cmd.commit()
    cmd.wait_until_completed()


def counting(device, *shape):
    return Array.from_numpy(np.arange(np.prod(shape), dtype=np.float32).reshape(shape), device=device)


def test_codes_are_the_originals():
    codes = {
        "float32": 0x10000020, "bfloat16": 0x90000010, "complex64": 0x11000040, "int4": 0x20000004, "uint2": 0x02,
        "int64": 0x20000040, "bool": 0x80000008, "unorm1": 0x40000001, "unorm16": 0x40000010, "snorm8": 0x60000008,
    }  # fmt: skip
    assert {name: fr.DataType(name).code for name in codes} == codes
    assert all(fr.DataType.from_code(dtype.code) is dtype for dtype in fr.DataType)
    assert (k.EdgeMode(3), k.ChannelFormat.FLOAT16.code, k.QuantizationScheme.LUT.code) == ("mirror_with_edge", 3, 2)
    with pytest.raises(fr.DataTypeError):
        fr.DataType.from_code(0)


@pytest.mark.parametrize("dtype", ["int4", "unorm8", "complex64"])
def test_graphs_refuse_the_types_of_arrays(dtype):
    g = fr.Graph()
    x = g.input("x", (2,))
    for use in (lambda: g.input("y", (2,), dtype), lambda: x.astype(dtype), lambda: g.constant([1, 0], dtype)):
        with pytest.raises(fr.DataTypeError, match=f"{dtype} is a type for the arrays of fr.kernels"):
            use()
    with pytest.raises(fr.DataTypeError):
        g.parameter("w", (2,), dtype=dtype)


def test_packing(device):
    assert Array.from_numpy([1, -2, 7], "int4", device=device).read_bytes() == b"\xe1\x07"
    codes = k.Identity(device=device)(np.array([-8, 7, -1], ml_dtypes.int4))
    assert (codes.resource_size, codes.numpy().tolist()) == (2, [-8, 7, -1])
    assert Array(device, ArrayDescriptor("int4", (4,)), codes).read_bytes() == b"\x78\x0f"  # The spare bits too.
    lowest = Array(device, ArrayDescriptor("snorm8", (3,)))
    lowest.write_bytes(np.int8([-128, -127, 127]))
    assert lowest.numpy().tolist() == [-1, -1, 1]
    assert Array.from_numpy(lowest, "float32", device=device).numpy().tolist() == [-1, -1, 1]
    truth = Array(device, ArrayDescriptor("bool", (2,)), Array.from_numpy(np.uint8([7, 0]), device=device))
    assert k.Identity(device=device)(truth).read_bytes() == b"\x01\x00"


@pytest.mark.parametrize("dtype", fr.DataType)
def test_the_host_reads_and_writes_views(device, dtype):
    generator = np.random.default_rng(0)
    for rank, layout in enumerate(LAYOUTS):
        values = draw(generator, random_shape(generator, rank, 9), dtype)
        array = view(generator, values, device, layout, dtype)
        assert_same(array, values)
        assert_same(array.parent.numpy()[places(array)], values)
        assert array.read_bytes() == packed(values, dtype)
    assert Array(device, ArrayDescriptor(dtype, (2, 0))).numpy().shape == (2, 0)


def test_a_copy_has_its_own_memory(device):
    array = Array.from_numpy([[1, -2, 3]], "int4", device=device).T
    twin = copy.deepcopy(array)
    array.write_bytes(bytes(2))
    assert (twin.device, twin.dtype, twin.numpy().tolist()) == (array.device, "int4", [[1], [-2], [3]])


def test_host_strides(device):
    array = counting(device, 2, 3)
    assert np.frombuffer(array.read_bytes((4, -8)), "f4").tolist() == [2, 5, 1, 4, 0, 3]
    array.T.write_bytes(np.float32([7, 8]), (0, 4))
    assert array.numpy().tolist() == [[7] * 3, [8] * 3]
    with pytest.raises(fr.ShapeError, match="takes 24 bytes, but got 20"):
        array.write_bytes(bytes(20))


def test_descriptors_slice_before_they_transpose(device):
    array, expected = counting(device, 2, 3, 4), np.arange(24).reshape(2, 3, 4)
    descriptor = array.descriptor().transpose(0, -1).permute((1, 0, 2)).slice(2, 1, 2)
    part = array.view(descriptor, "shall_alias")
    assert part.numpy().tolist() == expected[:, :, 1:3].transpose(1, 2, 0).tolist()
    assert (part.parent, part.offset, part.strides, part.resource_size) == (array, 1, (4, 1, 12), 96)
    assert part.descriptor() == ArrayDescriptor("float32", (3, 2, 2))
    part.write_bytes(bytes(48))
    assert array[1, 2].tolist() == [20, 0, 0, 23]
    assert Array(device, ArrayDescriptor("int4", (3, 33), prefer_packed_rows=False)).strides == (64, 1)
    assert Array.from_numpy(2.5, "float16", device=device).item() == 2.5


def test_aliasing(device):
    array, flat = counting(device, 2, 3), ArrayDescriptor("float32", (6,))
    alias, copy, turned = array.view(flat), array.view(flat, "shall_not_alias"), array.T.view(flat.slice(0, 1, 3))
    assert array.T.view(flat, "shall_alias") is None
    assert array.view(ArrayDescriptor("int8", (6,)), "shall_alias") is None
    cmd = k.CommandBuffer(device)
    temporary = array.view(ArrayDescriptor("int8", (3, 2)).transpose(0, 1), "prefer_temporary_memory", cmd)
    lasting = temporary.view(temporary.descriptor(), ["shall_not_alias", "prefer_non_temporary_memory"], cmd)
    assert (type(temporary), type(lasting)) == (k.TemporaryArray, Array)
    finish(cmd)
    array.write_bytes(bytes(24))
    assert_same(lasting, np.int8([[0, 2, 4], [1, 3, 5]]))
    assert (alias[5], copy[5], turned.numpy().tolist()) == (0, 5, [3, 1, 4])


def test_export_and_import(device):
    array, buffer, cmd = counting(device, 2, 3), Array(device, ArrayDescriptor("int16", (10,))), k.CommandBuffer(device)
    back = Array(device, ArrayDescriptor("uint4", (2, 3)))
    array.T.export_data(cmd, buffer, "int16", offset=2, row_strides=(6,))
    back.T.import_data(cmd, buffer, "int16", offset=2, row_strides=(6,))
    back.synchronize(cmd)
    cmd.commit()
    assert buffer.numpy().tolist() == [0, 0, 3, 0, 1, 4, 0, 2, 5, 0]
    assert back.numpy().tolist() == [[0, 1, 2], [3, 4, 5]]


def test_other_libraries_and_graphs_share_memory(device):
    tensor = torch.arange(6.0, device=device.replace("gpu", "cuda")).reshape(2, 3)
    result = torch.zeros_like(tensor)
    k.Identity(device=device)(tensor.T, destination=result.T)
    assert result.tolist() == tensor.tolist()
    assert torch.from_dlpack(Array.share(tensor).T).tolist() == tensor.T.tolist()
    g = fr.Graph()
    g.output("y", g.input("x", (3, 2)) + 1)
    y = fr.InferenceGraph(g, device=device).execute({"x": Array.share(tensor).T})["y"]
    assert k.Identity(device=device)(y).numpy().tolist() == (tensor.T + 1).tolist()


def test_numpy_arrays_as_users_have_them(device):
    values = np.arange(5, dtype="f4")
    unaligned = np.frombuffer(b"\0" + values.tobytes(), "f4", offset=1)
    fields = np.rec.fromarrays([values, np.zeros(5, "i1")])["f0"]
    for source in (values.astype(">f4"), unaligned, fields, np.ma.array(values), values.tolist()):
        assert_same(k.Identity(device=device)(source), values)


def test_reshape_aliases_when_numpy_would(device):
    identity, array = k.Identity(device=device), counting(device, 4, 6)
    rows = identity.reshape(None, array.slice(0, 3, 2, -2), (2, -1, 2))
    assert (rows.strides, rows[0, 0].tolist()) == ((-12, 2, 1), [18, 19])
    assert identity.reshape(None, array.T, (24,)) is None
    cmd, flat = k.CommandBuffer(device), Array(device, ArrayDescriptor("float32", (24,)))
    assert identity.reshape(cmd, array.T, (-1,), flat) is flat
    finish(cmd)
    assert_same(flat, array.numpy().T.ravel())


def test_temporaries_count_their_reads_and_reuse_memory(device):
    cmd, identity = k.CommandBuffer(device), k.Identity(device=device, destination_allocator=k.temporary_allocator)
    first = identity.encode(cmd, counting(device, 2, 2))
    first.read_count += 1
    square = k.MatrixMultiplication(device=device).encode(cmd, [first, first.T])
    flat = identity.reshape(cmd, first, (4,))
    assert (first.read_count, flat.read_count) == (0, 1)
    second = identity.encode(cmd, square)
    assert second._address != first._address  # Its view still holds that.
    kept = k.Identity(device=device).encode(cmd, flat)
    assert identity.encode(cmd, second)._address == first._address
    for use in (lambda: identity.encode(cmd, first), lambda: identity.encode(cmd, square, first)):
        with pytest.raises(fr.ArgumentError, match="used up"):
            use()
    with pytest.raises(fr.ArgumentError, match="used up"):
        first.read_count = 1
    other = k.TemporaryArray(cmd, square.descriptor())
    for use in (other.numpy, other.read_bytes, lambda: other.write_bytes(bytes(16)), lambda: identity(square)):
        with pytest.raises(fr.ArgumentError, match="cannot be used on the host"):
            use()
    with pytest.raises(fr.ArgumentError, match="only in the command buffer"):
        identity.encode(k.CommandBuffer(device), other)
    finish(cmd)
    assert (square.numpy().tolist(), kept.numpy().tolist()) == ([[1, 3], [3, 13]], [0, 1, 2, 3])


def test_a_used_up_temporary_has_no_other_way_in():
    cmd, identity, descriptor = k.CommandBuffer("cpu"), k.Identity(device="cpu"), ArrayDescriptor("float32", (4,))
    identity(Array("cpu", descriptor))  # The next call with such an array skips the checks.
    temporary = k.TemporaryArray(cmd, descriptor)
    alias = Array("cpu", descriptor, temporary)
    temporary.read_count = 0
    for use in (lambda: identity(alias), lambda: temporary.T, lambda: temporary.view(descriptor)):
        with pytest.raises(fr.ArgumentError, match="used up"):
            use()


def test_memory_that_cannot_be_shared_is_never_taken_for_a_view():
    identity, values = k.Identity(device="cpu"), np.complex64([1j, 2])
    identity(values, destination=values * 0)
    halfway = np.zeros(3, np.complex64).view(np.float32)[1:5].view(np.complex64)  # NumPy calls this aligned.
    with pytest.raises(fr.DataTypeError, match="cannot be shared"):
        identity(values, destination=halfway)
    assert identity.reshape(None, np.ones((2, 2), ">f4"), (4,)) is None


@pytest.mark.parametrize("dtype, sign", [("int64", 1), ("int64", -1), ("uint64", 1)])
def test_long_integers_are_rounded_once(dtype, sign, device):
    tie = 2**60 + 2**52
    integers = np.array([sign * n for n in (tie - 1, tie, tie + 1, 259)], dtype)
    rounded = Array.from_numpy(integers, "bfloat16", device=device).numpy().astype(float)
    assert rounded.tolist() == [sign * n for n in (2**60, 2**60, 2**60 + 2**53, 260)]


def test_overlap_is_judged_element_by_element(device):
    generator, identity, refused = np.random.default_rng(0), k.Identity(device=device), 0
    for dtype in ["int4", "float32"] * 40:
        whole = view(generator, draw(generator, (40,), dtype), device, "contiguous").parent
        source, destination = (
            whole.as_strided((3, 2), generator.integers(-4, 5, 2).tolist(), generator.integers(12, 28)) for _ in "sd"
        )
        written, expected = places(destination).ravel().tolist(), np.array(whole)
        if len({*written}) < len(written) or not {*written}.isdisjoint(places(source).flat):
            with pytest.raises(fr.ArgumentError, match="Identity: the destination overlaps"):
                identity(source, destination=destination)
            refused += 1
        else:
            expected[places(destination)] = source.numpy()
            identity(source, destination=destination)
        assert_same(whole, expected)
    assert 10 < refused < 70


SIX = ArrayDescriptor("float32", (2, 3))


@pytest.mark.parametrize(
    "use, message",
    [
        (lambda x: x.as_strided((2, 3), (4, 1)), "would take bytes 0 to 27 of a buffer that has 24"),
        (lambda x: x.as_strided((2,), (-1,)), "would take bytes -4 to 3"),
        (lambda x: x.as_strided((2,), (2**62,)), "longer than any buffer"),
        (lambda x: x.T.as_strided((2,), (1,)), "needs a contiguous array"),
        (lambda x: x.slice(1, 1, 2, 2), "leave axis 1"),
        (lambda x: x.descriptor().slice(0, 1, 2), "leave axis 0"),
        (lambda x: x.descriptor().permute((0,)), "not an order"),
        (lambda x: x.view(ArrayDescriptor("float32", (5,))), "another number of elements"),
        (lambda x: x.view(ArrayDescriptor("int8", (6,))), "needs a cmd"),
        (lambda x: x.view(SIX, 3), "cannot be both shall_alias and shall_not_alias"),
        (lambda x: Array("cpu", SIX, x, 4), "would take bytes 4 to 27"),
        (lambda x: Array("cpu", SIX, bytearray(32), 2), "must start at a multiple of 4 bytes"),
        (lambda x: Array("cpu", SIX, x.T), "must be contiguous"),
        (lambda x: Array("cpu", SIX, 24), "cannot serve as a buffer"),
        (lambda x: Array("cpu", SIX, bytes(24)).write_bytes(bytes(24)), "read-only"),
        (lambda x: Array("cpu", (2, 3)), "expected an ArrayDescriptor"),
        (lambda x: ArrayDescriptor("int8", (1,) * 17), "at most 16 axes"),
        (lambda x: ArrayDescriptor("int8", (2**40, 2**40)), "at most 16 axes and"),
        (lambda x: Array("cpu", ArrayDescriptor("float64", (2**42,))), "bytes are needed"),
        (lambda x: Array.from_numpy([1j], "float32"), "complex64 values cannot be converted"),
        (lambda x: Array.from_numpy(["a"]), "expected an array of real numbers"),
        (lambda x: Array.from_numpy([[1], [1, 2]]), "expected an array of numbers"),
        (lambda x: Array.from_numpy([1], "int4").read_bytes((1,)), "share bytes"),
    ],
)
def test_bad_arrays_are_refused(use, message):
    with pytest.raises(fr.FerruleError, match=message):
        use(counting("cpu", 2, 3))
