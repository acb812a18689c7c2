"""Reverse-mode differentiation. Gradients are ordinary values, so they can be differentiated again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.core.errors import CompilerError
from ferrule.ir.parts import OneOfSeveral
from ferrule.ir.value import Value, ancestry, originating
from ferrule.ir.views import full


@dataclass(frozen=True)
class OlderThan:
    """The values that were made before number `serial`, and so cannot depend on it."""

    serial: int

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Value) and value.serial < self.serial


def backpropagate(
    seeds: Mapping[Value, Value], sources: Sequence[Value], twin: Callable[[Value], Value] = lambda value: value
) -> list[Value | None]:
    """The gradient of each of `sources`, given that of each result in `seeds`; None where none flows.

    In place of a value and its operands, its gradient reads its `twin`, which is equal to it, and that one's.
    """
    order = ancestry(seeds, OlderThan(min((source.serial for source in sources), default=0)))
    affected = set(sources)
    for value in order:
        if value.dtype.is_float and not affected.isdisjoint(value.operands):
            affected.add(value)

    gradients: dict[Value, Any] = dict(seeds)
    for value in reversed(order):
        if value not in gradients or affected.isdisjoint(value.operands):
            continue
        if isinstance(value.op, OneOfSeveral):
            of_results = gradients.setdefault(value.operands[0], {})
            earlier = of_results.get(value.op.index)
            of_results[value.op.index] = gradients[value] + earlier if earlier else gradients[value]
            continue
        with originating(value.origin):
            y = twin(value)
            parts = value.op.gradient(gradients[value], y, *y.operands)
            for operand, part in zip(value.operands, parts, strict=True):
                if part is None or operand not in affected:
                    continue
                if part.type != operand.type:
                    raise CompilerError(f"{value.op} gave a gradient of {part.type} for {operand.type}")
                gradients[operand] = gradients[operand] + part if operand in gradients else part
    return [gradients.get(source) for source in sources]


def gradients_of_sum(y: Value, sources: Sequence[Value]) -> list[Value | None]:
    """The gradient of the sum of `y` with respect to each of `sources`."""
    return backpropagate({y: full(y.shape, 1, y.dtype)}, sources)


def or_zeros(gradient: Value | None, source: Value) -> Value:
    return full(source.shape, 0, source.dtype) if gradient is None else gradient
