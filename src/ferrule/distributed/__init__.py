"""Data-parallel training in several processes, on one machine or many. It needs the `mpi` extra."""

from ferrule.distributed.starting import init
from ferrule.runtime.communicator import Communicator

__all__ = ["Communicator", "init"]
