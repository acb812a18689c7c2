"""Tensors that outlive a run, such as weights and optimizer state, and their copies on devices."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np

from ferrule.core.dtypes import DataType, HostArray
from ferrule.core.errors import OutOfMemoryError
from ferrule.core.locks import Lock
from ferrule.ir.layout import Layout
from ferrule.ir.views import concrete
from ferrule.target.backend import Backend, Data


class Guard(Lock):
    """Protects a family of storages. While `visits` stands still nobody else has used any of them, so a
    program that runs again need not look at them one by one."""

    def __init__(self) -> None:
        super().__init__()
        self.visits = 0


class Guards:
    """Several guards, used as one. Whoever holds a guard must not go on to take others, so take them all at once."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._guards = sorted(guards, key=id)  # One order for all, so that no two threads wait for each other.

    @property
    def visits(self) -> int:
        return sum(guard.visits for guard in self._guards)

    @property
    @contextmanager
    def held(self) -> Iterator[None]:
        with ExitStack() as stack:
            for guard in self._guards:
                stack.enter_context(guard.held)
            yield


def combine(guards: Iterable[Guard]) -> Guard | Guards:
    distinct = set(guards)
    return distinct.pop() if len(distinct) == 1 else Guards(distinct)


@dataclass(eq=False)
class Replica:
    """A storage's values as of `version`, on one device in one layout."""

    backend: Backend
    layout: Layout
    data: Data
    version: int = -1


class Storage:
    """One tensor with one true copy and a version. Every other copy is a cache, kept only by its users.

    `initial` gives the first values, when they are first needed.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DataType, initial: Callable[[], HostArray], guard: Guard) -> None:
        self.shape, self.dtype, self.guard = shape, dtype, guard
        self.version = 0
        self._truth: Replica | Callable[[], HostArray] = initial
        self._replicas: WeakValueDictionary[tuple[Backend, Layout], Replica] = WeakValueDictionary()

    def read(self) -> HostArray:
        """A copy of the values."""
        with self.guard.held:
            try:
                return np.array(self._values(), self.dtype.numpy, order="C")
            except MemoryError as error:
                raise OutOfMemoryError(f"the host has no room for {self.dtype} of shape {self.shape}.") from error

    def write(self, values: HostArray) -> None:
        """Replace the values by `values`, which have the right shape and must not change afterwards."""
        self.defer(lambda: values)

    def defer(self, make: Callable[[], HostArray]) -> None:
        """Replace the values by those that `make` gives, if they are ever needed."""
        with self.guard.held:
            self._truth = make
            self.version += 1
            self.guard.visits += 1

    def has_replica(self, backend: Backend, layout: Layout) -> bool:
        return (backend, layout) in self._replicas

    def replica(self, backend: Backend, layout: Layout, *, writing: bool) -> Replica:
        """An up-to-date copy. With `writing`, it becomes the true one, and all others go stale."""
        self.guard.visits += 1
        replica = self._replicas.get((backend, layout))
        if replica is None:
            data = backend.allocate(concrete(layout.physical_shape(self.shape)), self.dtype)
            replica = self._replicas[backend, layout] = Replica(backend, layout, data)
        if replica.version != self.version:
            backend.upload(layout.pack(np.asarray(self._values(), self.dtype.numpy)), replica.data)
        if writing or not isinstance(self._truth, Replica):
            self._truth = replica
        self.version += writing
        replica.version = self.version
        return replica

    def _values(self) -> HostArray:
        truth = self._truth
        if isinstance(truth, Replica):
            return truth.layout.unpack(truth.backend.download(truth.data), self.shape)
        values = truth()
        self._truth = lambda: values
        return np.broadcast_to(values, self.shape)
