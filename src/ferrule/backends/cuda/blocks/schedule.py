"""The schedule of element-wise work and reductions on a GPU, where their sizes have bounds.

A task is a whole block of threads, so lanes are its threads. `teams.py` says what each does. The order of every sum
follows from that alone, and there are no atomics.
"""

from collections.abc import Mapping, Sequence
from functools import reduce

from ferrule.backends.cuda.blocks import runs
from ferrule.backends.cuda.blocks.crossing import CrossTotal
from ferrule.backends.cuda.blocks.runs import Row, Run
from ferrule.backends.cuda.blocks.teams import Teams, positions
from ferrule.backends.cuda.emitter import LANES
from ferrule.codegen.frame import Frame, Spot
from ferrule.core import dims
from ferrule.core.cached import cached_property
from ferrule.core.dims import Dim, Symbol
from ferrule.core.dtypes import DataType
from ferrule.ir.elements import Element, Total, walk
from ferrule.ir.groups import Store
from ferrule.ir.stages import stages
from ferrule.lang.kernel import Pointer, Value, Variable

RADIX = 4  # Warps whose partial totals meet in one round through shared memory.


class BlockSchedule:
    def __init__(self, frame: Frame, plan: Teams) -> None:
        self.frame, self.plan, self.k, self.indexer = frame, plan, frame.kernel, frame.indexer
        self.stores, self.lane = frame.group.stores, frame.indexer.lane.dim
        self.spacing = 1 if plan.along_terms else plan.teams
        """Lanes from one member of a team to the next."""
        self.member = self.lane // self.spacing % plan.members
        self.team = self.lane // plan.members if plan.along_terms else self.lane % plan.teams
        self.abreast = 1 if plan.along_terms else plan.run
        """Results that a team owns."""
        self._columns: dict[tuple[Element, Dim], list[Variable]] = {}
        """For each total that crosses and each step, the sums of that run."""

    def trace(self) -> tuple[Dim, Dim]:
        """Trace the kernel of the frame's group. Returns its number of tasks, and its work."""
        plan, group = self.plan, self.frame.group
        turns = group.crossing[1] // plan.teams if group.crossing else 1 if plan.reduced else plan.unrolled
        tasks = dims.ceildiv(positions(plan.kept), turns * plan.teams)
        # Libraries go forwards. Going backwards starts on what one has left in cache, and ends on the next one's start.
        (number,) = self.indexer.place(self.indexer.value(tasks - 1) - self.k.task, [tasks])
        first = number * turns * plan.teams
        results = [first + turn * plan.teams + self.team for turn in range(turns)]
        with self.frame.guarded():
            if group.crossing:
                self._cross(first, turns)
            elif any(store.per_total for store in self.stores) or plan.reduced:
                for result in results:
                    self._reduce(result)
            else:
                runs.compute(self.frame, self.stores, [], [self._run(result, 0, [{}] * plan.run) for result in results])
        return tasks, dims.product(group.shape) * max(group.cost, 1)

    def _run(self, result: Dim, term: Dim, known: Sequence[Row]) -> Run:
        """A spot for each of `known`, from those row-major positions among the kept and the reduced axes on.

        Beyond the end they repeat the last, so that only what has an effect needs their guards.
        """
        plan, guards, wanted, limits = self.plan, list[Dim](), dict[Symbol, Dim](), dict[Symbol, Dim]()
        for axes, position in ((plan.kept, result), (plan.reduced, term)):
            guards.append(positions(axes) - 1 - position)
            for axis, at in zip(axes, dims.unravel(position, [axis.count for axis in axes]), strict=True):
                if axis.symbol in wanted:  # It has been cut into blocks, of which the last may be short.
                    guards.append(axis.limit - 1 - wanted[axis.symbol] - at * axis.step)
                wanted[axis.symbol], limits[axis.symbol] = wanted.get(axis.symbol, 0) + at * axis.step, axis.limit
        place: dict[Symbol, Dim] = dict.fromkeys(filter(None, map(dims.as_symbol, self.frame.group.index)), 0)
        for symbol, at in wanted.items():
            inside = self.indexer.bind(self.indexer.value(dims.minimum(at, limits[symbol] - 1)), limits[symbol])
            place[symbol] = inside * (plan.run if symbol == plan.inner else 1)
        first = Spot(place, tuple(guards))
        return [(first.moved(plan.inner, n) if plan.inner else first).knowing(row) for n, row in enumerate(known)]

    def _cross(self, first: Dim, turns: int) -> None:
        """Reduce the block's rows from `first` on, and then write the sums of its columns."""
        plan, stores = self.plan, [store for store in self.stores if isinstance(store.element, CrossTotal)]
        totals = [store.element for store in stores if isinstance(store.element, Total)]
        self._columns = {(x, step): self._sums(x, plan.run) for x in totals for step in range(plan.unrolled)}
        with self.indexer.loop(turns, certain=True) as turn:
            self._reduce(first + turn * plan.teams + self.team)
        for step in range(plan.unrolled):
            known = self._joined({x: self._columns[x, step] for x in totals}, plan.members, plan.teams)
            run = self._run(first, step * plan.members + self.member, known)
            runs.compute(self.frame, stores, [], [_only_by(self.team, run)])

    def _reduce(self, result: Dim) -> None:
        known: list[Row] = [{}] * self.abreast
        for totals, stores in stages(self.stores):
            if totals or stores:
                found = self._one_pass(result, known * (self.plan.run // self.abreast), totals, stores)
                known = [{**old, **new} for old, new in zip(known, found, strict=True)] if found else known
        stores = [store for store in self.stores if store.per_total and not isinstance(store.element, CrossTotal)]
        if stores and self.plan.members > 1:
            self.k.fence()  # The other members may still be reading a state that is about to change.
        runs.compute(self.frame, stores, [], [_only_by(self.member, self._run(result, 0, known))])

    def _one_pass(self, result: Dim, known: Sequence[Row], totals: list[Total], stores: list[Store]) -> list[Row]:
        """Write `stores` and sum up `totals`, which are returned for each result of the team."""
        plan, indexer = self.plan, self.indexer
        sums = {total: self._sums(total, self.abreast) for total in totals if not isinstance(total, CrossTotal)}
        rereads = bool(known[0]) and not plan.holds_terms

        def take(steps: Sequence[Dim]) -> None:
            some = [self._run(result, step * plan.members + self.member, known) for step in steps]
            values = runs.compute(self.frame, stores, [total.term for total in totals], some, rereads=rereads)
            for step, (first, *_), rows in zip(steps, some, values, strict=True):
                for total in totals:
                    variables, terms = sums.get(total) or self._columns[total, step], [row[total.term] for row in rows]
                    terms = terms if len(variables) == len(terms) else [reduce(total.combine, terms)]
                    # The totals of a team beyond the last result are never written, unless they cross.
                    valid = indexer.mask(first.guards[1:] if total in sums else first.guards)
                    for variable, term in zip(variables, terms, strict=True):
                        counted = term if valid is None else valid.select(term, total.identity)
                        variable.value = total.combine(variable.value, counted)

        count = positions(plan.reduced)
        whole = count // (plan.members * plan.unrolled)
        if plan.holds_terms:
            take(range(plan.unrolled))
        else:
            if whole != 0:
                with indexer.loop(whole, certain=True) as turn:  # Every position is valid, so any load may be hoisted.
                    take([turn * plan.unrolled + step for step in range(plan.unrolled)])
            if (rest := plan.steps - whole * plan.unrolled) != 0:
                with indexer.loop(rest, certain=True) as turn:
                    step = whole * plan.unrolled + turn
                    with indexer.when(count - 1 - step * plan.members - self.member):
                        take([step])
        return self._joined(sums, self.spacing, plan.members)

    def _sums(self, total: Total, count: int) -> list[Variable]:
        return [Variable(self.k.constant(total.identity, total.dtype, vector=True)) for _ in range(count)]

    def _joined(self, sums: Mapping[Total, Sequence[Variable]], distance: int, count: int) -> list[Row]:
        """The totals at each spot of a run, from the `sums` of `count` threads that are `distance` apart."""
        joined = (
            self._join(x, [part.value for part in parts], distance, distance * count) for x, parts in sums.items()
        )
        return [dict(zip(sums, row, strict=True)) for row in zip(*joined, strict=True)]

    def _join(self, total: Total, parts: list[Value], distance: int, end: int) -> list[Value]:
        """Each of `parts` combined over those threads, for all of them."""
        lane = self.lane
        while distance < min(end, LANES):
            parts = [total.combine(x, x.exchange(distance)) for x in parts]
            distance *= 2
        while distance < end:
            radix, shared = min(end // distance, RADIX), self._shared.as_type(total.dtype)
            starts = range(0, len(parts) * self.k.lanes, self.k.lanes)
            self.k.fence()
            for start, x in zip(starts, parts, strict=True):
                self.indexer.store(shared, start + lane, x)
            self.k.fence()
            first = lane - lane // distance % radix * distance
            offsets = [[self.indexer.value(start + first + n * distance) for n in range(radix)] for start in starts]
            parts = [reduce(total.combine, map(shared.gather, row)) for row in offsets]
            distance *= radix
        return parts

    @cached_property
    def _shared(self) -> Pointer:
        totals = (x for x in walk(store.element for store in self.stores) if isinstance(x, Total))
        widest = max(total.dtype.itemsize for total in totals)
        parts = self.plan.run if self._columns else self.abreast
        return self.k.scratch(DataType.UINT8, parts * self.k.lanes * widest)


def _only_by(number: Dim, run: Run) -> Run:
    """`run`, with effect only in the thread whose `number` is 0."""
    return [Spot(spot.place, (*spot.guards, -number), spot.known) for spot in run]
