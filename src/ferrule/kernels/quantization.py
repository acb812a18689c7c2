"""Descriptors: how codes, with the sources that follow them, stand for floats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from ferrule.core.arguments import axis_of, flag, integer
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType, limits
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError, blaming, listing
from ferrule.ir.blocks import Blocks, blocks_of, check_rank, dequantize_affine, entries_of, look_up, spread
from ferrule.ir.checks import CheckRange
from ferrule.ir.elementwise import cast
from ferrule.ir.value import Value
from ferrule.ir.views import assume_shape, reshape
from ferrule.kernels.access import Unknowns
from ferrule.kernels.choices import QuantizationScheme
from ferrule.kernels.operand import Operand
from ferrule.kernels.properties import at_least, member_of, optional, per_axis, record, settle

UNSIGNED = (DataType.UINT2, DataType.UINT4, DataType.UINT8)
SIGNED = (DataType.INT2, DataType.INT4, DataType.INT8)
FLOATS = (DataType.FLOAT32, DataType.FLOAT16, DataType.BFLOAT16)
_block_shape = optional(per_axis(optional(at_least(1))))


@record
@dataclass(frozen=True)
class QuantizationDescriptor:
    """The base of the descriptors. By itself it stands for an operand that is not quantized.

    Codes have the descriptor's `dtype`. They may also come one to a byte, as a graph's tensors must; each call then
    checks that they are in its range.
    """

    dtype: DataType = DataType.UINT8
    scheme: ClassVar[QuantizationScheme] = QuantizationScheme.NONE
    """The kind of descriptor that this is."""

    def __post_init__(self) -> None:
        with blaming(type(self).__name__):
            settle(self, dtype=member_of(DataType))
            self._check()

    def copy(self, **changes: Any) -> Self:
        """An equal descriptor, but for `changes`."""
        return replace(self, **changes)

    @property
    def extras(self) -> tuple[str, ...]:
        """The sources that go with the codes, in order."""
        return ()

    def _check(self) -> None:
        pass

    def _dequantize(self, codes: Operand, extras: Sequence[Operand]) -> Operand:
        """The floats, with their exact values in float32."""
        return codes

    def _generalize(
        self, unknowns: Unknowns, shape: tuple[int, ...], extras: Sequence[tuple[int, ...]]
    ) -> tuple[Self, list[Shape]]:
        """This descriptor, and the shapes of the codes and the extras, for any number of the same blocks."""
        raise NotImplementedError

    def _codes(self, codes: Operand) -> Value:
        if codes.dtype is self.dtype:
            return codes.value
        if codes.dtype is not self.dtype.carrier:
            raise DataTypeError(f"the codes are {codes.dtype}, but the descriptor says {self.dtype}.")
        low, high = limits(self.dtype)
        return CheckRange("code", int(low), int(high) + 1)(codes.value)


@record
@dataclass(frozen=True)
class AffineQuantizationDescriptor(QuantizationDescriptor):
    """value = scale * (code - zero_point) + min_value, with one of each of those for a block of codes.

    They are scalars, or have one shape of the codes' rank that divides theirs. With a `block_shape`, the last block
    of an axis may be short. With `implicit_zero_point`, int4 codes were stored unsigned with 8 added.
    `has_zero_point` and `has_min_value` say whether those two are among the sources; otherwise they are 0.
    """

    has_zero_point: bool = False
    has_min_value: bool = False
    implicit_zero_point: bool = False
    block_shape: Blocks | None = None
    scheme = QuantizationScheme.AFFINE

    def _check(self) -> None:
        settle(self, has_zero_point=flag, has_min_value=flag, implicit_zero_point=flag, block_shape=_block_shape)
        check_type("codes", self.dtype, UNSIGNED + SIGNED)
        if self.implicit_zero_point and self.dtype is not DataType.INT4:
            raise ArgumentError(f"implicit_zero_point is for int4 codes, but dtype is {self.dtype}.")

    @property
    def extras(self) -> tuple[str, ...]:
        """The sources that go with the codes, in order."""
        return "scale", *["zero_point"] * self.has_zero_point, *["min_value"] * self.has_min_value

    def _dequantize(self, codes: Operand, extras: Sequence[Operand]) -> Operand:
        given = dict(zip(self.extras, extras, strict=True))
        for name, extra in given.items():
            check_type(name, extra.dtype, FLOATS + (UNSIGNED + SIGNED if name == "zero_point" else ()))
        shape = next((extra.shape for extra in extras if extra.shape), ())

        def part(name: str) -> Value | None:
            if name not in given or not given[name].shape:
                return given[name].value if name in given else None
            message = f"the {name} has shape {given[name].shape}, but must be a scalar or have the others' {shape}."
            return assume_shape(given[name].value, shape, message)

        levels = self._codes(codes)
        levels = (levels & 15) - 8 if self.implicit_zero_point else levels
        values = dequantize_affine(
            levels, given["scale"].value, part("zero_point"), part("min_value"), self.block_shape
        )
        return Operand.rounding(values, given["scale"].dtype)

    def _generalize(
        self, unknowns: Unknowns, shape: tuple[int, ...], extras: Sequence[tuple[int, ...]]
    ) -> tuple[Self, list[Shape]]:
        blocks, codes = _blocks(self.block_shape, shape, max(extras, key=len)), unknowns.shape(shape)
        return replace(self, block_shape=blocks), [codes, *(x and entries_of(codes, blocks) for x in extras)]


@record
@dataclass(frozen=True)
class LUTQuantizationDescriptor(QuantizationDescriptor):
    """value = table[code], from a table of 2^bits entries, (P,); or one for each group of codes, (groups..., P).

    With a `vector_axis`, entries are vectors, (groups..., P, V), and that axis grows V times. With `has_scale`, each
    block of the result has a factor, and there may be a `block_shape`, as in `AffineQuantizationDescriptor`.
    """

    vector_axis: int | None = None
    has_scale: bool = False
    block_shape: Blocks | None = None
    scheme = QuantizationScheme.LUT

    def _check(self) -> None:
        settle(self, vector_axis=optional(integer), has_scale=flag, block_shape=_block_shape)
        check_type("codes", self.dtype, UNSIGNED)
        if self.block_shape is not None and not self.has_scale:
            raise ArgumentError("block_shape describes the blocks of a scale, so it needs has_scale.")

    @property
    def extras(self) -> tuple[str, ...]:
        """The sources that go with the codes, in order."""
        return "table", *["scale"] * self.has_scale

    def _table(self, codes: Shape, table: Shape) -> tuple[Shape, Dim, int | None]:
        """The groups of a table along each axis, the length of its vectors, and the axis that grows."""
        own = 1 if self.vector_axis is None else 2
        if len(table) - own not in (0, len(codes)) or table[-own] != 2**self.dtype.bits:
            entry = f"{2**self.dtype.bits}{', V' * (own - 1)}"
            raise ShapeError(
                f"the table has shape {table}, but {self.dtype} codes need ({entry}), after either no axis or one for "
                f"each of their shape {codes}."
            )
        groups = table[:-own] or (1,) * len(codes)
        return (
            (groups, 1, None)
            if self.vector_axis is None
            else (groups, table[-1], axis_of(self.vector_axis, len(codes)))
        )

    def _dequantize(self, codes: Operand, extras: Sequence[Operand]) -> Operand:
        for name, extra in zip(self.extras, extras, strict=True):
            check_type(name, extra.dtype, FLOATS)
        table, *scales = (cast(extra.value, DataType.FLOAT32) for extra in extras)
        groups, width, axis = self._table(codes.shape, table.shape)
        table = reshape(table, (*groups, 2**self.dtype.bits, width))
        values = look_up(self._codes(codes), table, blocks_of(codes.shape, groups, "table"), axis)
        for scale in scales:
            check_rank(scale, values.shape, "scale")
            values *= spread(scale, values.shape, self.block_shape)
        return Operand.rounding(values, extras[0].dtype)

    def _generalize(
        self, unknowns: Unknowns, shape: tuple[int, ...], extras: Sequence[tuple[int, ...]]
    ) -> tuple[Self, list[Shape]]:
        table, *scales = extras
        groups, width, axis = self._table(shape, table)
        members = blocks_of(shape, groups, "table")
        counts = [unknowns.length(n // (size or 1)) for n, size in zip(shape, members, strict=True)]
        codes = tuple(count * (size or 1) for count, size in zip(counts, members, strict=True))
        grid = entries_of(codes, members) if len(table) > 1 + (axis is not None) else ()
        shapes = [codes, (*grid, *table[len(grid) :])]
        if not scales:
            return self, shapes

        def grown(lengths: Shape) -> Shape:
            return tuple(length * width if number == axis else length for number, length in enumerate(lengths))

        blocks = _blocks(self.block_shape, grown(shape), scales[0])
        return replace(self, block_shape=blocks), [*shapes, scales[0] and entries_of(grown(codes), blocks)]


def _blocks(given: Blocks | None, shape: Shape, entries: Shape) -> Blocks:
    return blocks_of(shape, entries, "scale") if given is None or not entries else given


def check_type(name: str, dtype: DataType, allowed: Sequence[DataType]) -> None:
    if dtype not in allowed:
        raise DataTypeError(f"the {name} must be one of {listing(map(str, allowed), len(allowed))}, not {dtype}.")
