"""The product of matrices, either or both of which are quantized."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any, Self

from ferrule.core.arguments import axis_of
from ferrule.core.dims import Dim, Shape
from ferrule.core.errors import ArgumentError, blaming, listing
from ferrule.core.precision import Precision
from ferrule.ir.elementwise import as_float
from ferrule.ir.panels import in_panels
from ferrule.kernels.access import Unknowns
from ferrule.kernels.matmul import MatrixMultiplication, check_ranks, float_type
from ferrule.kernels.multiary import MultiaryKernel
from ferrule.kernels.operand import Operand
from ferrule.kernels.packed import Packed, as_dequantize, codes_in, in_words
from ferrule.kernels.properties import Property, instance_of, optional, per_axis
from ferrule.kernels.quantization import QuantizationDescriptor
from ferrule.quantization.array import QuantizedArray

SIDES = ("left", "right")
FEW_ROWS = (1, 8, 32)  # Up to each of these many rows of activations, a product has a plan of its own.


def _form(name: str, value: object) -> object:
    return value if isinstance(value, Packed | None) else axis_of(value, 2)


class QuantizedMatrixMultiplication(MatrixMultiplication, sealed=True):
    """Y = alpha * deq(A) @ deq(B) + beta * C, from the sources `[A, B, left extras..., right extras..., C?]`.

    `left` and `right` describe the codes of A and B as they are passed, and say which extras go with them. An operand
    with no descriptor is floats or a `QuantizedArray`. No whole dequantized matrix is ever held. The result has the
    float operand's type, or else that of the dequantized A.
    """

    left: Property[Any] = Property(None, optional(instance_of(QuantizationDescriptor)))
    right: Property[Any] = Property(None, optional(instance_of(QuantizationDescriptor)))
    _forms: Property[tuple[Any, ...]] = Property((None, None), per_axis(_form))
    """How `_expand` has passed each operand: as it came; as words along that axis; or as the first part of a
    `Packed`, whose others follow all other sources."""

    def __init__(
        self, left: QuantizationDescriptor | None = None, right: QuantizationDescriptor | None = None, **keywords: Any
    ) -> None:
        super().__init__(left=left, right=right, **keywords)

    @property
    def _descriptors(self) -> list[Any]:
        return [descriptor if descriptor and descriptor.extras else None for descriptor in (self.left, self.right)]

    @property
    def _quantized(self) -> list[bool]:
        return [
            bool(given) or isinstance(form, Packed) for given, form in zip(self._descriptors, self._forms, strict=True)
        ]

    def _expand(self, sources: Sequence[Any]) -> tuple[MultiaryKernel, Sequence[Any]]:
        parts, forms = list(sources), list(self._forms)
        for side, (source, descriptor) in enumerate(zip(sources, self._descriptors, strict=False)):
            if isinstance(source, QuantizedArray):
                if descriptor:
                    raise ArgumentError(f"a QuantizedArray describes itself, so {SIDES[side]} must be None.")
                forms[side], (parts[side], *others) = Packed.of(source), source._storages
                parts += others
            elif descriptor and (found := in_words(source, descriptor.dtype)):
                parts[side], forms[side] = found
        self._check_count(len(sources))
        return self._variant(_forms=tuple(forms), source_count=None), parts

    def _split(self, sources: Sequence[Any]) -> tuple[list[list[Any]], list[Any]]:
        """Each operand with all that goes with it, and the addend if there is one."""
        extras = [
            (name, descriptor.extras if descriptor else ())
            for name, descriptor in zip(SIDES, self._descriptors, strict=True)
        ]
        hidden = [form.count - 1 if isinstance(form, Packed) else 0 for form in self._forms]
        names = ["A", "B", *(f"{side} {name}" for side, own in extras for name in own)]
        given = len(sources) - sum(hidden)
        if given - len(names) not in (0, 1):
            raise ArgumentError(f"expected the sources {listing(names)} and maybe 'C', but got {given}.")
        listed, appended = iter(sources[2:given]), iter(sources[given:])
        sides = [[sources[n], *islice(listed, len(extras[n][1])), *islice(appended, hidden[n])] for n in range(2)]
        return sides, list(listed)

    def _define(self, sources: Sequence[Operand]) -> Operand:
        (sides, addend), quantized = self._split(sources), self._quantized
        operands, tuned = [], []
        for name, (first, *extras), descriptor, form in zip(SIDES, sides, self._descriptors, self._forms, strict=True):
            with blaming(f"{self._name}, {name} operand"):
                if isinstance(form, Packed):
                    operands.append(form.values([first, *extras]))
                    tuned.append(operands[-1].value if len(form.shape) == 2 else None)
                    continue
                codes = first if form is None else codes_in(first, form, descriptor.dtype)
                operands.append(descriptor._dequantize(codes, extras) if descriptor else first)
                tuned.append(None if form is None else as_dequantize(descriptor, first.value, form, extras))
        floats = [operand for operand, coded in zip(operands, quantized, strict=True) if not coded]
        dtype = float_type([*(floats or operands[:1]), *addend])
        values = [as_float(operand.exact or operand.value) for operand in operands]
        if sum(quantized) == 1 and dtype.bits <= 32 and (matrix := tuned[quantized.index(True)]):
            values[quantized.index(True)], quantized = matrix, [False, False]  # A pass keeps this one packed.
        check_ranks(*values)
        return self._finish(in_panels(values[0], values[1], quantized[0], quantized[1]), addend, dtype)

    def _generalize(self, unknowns: Unknowns, shapes: Sequence[tuple[int, ...]]) -> tuple[Self, Sequence[Shape]]:
        """A quantized operand's shape is part of the plan. The axes that only a float operand has are not."""
        quantized = self._quantized
        if not any(quantized):
            return super()._generalize(unknowns, shapes)
        general: list[Shape] = list(shapes)
        if not all(quantized):
            side = quantized.index(False)
            own, form = shapes[side], self._forms[1 - side]
            rank = len(form.shape) if isinstance(form, Packed) else len(shapes[1 - side])
            free = [*range(-len(own), -rank), side - 2]
            lengths = dict(zip(free, _activations(unknowns, [own[axis] for axis in free]), strict=True))
            for number in (side, *self._split(range(len(shapes)))[1]):
                axes = enumerate(shapes[number], -len(shapes[number]))
                general[number] = tuple(lengths[a] if a in lengths and n == own[a] else n for a, n in axes)
        return self._with_factors(unknowns), general

    def _overwritable(self, count: int) -> int | None:
        return next(iter(self._split(range(count))[1]), None)

    @property
    def _precision(self) -> Precision:
        reduced = super()._precision
        return Precision.INT8 if reduced is Precision.TF32 and any(self._quantized) else reduced


def _activations(unknowns: Unknowns, lengths: list[int]) -> Sequence[Dim]:
    """Symbols for the `lengths` whose product is the rows of a product, and few rows keep their bound."""
    rows = math.prod(lengths)
    if rows > FEW_ROWS[-1]:
        return unknowns.shape(lengths)
    most = next(most for most in FEW_ROWS if rows <= most)
    return [unknowns.at_most(most, length) if length == rows > 1 else length for length in lengths]
