"""What matrix products and convolutions have in common: operands that may be narrower than their sums."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ferrule.core.dims import Shape
from ferrule.core.dtypes import DataType, HostArray, working_type
from ferrule.ir.composite import Composite
from ferrule.ir.elements import Apply, Element
from ferrule.ir.elementwise import Cast, Elementwise, cast
from ferrule.ir.layout import Keep, Place, Transient
from ferrule.ir.value import TensorType, Value, rebuild
from ferrule.ir.views import Broadcast, Identity, Slice, View
from ferrule.lang import kernel as lang
from ferrule.lang.math import is_nan


@dataclass(frozen=True)
class Product(Composite):
    """Sums of products of the elements of two operands of one type.

    Layers give it operands in their working type, and only those have gradients. The precision pass may narrow
    them to 16 bits. The sums are then still float32, and so is the result unless it `rounds` to the operands' type.
    """

    rounds: bool = field(default=False, kw_only=True)

    def result_shape(self, first: Shape, second: Shape, /) -> Shape:
        raise NotImplementedError

    def multiply(self, first: Value, second: Value, /) -> Value:
        """The decomposition, for operands in their working type."""
        raise NotImplementedError

    def infer(self, first: TensorType, second: TensorType) -> TensorType:
        dtype = first.dtype if self.rounds else working_type(first.dtype)
        return TensorType(self.result_shape(first.shape, second.shape), dtype)

    def decompose(self, first: Value, second: Value) -> Value:
        if self.rounds:  # Kept, so that it is this narrow value which goes to memory, and not one computed from it.
            return Keep()(cast(replace(self, rounds=False)(first, second), first.dtype))
        return self.multiply(widened(first), widened(second))


@dataclass(frozen=True)
class RoundToTf32(Cast):
    """A float32 with its fraction rounded to 10 bits, ties to even, as NVIDIA's libraries do it on an H100."""

    dtype: DataType = DataType.FLOAT32

    def reference(self, x: HostArray) -> HostArray:
        return np.where(np.isnan(x), x, _tf32_bits(x.view(np.uint32)).view(np.float32))

    def of(self, x: Element) -> Element:
        def emit(x: lang.Value) -> lang.Value:
            return is_nan(x).select(x, _tf32_bits(x.bitcast(DataType.UINT32)).bitcast(x.dtype))

        return Apply(self.dtype, emit, (x,), self.cost)


def _tf32_bits(bits: Any) -> Any:
    return (bits + 0x0FFF + ((bits >> 13) & 1)) & 0xFFFFE000


def source_of(x: Value, *, whole: bool = False) -> Value:
    """The value that `x` is a view of. With `whole`, only through views that leave out none of it."""
    while isinstance(x.op, View) and not isinstance(x.op, Place):
        if whole and not (isinstance(x.op, Broadcast) or x.size == x.operands[0].size):
            break
        (x,) = x.operands
    return x


def codes_behind(x: Value) -> Value | None:
    """The tensor of 8-bit integers from which the floats `x` are computed element by element, if there is one."""
    while x.operands and isinstance(x.op, Elementwise | Cast | Identity | Slice | Transient):
        x = x.operands[0]
    return x if x.dtype.is_integer and x.dtype.itemsize == 1 else None


def converted(x: Value, conversion: Callable[[Value], Value]) -> Value:
    """`conversion(x)`, done before the views that `x` ends in. So a tensor and its transpose share one converted
    copy, and a back end still sees the transposition."""
    source = source_of(x, whole=True)
    return rebuild([x], {source: conversion(source)})[0]


def unconverted(x: Value) -> Value:
    """`x`, which is a view of a cast, as that view of the cast's operand."""
    source = source_of(x)
    return rebuild([x], {source: source.operands[0]})[0]


def widened(x: Value) -> Value:
    """`x` in its working type."""
    return converted(x, lambda source: cast(source, working_type(x.dtype)))
