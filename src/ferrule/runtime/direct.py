"""A program that serves all sizes, and works on its caller's memory where that lies."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

from ferrule.core import dims
from ferrule.core.dtypes import DataType
from ferrule.core.errors import OutOfMemoryError
from ferrule.core.locks import Lock
from ferrule.core.settings import Optimization, Settings
from ferrule.ir.checks import CheckRange
from ferrule.ir.function import Function
from ferrule.runtime.compiling import compile_function
from ferrule.runtime.executable import check_sizes
from ferrule.runtime.storage import Replica, Storage
from ferrule.target.backend import Backend, Data
from ferrule.target.program import Slot, Space, aligned

KEPT_BYTES = 2**16  # Working memory up to this size stays with its sizes. More is borrowed for each run.
SPARE_BYTES = 2**26  # Up to this size, each device keeps the last that was borrowed: fresh pages are slow to touch.

Run = Callable[[list[Any]], None]
"""Takes the address of each source, or the `Storage` of one that is a state, and then the address of the result."""


def allocate_bytes(backend: Backend, nbytes: int) -> Data:
    try:
        return backend.allocate((nbytes,), DataType.UINT8)
    except (MemoryError, ValueError) as error:
        raise OutOfMemoryError(f"{nbytes:,} bytes are needed, but {backend.name} does not have them free.") from error


_spares: dict[Backend, Data] = {}


def _borrow(backend: Backend, nbytes: int) -> Data:
    spare = _spares.pop(backend, None)
    return spare if spare is not None and spare.shape[0] >= nbytes else allocate_bytes(backend, nbytes)


class DirectPlan:
    """`function` has one result: an output, or a new state, which a run that fails a check leaves unwritten.

    Source `n` is its input `n`, or if it is `stored` its state `n`, which never changes and is laid out as it likes.
    Its symbols have their ranges already, which may be open.
    """

    def __init__(
        self, function: Function, backend: Backend, threads: int, settings: Settings, stored: Sequence[int] = ()
    ) -> None:
        # A caller's arrays may start anywhere.
        settings = replace(settings, disabled=settings.disabled | {Optimization.PREPARE, Optimization.ALIGN})
        self.program = compile_function(function, {}, backend.compiler, settings)
        # No memory is set aside for what the caller brings.
        self._loaded = backend.load(replace(self.program, input_bytes=(), output_bytes=()), threads)
        self._backend, self._checks, self._lock = backend, function.checks, Lock()
        self._requirements = function.requirements()
        sources = range(len(function.inputs))
        self._stored = stored
        self._replicas: dict[int, WeakKeyDictionary[Storage, Replica]] = defaultdict(WeakKeyDictionary)
        (self.result,) = (y.type for y in (*function.outputs, *function.updates.values()))
        self._slots = [
            *(Slot(Space.STATE if number in self._stored else Space.INPUT, number) for number in sources),
            Slot(Space.OUTPUT) if function.outputs else Slot(Space.STATE, len(sources)),
            Slot(Space.ARENA),
            *(Slot(Space.OPEN, number) for number in range(len(self.program.open_bytes))),
        ]

    def at(self, sizes: Mapping[str, int]) -> Run:
        """What runs the program at `sizes`, and waits for it."""
        check_sizes(self._requirements, sizes)
        backend, lock, call = self._backend, self._lock, self._loaded.direct(sizes, self._slots)
        needs = [self.program.arena_bytes, *(dims.evaluate(nbytes, sizes) for nbytes in self.program.open_bytes)]
        *offsets, total = accumulate(map(aligned, needs), initial=0)

        def parts_of(memory: Data) -> list[int]:
            start = backend.address_of(memory)
            return [start + offset for offset in offsets]

        kept = allocate_bytes(backend, total) if total <= KEPT_BYTES else None
        kept_parts, stored = [] if kept is None else parts_of(kept), self._stored

        def run(addresses: list[Any]) -> None:
            for number in stored:
                addresses[number] = self._address_of(addresses[number], number)
            memory = _borrow(backend, total) if kept is None else kept
            with lock.held:
                failed, witness = call(addresses + (kept_parts or parts_of(memory)))
            if kept is None and total <= SPARE_BYTES:
                _spares[backend] = memory
            if failed:
                check = self._checks[failed - 1].op
                assert isinstance(check, CheckRange)
                raise check.failure(witness, sizes)

        return run

    def _address_of(self, storage: Storage, number: int) -> int:
        """That of the copy of `storage` in the layout of state `number`, which is made once."""
        replica = self._replicas[number].get(storage)
        if replica is None:
            with storage.guard.held:
                replica = storage.replica(self._backend, self.program.state_layouts[number])
                if not storage.is_current(replica):
                    storage.upload(replica)
                storage.settle(replica, None)
            self._replicas[number][storage] = replica
        return self._backend.address_of(replica.data)
