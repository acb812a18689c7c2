"""Running a program: one native call, which reads the addresses of its memory from a table."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ferrule.backends.cpu.jit import Engine
from ferrule.backends.cpu.memory import Recycler, address_of, allocate
from ferrule.backends.cpu.pool import Pool, driver, pool_of
from ferrule.backends.cpu.relay import Relay, is_sum
from ferrule.backends.cpu.targets import Target
from ferrule.core import dims
from ferrule.core.dtypes import DataType, HostArray
from ferrule.target.backend import Data, DirectCall, Signature
from ferrule.target.collective import Collective
from ferrule.target.program import (
    FAILED_VALUE,
    SPLITS,
    STATUS_BYTES,
    Buffer,
    Launch,
    Program,
    Repeat,
    Slot,
    Space,
    aligned,
    launches_of,
    unroll,
)

# A core does about 50 operations in a nanosecond.
SHARED_LAUNCH = 150_000  # Work from which a launch gains from workers that are already spinning.
SHARED_PROGRAM = 3_000_000  # Work from which a program is worth waking them, and releasing the GIL, for.
RECYCLED_BYTES = 2**16
SCRATCH = 3  # Where that address is in a %Call record.

_shared_scratch: dict[Pool, HostArray] = {}
"""The programs that take turns on a pool have one scratch. With many threads, one each would outweigh their arena."""


class LoadedProgram:
    def __init__(self, program: Program, target: Target, threads: int, collective: Collective | None = None) -> None:
        self.program, self.threads, self._collective = program, threads, collective
        self._engine = Engine(program.code, target)
        names = {launch.routine for launch in program.launches if not is_sum(launch)}
        self.kernels = {name: self._engine.address(name) for name in names}

        slots = program.slots
        self.entries = {slot: number for number, slot in enumerate(slots, start=1)}
        """Entry 0 of the table stays 0, for sizes. The last one takes the addresses that no launch needs."""
        self.table = np.zeros(len(slots) + 2, np.uint64)
        self.status = np.zeros(STATUS_BYTES // 8, np.int64)
        self.scratch_stride = aligned(max((launch.scratch_bytes for launch in program.launches), default=0))
        self.scratch = allocate((self.scratch_stride,), DataType.UINT8)
        """For runs on the calling thread alone."""
        self.arguments = allocate(
            (max((len(x.buffers) + len(x.sizes) for x in program.launches), default=0),), DataType.INT64
        )
        self._constants = allocate((len(program.constants),), DataType.UINT8)
        self._constants[:] = np.frombuffer(program.constants, np.uint8)
        self.makers = [Recycler(n).array if n >= RECYCLED_BYTES else np.empty for n in program.output_bytes]
        self.bind({Slot(Space.STATUS): self.status, Slot(Space.CONSTANT): self._constants})

    def entry(self, slot: Slot) -> int:
        return self.entries.get(slot, len(self.table) - 1)

    def bind(self, memory: Mapping[Slot, Any]) -> None:
        for slot, array in memory.items():
            self.table[self.entry(slot)] = address_of(array)

    def script(self, work: Sequence[Launch | Repeat], sizes: Mapping[str, int], large: bool) -> "Script | Relay":
        if not any(map(is_sum, work)):
            return Script(self, work, sizes, large)
        assert self._collective
        return Relay(work, self._collective, lambda leg: Script(self, leg, sizes, large).run, self._address)

    def _address(self, buffer: Buffer) -> int:
        return int(self.table[self.entry(buffer.slot)]) + buffer.offset

    def call(
        self, sizes: Mapping[str, int], inputs: Sequence[Signature], outputs: Sequence[Signature]
    ) -> "ProgramCall":
        return ProgramCall(self, sizes, len(inputs), outputs)

    def direct(self, sizes: Mapping[str, int], slots: Sequence[Slot]) -> DirectCall:
        run = Script(self, self.program.step, sizes, _is_large(self.program.step, sizes)).run
        entries, table, status = list(map(self.entry, slots)), self.table.data, self.status.data

        def call(addresses: Sequence[int]) -> tuple[int, int]:
            for number, address in enumerate(addresses):
                table[entries[number]] = address
            run()
            return status[0], status[FAILED_VALUE]

        return call


class Script:
    """Launches at one set of sizes, as the %Call record that the driver reads."""

    def __init__(
        self, loaded: LoadedProgram, work: Sequence[Launch | Repeat], sizes: Mapping[str, int], large: bool
    ) -> None:
        self._loaded, self._sizes = loaded, sizes
        self._pool = pool_of(loaded.threads) if large and loaded.threads > 1 else None
        self._scratch_bytes = loaded.scratch_stride * loaded.threads
        self._native = driver().run if large else driver().run_holding_gil
        count, records = 0, []
        for item in work:
            launches = [launch for launch in launches_of([item]) if dims.evaluate(launch.tasks, sizes) > 0]
            steps = self._steps(item, launches)
            count += len(launches) * len(steps)
            records.append(steps.ravel())
        addresses = map(address_of, (loaded.table, loaded.arguments, loaded.scratch))
        header = [self._pool.address if self._pool else 0, *addresses, loaded.scratch_stride, count]
        header.append(driver().modes[loaded.program.flushes])
        self._words = np.concatenate([header, *records])
        self._address = address_of(self._words)

    def _steps(self, item: Launch | Repeat, launches: Sequence[Launch]) -> HostArray:
        """The %Launch records of `launches`, in a row for each step of `item`.

        Steps differ only in their tracks, so a sequence of a new length costs no Python for each of them.
        """
        loaded, sizes = self._loaded, self._sizes
        words: list[int] = []
        tracked: list[tuple[int, int]] = []
        for launch in launches:
            tasks = dims.evaluate(launch.tasks, sizes)
            shared = self._pool is not None and tasks > 1 and dims.evaluate(launch.work, sizes) >= SHARED_LAUNCH
            splits = min(launch.splits, math.ceil(loaded.threads / tasks)) if shared else 1
            words += loaded.kernels[launch.routine], tasks * splits, shared, len(launch.buffers) + len(launch.sizes)
            for buffer in launch.buffers:
                if buffer.slot.space is Space.TRACK:
                    tracked.append((len(words), buffer.slot.number))
                words += loaded.entry(buffer.slot), buffer.offset
            for size in launch.sizes:
                words += 0, dims.evaluate(size, {**sizes, SPLITS: splits})
        steps = np.array([words], np.int64)
        if isinstance(item, Repeat):
            positions = item.positions(sizes)
            places = [track.places(positions, sizes, loaded.entry) for track in item.tracks]
            steps = steps.repeat(len(positions), 0)
            for column, number in tracked:
                steps[:, column : column + 2] = places[number]
        return steps

    def run(self) -> None:
        pool = self._pool
        if pool is None:
            self._native(self._address)
            return
        with pool.lock.held:
            if not pool.started:
                pool.start()
            scratch = _shared_scratch.get(pool)
            if scratch is None or len(scratch) < self._scratch_bytes:
                scratch = _shared_scratch[pool] = allocate((self._scratch_bytes,), DataType.UINT8)
            self._words[SCRATCH] = address_of(scratch)
            self._native(self._address)


def _is_large(work: Sequence[Launch | Repeat], sizes: Mapping[str, int]) -> bool:
    steps = (dims.evaluate(item.count, sizes) if isinstance(item, Repeat) else 1 for item in work)
    launches = ((times, launch) for item, times in zip(work, steps, strict=True) for launch in launches_of([item]))
    total = sum(times * dims.evaluate(launch.work, sizes) for times, launch in launches)
    return total >= SHARED_PROGRAM


class ProgramCall:
    def __init__(
        self, loaded: LoadedProgram, sizes: Mapping[str, int], inputs: int, outputs: Sequence[Signature]
    ) -> None:
        self._loaded, self._sizes = loaded, sizes
        prepare, step = loaded.program.prepare, loaded.program.step
        self._step = loaded.script(step, sizes, _is_large(step, sizes))
        self.prepare = Script(loaded, prepare, sizes, _is_large(prepare, sizes)).run
        self._table, self._status = loaded.table.data, loaded.status.data
        self._inputs = [(loaded.entry(Slot(Space.INPUT, number)), number) for number in range(inputs)]
        self._outputs = [
            (loaded.entry(Slot(Space.OUTPUT, number)), loaded.makers[number], shape, dtype.numpy)
            for number, (shape, dtype) in enumerate(outputs)
        ]

    def start(self) -> None:
        self._step.run()

    def warm_up(self) -> None:
        """The scripts are ready from the start."""

    def run(self, inputs: Sequence[Any]) -> tuple[list[Data], int, int]:
        outputs = self._place(inputs)
        self._step.run()
        return outputs, self._status[0], self._status[FAILED_VALUE]

    def time(self, inputs: Sequence[Any], seconds: list[float]) -> tuple[list[Data], int, int]:
        step = unroll(self._loaded.program.step, self._sizes)
        large = _is_large(step, self._sizes)
        scripts = [self._loaded.script([launch], self._sizes, large) for launch in step]
        outputs = self._place(inputs)
        for script in scripts:
            start = time.perf_counter()
            script.run()
            seconds.append(time.perf_counter() - start)
        return outputs, self._status[0], self._status[FAILED_VALUE]

    def _place(self, inputs: Sequence[HostArray]) -> list[Data]:
        """Point the table at `inputs` and at new arrays for the outputs, which it returns."""
        table = self._table
        for entry, number in self._inputs:
            table[entry] = address_of(inputs[number])
        outputs: list[Data] = []
        for entry, make, shape, dtype in self._outputs:
            array = make(shape, dtype)
            table[entry] = address_of(array)
            outputs.append(array)
        return outputs
