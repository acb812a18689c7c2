"""Element types, their limits and how they promote."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import ml_dtypes  # It also teaches NumPy names such as "bfloat16".
import numpy as np
import numpy.typing as npt

from ferrule.core.arguments import Choice
from ferrule.core.cached import cached_property
from ferrule.core.errors import DataTypeError, listing

HostArray = npt.NDArray[Any]
Number = bool | int | float

COMPLEX_BIT = 1 << 24
"""Set in the `DataType.code` of a complex type."""
FLOAT_BIT = 1 << 28
"""Set in the `DataType.code` of a float or complex type."""
SIGNED_BIT = 1 << 29
"""Set in the `DataType.code` of a signed integer or signed normalized type."""
NORMALIZED_BIT = 1 << 30
"""Set in the `DataType.code` of a normalized type."""
ALTERNATE_ENCODING_BIT = 1 << 31
"""Set in the `DataType.code` of bool and bfloat16, which it tells from uint8 and float16."""
KIND_BITS = {
    "bool": ALTERNATE_ENCODING_BIT,
    "int": SIGNED_BIT,
    "uint": 0,
    "float": FLOAT_BIT,
    "bfloat": FLOAT_BIT | ALTERNATE_ENCODING_BIT,
    "complex": FLOAT_BIT | COMPLEX_BIT,
    "unorm": NORMALIZED_BIT,
    "snorm": NORMALIZED_BIT | SIGNED_BIT,
}
"""What each kind of type adds to its width to make its `code`."""


class DataType(Choice):
    """The type of a tensor's or an array's elements. A member equals its name: `x.dtype == "float32"`.

    The sub-byte, normalized and complex types are for the arrays of `fr.kernels`. No tensor has them.
    """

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
    INT2 = "int2"
    INT4 = "int4"
    UINT2 = "uint2"
    UINT4 = "uint4"
    UNORM1 = "unorm1"
    UNORM8 = "unorm8"
    UNORM16 = "unorm16"
    SNORM8 = "snorm8"
    SNORM16 = "snorm16"
    COMPLEX64 = "complex64"

    if TYPE_CHECKING:

        def __new__(cls, value: object) -> DataType: ...  # `_missing_` takes NumPy's types too.

    @classmethod
    def _missing_(cls, value: Any) -> DataType:
        try:
            return cls[np.dtype(value if value is not None else object).name.upper()]
        except (TypeError, ValueError, KeyError):
            names = listing((member.value for member in cls), limit=len(cls))
            raise DataTypeError(f"{value!r} is not a data type of Ferrule's, which are {names}.") from None

    @classmethod
    def from_code(cls, code: int) -> DataType:
        """The type with this `code`."""
        for member in cls:
            if member.code == code:
                return member
        raise DataTypeError(f"{code!r} is not the code of a data type.")

    @cached_property
    def _kind(self) -> str:
        return self.value.rstrip("0123456789")

    @cached_property
    def code(self) -> int:
        """The number by which Metal Performance Shaders know this type: its width, with flags for its kind."""
        return KIND_BITS[self._kind] | self.bits

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type that shows the values: float32 for a normalized type."""
        return np.dtype(np.float32 if self.is_normalized else self.value)

    @cached_property
    def bits(self) -> int:
        """Bits per element."""
        return int(self.value.removeprefix(self._kind) or 8)

    @cached_property
    def itemsize(self) -> int:
        """Bytes per element, rounded up."""
        return -(-self.bits // 8)

    @cached_property
    def carrier(self) -> DataType:
        """The type of a tensor that holds such elements: this one, or else an integer type for their codes or bits."""
        if not (self.bits < 8 or self.is_normalized or self._kind == "complex"):
            return self
        return DataType(f"{'int' if self.code & SIGNED_BIT else 'uint'}{8 * self.itemsize}")

    @cached_property
    def is_array_only(self) -> bool:
        """Whether this is a sub-byte, normalized or complex type, which no tensor has."""
        return self.carrier is not self

    @cached_property
    def is_normalized(self) -> bool:
        """Whether an element is an integer that stands for a fraction of the largest one."""
        return bool(self.code & NORMALIZED_BIT)

    @cached_property
    def is_float(self) -> bool:
        """Whether this is a floating-point type."""
        return "float" in self.value

    @cached_property
    def is_integer(self) -> bool:
        """Whether this is one of a tensor's signed or unsigned integer types."""
        return "int" in self.value and not self.is_array_only

    @cached_property
    def is_signed(self) -> bool:
        """Whether this is one of a tensor's signed integer types."""
        return self.is_integer and self._kind == "int"


def check_tensor_type(dtype: DataType) -> None:
    if dtype.is_array_only:
        raise DataTypeError(
            f"{dtype} is a type for the arrays of fr.kernels, and no tensor can have it. "
            "Convert the values with fr.kernels.Identity."
        )


def working_type(dtype: DataType) -> DataType:
    """The type in which arithmetic on `dtype` is done: 16-bit floats widen to float32."""
    return DataType.FLOAT32 if dtype.is_float and dtype.itemsize == 2 else dtype


def limits(dtype: DataType) -> tuple[Number, Number]:
    """The lowest and highest value, which are infinite for floats."""
    if dtype.is_float or dtype is DataType.COMPLEX64:
        return -math.inf, math.inf
    if dtype is DataType.BOOL:
        return False, True
    if dtype.is_normalized:
        return -1.0 if dtype.carrier.is_signed else 0.0, 1.0
    info = ml_dtypes.iinfo(dtype.numpy)  # type: ignore[no-untyped-call]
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
    check_tensor_type(source)
    check_tensor_type(dtype)
    if source is not dtype and (dtype is DataType.BOOL or (source.is_float and not dtype.is_float)):
        raise DataTypeError(f"expected {dtype} values, but got {source}. Convert them with astype.")
