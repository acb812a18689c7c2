"""Loops over the axes of a group: describing, merging and tracing them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ferrule.codegen.frame import Spot
from ferrule.core import dims
from ferrule.core.dims import Dim, Symbol
from ferrule.lang.indexing import Guards, Indexer


@dataclass(frozen=True)
class Axis:
    """A loop that moves `symbol` on by `step`, `count` times or until it reaches `limit`."""

    symbol: Symbol
    limit: Dim
    count: Dim
    step: Dim = 1
    in_lanes: bool = False

    @property
    def is_block(self) -> bool:
        """Whether this loop stays within one block of an earlier split. Splitting it again would overrun that."""
        return self.count != dims.ceildiv(self.limit, self.step)

    def split(self, block: Dim) -> tuple["Axis", "Axis"]:
        """A loop over blocks of `block` steps, and a loop within one block."""
        return Axis(self.symbol, self.limit, dims.ceildiv(self.count, block), self.step * block), replace(
            self, count=block
        )


def merge_axes(axes: Sequence[Axis], used: Sequence[Dim]) -> list[Axis]:
    """Join neighbours that every one of `used` runs through as if they were one axis.

    The inner symbol then runs through both, and the outer one stays 0.
    """
    merged: list[Axis] = []
    for inner in axes:
        if merged and all(_continues(dim, merged[-1], inner) for dim in used):
            length = merged.pop().count * inner.count
            inner = Axis(inner.symbol, length, length)
        merged.append(inner)
    return merged


def _continues(dim: Dim, outer: Axis, inner: Axis) -> bool:
    rate = dims.coefficient(dim, inner.symbol)
    return rate is not None and dims.coefficient(dim, outer.symbol) == rate * inner.count


def steps_of(axis: Axis, spot: Spot) -> Dim:
    """How often the loop of `axis` runs when it starts from `spot`."""
    return dims.minimum(axis.count, dims.ceildiv(axis.limit - spot.place[axis.symbol], axis.step))


def visit(
    indexer: Indexer, axes: Sequence[Axis], width: int, spots: Sequence[Spot], body: Callable[[Sequence[Spot]], None]
) -> None:
    """Loop over `axes` from each of `spots` at once. `body` gets all those spots for each vector in turn."""
    if not axes:
        body(spots)
        return
    axis, *inner = axes
    steps = steps_of(axis, spots[0])
    if axis.in_lanes:

        def vectors(run: Sequence[tuple[Dim, Guards]]) -> None:
            body([spot.moved(axis.symbol, position * axis.step, guards) for position, guards in run for spot in spots])

        indexer.sweep(steps, width, vectors)
    elif axis.count == 1:
        visit(indexer, inner, width, spots, body)
    else:
        with indexer.loop(steps, certain=dims.at_most(1, axis.limit)) as position:
            visit(indexer, inner, width, [spot.moved(axis.symbol, position * axis.step) for spot in spots], body)
