"""Running a program: its inputs are copied to fixed slots, one graph is replayed, and its results are copied out."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np
from cuda.bindings import driver as cu

from ferrule.backends.cuda.capture import CapturedGraph, Command
from ferrule.backends.cuda.context import Allocation, checked
from ferrule.backends.cuda.emitter import LANES, WARPS
from ferrule.core import dims
from ferrule.core.dtypes import DataType
from ferrule.target.backend import Data, DeviceArray, Signature
from ferrule.target.program import ALIGNMENT, STATUS_BYTES, Buffer, Launch, Program, Slot, Space, unroll

if TYPE_CHECKING:
    from ferrule.backends.cuda.backend import CudaBackend

STATUS = Buffer(Slot(Space.STATUS), 0, STATUS_BYTES)


class LoadedProgram:
    def __init__(self, program: Program, backend: CudaBackend) -> None:
        self.program, self.backend, self.context = program, backend, backend.context
        self._calls: WeakSet[ProgramCall] = WeakSet()
        self._modules: list[Any] = []
        self.host_status = 0
        sizes = {Slot(Space.INPUT, number): nbytes for number, nbytes in enumerate(program.input_bytes)}
        sizes |= {Slot(Space.OUTPUT, number): nbytes for number, nbytes in enumerate(program.output_bytes)}
        sizes = {slot: nbytes for slot, nbytes in sizes.items() if slot in program.slots}
        sizes |= {Slot(Space.CONSTANT): len(program.constants), STATUS.slot: STATUS_BYTES}
        self._slots = {slot: backend.allocate((nbytes,), DataType.UINT8) for slot, nbytes in sizes.items()}
        self.addresses = {slot: array.address for slot, array in self._slots.items()}
        backend.upload(np.frombuffer(program.constants, np.uint8), self._slots[Slot(Space.CONSTANT)])
        with self.context:
            self._modules = [checked(cu.cuModuleLoadData(code)) for code in program.code]
            self.host_status = int(checked(cu.cuMemAllocHost(STATUS_BYTES)))
        ctypes.memset(self.host_status, 0, STATUS_BYTES)

    def __del__(self) -> None:
        self.context.retired += [partial(cu.cuModuleUnload, module) for module in self._modules]
        self.context.retired += [partial(cu.cuMemFreeHost, self.host_status)] if self.host_status else []

    def bind(self, memory: Mapping[Slot, Any]) -> None:
        addresses = self.addresses | {slot: array.address for slot, array in memory.items()}
        if addresses != self.addresses:
            self.addresses = addresses
            for call in self._calls:
                call.forget_graphs()

    def call(self, sizes: Mapping[str, int], inputs: Sequence[Signature], outputs: Sequence[Signature]) -> ProgramCall:
        call = ProgramCall(self, sizes, inputs, outputs)
        self._calls.add(call)
        return call

    def command(self, launch: Launch, sizes: Mapping[str, int]) -> Command:
        stream = self.context.capture_stream
        addresses = [self.addresses[buffer.slot] + buffer.offset for buffer in launch.buffers]
        numbers = [dims.evaluate(size, sizes) for size in launch.sizes]
        queue: Callable[[], object]
        if launch.settings is None:
            queue = partial(
                self._launch_kernel, launch.routine, (*addresses, *numbers, dims.evaluate(launch.tasks, sizes))
            )
        elif 0 in numbers:  # A sum of no terms, which the libraries refuse.
            queue = partial(_call, cu.cuMemsetD8Async, addresses[-2], 0, max(launch.buffers[-2].nbytes, 1), stream)
        else:
            library = self.backend.library(launch.routine)
            queue = library.plan(addresses, launch.buffers[-1].nbytes, numbers, **launch.settings)
        return Command(queue, launch.buffers, launch.writes)

    def _launch_kernel(self, name: str, arguments: tuple[int, ...]) -> None:
        (module,) = self._modules
        kernel = checked(cu.cuModuleGetFunction(module, name.encode()))
        shape = max(math.ceil(arguments[-1] / WARPS), 1), 1, 1, WARPS * LANES, 1, 1
        parameters = arguments, (ctypes.c_longlong,) * len(arguments)
        _call(cu.cuLaunchKernel, kernel, *shape, 0, self.context.capture_stream, parameters, 0)

    def status_commands(self) -> list[Command]:
        """What brings the status to the host, if the program has one."""
        if STATUS.slot not in self.program.slots:
            return []
        route = self.host_status, self.addresses[STATUS.slot], STATUS_BYTES, self.context.capture_stream
        return [Command(partial(_call, cu.cuMemcpyDtoHAsync, *route), [STATUS], [])]


def _call(function: Callable[..., Any], *arguments: object) -> None:
    checked(function(*arguments))


class ProgramCall:
    def __init__(
        self, loaded: LoadedProgram, sizes: Mapping[str, int], inputs: Sequence[Signature], outputs: Sequence[Signature]
    ) -> None:
        self._loaded, self._sizes, self._context = loaded, sizes, loaded.context
        self._status = (ctypes.c_int64 * (STATUS_BYTES // 8)).from_address(loaded.host_status)

        def slots(space: Space, signatures: Sequence[Signature]) -> list[tuple[int, int]]:
            """The address of each, and the bytes to copy: none if the program does not use it."""
            addresses = [loaded.addresses.get(Slot(space, number), 0) for number in range(len(signatures))]
            sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in signatures]
            return [(address, nbytes if address else 0) for address, nbytes in zip(addresses, sizes, strict=True)]

        self._inputs = slots(Space.INPUT, inputs)
        self._outputs = list(zip(slots(Space.OUTPUT, outputs), outputs, strict=True))
        self.forget_graphs()

    def forget_graphs(self) -> None:
        self._step: CapturedGraph | None = None
        self._prepare: CapturedGraph | None = None

    def _capture(self, launches: Sequence[Launch], ending: Sequence[Command] = ()) -> CapturedGraph:
        with self._context.capturing.held:
            commands = [self._loaded.command(launch, self._sizes) for launch in launches]
            return CapturedGraph(self._context, [*commands, *ending])

    def prepare(self) -> None:
        if self._loaded.program.prepare:
            with self._context:
                self._prepare = self._prepare or self._capture(unroll(self._loaded.program.prepare, self._sizes))
                checked(cu.cuGraphLaunch(self._prepare.handle, self._context.stream))

    def run(self, inputs: Sequence[Data]) -> tuple[list[Data], int, int]:
        with self._context:
            if self._step is None:
                self._step = self._capture(
                    unroll(self._loaded.program.step, self._sizes), self._loaded.status_commands()
                )
            self._copy_in(inputs)
            checked(cu.cuGraphLaunch(self._step.handle, self._context.stream))
            return self._finish()

    def time(self, inputs: Sequence[Data], seconds: list[float]) -> tuple[list[Data], int, int]:
        stream = self._context.stream
        with self._context:
            graphs = [self._capture([launch]) for launch in unroll(self._loaded.program.step, self._sizes)]
            graphs.append(self._capture([], self._loaded.status_commands()))
            events = [checked(cu.cuEventCreate(0)) for _ in graphs]
            self._copy_in(inputs)
            for graph in graphs:
                checked(cu.cuGraphUpload(graph.handle, stream))
            for event, graph in zip(events, graphs, strict=True):
                checked(cu.cuEventRecord(event, stream))
                checked(cu.cuGraphLaunch(graph.handle, stream))
            results = self._finish()
            seconds += [checked(cu.cuEventElapsedTime(*pair)) / 1000 for pair in pairwise(events)]
            self._context.retired += [partial(cu.cuEventDestroy, event) for event in events]
            return results

    def _copy_in(self, inputs: Sequence[Data]) -> None:
        stream = self._context.stream
        for (slot, nbytes), array in zip(self._inputs, inputs, strict=True):
            if not nbytes:
                continue
            if isinstance(array, DeviceArray):
                checked(cu.cuMemcpyDtoDAsync(slot, array.address, nbytes, stream))
            else:
                checked(cu.cuMemcpyHtoDAsync(slot, array.ctypes.data, nbytes, stream))

    def _finish(self) -> tuple[list[Data], int, int]:
        """Copy the results to memory of their own, which is found while the GPU is still busy, and wait."""
        context, gpu = self._context, self._loaded.backend.gpu
        outputs: list[Data] = []
        try:
            for (slot, nbytes), (shape, dtype) in self._outputs:
                memory = Allocation(context, nbytes)
                if nbytes:
                    checked(cu.cuMemcpyDtoDAsync(memory.address, slot, nbytes, context.stream))
                outputs.append(DeviceArray(memory.address, shape, dtype, gpu, memory))
        finally:
            checked(cu.cuStreamSynchronize(context.stream))
        return outputs, self._status[0], self._status[ALIGNMENT // 8]
