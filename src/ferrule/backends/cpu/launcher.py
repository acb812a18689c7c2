"""Running a program: one native call, which reads the addresses of its memory from a table."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ferrule.backends.cpu.jit import Engine
from ferrule.backends.cpu.memory import Recycler, address_of, allocate
from ferrule.backends.cpu.pool import driver, pool_of
from ferrule.backends.cpu.targets import Target
from ferrule.core import dims
from ferrule.core.dtypes import DataType, HostArray
from ferrule.target.backend import Data, Signature
from ferrule.target.program import ALIGNMENT, STATUS_BYTES, Launch, Program, Slot, Space, aligned, unroll

# A core does about 50 operations in a nanosecond.
SHARED_LAUNCH = 150_000  # Work from which a launch gains from workers that are already spinning.
SHARED_PROGRAM = 3_000_000  # Work from which a program is worth waking them, and releasing the GIL, for.
RECYCLED_BYTES = 2**16


class LoadedProgram:
    def __init__(self, program: Program, target: Target, threads: int) -> None:
        self.program, self.threads = program, threads
        self._engine = Engine(program.code, target)
        self.kernels = {name: self._engine.address(name) for name in {launch.routine for launch in program.launches}}

        slots = program.slots
        self.entries = {slot: number for number, slot in enumerate(slots, start=1)}
        """Entry 0 of the table stays 0, for sizes. The last one takes the addresses that no launch needs."""
        self.table = np.zeros(len(slots) + 2, np.uint64)
        self.status = np.zeros(STATUS_BYTES // 8, np.int64)
        self.scratch_stride = aligned(max((launch.scratch_bytes for launch in program.launches), default=0))
        self.scratch = allocate((self.scratch_stride * threads,), DataType.UINT8)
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

    def call(
        self, sizes: Mapping[str, int], inputs: Sequence[Signature], outputs: Sequence[Signature]
    ) -> "ProgramCall":
        return ProgramCall(self, sizes, len(inputs), outputs)


class Script:
    """Launches at one set of sizes, as the %Call record that the driver reads."""

    def __init__(
        self, loaded: LoadedProgram, launches: Sequence[Launch], sizes: Mapping[str, int], large: bool
    ) -> None:
        self._pool = pool_of(loaded.threads) if large and loaded.threads > 1 else None
        self._native = driver().run if large else driver().run_holding_gil
        records = []
        for launch in launches:
            tasks = dims.evaluate(launch.tasks, sizes)
            arguments = [(loaded.entry(buffer.slot), buffer.offset) for buffer in launch.buffers]
            arguments += [(0, dims.evaluate(size, sizes)) for size in launch.sizes]
            shared = self._pool is not None and tasks > 1 and launch.work >= SHARED_LAUNCH
            if tasks > 0:
                records.append([loaded.kernels[launch.routine], tasks, shared, len(arguments), *sum(arguments, ())])
        header = [
            self._pool.address if self._pool else 0,
            *map(address_of, (loaded.table, loaded.arguments, loaded.scratch)),
        ]
        header += [loaded.scratch_stride, len(records)]
        self._words = np.array(header + [word for record in records for word in record], np.uint64)
        self._address = address_of(self._words)

    def run(self) -> None:
        pool = self._pool
        if pool is None:
            self._native(self._address)
            return
        with pool.lock.held:
            if not pool.started:
                pool.start()
            self._native(self._address)


def _is_large(launches: Sequence[Launch]) -> bool:
    return sum(launch.work for launch in launches) >= SHARED_PROGRAM


class ProgramCall:
    def __init__(
        self, loaded: LoadedProgram, sizes: Mapping[str, int], inputs: int, outputs: Sequence[Signature]
    ) -> None:
        self._loaded, self._sizes = loaded, sizes
        prepare, step = unroll(loaded.program.prepare, sizes), unroll(loaded.program.step, sizes)
        self._step = Script(loaded, step, sizes, _is_large(step))
        self.prepare = Script(loaded, prepare, sizes, _is_large(prepare)).run
        self._table, self._status = loaded.table.data, loaded.status.data
        self._inputs = [loaded.entry(Slot(Space.INPUT, number)) for number in range(inputs)]
        self._outputs = [
            (loaded.entry(Slot(Space.OUTPUT, number)), loaded.makers[number], shape, dtype.numpy)
            for number, (shape, dtype) in enumerate(outputs)
        ]

    def run(self, inputs: Sequence[Any]) -> tuple[list[Data], int, int]:
        outputs = self._place(inputs)
        self._step.run()
        return outputs, self._status[0], self._status[ALIGNMENT // 8]

    def time(self, inputs: Sequence[Any], seconds: list[float]) -> tuple[list[Data], int, int]:
        step = unroll(self._loaded.program.step, self._sizes)
        large = _is_large(step)
        scripts = [Script(self._loaded, [launch], self._sizes, large) for launch in step]
        outputs = self._place(inputs)
        for script in scripts:
            start = time.perf_counter()
            script.run()
            seconds.append(time.perf_counter() - start)
        return outputs, self._status[0], self._status[ALIGNMENT // 8]

    def _place(self, inputs: Sequence[HostArray]) -> list[Data]:
        """Point the table at `inputs` and at new arrays for the outputs, which it returns."""
        table = self._table
        for entry, array in zip(self._inputs, inputs, strict=True):
            table[entry] = address_of(array)
        outputs: list[Data] = []
        for entry, make, shape, dtype in self._outputs:
            array = make(shape, dtype)
            table[entry] = address_of(array)
            outputs.append(array)
        return outputs
