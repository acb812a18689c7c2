"""The result of a run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from ferrule.core.dtypes import DataType, HostArray, Number
from ferrule.core.errors import ArgumentError, DataTypeError, OutOfRangeError, ShapeError
from ferrule.runtime import dlpack
from ferrule.runtime.device import Device, backend_of
from ferrule.target.backend import Data, DeviceArray


def _on_host(operator: str) -> Callable[..., Any]:
    return lambda array, *others: getattr(array.numpy(), operator)(*others)


class Array:
    """Values on a device, which no later call overwrites.

    `np.asarray(a)`, indexing, `a.item()` and `float(a)` read them on the host; DLPack shares them where they are.
    Arithmetic and comparisons, as in `loss < best`, are NumPy's: they compute on the host, and give its arrays.
    """

    __slots__ = ("_data",)

    def __init__(self, data: Data) -> None:
        self._data = data

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._data.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def dtype(self) -> DataType:
        """The type of the elements."""
        return DataType(self._data.dtype)

    @property
    def device(self) -> Device:
        """Where the values are."""
        return Device(f"gpu:{self._data.gpu}" if isinstance(self._data, DeviceArray) else "cpu")

    @property
    def has_valid_numerics(self) -> bool:
        """Whether no element is NaN or infinite. It reads them on the host."""
        return bool(np.isfinite(self.numpy()).all())

    def numpy(self) -> HostArray:
        """The values as a NumPy array: the same memory on the CPU, and a copy from a GPU."""
        return backend_of(self.device).download(self._data) if isinstance(self._data, DeviceArray) else self._data

    def item(self) -> Number:
        """The only element, as a Python number."""
        if math.prod(self._data.shape) != 1:
            raise ShapeError(f"only an array of one element is a number, but this one has shape {self.shape}.")
        number: Number = self.numpy().item()
        return number

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        if copy is False and isinstance(self._data, DeviceArray):
            raise ArgumentError("an array on a GPU cannot be read on the host without a copy.")
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """The values are complete before an `Array` exists, so every `stream` may read them at once."""
        if dl_device in (None, self.__dlpack_device__()) and not (copy and isinstance(self._data, DeviceArray)):
            return dlpack.produce(self._data, max_version, copy)
        if dl_device == (dlpack.CPU, 0) and copy is not False:
            return dlpack.produce(self.numpy(), max_version, copy)
        raise BufferError(f"an array on {self.device} can be shared there, or copied to the host.")

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self._data)

    def __getitem__(self, index: Any) -> Any:
        try:
            return self.numpy()[index]
        except IndexError as error:
            raise OutOfRangeError(f"{error}.") from None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.numpy())

    def __len__(self) -> int:
        if not self.shape:
            raise DataTypeError("an array with no axes has no length.")
        return self.shape[0]

    __add__, __sub__, __mul__, __truediv__ = map(_on_host, ("__add__", "__sub__", "__mul__", "__truediv__"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = map(_on_host, ("__radd__", "__rsub__", "__rmul__", "__rtruediv__"))
    __pow__, __rpow__, __matmul__, __rmatmul__ = map(_on_host, ("__pow__", "__rpow__", "__matmul__", "__rmatmul__"))
    __lt__, __le__, __gt__, __ge__ = map(_on_host, ("__lt__", "__le__", "__gt__", "__ge__"))
    __eq__, __ne__, __neg__, __abs__ = map(_on_host, ("__eq__", "__ne__", "__neg__", "__abs__"))
    __hash__ = object.__hash__

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else repr(self)

    def __repr__(self) -> str:
        return f"Array({np.array2string(self.numpy(), separator=', ', prefix='Array(')}, {self.dtype}, {self.device})"
