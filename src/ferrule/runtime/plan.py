"""A program on its device, with the memory that it runs over."""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from ferrule.core.dtypes import DataType
from ferrule.core.errors import OutOfMemoryError
from ferrule.core.settings import Optimization, Settings
from ferrule.ir.value import TensorType
from ferrule.runtime.storage import Guard, Replica, Storage
from ferrule.target.backend import Backend, Call, Data, Signature
from ferrule.target.program import Program, Slot, Space, buffers_of


class Site:
    """A device, and one arena on it for all the programs that take turns under `guard`."""

    def __init__(self, backend: Backend, threads: int, guard: Guard, disabled: Iterable[Optimization] = ()) -> None:
        self.backend, self.threads, self.guard = backend, threads, guard
        settings = Settings.read()
        self.settings = replace(settings, disabled=settings.disabled.union(disabled))
        self._release_arena()

    def _release_arena(self) -> None:
        self.arena: Data = self.backend.allocate((0,), DataType.UINT8)

    def reserve(self, nbytes: int) -> None:
        if nbytes > self.arena.shape[0]:
            self._release_arena()  # First, so that the old and the new never have to fit together.
            self.arena = self.backend.allocate((nbytes,), DataType.UINT8)


class Plan:
    """One bucket's program. It changes the storages whose numbers are in `written`."""

    def __init__(
        self,
        program: Program,
        site: Site,
        storages: Sequence[Storage],
        written: Container[int],
        results: Sequence[Signature],
    ) -> None:
        self.program, self._site, self._storages, self._written = program, site, storages, written
        self._check_memory(sum(math.prod(shape) * dtype.itemsize for shape, dtype in results))
        self.loaded = site.backend.load(program, site.threads)
        self._prepared = site.backend.allocate((program.prepared_bytes,), DataType.UINT8)
        self._prepared_from: list[int] | None = None
        self._replicas: list[Replica] = []
        read = {buffer.slot for buffer in buffers_of(program.prepare)}
        self._watched = [storage for number, storage in enumerate(storages) if Slot(Space.STATE, number) in read]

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

    def refresh(self, storage: Storage) -> bool:
        """Upload one storage of an attached plan. False if values are derived from it, which takes `attach`."""
        if storage in self._watched:
            return False
        number = self._storages.index(storage)
        storage.replica(self._site.backend, self.program.state_layouts[number], writing=number in self._written)
        return True

    def attach(self, call: Call) -> None:
        """Bring the state up to date on the device, and everything that is derived from it."""
        site = self._site
        site.guard.visits += 1
        site.reserve(self.program.arena_bytes)
        self._replicas = [
            storage.replica(site.backend, layout, writing=number in self._written)
            for number, (storage, layout) in enumerate(zip(self._storages, self.program.state_layouts, strict=True))
        ]
        memory = {Slot(Space.STATE, number): replica.data for number, replica in enumerate(self._replicas)}
        self.loaded.bind(memory | {Slot(Space.ARENA): site.arena, Slot(Space.PREPARED): self._prepared})
        versions = [storage.version for storage in self._watched]
        if versions != self._prepared_from:
            call.prepare()
            self._prepared_from = versions
