"""A user's kernel as plain data. It is all that the compiler sees of one, and so is the key to its compiled code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from textwrap import indent
from typing import Any

from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType

LANES = 32
"""On every device, so that shuffles and the order of sums are the same on all."""
FARTHEST = 2**50
"""No tensor is longer, and indices up to here are exact in the floats that `dims` keeps ranges in."""
UNKNOWN_TRIPS = 16  # A guess at a loop whose length depends on data.


@dataclass(frozen=True)
class Step:
    """Instruction `number`, whose `operands` are the numbers of earlier ones. A loop or a branch has a `body`."""

    number: int
    op: str
    operands: tuple[int, ...]
    dtype: DataType
    per_lane: bool
    detail: Any = None
    body: tuple[Step, ...] = ()

    def __repr__(self) -> str:
        line = f"{self.number} = {self.op} {self.operands} {self.detail!r} : {self.dtype}{'[]' * self.per_lane}"
        return "\n".join([line, *(indent(repr(step), "  ") for step in self.body)])


@dataclass(frozen=True)
class Access:
    """The detail of a load from source number `array`, or of a store to that result, which is seen as `shape`.

    A store that `covers` its result is known to write every element.
    """

    array: int
    shape: Shape
    covers: bool = False


@dataclass(frozen=True)
class Trips:
    """The detail of a loop: how often it runs, if sizes alone decide that, and whether it is written out."""

    count: Dim | None
    unroll: bool


@dataclass(frozen=True)
class Script:
    """`steps` run once for each place in a grid of `tasks`.

    As far as sizes and counters decide them, no index and no count of steps is larger than one of the `reaches`.
    """

    tasks: Shape
    steps: tuple[Step, ...]
    reaches: Shape

    def stores(self, result: int) -> list[Access]:
        return [step.detail for step in _walk(self.steps) if step.op == "store" and step.detail.array == result]

    def covers(self, result: int) -> bool:
        """Whether every element of a result is known to be written."""
        return any(store.covers for store in self.stores(result))

    @property
    def task_work(self) -> Dim:
        """About how many arithmetic operations a task takes."""
        return _work(self.steps)

    def __repr__(self) -> str:
        return "\n    ".join(["{", f"tasks {self.tasks}", *"\n".join(map(repr, self.steps)).splitlines(), "}"])


def _walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from _walk(step.body)


def _work(steps: Sequence[Step]) -> Dim:
    total: Dim = 0
    for step in steps:
        trips = step.detail.count if step.op == "loop" else 1
        total += (LANES if step.per_lane else 1) + _work(step.body) * (UNKNOWN_TRIPS if trips is None else trips)
    return total
