"""The schedule of a group without a written one: element-wise work and reductions, on any device.

One task owns all the terms of a total, so the number of threads cannot change the order of a sum.
"""

import math
from collections.abc import Mapping, Sequence
from functools import reduce

from ferrule.codegen.axes import Axis, visit
from ferrule.codegen.frame import Frame, Spot
from ferrule.codegen.nest import Nest, choose_nest
from ferrule.codegen.turning import trace_tile
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.ir.elements import Element, Total, cost_of
from ferrule.ir.groups import Store
from ferrule.ir.stages import levels, stages
from ferrule.lang.kernel import Pointer, Value, Variable
from ferrule.lang.math import across_lanes

SIMPLE_COST = 8  # Instructions per element of the kernel that `Grid.task_elements` has in mind.
OPEN_TASK = 1024  # Elements that make up for the long divisions by which a task finds its place among open sizes.


def trace_loops(frame: Frame) -> tuple[Dim, Dim]:
    """Trace the kernel of the frame's group. Returns its number of tasks, and its work."""
    group = frame.group
    nest = choose_nest(group, frame.grid)
    across, within = _share_out(nest, frame)
    spot = Spot(dict.fromkeys(filter(None, map(dims.as_symbol, group.index)), 0))
    for axis, position in zip(across, frame.indexer.task([axis.count for axis in across]), strict=True):
        spot = spot.moved(axis.symbol, position * axis.step)

    def body(spots: Sequence[Spot]) -> None:
        if nest.turned:
            trace_tile(frame, spots[0], within[-2], within[-1], nest.turned, nest.width)
        elif any(store.per_total for store in group.stores) or nest.reduced:
            _reduce(frame, nest, spots)
        else:
            frame.store(group.stores, spots)

    with frame.guarded():
        visit(frame.indexer, within[:-2] if nest.turned else within, nest.width, [spot], body)
    return dims.product(axis.count for axis in across), dims.product(group.shape) * (group.cost + SIMPLE_COST)


def _share_out(nest: Nest, frame: Frame) -> tuple[list[Axis], list[Axis]]:
    """Divide the kept axes into those across tasks and those within one, the innermost staying within."""
    terms = max(dims.bound(dims.product(axis.count for axis in nest.reduced)), 1)
    elements = max(frame.grid.task_elements, OPEN_TASK * frame.group.is_open)
    room = elements * SIMPLE_COST // (terms * max(frame.group.cost // 2, SIMPLE_COST))
    across: list[Axis] = []
    within: list[Axis] = []
    rows: Dim = 0  # How many of an axis fill a task, if the one inside it may have any length.
    for axis in reversed(nest.kept):
        unit = frame.grid.lanes * nest.width if axis.in_lanes else 1
        length = max(dims.bound(axis.count), 1)
        blocks = math.ceil(length / max(room, unit))
        block = math.ceil(length / blocks / unit) * unit
        short = dims.maximum(room // axis.count, 1) if dims.is_open(axis.count) and room > 2 * unit else 0
        if block < length and not axis.is_block:
            outer, axis = axis.split(rows or block)
            across.insert(0, outer)
        within.insert(0, axis)
        room, rows = room // length, short
    return across, within


def _reduce(frame: Frame, nest: Nest, spots: Sequence[Spot]) -> None:
    """Pass over the reduced axes once for each level of totals that need earlier ones, as softmax's do."""
    stores = frame.group.stores
    level = levels(stores)
    remembered: dict[Element, Pointer] = {}
    for stage, (totals, due) in enumerate(stages(stores)):
        if totals or due:
            later = {
                part
                for element in level
                if level[element] > stage and not isinstance(element, Total)
                for part in element.parts
            }
            fresh = _worth_remembering(frame, nest, [total.term for total in totals if total.term in later])
            spots = _one_pass(frame, nest, spots, totals, due, remembered, fresh)
            remembered = remembered | fresh
    frame.store([store for store in stores if store.per_total], spots)


def _worth_remembering(frame: Frame, nest: Nest, terms: Sequence[Element]) -> dict[Element, Pointer]:
    """Scratch for those `terms` that a later pass would be slower to compute again than to read."""
    axis, lanes = nest.reduced[0] if len(nest.reduced) == 1 else None, frame.grid.lanes
    if axis is None or not axis.in_lanes or axis.is_block or dims.bound(axis.count) > frame.grid.task_elements:
        return {}
    room = math.ceil(dims.bound(axis.count) / lanes) * lanes
    costly = (term for term in terms if term.dtype.is_float and cost_of([term]) > 2 * SIMPLE_COST)
    return {term: frame.kernel.scratch(term.dtype, room) for term in costly}


def _one_pass(
    frame: Frame,
    nest: Nest,
    spots: Sequence[Spot],
    totals: list[Total],
    stores: list[Store],
    remembered: Mapping[Element, Pointer],
    fresh: Mapping[Element, Pointer],
) -> list[Spot]:
    """Write `stores` and sum up `totals`. Returns `spots`, knowing the totals.

    Terms in `remembered` are read from their scratch, and those in `fresh` are written to theirs.
    """
    k, indexer = frame.kernel, frame.indexer
    terms_in_lanes = any(axis.in_lanes for axis in nest.reduced)
    vector = terms_in_lanes or any(axis.in_lanes for axis in nest.kept)
    # With terms in lanes, each vector of a run has its own accumulator, so that their additions overlap.
    accumulators = [
        [Variable(k.constant(total.identity, total.dtype, vector=vector)) for total in totals]
        for _ in range(nest.width if terms_in_lanes else len(spots))
    ]

    def recalling(spot: Spot) -> Spot:
        return spot.knowing({x: indexer.load(at, spot.place[nest.reduced[0].symbol]) for x, at in remembered.items()})

    def step(places: Sequence[Spot]) -> None:
        elements = [*(store.element for store in stores), *(total.term for total in totals)]
        rows = [frame.evaluate([*elements, *fresh], recalling(place)) for place in places]
        for place, row in zip(places, rows, strict=True):
            for pointer, term in zip(fresh.values(), row[len(elements) :], strict=True):
                indexer.store(pointer, place.place[nest.reduced[0].symbol], term)
        for place, row, variables in zip(places, rows, accumulators, strict=False):
            valid = frame.indexer.mask(place.guards) if terms_in_lanes else None
            for total, term, variable in zip(totals, row[len(stores) : len(elements)], variables, strict=True):
                variable.value = total.combine(
                    variable.value, term if valid is None else valid.select(term, total.identity)
                )
        frame.write(stores, places, rows)

    visit(frame.indexer, nest.reduced, nest.width, spots, step)
    results = [[variable.value for variable in variables] for variables in accumulators]
    if terms_in_lanes:
        results = [
            [_across_lanes(total, parts) for total, parts in zip(totals, zip(*results, strict=True), strict=True)]
        ]
    return [spot.knowing(dict(zip(totals, row, strict=True))) for spot, row in zip(spots, results, strict=True)]


def _across_lanes(total: Total, parts: Sequence[Value]) -> Value:
    return across_lanes(total.combine, reduce(total.combine, parts)).first()
