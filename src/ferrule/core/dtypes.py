"""Element types, their limits and how they promote."""

from __future__ import annotations

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import numpy.typing as npt

from ferrule.core.arguments import Choice
from ferrule.core.errors import DataTypeError, listing

HostArray = npt.NDArray[Any]
Number = bool | int | float


class DataType(Choice):
    """The type of a tensor's elements. A member equals its name: `x.dtype == "float32"`."""

    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    if TYPE_CHECKING:

        def __new__(cls, value: object) -> DataType: ...  # `_missing_` takes NumPy's types too.

    @classmethod
    def _missing_(cls, value: Any) -> DataType:
        try:
            return cls[np.dtype(value if value is not None else object).name.upper()]
        except (TypeError, ValueError, KeyError):
            names = listing((member.value for member in cls), limit=len(cls))
            raise DataTypeError(f"{value!r} is not a data type of Ferrule's, which are {names}.") from None

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type with the same encoding."""
        return np.dtype(self.value)

    @cached_property
    def itemsize(self) -> int:
        """Bytes per element."""
        return self.numpy.itemsize

    @cached_property
    def is_float(self) -> bool:
        """Whether this is a floating-point type."""
        return "float" in self.value

    @cached_property
    def is_integer(self) -> bool:
        """Whether this is a signed or unsigned integer type."""
        return "int" in self.value

    @cached_property
    def is_signed(self) -> bool:
        """Whether this is a signed integer type."""
        return self.value.startswith("int")


def working_type(dtype: DataType) -> DataType:
    """The type in which arithmetic on `dtype` is done: 16-bit floats widen to float32."""
    return DataType.FLOAT32 if dtype.is_float and dtype.itemsize == 2 else dtype


def limits(dtype: DataType) -> tuple[Number, Number]:
    """The lowest and highest value, which are infinite for floats."""
    if dtype.is_float:
        return -math.inf, math.inf
    if dtype is DataType.BOOL:
        return False, True
    info = np.iinfo(dtype.numpy)
    return int(info.min), int(info.max)


def promote(a: DataType, b: DataType) -> DataType:
    """The type of a result that mixes `a` and `b`. As in PyTorch, an integer never widens a float."""
    if a is b:
        return a
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.is_float:
        return max(working_type(a), working_type(b), key=lambda dtype: dtype.itemsize)
    result = DataType(np.promote_types(a.numpy, b.numpy))
    if result.is_float:
        raise DataTypeError(f"no integer type holds both {a} and {b}. Convert one with astype.")
    return result


def type_of_number(value: Number, beside: DataType | None = None) -> DataType:
    """The type that a Python number takes, yielding to the tensor `beside` it where its kind allows."""
    if isinstance(value, bool):
        return beside or DataType.BOOL
    if isinstance(value, int):
        return DataType.INT64 if beside in (None, DataType.BOOL) else DataType(beside)
    return beside if beside is not None and beside.is_float else DataType.FLOAT32


def convert_losslessly(array: HostArray, dtype: DataType) -> HostArray:
    """`array` in row-major order as `dtype`. Floats may round to another width; no integer changes."""
    source = DataType(array.dtype)
    check_convertible(source, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        result = np.require(array, dtype.numpy, ["C", "A", "E"])
        if source is not dtype and source.is_integer:
            changed = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
            if changed.any():
                raise DataTypeError(f"the {source} value {array[changed].flat[0]} does not fit in {dtype}.")
    return result


def check_convertible(source: DataType, dtype: DataType) -> None:
    """Refuse the conversions that are mistakes whatever the values are."""
    if source is not dtype and (dtype is DataType.BOOL or (source.is_float and not dtype.is_float)):
        raise DataTypeError(f"expected {dtype} values, but got {source}. Convert them with astype.")
