"""Writing new state so that no reader of the old state sees it, and a failed run writes none."""

from collections.abc import Sequence
from dataclasses import replace

from ferrule.ir.elements import Scheduled
from ferrule.ir.groups import Group, Store, index_symbols
from ferrule.ir.leaves import State
from ferrule.ir.value import Value
from ferrule.passes.definitions import read_from
from ferrule.passes.formulas import Access
from ferrule.passes.placement import Placement
from ferrule.target.program import Space


def commit(groups: Sequence[Group], placement: Placement) -> list[Group]:
    """Guard each group that writes state by the status. Where writing in place is not safe, the new state
    goes to the arena instead, and a copy at the very end commits it."""
    homes = placement.homes
    results = (store.tensor for group in groups for store in group.stores if store.tensor in homes)
    status = next((value for value in results if (homes[value].kind, homes[value].index) == (Space.STATUS, 0)), None)
    last_read: dict[int, int] = {}
    checked = -1
    for position, group in enumerate(groups):
        last_read |= {x.op.index: position for x in group.sources if isinstance(x.op, State)}
        if any(store.tensor in homes and homes[store.tensor].kind == Space.STATUS for store in group.stores):
            checked = position

    result, copies = [], []
    for position, group in enumerate(groups):
        for store in group.stores:
            home = homes.get(store.tensor)
            if home is None or home.kind != Space.STATE:
                continue
            if (
                position > checked
                and last_read.get(home.index, 0) <= position
                and _reads_first(group, store, home.index)
            ):
                group = replace(group, guard=status)
            else:
                copies.append(replace(_staged_copy(store, placement), guard=status))
        result.append(group)
    return result + copies


def _reads_first(group: Group, store: Store, state: int) -> bool:
    """Whether `group` reads an element of the old `state` only in the step that overwrites it."""

    def is_old(tensor: Value) -> bool:
        return isinstance(tensor.op, State) and tensor.op.index == state

    reads = [read for read in group.reads if is_old(read.tensor)]
    op = group.scheduled and group.scheduled.op
    operands = group.operands[isinstance(op, Scheduled) and op.overwrites_operand :]
    if any(is_old(read.tensor) for read in operands) or (reads and group.reduced and not store.per_total):
        return False
    return all(read.offset == store.offset for read in reads)


def _staged_copy(store: Store, placement: Placement) -> Group:
    home = placement.homes.pop(store.tensor)
    copy = Value(home, (store.tensor,), store.tensor.origin)
    placement.homes[copy], placement.layouts[copy] = home, store.layout
    index = index_symbols(copy.shape)
    element = read_from(placement, Access(store.tensor, index, ()))
    return Group(copy.shape, stores=[Store(copy, store.layout, index, element, per_total=False)])
