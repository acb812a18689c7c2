"""The memory planner: a pure function from lifetimes to offsets."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ferrule.target.program import aligned


class Lifetime(NamedTuple):
    """`nbytes` that launch number `first` writes, and that no launch after `last` reads."""

    nbytes: int
    first: int
    last: int


def plan_arena(lifetimes: Sequence[Lifetime], *, reuse: bool) -> tuple[list[int], int]:
    """An offset for each lifetime, and the size of the arena. Each takes the smallest gap that it fits."""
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
