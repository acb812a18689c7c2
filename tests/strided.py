"""Seeded values of every data type, and views with awkward strides that hold them."""

import math

import ml_dtypes
import numpy as np

import ferrule as fr
from ferrule.kernels import Array, ArrayDescriptor

LAYOUTS = ("contiguous", "transposed", "spaced", "reversed")


def largest_code(dtype):
    return 2 ** (dtype.bits - dtype.startswith("s")) - 1


def draw(generator, shape, dtype):
    """Values that `dtype` holds exactly, as `Array.numpy` shows them."""
    dtype = fr.DataType(dtype)
    if dtype.is_normalized:
        top = largest_code(dtype)
        return np.float32(generator.integers(-top * dtype.startswith("s"), top + 1, shape)) / np.float32(top)
    if dtype == "bool":
        return np.asarray(generator.random(shape) < 0.5)
    if dtype == "complex64":
        return np.asarray(generator.normal(size=shape) + 1j * generator.normal(size=shape), np.complex64)
    if dtype.is_float:
        return np.asarray(generator.normal(size=shape)).astype(dtype.numpy)
    info = ml_dtypes.iinfo(dtype.numpy)
    return np.asarray(generator.integers(info.min, info.max, shape, dtype.carrier.numpy, True)).astype(dtype.numpy)


def packed(values, dtype):
    """The bytes of `values` in row-major order, made without Ferrule."""
    dtype = fr.DataType(dtype)
    if dtype.is_normalized:
        values = np.rint(np.float64(values) * largest_code(dtype)).astype(dtype.carrier.numpy)
    if dtype.bits >= 8:
        return np.asarray(values).tobytes()
    bits = np.unpackbits(np.ravel(values).astype(np.int8).view(np.uint8)[:, None], 1, dtype.bits, "little")
    return np.packbits(bits, bitorder="little").tobytes()


def view(generator, values, device, layout=None, dtype=None):
    """`values` in a view of a buffer whose other bits are random. No axis of it has a gap after the last element."""
    dtype, shape = fr.DataType(dtype or values.dtype), np.shape(values)
    layout = layout or generator.choice(LAYOUTS)
    order = range(len(shape)) if layout == "transposed" else reversed(range(len(shape)))
    strides, offset = [0] * len(shape), int(generator.integers(4)) * (layout == "spaced")
    step = 1 + 2 * (layout == "spaced")
    for axis in order:
        strides[axis] = -step if layout == "reversed" else step
        offset += step * max(shape[axis] - 1, 0) * (layout == "reversed")
        step = step * max(shape[axis], 1) + (layout in ("spaced", "reversed"))
    whole = Array(device, ArrayDescriptor(dtype, (step + 4,)))
    whole.write_bytes(packed(draw(generator, whole.shape, dtype), dtype))
    result = whole.as_strided(shape, strides, offset)
    result.write_bytes(packed(values, dtype))
    return result


def places(array):
    """Where in its parent each element of a result of `view` lies."""
    steps = (np.arange(length) * stride for length, stride in zip(array.shape, array.strides, strict=True))
    return np.asarray(array.offset + sum(np.ix_(*steps)))


def random_shape(generator, rank, longest=40):
    lengths = [int(generator.choice([1, 2, 3, 5, 17, longest])) for _ in range(rank)]
    return tuple(lengths) if math.prod(lengths) < 20_000 else random_shape(generator, rank, longest)


def assert_same(actual, expected):
    """The same type, shape and bits, except that any NaN equals any other."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    wide = np.float64 if "float" in actual.dtype.name else np.int8 if actual.dtype.kind == "V" else actual.dtype
    np.testing.assert_array_equal(actual.astype(wide), expected.astype(wide))
