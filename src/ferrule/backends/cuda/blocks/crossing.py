"""Sums down the columns of a matrix, inside the kernel that works along its rows.

A layer normalization's gradient is such a kernel, and the gradients of its gain and of the biases around it are such
sums. By themselves they would read all its tensors again. Here a block takes a chunk of rows one after another, and
each thread keeps the sums of its own columns in registers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ferrule.backends.cuda.blocks.teams import BLOCK, form_teams, positions, suits_teams
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.ir.elements import Apply, Choose, Element, Lookup, Read, Total, walk
from ferrule.ir.groups import Group
from ferrule.ir.value import Value
from ferrule.target.backend import Grid

MOST_SUMS = 96  # Registers of a thread.
FEWEST_CHUNKS = 128  # Fewer would leave multiprocessors idle.
FURTHEST = 8  # Groups between two that are joined.


@dataclass(frozen=True, eq=False)
class CrossTotal(Total):
    """A total over a chunk of the axis that is its group's `crossing`, for each position along the reduced axes."""


def join_crossing(groups: Sequence[Group], grid: Grid, *, aligned: bool) -> list[Group]:
    joined: list[Group] = []
    for group in groups:
        for back in range(1, min(FURTHEST, len(joined)) + 1) if _sums_columns(group) else ():
            if (both := _together(joined[-back], group)) and _fits(both, grid, aligned):
                joined[-back] = both
                break
            if any(store.tensor in group.sources for store in joined[-back].stores):
                joined.append(group)
                break
        else:
            joined.append(group)
    return joined


def _sums_columns(group: Group) -> bool:
    """Whether it does nothing but the first step of sums that have been split."""
    parts = walk(store.element.term for store in group.stores if isinstance(store.element, Total))
    plain = all(isinstance(x.element, Total) for x in group.stores) and not any(
        isinstance(x, Total | Lookup) for x in parts
    )
    return plain and bool(group.chunk) and len(group.reduced) == 1


def _together(rows: Group, columns: Group) -> Group | None:
    assert columns.chunk is not None
    crossing = columns.reduced[0], columns.chunk
    along_rows = rows.reduced and not rows.chunk and crossing[0] not in rows.reduced and suits_teams(rows)
    if not (along_rows and rows.shape == columns.shape and rows.crossing in (None, crossing)):
        return None
    at_hand = {
        (store.tensor, store.offset): store.element
        for store in rows.stores
        if not isinstance(store.element, CrossTotal)
    }
    written = {store.tensor for store in rows.stores}
    if any(x.tensor in written and (x.guards or (x.tensor, x.offset) not in at_hand) for x in columns.reads):
        return None
    new = _substituted([store.element for store in columns.stores], at_hand)
    stores = [replace(store, element=new[store.element]) for store in columns.stores]
    return replace(rows, stores=[*rows.stores, *stores], crossing=crossing)


def _substituted(totals: Sequence[Element], at_hand: Mapping[tuple[Value, Dim], Element]) -> dict[Element, Element]:
    """Each part of `totals` as it is in the joint group, which does not read back what it has `at_hand`."""
    new: dict[Element, Element] = {}
    for x in walk(totals):
        match x:
            case Read():
                new[x] = at_hand.get((x.tensor, x.offset), x)
            case Apply():
                new[x] = replace(x, operands=tuple(new[part] for part in x.operands))
            case Choose():
                new[x] = replace(x, inside=new[x.inside], outside=new[x.outside])
            case Total():
                new[x] = CrossTotal(x.dtype, x.combine, x.identity, new[x.term])
            case _:
                new[x] = x
    return new


def _fits(group: Group, grid: Grid, aligned: bool) -> bool:
    assert group.crossing is not None
    plan, chunk = form_teams(group, grid, aligned=aligned), group.crossing[1]
    sums = plan.unrolled * plan.run * sum(isinstance(store.element, CrossTotal) for store in group.stores)
    in_registers = plan.along_terms and plan.holds_terms
    divides = chunk % plan.teams == 0 and plan.kept[-1].count == chunk and plan.threads <= 2 * BLOCK
    return in_registers and sums <= MOST_SUMS and divides and dims.bound(positions(plan.kept)) >= FEWEST_CHUNKS * chunk
