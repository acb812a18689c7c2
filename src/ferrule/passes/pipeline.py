"""The passes, in the order in which they run."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from ferrule.core.settings import Optimization
from ferrule.ir.function import Function
from ferrule.ir.groups import Group
from ferrule.ir.layout import Layout
from ferrule.ir.scan import Scan
from ferrule.passes.clearing import clear_results
from ferrule.passes.collectives import isolate_sums, order_sums
from ferrule.passes.commit import commit
from ferrule.passes.definitions import define
from ferrule.passes.fuse import fuse
from ferrule.passes.legalize import legalize
from ferrule.passes.loops import Loop
from ferrule.passes.materialize import materialize
from ferrule.passes.memory import Memory, assign_memory
from ferrule.passes.order import order, wishes
from ferrule.passes.pausing import save_arguments
from ferrule.passes.placement import mark_results, place
from ferrule.passes.precision import narrow_activations
from ferrule.passes.quantized import keep_packed
from ferrule.passes.siblings import merge_siblings
from ferrule.passes.simplify import simplify
from ferrule.passes.specialize import Bucket, specialize
from ferrule.passes.split import split_reductions
from ferrule.passes.status import compute_status
from ferrule.target.backend import Compiler


@dataclass(frozen=True)
class Schedule:
    """A function as fused groups over planned memory: all that code generation needs."""

    function: Function
    prepare: list[Group]
    step: list[Group]
    rest: list[Group]
    """What follows the function's pause."""
    state_layouts: tuple[Layout, ...]
    memory: Memory
    bodies: dict[Group, "Schedule"]
    """For each group that is a scan, the schedule of its body."""


def run_passes(
    function: Function,
    buckets: Mapping[str, Bucket],
    compiler: Compiler,
    disabled: frozenset[Optimization],
    observe: Callable[[str, Function], None] = lambda name, function: None,
) -> Schedule:
    """Compile `function` for one bucket of sizes. `observe` sees the IR after each pass."""
    rewrites: list[tuple[str, Callable[[Function], Function]]] = [
        ("specialize", partial(specialize, buckets=buckets)),
        ("status", compute_status),  # Before `simplify`, which drops the checks that this reads.
        ("quantized", keep_packed),  # While products are still whole, and in float32.
        ("simplify", simplify),
        ("precision", narrow_activations),  # Before `legalize`, so that it sees composites whole.
        # After `precision`, which goes by the parameter that a product reads.
        ("merge", partial(merge_siblings, fewest_rows=compiler.grid.merged_rows)),
        ("legalize", partial(legalize, compiler=compiler, disabled=disabled)),
        ("simplify", simplify),  # Decompositions bring new chances.
        ("split", partial(split_reductions, grid=compiler.grid)),  # Once every reduction exists.
        ("save", save_arguments),
        ("sums", isolate_sums),  # It counts readers, so no later pass may merge values.
        ("results", mark_results),  # Last, because a rewrite could merge two results.
    ]
    for name, rewrite in rewrites:
        if name not in disabled:
            function = rewrite(function)
            observe(name, function)

    fusing = Optimization.FUSE not in disabled
    placement = place(function)
    own = materialize(function, placement.layouts, fuse=fusing, cheap=compiler.grid.cheap)
    definitions = define(
        function, own, placement, prepare=Optimization.PREPARE not in disabled, turns_tiles=compiler.grid.turns_tiles
    )
    wished = order_sums(definitions, wishes(definitions, placement))
    ordered = sorted(order(definitions, wished), key=lambda definition: definition.value in placement.late)
    prepare, groups = fuse(ordered, wished, own, placement, enabled=fusing)
    groups = clear_results(groups)
    halves = (
        [group for group in groups if (group.stores[0].tensor in placement.late) == late] for late in (False, True)
    )
    step, rest = (commit(compiler.regroup(half, disabled) if fusing else half, placement) for half in halves)

    scans = [group for group in step + rest if group.scheduled and isinstance(group.scheduled.op, Scan)]
    bodies = {
        group: run_passes(Loop(group).body(function.precision), buckets, compiler, disabled, observe) for group in scans
    }

    def workspace_bytes(group: Group) -> int:
        return Loop(group).workspace_bytes(bodies[group].memory) if group in bodies else compiler.workspace_bytes(group)

    spare_bytes = math.inf if Optimization.REUSE in disabled else compiler.grid.spare_bytes
    memory = assign_memory(prepare, step + rest, placement, workspace_bytes, spare_bytes=spare_bytes)
    return Schedule(function, prepare, step, rest, placement.state_layouts, memory, bodies)
