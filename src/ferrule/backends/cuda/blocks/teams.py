"""Dividing the loops of a group among the threads of a GPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ferrule.backends.cuda.blocks.runs import WIDEST
from ferrule.backends.cuda.emitter import LANES
from ferrule.codegen.axes import Axis
from ferrule.codegen.nest import choose_nest
from ferrule.core import dims
from ferrule.core.dims import Dim, Symbol
from ferrule.ir.groups import Group
from ferrule.target.backend import Grid

THREADS_WANTED = 2**17  # Half of what the largest GPUs hold at a time.
SMALL = 2**16  # Below this many elements a kernel takes as long as one of its threads, and runs only lengthen that.
LONGEST_RUN = 8
LOADS = 4  # Runs that a thread should have in flight.
UNROLLED_COST = 1600  # Instructions up to which a thread's work is written out.
HELD, HELD_BY_A_BLOCK = 32, 2**14  # Terms of a total that can stay in registers from one pass to the next.
BLOCK, LARGEST_BLOCK = 128, 1024
MANY, MEMBERS_AMONG_MANY = 256, 512  # Blocks that share a multiprocessor wait for memory at different times.


@dataclass(frozen=True)
class Teams:
    """Each block has `teams` teams of `members` threads. A team owns a result, and its members share the terms.

    The `kept` and `reduced` axes go by runs of `run` elements along the symbol `inner`. If that is reduced, a team's
    members are neighbours. Otherwise the teams are, and each owns a run of results. A thread takes `unrolled` runs at
    a time: of its terms, or of the results if there are no terms. The last kept axis of a group with a `crossing`
    is the one within its chunk.
    """

    kept: Sequence[Axis]
    reduced: Sequence[Axis]
    inner: Symbol | None
    run: int
    along_terms: bool
    teams: int
    members: int
    unrolled: int

    @property
    def threads(self) -> int:
        return self.teams * self.members

    @property
    def steps(self) -> Dim:
        """Runs of terms for each member."""
        return dims.ceildiv(positions(self.reduced), self.members)

    @property
    def holds_terms(self) -> bool:
        """Whether a pass needs no loop, so that what an earlier one has computed is still at hand."""
        return dims.at_most(self.steps, self.unrolled)


def positions(axes: Sequence[Axis]) -> Dim:
    return dims.product(axis.count for axis in axes)


def suits_teams(group: Group) -> bool:
    """Teams are sized by the bounds of the loops, and a thread beyond their end repeats the last position."""
    return not (group.scheduled or group.is_open) and all(dims.at_most(1, extent) for extent in group.shape)


def form_teams(group: Group, grid: Grid, *, aligned: bool) -> Teams:
    """There are runs only if the group's buffers are known to be `aligned`."""
    nest, size = choose_nest(group, replace(grid, lanes=LONGEST_RUN)), dims.bound(dims.product(group.shape))
    inner = next((axis for axis in nest.kept + nest.reduced if axis.in_lanes), None)
    run = _run_length(group, inner) if inner and aligned and size >= SMALL else 1

    def in_runs(axis: Axis) -> Axis:
        if not inner or axis.symbol != inner.symbol:
            return axis
        count, step = (axis.count // run, axis.step) if axis.in_lanes else (axis.count, axis.step // run)
        return Axis(axis.symbol, axis.limit // run, count, step)

    kept, reduced = list(map(in_runs, nest.kept)), list(map(in_runs, nest.reduced))
    if group.crossing:
        number, chunk = group.crossing
        for axis in [axis for axis in kept if axis.symbol.dim == group.index[number]]:
            kept[kept.index(axis)], within = axis.split(chunk)
            kept.append(within)
    results, terms, along_terms = dims.bound(positions(kept)), dims.bound(positions(reduced)), inner in nest.reduced
    streams = sum(LONGEST_RUN * dims.bound(x.size) > size for x in group.sources)
    unrolled = max(min(math.ceil(LOADS / max(streams, 1)), UNROLLED_COST // (run * max(group.cost, 1))), 1)
    if not reduced:
        teams, members, unrolled = 2 * BLOCK, 1, max(min(unrolled, results // (2 * THREADS_WANTED)), 1)
    else:
        teams, members = (_along_terms if along_terms else _along_results)(results, terms, run)
        steps = math.ceil(terms / members)
        held = steps * run <= min(HELD, HELD_BY_A_BLOCK // members) and steps <= 2 * LOADS
        unrolled = steps if held and along_terms else min(steps, unrolled)
    return Teams(kept, reduced, inner.symbol if inner else None, run, along_terms, teams, members, unrolled)


def _run_length(group: Group, inner: Axis) -> int:
    """What fills one load of the widest type among the large tensors that are adjacent along `inner`."""
    size = dims.bound(dims.product(group.shape))
    uses = [(x.tensor, x.offset) for x in group.reads] + [(x.tensor, x.offset) for x in group.stores]
    adjacent = [tensor for tensor, offset in uses if dims.coefficient(offset, inner.symbol) == 1]
    large = [x for x in adjacent if 2 * dims.bound(x.size) > size] or adjacent
    run = min(WIDEST // max(x.dtype.itemsize for x in large), LONGEST_RUN) if large and inner.step == 1 else 1
    while inner.count % run != 0 or inner.limit % run != 0:
        run //= 2
    return run


def _along_terms(results: int, terms: int, run: int) -> tuple[int, int]:
    """Teams grow beyond a warp if they are few, or until their terms fit in registers."""
    members, most = 1, LARGEST_BLOCK if results < MANY else MEMBERS_AMONG_MANY
    while members < min(terms, most) and (
        members < LANES or results * members < THREADS_WANTED or terms * run > members * HELD
    ):
        members *= 2
    return max(BLOCK // members, 1), members


def _along_results(results: int, terms: int, run: int) -> tuple[int, int]:
    """Neighbouring teams must still cover whole sectors of memory, and a block leave each thread its registers."""
    fewest, members = min(max(4, 16 // run), 1 << (results - 1).bit_length()), 1
    while 4 * members <= terms and results * members < THREADS_WANTED and members * fewest < LARGEST_BLOCK // 2:
        members *= 2
    return max(2 * BLOCK // members, fewest), members
