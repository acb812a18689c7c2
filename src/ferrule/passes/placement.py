"""Layouts that are asked for: by back ends for their schedules, and by the caller for results."""

from dataclasses import dataclass, field, replace

from ferrule.core import dims
from ferrule.core.dims import Shape
from ferrule.ir.elements import Inline, Scheduled
from ferrule.ir.function import Function
from ferrule.ir.groups import index_symbols
from ferrule.ir.layout import Layout, Place, Result
from ferrule.ir.leaves import Constant, Input, State
from ferrule.ir.products import codes_behind
from ferrule.ir.value import Value
from ferrule.ir.views import Identity, Reshape, View, index_in
from ferrule.passes.pausing import late_values
from ferrule.target.program import Space


@dataclass
class Placement:
    """The values that are in memory, with their layouts, and which of them are the function's results."""

    layouts: dict[Value, Layout] = field(default_factory=dict)
    homes: dict[Value, Result] = field(default_factory=dict)
    state_layouts: tuple[Layout, ...] = ()
    late: set[Value] = field(default_factory=set)
    """What is computed after the function's pause."""


def mark_results(function: Function) -> Function:
    """Wrap each result in a value of its own, which can become a copy if the result needs one."""

    def mark(space: Space, index: int, value: Value) -> Value:
        return value if isinstance(value.op, Result) else Value(Result(space, index), (value,), value.origin)

    return replace(
        function,
        status=tuple(mark(Space.STATUS, *pair) for pair in enumerate(function.status)),
        outputs=tuple(mark(Space.OUTPUT, *pair) for pair in enumerate(function.outputs)),
        updates={index: mark(Space.STATE, index, value) for index, value in function.updates.items()},
    )


def place(function: Function) -> Placement:
    """Meet each request, in order, by giving the layout to the value behind it, or else by a copy.

    So a weight is stored just as its first product reads it, and a kernel writes just what the next needs.
    """
    placement = Placement(late=late_values(function))
    layouts = placement.layouts
    for value in function.values:
        match value.op:
            case Input() | Scheduled(takes_epilogue=False):
                layouts[value] = Layout.row_major(value.ndim)
            case State(index) if index in function.layouts:
                layouts[value] = function.layouts[index]
            case Place(tile):
                _request(value, Layout(tuple(range(value.ndim)), tile), placement)

    states = {value.op.index: value for value in function.values if isinstance(value.op, State)}
    chosen = {index: layouts[value] for index, value in states.items() if value in layouts} | dict(function.layouts)
    placement.state_layouts = tuple(
        chosen.get(index) or chosen.get(function.companions.get(index, index)) or Layout.row_major(len(state.shape))
        for index, state in enumerate(function.states)
    )
    for value in function.values:
        match value.op:
            case State(index):
                layouts[value] = placement.state_layouts[index]
            case Constant():
                layouts.setdefault(value, Layout.row_major(value.ndim))
            case Result(kind, index, asked):
                layout = placement.state_layouts[index] if kind == Space.STATE else Layout.row_major(value.ndim)
                placement.homes[_request(value, asked or layout, placement)] = value.op
    return placement


def _request(value: Value, layout: Layout, placement: Placement) -> Value:
    """Put the elements of `value` in memory as `layout` says, and return the value that holds them."""
    base = value
    while isinstance(base.op, View) and base not in placement.layouts and base.operands[0].size == base.size:
        (base,) = base.operands
    index, at = _traced(value, base)
    candidate = placement.layouts.get(base) or _pulled_back(value, base, layout)
    # At every size, not just the largest: an input or an output has no room to fill up a last panel.
    fits = candidate.size(base.shape) == layout.size(value.shape)
    fits &= candidate.nbytes(base.type) == layout.nbytes(value.type)
    if isinstance(base.op, Scheduled) and base not in placement.layouts:
        fits &= candidate.order[-1:] == (base.ndim - 1,)  # Fusion decides whether its epilogue transposes.
    if (
        _may_hold(base, value, placement)
        and fits
        and candidate.offset(at, base.shape) == layout.offset(index, value.shape)
    ):
        placement.layouts[base] = candidate
        if isinstance(value.op, Place) and (state := _converted_state(base)):
            placement.layouts.setdefault(state, candidate)
        return base
    placement.layouts[value] = layout
    return value


def _converted_state(value: Value) -> Value | None:
    """The state of which `value` is a converted copy, axis for axis. A weight is best laid out as its rounded copy
    is, because that is how its gradient comes out."""
    value = codes_behind(value) or value
    while isinstance(value.op, Inline) and value.op.cost and [x.ndim for x in value.operands] == [value.ndim]:
        (value,) = value.operands
    return value if isinstance(value.op, State) else None


def _traced(value: Value, base: Value) -> tuple[Shape, Shape]:
    """An index that ranges over `value`, and where that element lies in `base`, of which `value` is a view."""
    index = index_symbols(value.shape)
    return index, index_in(base, value, index)


def _pulled_back(value: Value, base: Value, layout: Layout) -> Layout:
    """The layout for `base` that may put the elements of its view `value` where `layout` wants them."""
    # Row-major order survives a reshape, such as the one that joins the heads of attention.
    while value is not base and isinstance(value.op, Identity | Reshape) and layout == Layout.row_major(value.ndim):
        (value,) = value.operands
        layout = Layout.row_major(value.ndim)
    index, at = _traced(value, base)
    ranks = {index[axis]: rank for rank, axis in enumerate(layout.order) if dims.as_symbol(index[axis])}
    if not at or not all(coordinate == 0 or coordinate in ranks for coordinate in at):
        return Layout.row_major(len(at))
    return Layout(tuple(sorted(range(len(at)), key=lambda axis: ranks.get(at[axis], -1))), layout.tile)


def _may_hold(base: Value, request: Value, placement: Placement) -> bool:
    if isinstance(base.op, Inline) and not base.operands:
        return False  # A number is better written into each kernel than read from memory.
    if not isinstance(request.op, Result):
        return True
    if placement.late and request.op.kind != Space.STATUS and base not in placement.late:
        return False  # Neither half can use the other's results.
    is_library = isinstance(base.op, Scheduled) and not (base.op.takes_epilogue or base.op.overwrites_operand)
    return bool(base.operands) and base not in placement.homes and not (is_library and request.op.kind == Space.STATE)
