"""Gathering values into groups, each of which becomes one kernel.

A value joins a group if the group's loops can be laid over its own such that it needs only what the same
step, or the same finished reduction, has computed. That one rule gives chains of element-wise work,
epilogues of products, sibling reductions, and kernels like softmax that pass over a row several times.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from ferrule.core import dims
from ferrule.core.dims import Shape
from ferrule.ir.elements import Element, Scheduled, Supplied, cost_of
from ferrule.ir.groups import Group, Store, index_symbols
from ferrule.ir.parts import Part
from ferrule.ir.reductions import Reduce
from ferrule.ir.value import Value
from ferrule.passes.alignment import align, divided_symbols, visiting_order
from ferrule.passes.definitions import Definition, read_from
from ferrule.passes.formulas import Access, Writer, accesses_of, domain_of, is_reduction
from ferrule.passes.order import SMALL
from ferrule.passes.placement import Placement
from ferrule.target.program import Space

LARGEST_GROUP = 400  # Instructions. See `LARGEST_FORMULA`.
MOST_MEMBERS = 24


class Cluster:
    """A group that is still growing."""

    def __init__(self, first: Definition, own: set[Value], placement: Placement) -> None:
        scheduled = first.value if isinstance(first.value.op, Scheduled) else None
        self.group = Group(domain_of(first.value), scheduled=scheduled, operands=first.operands)
        self.invariant = first.invariant
        self._transposes = first.transposes
        self._late = first.value in placement.late
        self.members: dict[Value, Store] = {}
        self.visited: dict[Value, Shape] = {}
        """Tensors in memory that the loops pass over exactly once, and at which index."""
        self.position = 0
        self.followed = False
        """Whether another cluster must come after this one, which then cannot be moved later."""
        self._own, self._placement = own, placement
        self._writer = Writer(own, self._fetch)
        self._add(first.value, self.group.index, per_total=False)

    def absorb(self, definition: Definition) -> bool:
        """Compute `definition` here too, if that is possible."""
        scheduled = self.group.scheduled
        if scheduled and not (isinstance(scheduled.op, Scheduled) and scheduled.op.takes_epilogue):
            return False
        if definition.invariant != self.invariant or len(self.members) >= MOST_MEMBERS:
            return False
        if (definition.value in self._placement.late) != self._late:
            return False
        if definition.transposes != self._transposes:
            return False  # No one order of loops would suit both.
        for index, per_total in self._alignments(definition):
            if self._fits(definition.value, index, per_total):
                return self._add(definition.value, index, per_total)
        return False

    def add_part(self, part: Value) -> None:
        """Record a result of the bundle that this cluster computes."""
        index = index_symbols(part.shape)
        self.group.stores.append(Store(part, self._placement.layouts[part], index, Supplied(part.dtype), False))

    def _alignments(self, definition: Definition) -> Iterator[tuple[Shape, bool]]:
        """Indices in the domain of `definition`, in this group's symbols, that cover it exactly once."""
        domain = domain_of(definition.value)
        for access in definition.accesses:
            member = self.members.get(access.tensor)
            target = member.index if member else self.visited.get(access.tensor)
            if target is not None and (index := align(access, domain, target)) is not None:
                yield index, member is not None and member.per_total
        if domain == self.group.shape:
            yield self.group.index, False

    def _fits(self, value: Value, index: Shape, per_total: bool) -> bool:
        group = self.group
        if is_reduction(value):
            reduction = self._reduction(value, index)
            if per_total or group.scheduled or reduction is None:
                return False
            has_totals = any(store.per_total for store in group.stores)  # Even over no axes, if theirs have length 1.
            if has_totals and (sorted(group.reduced), group.chunk) != (sorted(reduction[0]), reduction[1]):
                return False
            if group.chunk and group.reduced[0] != reduction[0][0]:
                return False
        in_lanes = group.index[-1:] if group.scheduled else () if per_total else group.index
        if not divided_symbols(index).isdisjoint(map(dims.as_symbol, in_lanes)):
            return False
        for access in accesses_of(value, index, self._own):
            if member := self.members.get(access.tensor):
                same = dims.ravel(access.index, access.tensor.shape) == dims.ravel(member.index, access.tensor.shape)
                if not same or access.guards or (per_total and not member.per_total):
                    return False
        return True

    def _reduction(self, value: Value, index: Shape) -> tuple[tuple[int, ...], int | None] | None:
        """The axes of this group that `value` reduces, and its chunk, if its axes are just the group's."""
        assert isinstance(value.op, Reduce)
        if not set(index) <= {0, *self.group.index}:
            return None
        axes = tuple(self.group.index.index(index[axis]) for axis in value.op.axes if index[axis] != 0)
        return axes, value.op.chunk

    def _add(self, value: Value, index: Shape, per_total: bool) -> bool:
        group = self.group
        element = self._writer.define(value, index)
        if self.members and cost_of([element, *(store.element for store in group.stores)]) > LARGEST_GROUP:
            return False
        for access in accesses_of(value, index, self._own):
            if not per_total and visiting_order(access, group.shape) is not None:
                self.visited.setdefault(access.tensor, access.index)
        if is_reduction(value) and isinstance(value.op, Reduce) and (reduction := self._reduction(value, index)):
            group.reduced, group.chunk = reduction
            index, per_total = value.op.result_index(index), True
        self.members[value] = Store(value, self._placement.layouts[value], index, element, per_total)
        group.stores.append(self.members[value])
        return True

    def _fetch(self, access: Access) -> Element:
        member = self.members.get(access.tensor)
        return member.element if member else read_from(self._placement, access)


def fuse(
    definitions: Sequence[Definition],
    wished: dict[Value, list[Value]],
    own: set[Value],
    placement: Placement,
    *,
    enabled: bool,
) -> tuple[list[Group], list[Group]]:
    """The groups that prepare invariant values, and those of the step, each in an order that can run."""
    clusters: list[Cluster] = []
    homes: dict[Value, Cluster] = {}
    last_reader: dict[Value | Shape, Cluster] = {}
    status = {value for value, home in placement.homes.items() if home.kind == Space.STATUS}
    clock = count()

    for definition in definitions:
        value = definition.value
        if isinstance(value.op, Part):
            homes[value] = homes[value.operands[0]]
            homes[value].add_part(value)
            continue
        wishes = wished.get(value, [])
        before = dict.fromkeys(homes[x] for x in (*definition.sources, *wishes) if x in homes)
        # Siblings gain by reading their largest tensor once; small values, by saving a launch.
        domain = domain_of(value)
        kin: list[Value | Shape] = [] if definition.transient else [*definition.sources[:1]]
        kin += [domain] if dims.bound(dims.product(domain)) <= SMALL else []
        producers = sorted((homes[x] for x in definition.sources if x in homes), key=lambda c: -c.position)
        candidates = dict.fromkeys([*producers, *(last_reader[key] for key in kin if key in last_reader)])
        for cluster in candidates if enabled and not isinstance(value.op, Scheduled) else ():
            in_time = all(other.position <= cluster.position for other in before)
            must_follow = value in wished and not status.isdisjoint(cluster.members)
            if (in_time or not cluster.followed) and not must_follow and cluster.absorb(definition):
                cluster.position = cluster.position if in_time else next(clock)
                break
        else:
            cluster = Cluster(definition, own, placement)
            cluster.position = next(clock)
            clusters.append(cluster)
        homes[value] = cluster
        last_reader.update(dict.fromkeys(kin, cluster))
        for other in before:
            other.followed |= other is not cluster

    clusters.sort(key=lambda cluster: cluster.position)
    needed = {*placement.homes, *(source for cluster in clusters for source in cluster.group.sources)}
    prepare: list[Group] = []
    step: list[Group] = []
    for cluster in clusters:
        stores = [store for store in cluster.group.stores if store.tensor in needed and store.tensor.size != 0]
        if stores:
            (prepare if cluster.invariant else step).append(replace(cluster.group, stores=stores))
    return prepare, step
