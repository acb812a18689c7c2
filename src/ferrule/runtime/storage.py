"""Tensors that outlive a run, such as weights and optimizer state, and their copies on devices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np

from ferrule.core.dtypes import DataType, HostArray
from ferrule.core.errors import OutOfMemoryError
from ferrule.ir.layout import Layout
from ferrule.ir.views import concrete
from ferrule.runtime.guards import Guard
from ferrule.target.backend import Backend, Data

MOST_CLOCKS = 8


class Clock:
    """Counts the times that one writer has changed its storages in place, which raises all their versions at once."""

    __slots__ = ("ticks",)

    def __init__(self) -> None:
        self.ticks = 0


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
        self.clocks: tuple[Clock, ...] = ()
        """Those of the writers that may change the true copy."""
        self._base, self._clock = 0, Clock()
        self._truth: Replica | Callable[[], HostArray] = initial
        self._replicas: WeakValueDictionary[tuple[Backend, Layout], Replica] = WeakValueDictionary()

    @property
    def version(self) -> int:
        """Rises with every change of the values."""
        version = self._base
        for clock in self.clocks:
            version += clock.ticks
        return version

    @property
    def truth(self) -> Replica | None:
        """The true copy, unless it is on the host."""
        return self._truth if isinstance(self._truth, Replica) else None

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
            self._truth, self._base, self.clocks = make, self.version + 1, ()
            self.guard.visits += 1

    def overwrite(self, values: HostArray) -> None:
        """`write`, but into the true copy where it lies, so that no program has to look at all its storages again."""
        with self.guard.held:
            truth = self.truth
            if truth is None:
                self.write(values)
            self._enrol(self._clock)
            if truth is not None:
                self._clock.ticks += 1
                truth.backend.upload(truth.layout.pack(values), truth.data)

    def has_replica(self, backend: Backend, layout: Layout) -> bool:
        return (backend, layout) in self._replicas

    def replica(self, backend: Backend, layout: Layout) -> Replica:
        """The copy on `backend` in `layout`, which may be out of date."""
        replica = self._replicas.get((backend, layout))
        if replica is None:
            data = backend.allocate(concrete(layout.physical_shape(self.shape)), self.dtype)
            replica = self._replicas[backend, layout] = Replica(backend, layout, data)
        return replica

    def is_current(self, replica: Replica) -> bool:
        return replica is self._truth or replica.version == self.version

    def upload(self, replica: Replica) -> None:
        """Copy the values to `replica` by way of the host."""
        replica.backend.upload(replica.layout.pack(np.asarray(self._values(), self.dtype.numpy)), replica.data)

    def settle(self, replica: Replica, writer: Clock | None) -> None:
        """Record that `replica` is up to date. With a `writer`, it becomes the true copy, for that to change."""
        truth = self.truth
        replica.version = version = self.version
        if truth is None:
            self._truth = replica
        elif writer and truth is not replica:
            truth.version, self._truth = version, replica
            self.guard.visits += 1
        if writer:
            self._enrol(writer)

    def _enrol(self, writer: Clock) -> None:
        if writer not in self.clocks:
            # A writer that is forgotten here comes back before its next run, if it has one.
            version, self.clocks = self.version, (*self.clocks[1 - MOST_CLOCKS :], writer)
            self._base += version - self.version
            self.guard.visits += 1

    def _values(self) -> HostArray:
        truth = self._truth
        if isinstance(truth, Replica):
            return truth.layout.unpack(truth.backend.download(truth.data), self.shape)
        values = truth()
        self._truth = lambda: values
        return np.broadcast_to(values, self.shape)


def zeros(shape: tuple[int, ...], dtype: DataType, guard: Guard) -> Storage:
    return Storage(shape, dtype, lambda: np.zeros((), dtype.numpy), guard)
