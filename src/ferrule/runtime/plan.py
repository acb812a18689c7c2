"""A program on its device, with the memory that it runs over."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace

from ferrule.core.dtypes import DataType
from ferrule.core.errors import OutOfMemoryError
from ferrule.core.settings import Optimization, Settings
from ferrule.ir.value import TensorType
from ferrule.runtime.guards import Guard, Guards
from ferrule.runtime.refreshing import Refresher
from ferrule.runtime.storage import Clock, Replica, Storage
from ferrule.target.backend import Backend, Call, Data, Signature
from ferrule.target.program import Program, Slot, Space, buffers_of


class Site:
    """A device, and one arena on it for all the programs that take turns under `guard`."""

    def __init__(self, backend: Backend, threads: int, guard: Guard, disabled: Iterable[Optimization] = ()) -> None:
        self.backend, self.threads, self.guard = backend, threads, guard
        settings = Settings.read()
        self.settings = replace(settings, disabled=settings.disabled.union(disabled))
        self.paused: object = None
        """The run that has left values in the arena for its second half."""
        self.wrap: Callable[[Call, Program], Call] = lambda call, program: call
        """What is put around each call of a program."""
        self._release_arena()

    def _release_arena(self) -> None:
        self.arena: Data = self.backend.allocate((0,), DataType.UINT8)

    def reserve(self, nbytes: int) -> None:
        if nbytes > self.arena.shape[0]:
            self.guard.visits += 1
            self._release_arena()  # First, so that the old and the new never have to fit together.
            self.arena = self.backend.allocate((nbytes,), DataType.UINT8)


class Plan:
    """One bucket's program. It changes the storages whose numbers are in `written`, as `clock` counts.

    It is attached for as long as its `visits` are those of `guard`.
    """

    def __init__(
        self,
        program: Program,
        site: Site,
        storages: Sequence[Storage],
        written: Container[int],
        clock: Clock,
        guard: Guard | Guards,
        results: Sequence[Signature],
    ) -> None:
        self.program, self._site, self._storages, self._written = program, site, storages, written
        self._clock, self._guard, self.visits = clock, guard, -1
        self._check_memory(sum(math.prod(shape) * dtype.itemsize for shape, dtype in results))
        self.loaded = site.backend.load(program, site.threads)
        self.rest = site.backend.load(program.rest, site.threads) if program.rest else None
        self._prepared = site.backend.allocate((program.prepared_bytes,), DataType.UINT8)
        self._prepared_from: list[int] | None = None
        self._replicas: list[Replica] = []
        read = {buffer.slot for buffer in buffers_of(program.prepare)}
        self._watched = [storage for number, storage in enumerate(storages) if Slot(Space.STATE, number) in read]
        self.writers: list[Clock] = []
        """The clocks of others who change a state that this plan has a copy of, or prepares values from."""
        self._refresher = Refresher(site.backend, site.threads, site.settings)
        self._refresh: Callable[[], None] | None = None

    def _check_memory(self, result_bytes: int) -> None:
        program, backend = self.program, self._site.backend
        state_bytes = sum(
            layout.nbytes(TensorType(storage.shape, storage.dtype))
            for storage, layout in zip(self._storages, program.state_layouts, strict=True)
            if not storage.has_replica(backend, layout)
        )
        working_bytes = max(program.arena_bytes - self._site.arena.shape[0], 0) + program.prepared_bytes
        needed, free = state_bytes + working_bytes + result_bytes, backend.free_bytes()
        if needed > free:
            raise OutOfMemoryError(
                f"the plan needs {needed:,} bytes ({state_bytes:,} for weights and state, {working_bytes:,} for "
                f"intermediate values and {result_bytes:,} for results), but {backend.name} has {free:,} free. "
                "Use a smaller batch or a smaller network."
            )

    def attach(self, call: Call) -> None:
        """Bring the state up to date on the device, and everything that is derived from it."""
        self.visits = -1
        self._site.reserve(self.program.arena_bytes)
        self.gather()
        visits, self.visits = self.visits, -1
        versions = [storage.version for storage in self._watched]
        if versions != self._prepared_from:
            call.prepare()
            self._prepared_from = versions
        self.visits = visits

    def gather(self) -> None:
        """Bring the state up to date on the device, and tell the program where it is."""
        site, layouts = self._site, self.program.state_layouts
        pairs = [(x, x.replica(site.backend, layout)) for x, layout in zip(self._storages, layouts, strict=True)]
        self._replicas, self._refresh = [replica for _, replica in pairs], None
        self._refresher.bind([(storage, replica) for storage, replica in pairs if not storage.is_current(replica)])()
        for number, (storage, replica) in enumerate(pairs):
            storage.settle(replica, self._clock if number in self._written else None)
        memory = {Slot(Space.STATE, number): replica.data for number, replica in enumerate(self._replicas)}
        for loaded in filter(None, (self.loaded, self.rest)):
            loaded.bind(memory | {Slot(Space.ARENA): site.arena, Slot(Space.PREPARED): self._prepared})
        self._copies = [(x, replica) for x, replica in pairs if x.clocks and replica is not x.truth]
        self._prepares = any(storage.clocks for storage in self._watched)
        derived = (*self._watched, *(storage for storage, _ in self._copies))
        self.writers = list({clock for storage in derived for clock in storage.clocks})
        self._ticks = [clock.ticks for clock in self.writers]
        self.visits = self._guard.visits

    def catch_up(self, call: Call) -> None:
        """Renew the copies and the prepared values of an attached plan, if one of its `writers` has run."""
        ticks = [clock.ticks for clock in self.writers]
        if ticks != self._ticks:
            if self._copies:
                self._refresh = self._refresh or self._refresher.bind(self._copies)
                self._refresh()
            if self._prepares:
                self._prepared_from = None
                call.prepare()
            self._ticks = ticks
