"""Bringing replicas up to date: by a program of copies if the true one is on their device, or else through the host."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from ferrule.core.settings import Settings
from ferrule.ir.function import Function
from ferrule.ir.layout import Layout
from ferrule.ir.leaves import State
from ferrule.ir.value import TensorType
from ferrule.runtime.compiling import compile_function
from ferrule.runtime.storage import Replica, Storage
from ferrule.target.backend import Backend, Call, Loaded
from ferrule.target.program import Slot, Space

MOST_PROGRAMS = 4

Route = tuple[TensorType, Layout, Layout]
"""A tensor, the layout that it has, and the one that it is wanted in."""


class Refresher:
    def __init__(self, backend: Backend, threads: int, settings: Settings) -> None:
        self._backend = backend
        self._load = lru_cache(MOST_PROGRAMS)(partial(_load, backend, threads, settings))

    def bind(self, copies: Sequence[tuple[Storage, Replica]]) -> Callable[[], None]:
        """What refreshes `copies`. It serves until a true copy moves, or until the next call of this."""
        routes, memory, distant = [], [], []
        for storage, replica in copies:
            truth = storage.truth
            if truth and truth.backend is self._backend:
                routes.append((TensorType(storage.shape, storage.dtype), truth.layout, replica.layout))
                memory += [truth.data, replica.data]
            else:
                distant.append((storage, replica))
        call = None
        if routes:
            loaded, call = self._load(tuple(routes))
            loaded.bind({Slot(Space.STATE, number): data for number, data in enumerate(memory)})

        def refresh() -> None:
            if call:
                call.start()
            for storage, replica in distant:
                storage.upload(replica)

        return refresh


def _load(backend: Backend, threads: int, settings: Settings, routes: Sequence[Route]) -> tuple[Loaded, Call]:
    """A program that copies each even state to the one after it."""
    function = Function(
        inputs=(),
        states=tuple(tensor for tensor, _, _ in routes for _ in range(2)),
        outputs=(),
        updates={2 * number + 1: State(2 * number, tensor)() for number, (tensor, _, _) in enumerate(routes)},
        layouts=dict(enumerate(layout for _, *layouts in routes for layout in layouts)),
    )
    loaded = backend.load(compile_function(function, {}, backend.compiler, settings), threads)
    return loaded, loaded.call({}, [], [])
