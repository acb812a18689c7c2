"""The half of the CUDA back end that makes programs, and needs no GPU."""

from collections.abc import Iterable, Mapping

from ferrule.backends.cuda import nvrtc, transfer
from ferrule.backends.cuda.dots import Dots, trace_dots
from ferrule.backends.cuda.emitter import EARLY_STARTS, LANES, emit
from ferrule.backends.cuda.legalize import legalize
from ferrule.backends.cuda.library import MEBIBYTE, LibraryCall
from ferrule.backends.cuda.outers import Outers, trace_outers
from ferrule.backends.cuda.quantized import PackedDots, PackedDotsSchedule
from ferrule.codegen.frame import Frame
from ferrule.codegen.schedules import Schedules, trace_group
from ferrule.core import dims
from ferrule.core.dtypes import DataType
from ferrule.core.precision import Precision
from ferrule.core.settings import Optimization
from ferrule.ir.groups import Group
from ferrule.ir.value import Value
from ferrule.target.backend import Grid
from ferrule.target.program import Buffer, Launch

SCHEDULES: Schedules = {Dots: trace_dots, Outers: trace_outers, PackedDots: PackedDotsSchedule.trace}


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
        spare_bytes=96 * MEBIBYTE,
        native_halves=(DataType.FLOAT16, DataType.BFLOAT16),
    )

    def __init__(self, architecture: str) -> None:
        self.architecture = architecture
        self.starts_early = int(architecture.removeprefix("sm_")) >= EARLY_STARTS
        self.identity = f"{architecture}, NVRTC {nvrtc.compiler_version()}"

    def legalize(self, value: Value, precision: Precision, disabled: frozenset[Optimization]) -> Value | None:
        return legalize(value, precision, disabled)

    def workspace_bytes(self, group: Group) -> int:
        y = group.scheduled
        return y.op.workspace_bytes(y) if y and isinstance(y.op, LibraryCall) else 0

    def generate(
        self, group: Group, buffers: Mapping[Value, Buffer], workspace: Buffer | None
    ) -> tuple[Launch, str | None]:
        y = group.scheduled
        if y and isinstance(y.op, LibraryCall) and workspace:
            settings, sizes = y.op.arguments(y)
            arguments = (*(buffers[read.tensor] for read in group.operands), buffers[y], workspace)
            return Launch(
                y.op.routine, group.label, arguments, 2, sizes, 1, dims.bound(y.op.work(y)), 0, settings
            ), None
        frame = Frame(group, buffers, self.grid)
        return frame.finish(*trace_group(frame, SCHEDULES), emit)

    def units(self, sources: Iterable[str]) -> list[str]:
        return ["\n".join([transfer.SOURCE, *sources])]  # Starting NVRTC takes as long as several kernels do.

    def compile(self, units: Iterable[str]) -> list[bytes]:
        return [nvrtc.compile_cubin(unit, self.architecture) for unit in units]
