"""Floats as their bits, and floats that reach a program the way its sizes do."""

import struct
from dataclasses import dataclass, replace

from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType, HostArray
from ferrule.ir.elements import Apply, Element, Inline, Position, Reader
from ferrule.ir.value import TensorType, Value
from ferrule.lang import kernel as lang


@dataclass(frozen=True)
class Bitcast(Inline):
    """The operand's bits as `dtype`, which has the same width: 32 or 64 bits."""

    dtype: DataType

    def infer(self, x: TensorType) -> TensorType:
        return replace(x, dtype=self.dtype)

    def reference(self, x: HostArray) -> HostArray:
        return x.view(self.dtype.numpy)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        return (None,)

    def element(self, y: Value, index: Shape, read: Reader) -> Element:
        return Apply(self.dtype, lambda x: x.bitcast(self.dtype), (read(y.operands[0], index),), 0)


@dataclass(frozen=True)
class Argument(Inline):
    """A float64 that may change from call to call without a new plan. Two sizes hold its `halves`."""

    low: Dim
    high: Dim

    def infer(self) -> TensorType:
        return TensorType((), DataType.FLOAT64)

    def element(self, y: Value, index: Shape, read: Reader) -> Element:
        def join(low: lang.Value, high: lang.Value) -> lang.Value:
            return ((high << 32) | (low & 0xFFFFFFFF)).bitcast(DataType.FLOAT64)

        return Apply(y.dtype, join, (Position(DataType.INT64, self.low), Position(DataType.INT64, self.high)), 0)


def halves(number: float) -> tuple[int, ...]:
    """The low and the high 32 bits of `number`, signed, since a kernel's sizes may have no more than that."""
    return struct.unpack("<ii", struct.pack("<d", number))
