"""Fitting sums over ranks into a program. Each works in place, on one block of the arena.

Ranks whose batches differ have different programs. So nothing that they must agree on is left to the other passes:
the operands lie in the block in row-major order, one after another, and the sums keep their written order.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from typing import NamedTuple

from ferrule.ir.collectives import AllReduce
from ferrule.ir.elements import Scheduled
from ferrule.ir.function import Function
from ferrule.ir.groups import Group
from ferrule.ir.layout import Keep, Place, Transient
from ferrule.ir.leaves import Input
from ferrule.ir.parts import Bundle, Part
from ferrule.ir.value import Value, originating
from ferrule.ir.views import Identity, Reshape, Transpose
from ferrule.passes.definitions import Definition
from ferrule.target.program import aligned


@dataclass(frozen=True)
class Outgoing(Transient, Keep):
    """A copy of the operand that is made in each run, for a sum to overwrite."""


class Seat(NamedTuple):
    """Where a value lies in the block of the sum that `group` makes. The whole block takes `nbytes`."""

    group: Group
    offset: int
    nbytes: int


def isolate_sums(function: Function) -> Function:
    """Give each sum operands that nothing else reads, and keep its results out of the function's own."""
    if not any(isinstance(value.op, AllReduce) for value in function.values):
        return function
    readers = Counter(operand for value in function.values for operand in value.operands)
    readers.update([*function.status, *function.outputs, *function.updates.values()])
    varying: set[Value] = set()
    new: dict[Value, Value] = {}
    uses = count()

    def placed(x: Value) -> Value:
        # Any other value is better copied: its formula is then simply written into the copy's.
        chain = _rearranged(x)
        is_spare = all(readers[link] == 1 for link in chain) and chain[-1] in varying
        direct = is_spare and isinstance(chain[-1].op, Scheduled) and not _is_sum(chain[-1])
        with originating(x.origin):
            return Place()(new[x] if direct else Outgoing(next(uses))(new[x]))

    for value in function.values:
        if isinstance(value.op, Input | Bundle) or not varying.isdisjoint(value.operands):
            varying.add(value)
        operands = map(placed if isinstance(value.op, AllReduce) else new.__getitem__, value.operands)
        new[value] = Value(value.op, tuple(operands), value.origin)
    return function.with_results(lambda x: Keep()(new[x]) if _is_sum(_rearranged(x)[-1]) else new[x])


def _rearranged(x: Value) -> list[Value]:
    """`x`, and in turn each value whose elements it holds in another arrangement."""
    chain = [x]
    while isinstance(chain[-1].op, Identity | Reshape | Transpose) and not isinstance(chain[-1].op, Place):
        chain += chain[-1].operands
    return chain


def _is_sum(x: Value) -> bool:
    return isinstance(x.op, Part) and isinstance(x.operands[0].op, AllReduce)


def order_sums(definitions: Sequence[Definition], wished: dict[Value, list[Value]]) -> dict[Value, list[Value]]:
    """`wished`, and that each sum starts as soon as it can after the one before it. The readers of those that
    overlap come after the last, so that no other work is fused with them and has to wait too."""
    sums = [definition for definition in definitions if isinstance(definition.value.op, AllReduce)]
    wished = dict(wished)
    for number, definition in enumerate(sums):
        wished |= {source: wished.get(source, []) for source in definition.sources}
        wished[definition.value] = [earlier.value for earlier in sums[:number][-1:]]
    overlapping = [x.value for x in sums if isinstance(x.value.op, AllReduce) and x.value.op.overlaps]
    for definition in definitions if overlapping else ():
        if any(_is_sum(source) and source.operands[0] in overlapping for source in definition.sources):
            wished[definition.value] = [*wished.get(definition.value, []), overlapping[-1]]
    return wished


def seats_of(groups: Iterable[Group]) -> dict[Value, Seat]:
    """The place of each sum's operands. A result takes that of its operand."""
    seats: dict[Value, Seat] = {}
    for group in groups:
        if group.scheduled and isinstance(group.scheduled.op, AllReduce):
            terms = [read.tensor for read in group.operands]
            *offsets, nbytes = accumulate((aligned(term.type.nbytes) for term in terms), initial=0)
            seats |= {term: Seat(group, offset, nbytes) for term, offset in zip(terms, offsets, strict=True)}
            results = (store.tensor for store in group.stores)
            seats |= {x: seats[terms[x.op.index]] for x in results if isinstance(x.op, Part)}
    return seats
