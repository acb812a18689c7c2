"""A compiled program: a list of launches over memory whose every byte is planned."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import Any, NamedTuple

import numpy as np

from ferrule.core import dims
from ferrule.core.cached import cached_property
from ferrule.core.dims import Dim
from ferrule.core.dtypes import HostArray
from ferrule.ir.layout import Layout

ALIGNMENT = 256
SPLITS = "$splits"
STATUS_BYTES = 2 * ALIGNMENT
FAILED_VALUE = ALIGNMENT // 8
"""Where among the words of the status the value lies that failed a check. The check's number is the first."""


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Space(StrEnum):
    """A kind of memory. There is one allocation for each input, output and state, and one of each other."""

    INPUT = auto()
    OUTPUT = auto()
    STATE = auto()
    ARENA = auto()
    """Intermediate values. Nothing in it outlives a run, so plans share it."""
    OPEN = auto()
    """An intermediate value whose size has no bound. Each is an allocation, of the size that a call needs."""
    PREPARED = auto()
    """What the `prepare` launches derive from state that the program does not change."""
    CONSTANT = auto()
    STATUS = auto()
    """Two int64 values, `ALIGNMENT` bytes apart: the check that failed, or 0, and the value that failed it."""
    TRACK = auto()
    """No allocation: within a `Repeat`, whichever buffer its track of that number gives for the step."""


class Slot(NamedTuple):
    """One allocation."""

    space: Space
    number: int = 0


@dataclass(frozen=True)
class Buffer:
    slot: Slot
    offset: int
    nbytes: int

    def part(self, offset: int, nbytes: int) -> Buffer:
        return Buffer(self.slot, self.offset + offset, nbytes)

    def overlaps(self, other: Buffer) -> bool:
        ends = self.offset + self.nbytes, other.offset + other.nbytes
        return self.slot == other.slot and max(self.offset, other.offset) < min(ends)


@dataclass(frozen=True)
class Launch:
    """`tasks` independent calls of a kernel; or, with `settings`, one call of a back end's library routine.

    Its arguments are `buffers`, of which it changes the last `written`, and then `sizes`.
    """

    routine: str
    label: str
    buffers: tuple[Buffer, ...]
    written: int
    sizes: tuple[Dim, ...]
    tasks: Dim
    work: Dim
    """About how many scalar operations it does."""
    scratch_bytes: int = 0
    settings: Mapping[str, Any] | None = None
    starts_early: bool = False
    """Whether the kernel itself waits for the launches that it depends on, and so may start before they end."""
    lanes: int = 0
    """Those of a task, on a device where kernels differ in that."""
    splits: int = 1
    """The most pieces that a task is cut into when threads outnumber tasks. The size `SPLITS` tells the kernel."""
    layer: str = ""
    """The first of the layers that it serves."""
    kind: str = ""
    """Its schedule and the shape of its loops, for a reader."""

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.buffers[len(self.buffers) - self.written :]


@dataclass(frozen=True)
class Track:
    """A buffer for each step: those of `cycle` in turn, `stride` bytes further for each position in the sequence.

    The `first` and `last` steps may have their own.
    If it `lags`, a step has the position of the one before.
    """

    cycle: tuple[Buffer, ...]
    stride: Dim = 0
    first: Buffer | None = None
    last: Buffer | None = None
    lags: bool = False

    @property
    def bases(self) -> list[Buffer]:
        return [*self.cycle, *filter(None, (self.first, self.last))]

    def places(self, positions: HostArray, sizes: Mapping[str, int], number: Callable[[Slot], int]) -> HostArray:
        """A row for each step: the `number` of its buffer's slot, and the offset."""
        places = np.resize([(number(base.slot), base.offset) for base in self.cycle], (len(positions), 2))
        places[:, 1] += np.roll(positions, int(self.lags)) * dims.evaluate(self.stride, sizes)
        for end, base in ((places[:1], self.first), (places[-1:], self.last)):
            if base:
                end[:] = number(base.slot), base.offset
        return places

    def buffers(self, positions: HostArray, sizes: Mapping[str, int]) -> list[Buffer]:
        slots = [base.slot for base in self.bases]
        places = self.places(positions, sizes, slots.index).tolist()
        return [Buffer(slots[number], offset, self.cycle[0].nbytes) for number, offset in places]


@dataclass(frozen=True)
class Repeat:
    """Runs `body` for each of `count` positions; with `reverse`, from the last."""

    body: tuple[Launch, ...]
    tracks: tuple[Track, ...]
    count: Dim
    reverse: bool

    def positions(self, sizes: Mapping[str, int]) -> HostArray:
        return np.arange(dims.evaluate(self.count, sizes))[:: -1 if self.reverse else 1]

    def unrolled(self, sizes: Mapping[str, int]) -> Iterator[Launch]:
        positions = self.positions(sizes)
        for here in zip(*(track.buffers(positions, sizes) for track in self.tracks), strict=True):
            for launch in self.body:
                buffers = (here[x.slot.number] if x.slot.space is Space.TRACK else x for x in launch.buffers)
                yield replace(launch, buffers=tuple(buffers))


def unroll(work: Iterable[Launch | Repeat], sizes: Mapping[str, int]) -> list[Launch]:
    """The launches of `work` at `sizes`, one after another."""
    return [launch for item in work for launch in (item.unrolled(sizes) if isinstance(item, Repeat) else [item])]


def launches_of(work: Iterable[Launch | Repeat]) -> list[Launch]:
    """The launches of `work`, those that repeat only once."""
    return [launch for item in work for launch in (item.body if isinstance(item, Repeat) else [item])]


def buffers_of(work: Iterable[Launch | Repeat]) -> Iterator[Buffer]:
    """Buffers that between them name every allocation which `work` touches."""
    for item in work:
        for launch in launches_of([item]):
            yield from (buffer for buffer in launch.buffers if buffer.slot.space is not Space.TRACK)
        for track in item.tracks if isinstance(item, Repeat) else ():
            yield from track.bases


@dataclass(frozen=True)
class Program:
    """`prepare` runs when state that it reads has changed, and `step` on every call.

    If its function has a pause, `rest` is the second half, which runs over the same memory.
    """

    prepare: tuple[Launch | Repeat, ...]
    step: tuple[Launch | Repeat, ...]
    state_layouts: tuple[Layout, ...]
    input_bytes: tuple[int, ...]
    output_bytes: tuple[int, ...]
    arena_bytes: int
    open_bytes: tuple[Dim, ...]
    prepared_bytes: int
    constants: bytes = field(repr=False)
    code: tuple[bytes, ...] = field(repr=False)
    flushes: bool = False
    """Whether subnormal numbers may count as zero."""
    rest: Program | None = None

    @cached_property
    def launches(self) -> list[Launch]:
        return launches_of(self.prepare + self.step)

    @cached_property
    def slots(self) -> list[Slot]:
        """The allocations that it touches."""
        return list(dict.fromkeys(buffer.slot for buffer in buffers_of(self.prepare + self.step)))
