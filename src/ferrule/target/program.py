"""A compiled program: a list of launches over memory whose every byte is planned."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum, auto
from typing import Any, NamedTuple

from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.ir.layout import Layout

ALIGNMENT = 256
STATUS_BYTES = 2 * ALIGNMENT


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Space(StrEnum):
    """A kind of memory. There is one allocation for each input, output and state, and one of each other."""

    INPUT = auto()
    OUTPUT = auto()
    STATE = auto()
    ARENA = auto()
    """Intermediate values. Nothing in it outlives a run, so plans share it."""
    PREPARED = auto()
    """What the `prepare` launches derive from state that the program does not change."""
    CONSTANT = auto()
    STATUS = auto()
    """Two int64 values, `ALIGNMENT` bytes apart: the check that failed, or 0, and the value that failed it."""


class Slot(NamedTuple):
    """One allocation."""

    space: Space
    number: int = 0


@dataclass(frozen=True)
class Buffer:
    slot: Slot
    offset: int
    nbytes: int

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
    work: int
    """About how many scalar operations it does, at most."""
    scratch_bytes: int = 0
    settings: Mapping[str, Any] | None = None

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.buffers[len(self.buffers) - self.written :]


@dataclass(frozen=True)
class Program:
    """`prepare` runs when state that it reads has changed, and `step` on every call."""

    prepare: tuple[Launch, ...]
    step: tuple[Launch, ...]
    state_layouts: tuple[Layout, ...]
    arena_bytes: int
    prepared_bytes: int
    constants: bytes = field(repr=False)
    code: tuple[bytes, ...] = field(repr=False)

    @property
    def launches(self) -> tuple[Launch, ...]:
        return self.prepare + self.step

    def to_parts(self) -> list[bytes]:
        """JSON, followed by the binary fields."""

        def describe(launch: Launch) -> dict[str, Any]:
            buffers = [[*buffer.slot, buffer.offset, buffer.nbytes] for buffer in launch.buffers]
            sizes = [dims.to_json(size) for size in launch.sizes]
            return vars(launch) | {"buffers": buffers, "sizes": sizes, "tasks": dims.to_json(launch.tasks)}

        description = [
            [describe(launch) for launch in self.prepare],
            [describe(launch) for launch in self.step],
            [asdict(layout) for layout in self.state_layouts],
            self.arena_bytes,
            self.prepared_bytes,
        ]
        return [json.dumps(description).encode(), self.constants, *self.code]

    @staticmethod
    def from_parts(parts: list[bytes]) -> Program:
        def restore(launches: list[dict[str, Any]]) -> Iterator[Launch]:
            for data in launches:
                buffers = tuple(Buffer(Slot(Space(s), n), at, size) for s, n, at, size in data["buffers"])
                sizes, tasks = tuple(map(dims.from_json, data["sizes"])), dims.from_json(data["tasks"])
                yield replace(Launch(**data), buffers=buffers, sizes=sizes, tasks=tasks)

        prepare, step, layouts, arena_bytes, prepared_bytes = json.loads(parts[0])
        state_layouts = tuple(Layout(tuple(layout["order"]), layout["tile"]) for layout in layouts)
        launches = tuple(restore(prepare)), tuple(restore(step))
        return Program(*launches, state_layouts, arena_bytes, prepared_bytes, parts[1], tuple(parts[2:]))
