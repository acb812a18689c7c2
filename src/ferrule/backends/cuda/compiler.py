"""The half of the CUDA back end that makes programs, and needs no GPU."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import repeat

from ferrule.backends.cuda import nvrtc, transfer
from ferrule.backends.cuda.blocks.crossing import join_crossing
from ferrule.backends.cuda.blocks.schedule import BlockSchedule
from ferrule.backends.cuda.blocks.teams import form_teams, suits_teams
from ferrule.backends.cuda.dots import Dots, trace_dots
from ferrule.backends.cuda.emitter import EARLY_STARTS, LANES, PRELUDE, emit
from ferrule.backends.cuda.libraries import calls
from ferrule.backends.cuda.libraries.primitives import MEBIBYTE
from ferrule.backends.cuda.outers import Outers, trace_outers
from ferrule.backends.cuda.quantized import PackedDots, PackedDotsSchedule
from ferrule.backends.cuda.rules.legalize import legalize
from ferrule.codegen.frame import Frame
from ferrule.codegen.schedules import Schedules, trace_group
from ferrule.core import dims
from ferrule.core.dtypes import DataType
from ferrule.core.precision import Precision
from ferrule.core.settings import Optimization
from ferrule.ir.cached_attention import AttendOneByOne
from ferrule.ir.groups import Group
from ferrule.ir.updating import WriteSlice
from ferrule.ir.value import Value
from ferrule.target.backend import Grid
from ferrule.target.program import Buffer, Launch

UNIT = 2**16  # Characters that are compiled together. Starting NVRTC takes as long as several small kernels do.
BRIEF = 2**20  # Elements up to which starting a kernel takes about as long as running it.


class CudaCompiler:
    """Compiles for one `architecture`, such as "sm_90"."""

    grid = Grid(
        lanes=LANES,
        task_elements=128,
        tasks=4096,
        vectors=4,
        strided_cost=LANES,
        turns_tiles=False,
        narrow_indices=True,
        sharers=16,
        merged_rows=128,
        cheap=40,
        spare_bytes=96 * MEBIBYTE,
        native_halves=(DataType.FLOAT16, DataType.BFLOAT16),
    )

    def __init__(self, architecture: str) -> None:
        self.architecture = architecture
        self.starts_early = int(architecture.removeprefix("sm_")) >= EARLY_STARTS
        self.identity = f"{architecture}, NVRTC {nvrtc.compiler_version()}"

    def legalize(self, value: Value, precision: Precision, disabled: frozenset[Optimization]) -> Value | None:
        return legalize(value, self.architecture, precision, disabled)

    def regroup(self, groups: list[Group], disabled: frozenset[Optimization]) -> list[Group]:
        return join_crossing(groups, self.grid, aligned=Optimization.ALIGN not in disabled)

    def workspace_bytes(self, group: Group) -> int:
        return calls.workspace_bytes(group) if calls.is_call(group) else 0

    def generate(
        self, group: Group, buffers: Mapping[Value, Buffer], workspace: Buffer | None, disabled: frozenset[Optimization]
    ) -> tuple[Launch, str | None]:
        if calls.is_call(group) and workspace:
            return calls.launch(group, buffers, workspace), None
        aligned = Optimization.ALIGN not in disabled
        plan = form_teams(group, self.grid, aligned=aligned) if suits_teams(group) else None
        frame = Frame(group, buffers, replace(self.grid, lanes=plan.threads) if plan else self.grid)
        if _starts_early(group):
            frame.kernel.await_sources()
        tasks, work = BlockSchedule(frame, plan).trace() if plan else trace_group(frame, _schedules(aligned))
        launch, source = frame.finish(tasks, work, partial(emit, spacious=_has_few_warps(group)))
        return replace(launch, lanes=frame.kernel.lanes), source

    def units(self, sources: Iterable[str]) -> Iterator[str]:
        unit = PRELUDE + transfer.SOURCE
        for source in sources:
            if len(unit) > UNIT:
                yield unit
                unit = PRELUDE
            unit += source
        yield unit

    def compile(self, units: Iterable[str]) -> list[bytes]:
        pool = ThreadPoolExecutor()  # NVRTC lets go of the GIL.
        try:
            return list(pool.map(nvrtc.compile_cubin, units, repeat(self.architecture)))
        finally:
            pool.shutdown(cancel_futures=True)


def _schedules(aligned: bool) -> Schedules:
    return {Dots: trace_dots, Outers: partial(trace_outers, aligned=aligned), PackedDots: PackedDotsSchedule.trace}


def _has_few_warps(group: Group) -> bool:
    """A small product cannot fill the GPU, so each warp has to keep many loads in flight."""
    return group.scheduled is not None and isinstance(group.scheduled.op, Dots | Outers)


def _starts_early(group: Group) -> bool:
    """It then cannot read through the cache for constant memory, which matters more to a long kernel."""
    op = group.scheduled and group.scheduled.op
    brief = dims.at_most(dims.product(group.shape), BRIEF)
    return brief and (op is None or isinstance(op, AttendOneByOne | WriteSlice | Dots | Outers))
