"""Turning whatever array a user has into one that a program can read."""

from dataclasses import replace
from typing import Any

import numpy as np

from ferrule.core.dims import Symbol
from ferrule.core.dtypes import DataType, HostArray, check_convertible, convert_losslessly
from ferrule.core.errors import DataTypeError, OutOfRangeError, one
from ferrule.ir import elementwise as each
from ferrule.ir.checks import CheckRange
from ferrule.ir.function import Function
from ferrule.ir.leaves import Input
from ferrule.ir.value import TensorType
from ferrule.ir.views import Strided
from ferrule.runtime import dlpack
from ferrule.runtime.array import Array
from ferrule.runtime.executable import Executable
from ferrule.runtime.plan import Site
from ferrule.target.backend import Data, DeviceArray


def host_array(source: Any, *, only_real: bool = True) -> HostArray:
    """`source` as a NumPy array of one of Ferrule's types, without a copy if it is one already."""
    if hasattr(source, "__dlpack__") and not isinstance(source, np.ndarray | Array):
        source = dlpack.consume(source, None, None)
    if isinstance(source, np.ndarray) and np.any(getattr(source, "mask", False)):
        raise DataTypeError("the array has masked elements. Give them a value with filled().")
    try:
        array = np.asarray(source)
    except (TypeError, ValueError) as error:
        raise DataTypeError(f"expected an array of numbers, but got {one(type(source))}: {error}") from error
    if array.dtype.kind in "OSUMm" or (only_real and array.dtype.kind == "c"):
        raise DataTypeError(f"expected an array of real numbers, but got {one(type(source))} of {array.dtype}.")
    return array


class Feeder:
    """Makes inputs row-major and of the right type. What is on the site's GPU never passes through the host."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._converters: dict[tuple[int, DataType, DataType], Executable] = {}

    def accept(self, source: Any, dtype: DataType) -> Data:
        if type(source) is np.ndarray and source.dtype is dtype.numpy:
            flags = source.flags
            if flags.c_contiguous and flags.aligned:
                return source
        backend = self._site.backend
        if isinstance(source, Array):
            here = isinstance(source._data, DeviceArray) and source._data.gpu == backend.gpu
            source = source._data if here else source.numpy()
        elif hasattr(source, "__dlpack__") and not isinstance(source, np.ndarray):
            source = dlpack.consume(source, backend.gpu, backend.stream)
        if not isinstance(source, DeviceArray):
            return convert_losslessly(host_array(source), dtype)
        return source if source.dtype is dtype and source.strides is None else self._convert(source, dtype)

    def copy(self, source: Any, dtype: DataType) -> Data:
        """What `accept` gives, in memory that the owner of `source` cannot change."""
        data = self.accept(source, dtype)
        return self._convert(data, dtype) if isinstance(data, DeviceArray) else data.copy()

    def upload(self, source: Any, dtype: DataType) -> Data:
        """Such a copy on the site's device."""
        data, backend = self.accept(source, dtype), self._site.backend
        if isinstance(data, DeviceArray):
            return self._convert(data, dtype)
        uploaded = backend.allocate(data.shape, dtype)
        backend.upload(data, uploaded)
        return uploaded

    def _convert(self, source: DeviceArray, dtype: DataType) -> Data:
        check_convertible(source.dtype, dtype)
        key = len(source.shape), source.dtype, dtype
        if key not in self._converters:
            self._converters[key] = Executable(_conversion(*key), ["array", "geometry"], [], self._site)
        strides = source.strides or tuple(int(np.prod(source.shape[axis + 1 :])) for axis in range(len(source.shape)))
        reaches = [(extent - 1) * stride for extent, stride in zip(source.shape, strides, strict=True)]
        below, above = -sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        flat = replace(
            source, address=source.address - below * source.dtype.itemsize, shape=(below + above + 1,), strides=None
        )
        parts = [part for stride in strides for part in (max(stride, 0), max(-stride, 0))]
        geometry = DeviceArray(0, (0, *source.shape, *parts, below), DataType.UINT8, source.gpu, None)
        try:
            return self._converters[key].run([flat, geometry])[0]
        except OutOfRangeError:
            raise DataTypeError(f"some of the {source.dtype} values do not fit in {dtype}.") from None


def _conversion(rank: int, source: DataType, dtype: DataType) -> Function:
    """Copies a view of a flat array. An empty second input names the view's lengths, strides and offset,
    each stride as the difference of two sizes."""
    shape = tuple(Symbol(f"length{axis}").dim for axis in range(rank))
    parts = [Symbol(f"stride{number}").dim for number in range(2 * rank)]
    offset = Symbol("offset").dim
    flat, geometry = (
        TensorType((Symbol("span").dim,), source),
        TensorType((0, *shape, *parts, offset), DataType.UINT8),
    )
    x = Strided(shape, tuple(a - b for a, b in zip(parts[::2], parts[1::2], strict=True)), offset)(Input(0, flat)())
    y = each.cast(x, dtype)
    if source.is_integer and source is not dtype:
        changed = each.not_equal(each.cast(y, source), x) | ((y < 0) ^ (x < 0))
        y = each.where(CheckRange("change", 0, 1)(each.cast(changed, DataType.UINT8)), 0, y)
    return Function((flat, geometry), (), (y,))
