"""A fused group: all that one kernel or library call computes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape, Symbol
from ferrule.ir.elements import LOOKED_UP, Element, Read, Supplied, cost_of, walk
from ferrule.ir.layout import Layout
from ferrule.ir.value import Value


def index_symbols(shape: Shape, prefix: str = "$i") -> Shape:
    """An index that ranges over all of `shape`."""
    return tuple(dims.counter(f"{prefix}{axis}", extent) for axis, extent in enumerate(shape))


def slowest_first(offset: Dim, index: Shape) -> tuple[int, ...]:
    """The axes of `index`, ordered by how far a step along each moves `offset`; those that do not, first.

    If a part of `offset` is looked up, those axes are taken to move that part instead.
    """
    symbols = [dims.as_symbol(at) for at in index]
    corner = {
        s: 0 if s in symbols or s.name.startswith(LOOKED_UP) else dims.bound(s.dim) for s in dims.symbols_of(offset)
    }

    def stride(symbol: Symbol | None) -> float:
        if symbol is None:
            return math.inf
        steps = min(max(dims.bound(symbol.dim), 1), 4)  # Several, to see through a division by a stride.
        moved = dims.substitute(offset, corner | {symbol: steps}) - dims.substitute(offset, corner)
        return abs(dims.evaluate(moved, {})) / steps or math.inf

    indirect = min((stride(symbol) for symbol in corner if symbol.name.startswith(LOOKED_UP)), default=math.inf)
    strides = [indirect if step == math.inf else step for step in map(stride, symbols)]
    return tuple(sorted(range(len(index)), key=lambda axis: -strides[axis]))


@dataclass(frozen=True)
class Store:
    """Write `element` at `offset` in the memory of `tensor`; if `per_total`, once per result of the reduction."""

    tensor: Value
    layout: Layout
    index: Shape
    element: Element
    per_total: bool

    @property
    def offset(self) -> Dim:
        return self.layout.offset(self.index, self.tensor.shape)


@dataclass(eq=False)
class Group:
    """A loop nest over `shape`, whose formulas are in terms of `index_symbols(shape)`.

    Totals run over the axes in `reduced`, with the first of them in runs of `chunk` if that is given.
    Or else the group may be the epilogue of a `scheduled` value, whose `operands` say how to read each of
    its operands at their own `index_symbols`.
    """

    shape: Shape
    reduced: tuple[int, ...] = ()
    chunk: int | None = None
    scheduled: Value | None = None
    operands: tuple[Read, ...] = ()
    stores: list[Store] = field(default_factory=list)
    guard: Value | None = None
    """A status. Unless it is 0, the group does nothing."""
    crossing: tuple[int, int] | None = None
    """A kept axis and a chunk of it, over which further totals run. Only a back end's `regroup` sets this."""

    @property
    def index(self) -> Shape:
        return index_symbols(self.shape)

    @property
    def is_open(self) -> bool:
        """Whether its loops may have any length."""
        return any(map(dims.is_open, self.shape))

    @property
    def reads(self) -> list[Read]:
        """What the formulas read from memory."""
        return [part for part in walk(store.element for store in self.stores) if isinstance(part, Read)]

    @property
    def supplied(self) -> Element:
        """What stands for the scheduled value's element in the formulas of its epilogue."""
        return next(part for part in walk(store.element for store in self.stores) if isinstance(part, Supplied))

    @property
    def sources(self) -> list[Value]:
        """Every tensor that the group needs in memory."""
        tensors = [read.tensor for read in (*self.operands, *self.reads)]
        return list(dict.fromkeys([*tensors, self.guard] if self.guard else tensors))

    @property
    def cost(self) -> int:
        """About how many instructions the formulas take."""
        return cost_of(store.element for store in self.stores)

    @property
    def label(self) -> str:
        """The layers that the group serves."""
        values = [self.scheduled] if self.scheduled else []
        origins = (value.origin for value in values + [store.tensor for store in self.stores])
        return ", ".join(dict.fromkeys(filter(None, origins)))
