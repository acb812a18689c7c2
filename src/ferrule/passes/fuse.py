"""Gathering values into groups, each of which becomes one kernel.

A value joins a group if the group's loops can be laid over its own such that it needs only what the same
step, or the same finished reduction, has computed. That one rule gives chains of element-wise work,
epilogues of products, sibling reductions, and kernels like softmax that pass over a row several times.
A member that is several times as wide as the loops has a store for each of its `sections`.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import count

from ferrule.core import dims
from ferrule.core.dims import Shape
from ferrule.ir.elements import Element, Scheduled, Supplied, cost_of
from ferrule.ir.groups import Group, Store, index_symbols
from ferrule.ir.leaves import Input
from ferrule.ir.parts import Part
from ferrule.ir.recomputing import Again
from ferrule.ir.reductions import Reduce
from ferrule.ir.value import Value
from ferrule.passes.alignment import align, divided_symbols, visiting_order
from ferrule.passes.definitions import Definition, read_from
from ferrule.passes.formulas import Access, Writer, accesses_of, domain_of, is_reduction
from ferrule.passes.order import SMALL
from ferrule.passes.placement import Placement
from ferrule.passes.sections import count_sections, long_axes, sections_of
from ferrule.target.program import Space

LARGEST_GROUP = 400  # Instructions. See `LARGEST_FORMULA`.
MOST_MEMBERS = 24


class Cluster:
    """A group that is still growing."""

    def __init__(self, first: Definition, own: set[Value], placement: Placement) -> None:
        self.invariant = first.invariant
        self._transposes = first.transposes
        self._late = first.value in placement.late
        self.position = 0
        self.followed = False
        """Whether another cluster must come after this one, which then cannot be moved later."""
        self._first, self._own, self._placement = first, own, placement
        self._begin(domain_of(first.value))

    def _begin(self, shape: Shape) -> None:
        """Have just the first member, in loops over `shape`: its domain, or one section of that."""
        value = self._first.value
        scheduled = value if isinstance(value.op, Scheduled) else None
        self.group = Group(shape, scheduled=scheduled, operands=self._first.operands)
        self.members: dict[Value, list[Store]] = {}
        self.visited: dict[Value, Shape] = {}
        """Tensors in memory that the loops pass over exactly once, and at which index."""
        self._writer = Writer(self._own, self._fetch)
        self._add(value, sections_of(value.shape, shape) if shape != domain_of(value) else [self.group.index], False)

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
                return self._add(definition.value, [index], per_total)
        is_alike = long_axes(definition.value.shape) == long_axes(self.group.shape)
        if not is_alike and self.members.keys().isdisjoint(definition.sources):
            return False
        return self._add_sections(definition.value) or self._narrow(definition.value)

    def _add_sections(self, value: Value) -> bool:
        """Add a `value` that is as wide as the loops, or several times as wide."""
        indices, placement = sections_of(value.shape, self.group.shape), self._placement
        if not indices or self.group.reduced or is_reduction(value):
            return False
        is_state = value in placement.homes and placement.homes[value].kind == Space.STATE
        if is_state or (len(indices) > 1 and self.group.shape[-1] % (placement.layouts[value].tile or 1) != 0):
            return False
        return all(self._fits(value, index, False) for index in indices) and self._add(value, indices, False)

    def _narrow(self, value: Value) -> bool:
        """Let the loops of an epilogue cover just one section, if all members and `value` then fit."""
        y = self.group.scheduled
        if not (y and y.shape == self.group.shape and count_sections(y.shape, value.shape) > 1):
            return False
        if not (isinstance(y.op, Scheduled) and y.op.takes_sections(y, value.shape[-1])):
            return False
        narrow = copy(self)
        narrow._begin((*y.shape[:-1], value.shape[-1]))
        if not all(map(narrow._add_sections, [*self.members, value][1:])):
            return False
        self.group, self.members, self.visited = narrow.group, narrow.members, narrow.visited
        self._writer = Writer(self._own, self._fetch)
        return True

    def add_part(self, part: Value) -> None:
        """Record a result of the bundle that this cluster computes."""
        index = index_symbols(part.shape)
        self.group.stores.append(Store(part, self._placement.layouts[part], index, Supplied(part.dtype), False))

    def _alignments(self, definition: Definition) -> Iterator[tuple[Shape, bool]]:
        """Indices in the domain of `definition`, in this group's symbols, that cover it exactly once."""
        domain = domain_of(definition.value)
        for access in definition.accesses:
            member, *others = self.members.get(access.tensor, [None])
            target = member.index if member else self.visited.get(access.tensor)
            if target is not None and not others and (index := align(access, domain, target)) is not None:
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
            if access.tensor in self.members:
                member = self._member(access)
                if member is None or access.guards or (per_total and not member.per_total):
                    return False
        return True

    def _reduction(self, value: Value, index: Shape) -> tuple[tuple[int, ...], int | None] | None:
        """The axes of this group that `value` reduces, and its chunk, if its axes are just the group's."""
        assert isinstance(value.op, Reduce)
        if not set(index) <= {0, *self.group.index}:
            return None
        axes = tuple(self.group.index.index(index[axis]) for axis in value.op.axes if index[axis] != 0)
        return axes, value.op.chunk

    def _add(self, value: Value, indices: Sequence[Shape], per_total: bool) -> bool:
        group = self.group
        elements = [
            Supplied(value.dtype, section) if value is group.scheduled else self._writer.define(value, index)
            for section, index in enumerate(indices)
        ]
        if self.members and cost_of([*elements, *(store.element for store in group.stores)]) > LARGEST_GROUP:
            return False
        for access in accesses_of(value, indices[0], self._own):
            if not per_total and visiting_order(access, group.shape) is not None:
                self.visited.setdefault(access.tensor, access.index)
        if is_reduction(value) and isinstance(value.op, Reduce) and (reduction := self._reduction(value, indices[0])):
            group.reduced, group.chunk = reduction
            indices, per_total = [value.op.result_index(indices[0])], True
        layout = self._placement.layouts[value]
        self.members[value] = [Store(value, layout, *pair, per_total) for pair in zip(indices, elements, strict=True)]
        group.stores += self.members[value]
        return True

    def _member(self, access: Access) -> Store | None:
        """The store of the very element that `access` wants."""
        place = partial(dims.ravel, shape=access.tensor.shape)
        return next((x for x in self.members[access.tensor] if place(x.index) == place(access.index)), None)

    def _fetch(self, access: Access) -> Element:
        member = self._member(access) if access.tensor in self.members else None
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
        # Siblings gain by reading their largest tensor once; small values, and those of inputs alone such
        # as a loop's body has, by saving a launch.
        domain = long_axes(domain_of(value))
        kin: list[Value | Shape] = [] if definition.transient else [*definition.sources[:1]]
        is_first = not definition.transient and all(isinstance(source.op, Input) for source in definition.sources)
        kin += [domain] if is_first or dims.bound(dims.product(domain)) <= SMALL else []
        producers = sorted((homes[x] for x in definition.sources if x in homes), key=lambda c: -c.position)
        candidates = dict.fromkeys([*producers, *(last_reader[key] for key in kin if key in last_reader)])
        for cluster in candidates if enabled and not isinstance(value.op, Scheduled | Again) else ():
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
        last_reader.update(dict.fromkeys([*kin, domain], cluster))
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
