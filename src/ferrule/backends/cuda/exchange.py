"""Sums over ranks on a GPU. They run on a stream of their own, beside whatever does not need them.

They are never captured. NCCL wants all ranks to replay graphs from one capture, but a rank captures whenever its own
sizes are new. So a step is cut into several graphs, between which a sum is started or waited for.
"""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from weakref import WeakValueDictionary, finalize

import numpy as np
from cuda.bindings import driver as cu

from ferrule.backends.cuda.capture import CapturedGraph, Command
from ferrule.backends.cuda.context import Context, checked
from ferrule.backends.cuda.nccl import Nccl
from ferrule.core.dtypes import DataType
from ferrule.target.collective import Collective

URGENT = -1  # A stream's priority: the other ranks wait for this one's share of a sum.


class Exchange:
    """All ranks of `collective` make one together. It uses NCCL, unless ranks share a GPU, which NCCL refuses."""

    def __init__(self, context: Context, collective: Collective) -> None:
        self.context, self.collective = context, collective
        self._rooms: WeakValueDictionary[tuple[str, int], _Room] = WeakValueDictionary()
        with context:
            card = checked(cu.cuDeviceGetUuid(checked(cu.cuCtxGetDevice())))
            self.stream = checked(cu.cuStreamCreateWithPriority(cu.CUstream_flags.CU_STREAM_NON_BLOCKING, URGENT))
            cards = collective.gather(bytes(card.bytes))
            self.nccl = Nccl(collective) if len(set(cards)) == len(cards) else None

    def sum(self, address: int, nbytes: int, *, dtype: str, subject: str) -> Sum:
        if self.nccl:
            return Sum(self, partial(self.nccl.add_up, address, nbytes, DataType(dtype), int(self.stream)))
        # Runs take turns, so the programs for all sizes share the pinned memory of a sum.
        room = self._rooms.get((subject, nbytes)) or self._rooms.setdefault(
            (subject, nbytes), _Room(self.context, nbytes)
        )
        return _HostSum(self, address, room, DataType(dtype))


class _Room:
    """Pinned memory on the host."""

    def __init__(self, context: Context, nbytes: int) -> None:
        self.address, self.nbytes = int(checked(cu.cuMemAllocHost(nbytes))), nbytes
        finalize(self, context.retired.append, partial(cu.cuMemFreeHost, self.address))


class Sum:
    """Calling it starts the sum after all that is queued so far. What is queued after `finish` sees the result."""

    def __init__(self, exchange: Exchange, queue: Callable[[], object]) -> None:
        self._exchange, self._queue, self._main = exchange, queue, exchange.context.stream
        flags = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._ready, self._done = events = [checked(cu.cuEventCreate(flags)) for _ in range(2)]
        finalize(self, exchange.context.retired.extend, [partial(cu.cuEventDestroy, event) for event in events])

    def __call__(self) -> None:
        stream = self._exchange.stream
        checked(cu.cuEventRecord(self._ready, self._main))
        checked(cu.cuStreamWaitEvent(stream, self._ready, 0))
        self._queue()
        checked(cu.cuEventRecord(self._done, stream))

    def finish(self) -> None:
        checked(cu.cuStreamWaitEvent(self._main, self._done, 0))


class _HostSum(Sum):
    """A sum that the host makes, while the GPU goes on with what has been queued."""

    def __init__(self, exchange: Exchange, address: int, room: _Room, dtype: DataType) -> None:
        super().__init__(
            exchange, lambda: checked(cu.cuMemcpyDtoHAsync(room.address, address, room.nbytes, exchange.stream))
        )
        self._address, self._room = address, room
        memory = (ctypes.c_char * room.nbytes).from_address(room.address)
        self._array = np.frombuffer(memoryview(memory), dtype.numpy)

    def finish(self) -> None:
        checked(cu.cuEventSynchronize(self._done))
        self._exchange.collective.add_up(self._array)
        checked(cu.cuMemcpyHtoDAsync(self._address, self._room.address, self._room.nbytes, self._main))


class Relay:
    """Replays commands of which some queue a `Sum`. The context must be current."""

    def __init__(self, context: Context, commands: Sequence[Command]) -> None:
        self._legs = [CapturedGraph(context, leg).launch if isinstance(leg, list) else leg for leg in legs(commands)]

    def launch(self) -> None:
        for leg in self._legs:
            leg()


def replayable(context: Context, commands: Sequence[Command]) -> CapturedGraph | Relay:
    has_sums = any(isinstance(command.queue, Sum) for command in commands)
    return Relay(context, commands) if has_sums else CapturedGraph(context, commands)


def legs(commands: Sequence[Command]) -> Iterator[list[Command] | Callable[[], None]]:
    """Runs of ordinary commands, and between them the start and the finish of each sum.

    Sums finish as late as can be, but in the order of their starts, which all ranks share.
    """
    run: list[Command] = []
    running: deque[tuple[Command, Sum]] = deque()
    for command in commands:
        if run and (isinstance(command.queue, Sum) or any(command.conflicts(other) for other, _ in running)):
            yield run
            run = []
        while any(command.conflicts(other) for other, _ in running):
            yield running.popleft()[1].finish
        if isinstance(command.queue, Sum):
            yield command.queue
            running.append((command, command.queue))
        else:
            run.append(command)
    if run:
        yield run
    yield from (started.finish for _, started in running)
