"""Primitives without operands: arguments of a function, and tensors that are known in advance."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field

import numpy as np

from ferrule.core.dims import Dim, Shape, Symbolic
from ferrule.core.dtypes import DataType, HostArray, Number, limits
from ferrule.core.errors import DataTypeError
from ferrule.ir.elements import Element, Inline, Position, Reader, Scalar
from ferrule.ir.value import Primitive, TensorType, Value


@dataclass(frozen=True)
class Input(Primitive):
    """The function's input number `index`, in row-major order."""

    index: int
    type: TensorType

    def infer(self) -> TensorType:
        return self.type


@dataclass(frozen=True)
class State(Primitive):
    """The function's state number `index`, as it was before the run."""

    index: int
    type: TensorType

    def infer(self) -> TensorType:
        return self.type


@dataclass(frozen=True)
class Constant(Primitive):
    """An array that is part of the program. Two with the same contents are equal."""

    array: HostArray = field(compare=False, repr=False)
    digest: str

    def infer(self) -> TensorType:
        return TensorType(self.array.shape, DataType(self.array.dtype))

    def reference(self) -> HostArray:
        return self.array


@dataclass(frozen=True)
class Literal(Inline):
    """One number. It is compared by its text, which tells 0.0 from -0.0 and finds NaN equal to itself."""

    number: Number = field(compare=False, repr=False)
    text: str
    dtype: DataType

    def infer(self) -> TensorType:
        return TensorType((), self.dtype)

    def reference(self) -> HostArray:
        return np.array(self.number, self.dtype.numpy)

    def element(self, y: Value, index: Shape, read: Reader) -> Element:
        return Scalar(self.dtype, self.number)


@dataclass(frozen=True)
class Size(Inline):
    """The value of a size that depends on named axes."""

    dim: Dim

    def infer(self) -> TensorType:
        return TensorType((), DataType.INT64)

    def reference(self) -> HostArray:
        return np.array(self.dim, np.int64)

    def element(self, y: Value, index: Shape, read: Reader) -> Element:
        return Position(DataType.INT64, self.dim)


@dataclass(frozen=True)
class Iota(Inline):
    """The integers 0, 1, ... up to `length`, wrapped to `dtype`."""

    length: Dim
    dtype: DataType

    def infer(self) -> TensorType:
        return TensorType((self.length,), self.dtype)

    def reference(self) -> HostArray:
        assert isinstance(self.length, int)
        return np.arange(self.length).astype(self.dtype.numpy)

    def element(self, y: Value, index: Shape, read: Reader) -> Element:
        return Position(self.dtype, index[0])


def literal(number: Number, dtype: DataType) -> Value:
    """`number`, rounded to `dtype`."""
    low, high = limits(dtype)
    if dtype.is_integer and not low <= number <= high:
        raise DataTypeError(f"{number} does not fit in {dtype}.")
    with np.errstate(over="ignore"):
        rounded = np.array(number).astype(dtype.numpy).item()
    return Literal(rounded, repr(rounded), dtype)()


def size_of(dim: Dim) -> Value:
    return Size(dim)() if isinstance(dim, Symbolic) else literal(dim, DataType.INT64)


def constant(array: HostArray) -> Value:
    """`array`, which is in native byte order and must not change afterwards."""
    if array.ndim == 0:
        return literal(array.item(), DataType(array.dtype))
    digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()
    return Constant(array, digest)()
