"""Quantized matrices whose rows are whole words of codes, which the tuned products read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.core import dims
from ferrule.core.arguments import flag, text
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError, ShapeError
from ferrule.ir.blocks import blocks_of, entries_of, spread
from ferrule.ir.elementwise import cast
from ferrule.ir.matmul import swap
from ferrule.ir.quantized import WORD, Dequantize, Packing, Parts, unpack
from ferrule.ir.value import Value
from ferrule.ir.views import full, pad, reshape, transpose
from ferrule.kernels.arrangement import Arrangement
from ferrule.kernels.array import Array, shared
from ferrule.kernels.operand import Operand
from ferrule.kernels.properties import at_least, per_axis, record, settle
from ferrule.kernels.quantization import AffineQuantizationDescriptor, LUTQuantizationDescriptor, QuantizationDescriptor
from ferrule.quantization.array import WIDTHS, QuantizedArray, part_shapes


@record
@dataclass(frozen=True)
class Packed:
    """What a `QuantizedArray` is, apart from the `Parts` that hold its data."""

    shape: tuple[int, ...]
    transposed: bool
    bits: int
    group_size: int
    zero: int
    extras: tuple[str, ...]

    def __post_init__(self) -> None:
        least = at_least(1)
        settle(self, shape=per_axis(least), transposed=flag, group_size=least, zero=at_least(0), extras=per_axis(text))
        if self.bits not in WIDTHS or not self.shape or not set(self.extras) <= set(Parts._fields[2:]):
            raise ArgumentError(f"{self} does not describe a quantized array.")

    @staticmethod
    def of(array: QuantizedArray) -> Packed:
        packing = array._packing
        return Packed(array._shape, array._transposed, packing.bits, packing.group_size, packing.zero, packing.extras)

    @property
    def count(self) -> int:
        """How many parts it has."""
        return 2 + len(self.extras)

    def values(self, parts: Sequence[Operand]) -> Operand:
        packing = Packing(self.bits, self.group_size, self.shape[-1], self.zero, self.extras)
        shapes = [part.shape for part in parts]
        if shapes != part_shapes(packing, math.prod(self.shape[:-1])) or parts[0].dtype is not DataType.UINT32:
            raise ShapeError(f"parts of shapes {shapes} do not make a quantized array of shape {self.shape}.")
        values = reshape(Dequantize(packing)(*(part.value for part in parts)), self.shape)
        return Operand.of(transpose(values, reversed(range(values.ndim))) if self.transposed else values)


def in_words(codes: Any, dtype: DataType) -> tuple[Array, int] | None:
    """A matrix of codes as rows of words, and the axis that those run along, if its memory allows that."""
    array = shared(codes) if isinstance(codes, Array | np.ndarray) else None
    if array is None or array.dtype is not dtype or array.ndim != 2 or 1 not in array.strides or 0 in array.shape:
        return None
    axis, count = int(array.strides[1] == 1), WORD // dtype.bits
    _, (rows, length), (stride, _), offset, *_ = array._arrangement.transposed((1 - axis, axis))
    if length % count or stride % count or (8 * array._address + offset * dtype.bits) % WORD:
        return None
    return array._view(
        Arrangement(DataType.UINT32, (rows, length // count), (stride // count, 1), offset // count)
    ), axis


def codes_in(words: Operand, axis: int, dtype: DataType) -> Operand:
    """The matrix that `in_words` made `words` of."""
    x = unpack(words.value, dtype.bits, words.shape[1] * (WORD // dtype.bits), signed=dtype.carrier.is_signed)
    return Operand(x if axis else swap(x), dtype)


def as_dequantize(
    descriptor: QuantizationDescriptor, words: Value, axis: int, extras: Sequence[Operand]
) -> Value | None:
    """The values of codes from `in_words` as a `Dequantize`, if their blocks are whole words of a row."""
    assert isinstance(descriptor, AffineQuantizationDescriptor | LUTQuantizationDescriptor)
    bits, order = descriptor.dtype.bits, (1 - axis, axis)
    given = {name: extra.value for name, extra in zip(descriptor.extras, extras, strict=True)}
    table = given.pop("table", None)
    given = {name: transpose(x, order) if x.ndim else x for name, x in given.items()}
    rows, length = words.shape[0], dims.evaluate(words.shape[1], {}) * (WORD // bits)
    blocks = descriptor.block_shape and tuple(descriptor.block_shape[number] for number in order)
    across, along = blocks or blocks_of(
        (rows, length), max((x.shape for x in given.values()), key=len, default=()), "scale"
    )
    if (table is not None and table.ndim > 1) or (along or length) * bits % WORD:
        return None

    def of_groups(x: Value | None) -> Value | None:
        return x and spread(x if x.dtype.is_float else cast(x, DataType.FLOAT32), (rows, groups), (across, 1))

    groups, signed = entries_of((length,), (along,))[0], descriptor.dtype.carrier.is_signed
    if signed and not getattr(descriptor, "implicit_zero_point", False):  # Flipping its sign bit adds 2^(bits - 1).
        words ^= sum(1 << bit for bit in range(bits - 1, WORD, bits))
    scales = of_groups(given.get("scale")) or full((rows, groups), 1, DataType.FLOAT32)
    parts = Parts(words, scales, of_groups(given.get("zero_point")), of_groups(given.get("min_value")), table)
    packing = Packing(bits, along or length, length, signed << (bits - 1), tuple(parts.present())[2:])
    values = Dequantize(packing)(*parts._replace(codes=pad(words, (0, 0), (rows, packing.words))).present().values())
    return values if axis else swap(values)
