"""The order in which values are computed, which decides what can fuse and how much memory is live."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from ferrule.core import dims
from ferrule.ir.elements import Scheduled
from ferrule.ir.layout import Place
from ferrule.ir.leaves import State
from ferrule.ir.parts import Part
from ferrule.ir.recomputing import Again
from ferrule.ir.value import Value
from ferrule.passes.definitions import Definition
from ferrule.passes.placement import Placement
from ferrule.target.program import Space

SMALL = 4096  # Elements whose memory is not worth a thought.


def wishes(definitions: Sequence[Definition], placement: Placement) -> dict[Value, list[Value]]:
    """For each new state, what must come first for it to be written in place: the status, and the old
    state's other readers. That is not always possible, in which case the new state is staged."""
    status = [value for value, home in placement.homes.items() if home.kind == Space.STATUS]
    readers: dict[int, list[Value]] = defaultdict(list)
    for definition in definitions:
        for source in definition.sources:
            if isinstance(source.op, State):
                readers[source.op.index].append(definition.value)
    return {
        value: [other for other in status + readers[home.index] if other is not value]
        for value, home in placement.homes.items()
        if home.kind == Space.STATE
    }


def order(definitions: Sequence[Definition], wished: dict[Value, list[Value]]) -> list[Definition]:
    """Keep the order in which values were written, but bring forward each that takes no more memory than
    what it reads, and each update: those follow their operands at once, while these are in cache."""
    numbers = {definition.value: number for number, definition in enumerate(definitions)}
    waiting = [{x for x in (*d.sources, *wished.get(d.value, ())) if x in numbers} for d in definitions]
    followers: dict[Value, list[int]] = defaultdict(list)
    for number, awaited in enumerate(waiting):
        for value in awaited:
            followers[value].append(number)

    def entry(number: int) -> tuple[int, int]:
        definition = definitions[number]
        if not (definition.sources or followers[definition.value]):
            return 2, number  # A result that is the same all over can join any kernel of its shape.
        return 0 if definition.value in wished or _is_light(definition) else 1, number

    ready = sorted(entry(number) for number, awaited in enumerate(waiting) if not awaited)
    done: dict[int, Definition] = {}
    oldest = (number for number in range(len(definitions)) if number not in done)
    while len(done) < len(definitions):
        # With nothing ready, wishes form a cycle. The oldest value left has all its operands, at least.
        number = heapq.heappop(ready)[1] if ready else next(oldest)
        done[number] = definition = definitions[number]
        for follower in followers[definition.value]:
            waiting[follower].remove(definition.value)
            if not waiting[follower] and follower not in done:
                heapq.heappush(ready, entry(follower))
    return list(done.values())


def _is_light(definition: Definition) -> bool:
    if isinstance(definition.value.op, Scheduled | Place | Again):
        return isinstance(definition.value.op, Part)
    computed = (dims.bound(source.size) for source in definition.sources if source.operands)
    return dims.bound(definition.value.size) <= max([SMALL, *computed])
