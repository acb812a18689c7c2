"""A `Collective` on MPI. Importing this module starts the library."""

import os
import sys
import time
from typing import NoReturn, TypeVar

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5

from ferrule.core.dtypes import HostArray
from ferrule.core.errors import DistributedError

EAGER_SECONDS = 0.02  # How long a rank that waits for the others keeps its core, as it does between two steps.
NAP_SECONDS = 0.001
MOST_ELEMENTS = 2**28  # Before MPI 4, a count has 32 bits.

T = TypeVar("T")


class Mpi:
    """It has a communicator of its own, so a program's other uses of MPI do not disturb it."""

    def __init__(self) -> None:
        self._world = pkl5.Intracomm(MPI.COMM_WORLD.Dup())  # This kind sends large arrays without copying them.
        self._machine = self._world.Split_type(MPI.COMM_TYPE_SHARED)
        self.rank, self.size = self._world.Get_rank(), self._world.Get_size()
        self.vendor = MPI.get_vendor()[0]
        self._process, self._any_thread = os.getpid(), MPI.Query_thread() >= MPI.THREAD_SERIALIZED

    @property
    def is_running(self) -> bool:
        return not MPI.Is_finalized()

    def unanimous(self, key: int) -> bool:
        if os.getpid() != self._process:
            raise DistributedError(f"process {os.getpid()} is a fork of rank {self.rank}, and no rank itself.")
        if not (self._any_thread or MPI.Is_thread_main()):
            raise DistributedError(f"{self.vendor} was started for one thread, and this is another.")
        extremes = np.array([key, -key], np.int64)
        request = self._world.Iallreduce(MPI.IN_PLACE, extremes, MPI.MAX)
        # The library's own wait would spin for as long as another rank compiles or saves.
        patience = time.perf_counter() + EAGER_SECONDS
        while not request.Test():
            if time.perf_counter() > patience:
                time.sleep(NAP_SECONDS)
        return bool(extremes[0] == -extremes[1])

    def gather(self, item: T) -> list[T]:
        return self._world.allgather(item)

    def gather_on_machine(self, item: T) -> list[T]:
        """The `item` of each rank on this machine."""
        return self._machine.allgather(item)

    def broadcast(self, item: T) -> T:
        received: T = self._world.bcast(item)
        return received

    def add_up(self, array: HostArray) -> None:
        for start in range(0, array.size, MOST_ELEMENTS):
            self._world.Allreduce(MPI.IN_PLACE, array[start : start + MOST_ELEMENTS])

    def abort(self) -> NoReturn:
        sys.stdout.flush()
        sys.stderr.flush()
        self._world.Abort(1)
