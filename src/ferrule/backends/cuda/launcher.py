"""Running a program: inputs move to fixed slots, one graph is replayed, and results move to memory of their own."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

import numpy as np
from cuda.bindings import driver as cu

from ferrule.backends.cuda import transfer
from ferrule.backends.cuda.capture import CapturedGraph, Command, in_a_row
from ferrule.backends.cuda.context import checked
from ferrule.backends.cuda.emitter import tasks_in_a_block
from ferrule.backends.cuda.exchange import Relay, replayable
from ferrule.backends.cuda.memory import Allocation
from ferrule.core import dims
from ferrule.core.dtypes import DataType
from ferrule.core.recent import remember
from ferrule.target.backend import Data, DeviceArray, Signature
from ferrule.target.collective import ALL_REDUCE
from ferrule.target.program import FAILED_VALUE, STATUS_BYTES, Buffer, Launch, Program, Slot, Space, unroll

if TYPE_CHECKING:
    from ferrule.backends.cuda.backend import CudaBackend


STATUS = Slot(Space.STATUS)
TABLE = Buffer(Slot(Space.STATUS, 1), 0, 1)  # Stands for the GPU's copy of the table, in dependencies.
MOST_REMEMBERED = 8  # Sets of addresses that a call on its caller's memory keeps count of.
CAPTURED_FROM = 3  # The run with the same addresses from which a graph is likely to repay its capture.


class Port(NamedTuple):
    """A slot that data passes through: `nbytes` of it, if the program uses it at all. A small one is moved by
    the graph itself, to or from the address in `entry` of the table."""

    slot: Slot
    address: int
    nbytes: int
    entry: int
    small: bool


class LoadedProgram:
    def __init__(self, program: Program, backend: CudaBackend) -> None:
        self.program, self.backend, self.context = program, backend, backend.context
        self._calls: WeakSet[ProgramCall] = WeakSet()
        self._releases: list[Callable[[], object]] = []
        sizes = {STATUS: STATUS_BYTES, Slot(Space.CONSTANT): len(program.constants)}
        sizes |= {Slot(Space.INPUT, number): nbytes for number, nbytes in enumerate(program.input_bytes)}
        sizes |= {Slot(Space.OUTPUT, number): nbytes for number, nbytes in enumerate(program.output_bytes)}
        self._slots = {
            slot: backend.allocate((sizes[slot],), DataType.UINT8) for slot in program.slots if slot in sizes
        }
        self._addresses = {slot: array.address for slot, array in self._slots.items()}
        if Slot(Space.CONSTANT) in self._slots:
            backend.upload(np.frombuffer(program.constants, np.uint8), self._slots[Slot(Space.CONSTANT)])

        # Entry 0 is the address of the host's copy of the table. The status lands just before that copy.
        self._entries = {slot: number for number, slot in enumerate(sizes, start=1)}
        self._modules: dict[str, Any] = {}
        routines = {transfer.KERNEL, *(launch.routine for launch in program.launches if launch.settings is None)}
        words = 2 * (len(sizes) // 2 + 1)
        with self.context:
            for code in program.code:
                module = checked(cu.cuModuleLoadData(code))
                self._releases.append(partial(cu.cuModuleUnload, module))
                self._modules |= {name: module for name in routines if name.encode() in code}
            pinned = int(checked(cu.cuMemAllocHost(STATUS_BYTES + 8 * words)))
            self._releases.append(partial(cu.cuMemFreeHost, pinned))
        ctypes.memset(pinned, 0, STATUS_BYTES + 8 * words)
        self.status = (ctypes.c_int64 * (STATUS_BYTES // 8)).from_address(pinned)
        self.table = (ctypes.c_int64 * words).from_address(pinned + STATUS_BYTES)
        self.table[0], self.table[self._entries[STATUS]] = pinned + STATUS_BYTES, pinned
        self._device_table = backend.allocate((words,), DataType.INT64)
        backend.upload(np.array(self.table), self._device_table)

    def __del__(self) -> None:
        self.context.retired += self._releases

    def bind(self, memory: Mapping[Slot, Any]) -> None:
        addresses = self._addresses | {slot: array.address for slot, array in memory.items()}
        if addresses != self._addresses:
            self._addresses = addresses
            for call in self._calls:
                call.forget_graphs()

    def call(self, sizes: Mapping[str, int], inputs: Sequence[Signature], outputs: Sequence[Signature]) -> ProgramCall:
        call = ProgramCall(self, sizes, inputs, outputs)
        self._calls.add(call)
        return call

    def direct(self, sizes: Mapping[str, int], slots: Sequence[Slot]) -> InPlaceCall:
        return InPlaceCall(self, sizes, slots)

    def port(self, slot: Slot, nbytes: int) -> Port:
        nbytes = nbytes if slot in self._slots else 0
        return Port(slot, self._addresses.get(slot, 0), nbytes, self._entries[slot], 0 < nbytes <= transfer.LARGEST)

    def transfer(self, port: Port) -> Command:
        inward, buffer = port.slot.space is Space.INPUT, Buffer(port.slot, 0, port.nbytes)
        return Command(self._copy(port.address, port.entry, port.nbytes, inward), [buffer, TABLE], [buffer] * inward)

    def table_transfer(self) -> Command:
        return Command(self._copy(self._device_table.address, 0, 8 * len(self.table), True), [TABLE], [TABLE])

    def _copy(self, address: int, entry: int, nbytes: int, inward: bool) -> Callable[[], None]:
        arguments = address, self._device_table.address + 8 * entry, nbytes, int(inward)
        early = self.backend.compiler.starts_early
        return partial(self._launch, transfer.KERNEL, transfer.blocks(nbytes), transfer.THREADS, arguments, early)

    def command(self, launch: Launch, sizes: Mapping[str, int]) -> Command:
        addresses = [self._addresses[buffer.slot] + buffer.offset for buffer in launch.buffers]
        numbers = [dims.evaluate(size, sizes) for size in launch.sizes]
        queue: Callable[[], object]
        if launch.settings is None:
            tasks, together = dims.evaluate(launch.tasks, sizes), tasks_in_a_block(launch.lanes)
            blocks, threads = max(math.ceil(tasks / together), 1), together * launch.lanes
            # Without a task nothing would wait, and later launches count on this one to have waited.
            early = launch.starts_early and tasks > 0 and self.backend.compiler.starts_early
            queue = partial(self._launch, launch.routine, blocks, threads, (*addresses, *numbers, tasks), early)
        elif launch.routine == ALL_REDUCE:
            assert self.backend.exchange
            queue = self.backend.exchange.sum(addresses[0], launch.buffers[0].nbytes, **launch.settings)
        elif 0 in numbers:  # A sum of no terms, which the libraries refuse.
            queue = partial(self._clear, addresses[-2], launch.buffers[-2].nbytes)
        else:
            library = self.backend.library(launch.routine)
            queue = library.plan(addresses, launch.buffers[-1].nbytes, numbers, **launch.settings)
        return Command(queue, launch.buffers, launch.writes)

    def _launch(self, name: str, blocks: int, threads: int, arguments: tuple[int, ...], early: bool) -> None:
        kernel = checked(cu.cuModuleGetFunction(self._modules[name], name.encode()))
        parameters = arguments, (ctypes.c_longlong,) * len(arguments)
        stream = self.context.capture_stream
        if early:
            checked(cu.cuLaunchKernelEx(_starting_early(blocks, threads, stream), kernel, parameters, 0))
        else:
            checked(cu.cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, 0))

    def _clear(self, address: int, nbytes: int) -> None:
        checked(cu.cuMemsetD8Async(address, 0, nbytes, self.context.capture_stream))


def _starting_early(blocks: int, threads: int, stream: Any) -> Any:
    """The settings of a launch that may begin once all blocks of the kernels before it have."""
    early, settings = cu.CUlaunchAttribute(), cu.CUlaunchConfig()
    early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    settings.gridDimX, settings.blockDimX, settings.hStream = blocks, threads, stream
    settings.gridDimY = settings.gridDimZ = settings.blockDimY = settings.blockDimZ = 1
    settings.attrs, settings.numAttrs = [early], 1
    return settings


class ProgramCall:
    def __init__(
        self, loaded: LoadedProgram, sizes: Mapping[str, int], inputs: Sequence[Signature], outputs: Sequence[Signature]
    ) -> None:
        self._loaded, self._sizes, self._context, self._signatures = loaded, sizes, loaded.context, outputs
        self._inputs, self._outputs = (
            [loaded.port(Slot(space, n), math.prod(shape) * dtype.itemsize) for n, (shape, dtype) in enumerate(arrays)]
            for space, arrays in ((Space.INPUT, inputs), (Space.OUTPUT, outputs))
        )
        self.forget_graphs()

    def forget_graphs(self) -> None:
        self._step: CapturedGraph | Relay | None = None
        self._prepare: CapturedGraph | None = None

    def _commands(self, launches: Sequence[Launch]) -> list[Command]:
        with self._context.capturing.held:
            # To choose an algorithm a library may try it, on memory that queued work could still be using.
            checked(cu.cuStreamSynchronize(self._context.stream))
            return [self._loaded.command(launch, self._sizes) for launch in launches]

    def _step_commands(self) -> tuple[list[Command], list[Command], list[Command]]:
        """The transfers in, the launches, and the transfers out."""
        loaded = self._loaded
        leaving = [*self._outputs, loaded.port(STATUS, STATUS_BYTES)]
        inward, outward = ([loaded.transfer(port) for port in ports if port.small] for ports in (self._inputs, leaving))
        return [loaded.table_transfer(), *inward], self._commands(unroll(loaded.program.step, self._sizes)), outward

    def prepare(self) -> None:
        if launches := self._loaded.program.prepare:
            with self._context:
                if self._prepare is None:
                    self._prepare = CapturedGraph(self._context, self._commands(unroll(launches, self._sizes)))
                self._prepare.launch()

    def run(self, inputs: Sequence[Data]) -> tuple[list[Data], int, int]:
        with self._context:
            return self._around((self._step or self._capture()).launch, inputs)

    def start(self) -> None:
        with self._context:
            (self._step or self._capture()).launch()

    def warm_up(self) -> None:
        if self._step is None:
            with self._context:
                self._capture()

    def _capture(self) -> CapturedGraph | Relay:
        self._step = replayable(self._context, [x for part in self._step_commands() for x in part])
        return self._step

    def time(self, inputs: Sequence[Data], seconds: list[float]) -> tuple[list[Data], int, int]:
        with self._context:
            inward, launches, outward = self._step_commands()
            events = [checked(cu.cuEventCreate(0)) for _ in range(len(launches) + 1)]
            external = cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
            marks = [partial(cu.cuEventRecordWithFlags, x, self._context.capture_stream, external) for x in events]
            steps = [x for launch, mark in zip(launches, marks[1:], strict=True) for x in (launch.queue, mark)]
            everything = [*(x.queue for x in inward), marks[0], *steps, *(x.queue for x in outward)]
            graph = replayable(self._context, [Command(queue, [TABLE], [TABLE]) for queue in everything])
            results = self._around(graph.launch, inputs)
            seconds += [checked(cu.cuEventElapsedTime(*pair)) / 1000 for pair in pairwise(events)]
            self._context.retired += [partial(cu.cuEventDestroy, event) for event in events]
            return results

    def _around(self, launch: Callable[[], None], inputs: Sequence[Data]) -> tuple[list[Data], int, int]:
        """Bring the inputs in, `launch`, take the results out, and wait."""
        context, table, stream = self._context, self._loaded.table, self._context.stream
        results = [Allocation(context, port.nbytes) for port in self._outputs]
        try:
            for port, memory in zip(self._outputs, results, strict=True):
                table[port.entry] = memory.address
            for port, array in zip(self._inputs, inputs, strict=True):
                if isinstance(array, DeviceArray):
                    table[port.entry] = array.address
                    if port.nbytes and not port.small:
                        checked(cu.cuMemcpyDtoDAsync(port.address, array.address, port.nbytes, stream))
                elif port.nbytes:
                    table[port.entry] = 0
                    checked(cu.cuMemcpyHtoDAsync(port.address, array.ctypes.data, port.nbytes, stream))
            launch()
            outputs: list[Data] = []
            for port, memory, (shape, dtype) in zip(self._outputs, results, self._signatures, strict=True):
                if port.nbytes and not port.small:
                    checked(cu.cuMemcpyDtoDAsync(memory.address, port.address, port.nbytes, stream))
                outputs.append(DeviceArray(memory.address, shape, dtype, self._loaded.backend.gpu, memory))
        finally:
            checked(cu.cuStreamSynchronize(stream))
        return outputs, self._loaded.status[0], self._loaded.status[FAILED_VALUE]


class InPlaceCall:
    """Runs on its caller's memory. The launches are queued one by one, unless the same addresses keep coming."""

    def __init__(self, loaded: LoadedProgram, sizes: Mapping[str, int], slots: Sequence[Slot]) -> None:
        self._loaded, self._slots, self._context = loaded, slots, loaded.context
        self._launches = [
            replace(x, sizes=tuple(dims.evaluate(size, sizes) for size in x.sizes), tasks=dims.evaluate(x.tasks, sizes))
            for x in unroll(loaded.program.step, sizes)
        ]
        self._seen: dict[tuple[int, ...], int | CapturedGraph] = {}

    def __call__(self, addresses: Sequence[int]) -> tuple[int, int]:
        context, key = self._context, tuple(addresses)
        seen = self._seen.pop(key, 0)
        with context:
            if isinstance(seen, int):
                seen = seen + 1 if seen + 1 < CAPTURED_FROM else CapturedGraph(context, [in_a_row(self._queues(key))])
            if isinstance(seen, int):
                self._run_uncaptured(key)
            else:
                seen.launch()
                checked(cu.cuStreamSynchronize(context.stream))
        remember(self._seen, key, seen, MOST_REMEMBERED)
        return self._loaded.status[0], self._loaded.status[FAILED_VALUE]

    def _run_uncaptured(self, addresses: Sequence[int]) -> None:
        with self._context.capturing.held:
            try:
                for queue in self._queues(addresses):
                    queue()
            finally:
                checked(cu.cuStreamSynchronize(self._context.capture_stream))

    def _queues(self, addresses: Sequence[int]) -> list[Callable[[], object]]:
        """What puts the launches, and the return of the status, on the capture stream."""
        loaded, context = self._loaded, self._context
        loaded._addresses.update(zip(self._slots, addresses, strict=True))
        with context.capturing.held:
            checked(cu.cuStreamSynchronize(context.stream))  # Allocations and other libraries' arrays wait on it.
            queues = [loaded.command(launch, {}).queue for launch in self._launches]
        if status := loaded._addresses.get(STATUS):
            copy = ctypes.addressof(loaded.status), status, STATUS_BYTES, context.capture_stream
            queues.append(lambda: checked(cu.cuMemcpyDtoHAsync(*copy)))
        return queues
