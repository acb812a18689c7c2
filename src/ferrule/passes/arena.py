"""The memory planner: a pure function from lifetimes to offsets."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ferrule.target.program import aligned

MOST_BY_SIZE = 1000  # Lifetimes. That plan takes time that is quadratic in them.


class Lifetime(NamedTuple):
    """`nbytes` that launch number `first` writes, and that no launch after `last` reads."""

    nbytes: int
    first: int
    last: int


def plan_arena(lifetimes: Sequence[Lifetime], *, reuse: bool) -> tuple[list[int], int]:
    """An offset for each lifetime, and the size of the arena: the smaller of two plans."""
    plans = [_in_order(lifetimes, reuse)]
    if reuse and len(lifetimes) <= MOST_BY_SIZE:
        plans.append(_by_size(lifetimes))
    return min(plans, key=lambda plan: plan[1])


def _by_size(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """From the largest, each takes the lowest place that is free throughout. So no small one splits a large gap."""
    offsets = [0] * len(lifetimes)
    taken: list[tuple[int, int, int, int]] = []  # Start, end, first and last, in order.
    for number, (nbytes, first, last) in sorted(enumerate(lifetimes), key=lambda pair: -pair[1].nbytes):
        offset = 0
        for start, end, since, until in taken:
            if since <= last and first <= until:
                if start - offset >= nbytes:
                    break
                offset = max(offset, end)
        offsets[number] = offset
        bisect.insort(taken, (offset, offset + aligned(nbytes), first, last))
    return offsets, max((end for _, end, _, _ in taken), default=0)


def _in_order(lifetimes: Sequence[Lifetime], reuse: bool) -> tuple[list[int], int]:
    """As each starts, it takes the smallest gap that it fits."""
    starting: dict[int, list[int]] = defaultdict(list)
    ending: dict[int, list[int]] = defaultdict(list)
    for number, lifetime in sorted(enumerate(lifetimes), key=lambda pair: -pair[1].nbytes):
        starting[lifetime.first].append(number)
        ending[lifetime.last].append(number)

    offsets = [0] * len(lifetimes)
    heap = _Heap()
    for launch in sorted({*starting, *ending}):
        for number in starting[launch]:
            offsets[number] = heap.take(aligned(lifetimes[number].nbytes))
        for number in ending[launch] if reuse else ():
            heap.release(offsets[number], aligned(lifetimes[number].nbytes))
    return offsets, heap.size


class _Heap:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # Start and end, in order; no two touch.

    def take(self, nbytes: int) -> int:
        fitting = [gap for gap in self._gaps if gap[1] - gap[0] >= nbytes]
        topmost = [gap for gap in self._gaps[-1:] if gap[1] == self.size]
        start = end = self.size
        if fitting or topmost:
            start, end = min(fitting or topmost, key=lambda gap: gap[1] - gap[0])
            self._gaps.remove((start, end))
        self.size = max(self.size, start + nbytes)
        self.release(start + nbytes, end - start - nbytes)
        return start

    def release(self, start: int, nbytes: int) -> None:
        if nbytes <= 0:
            return
        end = start + nbytes
        place = bisect.bisect(self._gaps, (start, end))
        if place < len(self._gaps) and self._gaps[place][0] == end:
            end = self._gaps.pop(place)[1]
        if place and self._gaps[place - 1][1] == start:
            place -= 1
            start = self._gaps.pop(place)[0]
        self._gaps.insert(place, (start, end))
