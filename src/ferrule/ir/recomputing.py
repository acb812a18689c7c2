"""Blocks of a forward pass that the backward pass computes again, so that their values need not be kept."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from ferrule.ir.checks import CheckRange
from ferrule.ir.layout import Keep
from ferrule.ir.leaves import Input
from ferrule.ir.value import Value, ancestry
from ferrule.ir.views import View


@dataclass(frozen=True)
class Again(Keep):
    """A copy of something that `block` reads, from which that is computed a second time.

    What follows from it does not merge with the first time's values. It is made where it is written, never sooner.
    """

    block: int


class Twins:
    """Gives for each value the one that its gradient should read: within one of `blocks`, a twin that is made when
    that block is first asked about. Gradients are written in the order in which they run, so that is just in time.

    Whatever follows from `weights`, integers and random keys alone is its own twin.
    """

    def __init__(self, blocks: Iterable[Sequence[Value]], weights: Container[Value]) -> None:
        self._blocks, self._weights = list(blocks), weights
        self._numbers = {value: number for number, block in enumerate(self._blocks) for value in block}
        self._made: dict[int, dict[Value, Value]] = {}

    def __call__(self, value: Value) -> Value:
        number = self._numbers.get(value)
        if number is None:
            return value
        if number not in self._made:
            self._made[number] = self._repeat(number)
        return self._made[number].get(value, value)

    def _repeat(self, number: int) -> dict[Value, Value]:
        # A check has passed the first time, and the updates would all wait for a second one.
        inside = dict.fromkeys(x for x in self._blocks[number] if not isinstance(x.op, CheckRange))
        read = [operand for value in inside for operand in value.operands if operand not in inside]
        sources = {_viewed(x): None for x in read}
        twins = {x: Value(Again(number), (x,), x.origin) for x in sources if self._is_activation(x)}
        for value in ancestry([*read, *inside], sources):
            operands = tuple(twins.get(operand, operand) for operand in value.operands)
            if operands != value.operands:
                twins[value] = Value(value.op, operands, value.origin)
        return twins

    def _is_activation(self, x: Value) -> bool:
        is_data = bool(x.operands) or isinstance(x.op, Input)
        return is_data and x.dtype.is_float and x.size != 1 and x not in self._weights


def _viewed(value: Value) -> Value:
    """What `value` is a view of. A copy of the view could be far larger, or hide that it is of a weight."""
    while isinstance(value.op, View):
        (value,) = value.operands
    return value
