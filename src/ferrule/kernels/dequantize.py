"""Kernels that turn codes into floats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from ferrule.core.arguments import integer
from ferrule.core.dims import Shape
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError, DataTypeError, listing
from ferrule.kernels.access import Unknowns
from ferrule.kernels.gradients import MultiaryGradientKernel
from ferrule.kernels.multiary import MultiaryKernel
from ferrule.kernels.operand import Operand
from ferrule.kernels.packed import Packed
from ferrule.kernels.properties import Property, instance_of, optional
from ferrule.kernels.quantization import (
    AffineQuantizationDescriptor,
    LUTQuantizationDescriptor,
    QuantizationDescriptor,
    check_type,
)
from ferrule.quantization.array import QuantizedArray


class _Dequantize(MultiaryKernel, sealed=True):
    """Without a `descriptor`, the codes' own type and the number of sources say all."""

    descriptor: Property[Any]
    _packed: Property[Packed | None] = Property(None, optional(instance_of(Packed)))
    _settable = ()

    def __init__(self, descriptor: QuantizationDescriptor | None = None, **keywords: Any) -> None:
        super().__init__(descriptor=descriptor, **keywords)

    def _described(self, dtype: DataType) -> QuantizationDescriptor:
        """The descriptor for codes of `dtype`."""
        raise NotImplementedError

    def _check_packed(self, packed: Packed) -> None:
        """Refuse a `QuantizedArray` that is of another kind."""
        raise DataTypeError("a QuantizedArray has no table of vectors.")

    def _expand(self, sources: Sequence[Any]) -> tuple[MultiaryKernel, Sequence[Any]]:
        if not (sources and isinstance(sources[0], QuantizedArray)):
            return self, sources
        if len(sources) > 1 or self.descriptor:
            raise ArgumentError("a QuantizedArray stands for the descriptor and for all sources, so give no others.")
        self._check_packed(packed := Packed.of(sources[0]))
        return self._variant(_packed=packed, source_count=None), sources[0]._storages

    def _define(self, sources: Sequence[Operand]) -> Operand:
        if self._packed:
            return self._packed.values(sources)
        if not sources:
            raise ArgumentError("expected codes and the sources that go with them, but got none.")
        descriptor = self._described(sources[0].dtype)
        if len(sources) != 1 + len(descriptor.extras):
            raise ArgumentError(
                f"expected the sources {listing(['codes', *descriptor.extras])}, but got {len(sources)}."
            )
        return descriptor._dequantize(sources[0], sources[1:])

    def _typed(self, dtypes: Sequence[DataType]) -> Self:
        return self if self._packed else self._with(descriptor=self._described(dtypes[0]))

    def _generalize(self, unknowns: Unknowns, shapes: Sequence[tuple[int, ...]]) -> tuple[Self, Sequence[Shape]]:
        if self._packed:
            return self, shapes
        descriptor, general = self.descriptor._generalize(unknowns, shapes[0], shapes[1:])
        return self._with(descriptor=descriptor), general


class AffineDequantize(_Dequantize, sealed=True):
    """Y = scale * (Q - zero_point) + min_value, from the sources `[Q, scale, zero_point?, min_value?]`.

    `descriptor` says which there are, and Q has 2, 4 or 8 bits. The arithmetic is float32, and the result has the
    scale's type. A `QuantizedArray` may stand for all the sources.
    """

    descriptor = Property(None, optional(instance_of(AffineQuantizationDescriptor)))

    def _described(self, dtype: DataType) -> QuantizationDescriptor:
        return self.descriptor or AffineQuantizationDescriptor(dtype)

    def _check_packed(self, packed: Packed) -> None:
        if "table" in packed.extras:
            raise DataTypeError("the QuantizedArray has a table, so it is for LUTDequantize.")


class AffineInt4Dequantize(AffineDequantize, sealed=True):
    """`AffineDequantize` for int4 and uint4 codes only."""

    def _described(self, dtype: DataType) -> QuantizationDescriptor:
        descriptor = super()._described(dtype)
        check_type("codes", descriptor.dtype, (DataType.INT4, DataType.UINT4))
        return descriptor

    def _check_packed(self, packed: Packed) -> None:
        super()._check_packed(packed)
        if packed.bits != 4:
            raise DataTypeError(f"the codes have {packed.bits} bits, so they are for AffineDequantize.")


class LUTDequantize(_Dequantize, sealed=True):
    """Y[i] = table[group(i), Q[i]], from the sources `[Q, table]`; times a third if the `descriptor` has a scale.

    The result has the table's type. A `QuantizedArray` may stand for all the sources.
    """

    descriptor = Property(None, optional(instance_of(LUTQuantizationDescriptor)))

    def _described(self, dtype: DataType) -> QuantizationDescriptor:
        if self.descriptor is not None and self.descriptor.vector_axis is not None:
            raise ArgumentError("the descriptor has a vector_axis, which is for VectorLUTDequantize.")
        return self.descriptor or LUTQuantizationDescriptor(dtype)

    def _check_packed(self, packed: Packed) -> None:
        if "table" not in packed.extras:
            raise DataTypeError("the QuantizedArray has no table, so it is for AffineDequantize.")


class VectorLUTDequantize(_Dequantize, sealed=True):
    """`LUTDequantize` with a table of vectors, (groups..., P, V), whose components lie along `vector_axis`.

    That is `axis` if it is given, else the descriptor's, and else the last.
    """

    descriptor = Property(None, optional(instance_of(LUTQuantizationDescriptor)))
    vector_axis: Property[int | None] = Property(None, optional(integer))

    def __init__(
        self, axis: int | None = None, descriptor: LUTQuantizationDescriptor | None = None, **keywords: Any
    ) -> None:
        if axis is not None and "vector_axis" in keywords:
            raise ArgumentError("axis sets vector_axis, so give only one of the two.")
        super().__init__(descriptor, **{"vector_axis": axis} | keywords)

    def _described(self, dtype: DataType) -> QuantizationDescriptor:
        descriptor = self.descriptor or LUTQuantizationDescriptor(dtype)
        axis = next(axis for axis in (self.vector_axis, descriptor.vector_axis, -1) if axis is not None)
        return descriptor.copy(vector_axis=axis)


class DequantizeGradient(MultiaryGradientKernel, sealed=True):
    """The gradient of a scale, a minimum, a float zero point or a table: a sum over the elements that used it."""

    _forward_type = _Dequantize
