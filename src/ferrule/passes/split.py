"""Splitting a long reduction with few results, so that many tasks can share it."""

import math

from ferrule.core import dims
from ferrule.ir.function import Function
from ferrule.ir.reductions import Reduce, count, reduce
from ferrule.ir.value import Value
from ferrule.passes.rewrite import rewrite
from ferrule.target.backend import Grid

LONGEST_RUN = 2**15  # Terms added one after another. Rounding errors grow with the run, however many tasks.
SHORTEST_RUN = 16  # Below this, writing the partial results costs as much as the tasks gain.
ROW_SHARERS = 2  # The most `Grid.sharers` for a sum down whole rows.


def split_reductions(function: Function, grid: Grid) -> Function:
    """Reduce in two steps where one would give too few tasks. Sizes alone decide, never the threads."""

    def split(value: Value) -> Value | None:
        op = value.op
        if not isinstance(op, Reduce) or type(op) is not Reduce or op.chunk:
            return None
        (x,) = value.operands
        terms, results = dims.bound(count(x, op.axes)), dims.bound(value.size)
        # If a kept axis comes after a reduced one, lanes probably hold results, and otherwise terms.
        in_lanes = any(value.shape[axis] != 1 for axis in range(op.axes[0], x.ndim))
        abreast = min(results, grid.lanes * grid.vectors) if in_lanes else 1
        shortest = max(SHORTEST_RUN, grid.task_elements // abreast) * (1 if in_lanes else grid.vectors)
        run = min(LONGEST_RUN, max(shortest, terms * math.ceil(results / abreast) // grid.tasks))
        sharers = grid.sharers if in_lanes and not dims.is_open(x.size) else 1
        if terms < 4 * run * sharers:
            return None
        # Short runs of whole rows can be summed by the kernel that makes those rows.
        run *= min(sharers, ROW_SHARERS) if op.axes[-1] == len(op.axes) - 1 else sharers
        for first, axis in enumerate(op.axes):
            chunk = run // dims.bound(count(x, op.axes[first + 1 :]))
            if chunk:
                chunk = 1 << (chunk.bit_length() - 1)
                axes = op.axes[first + 1 :] if chunk == 1 else op.axes[first:]
                whole = chunk == 1 or chunk >= dims.bound(x.shape[axis])
                return reduce(op.combine, Value(Reduce(op.combine, axes, None if whole else chunk), (x,)), op.axes)
        return None

    return rewrite(function, [split])
