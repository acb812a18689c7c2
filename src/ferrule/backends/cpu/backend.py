"""The CPU's compiler and device."""

from collections.abc import Iterable, Mapping
from functools import partial

from ferrule.backends.cpu import host, jit, memory
from ferrule.backends.cpu.attention.backward import BackwardSchedule
from ferrule.backends.cpu.attention.forward import ForwardSchedule
from ferrule.backends.cpu.attention.primitives import AttendInTiles, TileGradients, attention
from ferrule.backends.cpu.contraction import Contraction
from ferrule.backends.cpu.emitter import emit
from ferrule.backends.cpu.gemm import ContractionSchedule
from ferrule.backends.cpu.launcher import LoadedProgram
from ferrule.backends.cpu.legalize import legalize
from ferrule.backends.cpu.quantized import PackedProduct, PackedSchedule
from ferrule.backends.cpu.rounding import RoundBlocks, trace_rounding
from ferrule.backends.cpu.targets import Target
from ferrule.backends.cpu.unpacking import UnpackingContraction, UnpackingSchedule
from ferrule.backends.cpu.winograd.convolution import PointProducts, Points, PointsSchedule, ProductSchedule
from ferrule.backends.cpu.winograd.gradient import GradientSchedule, PatchGradient
from ferrule.codegen.frame import Frame
from ferrule.codegen.schedules import Schedules, trace_group
from ferrule.core.dtypes import DataType, HostArray
from ferrule.core.precision import Precision
from ferrule.core.settings import Optimization
from ferrule.ir.groups import Group
from ferrule.ir.value import Value
from ferrule.target.backend import Grid
from ferrule.target.collective import Collective
from ferrule.target.program import Buffer, Launch, Program


class CpuCompiler:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.identity = f"{target.name} with {' '.join(target.features)}, {jit.VERSION}"
        self.grid = Grid(
            lanes=target.lanes,
            task_elements=8192,
            tasks=64,
            vectors=4,
            strided_cost=2 * target.lanes,
            turns_tiles=True,
            narrow_indices=False,
            spare_bytes=0,
            prefetches=True,
            outputs_fastest=True,
            native_halves=(DataType.FLOAT16,) * ("f16c" in target.features or target.architecture == "aarch64"),
        )
        self.schedules: Schedules = {
            Contraction: partial(ContractionSchedule.trace, target=target),
            UnpackingContraction: partial(UnpackingSchedule.trace, target=target),
            PackedProduct: partial(PackedSchedule.trace, target=target),
            AttendInTiles: partial(ForwardSchedule.trace, target=target),
            TileGradients: partial(BackwardSchedule.trace, target=target),
            Points: PointsSchedule.trace,
            PatchGradient: partial(GradientSchedule.trace, target=target),
            PointProducts: partial(ProductSchedule.trace, target=target),
            RoundBlocks: trace_rounding,
        }

    def legalize(self, value: Value, precision: Precision, disabled: frozenset[Optimization]) -> Value | None:
        return attention(value, self.target, precision) or legalize(
            value, self.target, winograd=Optimization.WINOGRAD not in disabled
        )

    def regroup(self, groups: list[Group], disabled: frozenset[Optimization]) -> list[Group]:
        return groups

    def workspace_bytes(self, group: Group) -> int:
        return 0

    def generate(
        self, group: Group, buffers: Mapping[Value, Buffer], workspace: Buffer | None, disabled: frozenset[Optimization]
    ) -> tuple[Launch, str]:
        frame = Frame(group, buffers, self.grid)
        return frame.finish(*trace_group(frame, self.schedules), partial(emit, target=self.target))

    def units(self, sources: Iterable[str]) -> Iterable[str]:
        return sources  # LLVM starts quickly, and other programs can reuse a kernel that stands alone.

    def compile(self, units: Iterable[str]) -> list[bytes]:
        return jit.compile_objects(units, self.target)


class CpuBackend:
    gpu = stream = None

    def __init__(self, target: Target) -> None:
        self.compiler = CpuCompiler(target)
        self._collective: Collective | None = None

    @property
    def name(self) -> str:
        return host.processor_name()

    def free_bytes(self) -> int:
        return host.free_bytes()

    def allocate(self, shape: tuple[int, ...], dtype: DataType) -> HostArray:
        return memory.allocate(shape, dtype)

    address_of = staticmethod(memory.address_of)

    def clear(self, array: HostArray) -> None:
        array.fill(0)

    def upload(self, source: HostArray, destination: HostArray) -> None:
        memory.copy(source, destination)

    def download(self, source: HostArray) -> HostArray:
        return source

    def stage(self) -> None:
        return None

    def join(self, collective: Collective) -> None:
        self._collective = collective

    def load(self, program: Program, threads: int) -> LoadedProgram:
        # A worker that loses its core in the middle of a task stalls the whole launch.
        return LoadedProgram(program, self.compiler.target, min(threads, host.usable_cores()), self._collective)
