"""Sums between GPUs by NVIDIA's collective library."""

import ctypes
from ctypes import byref, c_char_p, c_size_t, c_void_p

from ferrule.backends.cuda.context import load_library
from ferrule.core.dtypes import DataType
from ferrule.core.errors import DeviceError
from ferrule.target.collective import Collective

TYPES = {DataType.FLOAT32: 7, DataType.FLOAT64: 8}
SUM = 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Nccl:
    """All ranks of `collective` make one together, each with a GPU of its own, whose context must be current."""

    def __init__(self, collective: Collective) -> None:
        address, fault = _UniqueId(), None
        try:
            self._library = load_library("nccl")
            self._library.ncclGetErrorString.restype = c_char_p
            if collective.rank == 0:
                self._call("GetUniqueId", byref(address))
        except DeviceError as error:
            fault = f"rank {collective.rank}: {error}"
        offers = collective.gather((bytes(address), fault))  # The others must not wait for a rank that has failed.
        if faults := [fault for _, fault in offers if fault]:
            raise DeviceError(faults[0])
        self._handle, address = c_void_p(), _UniqueId.from_buffer_copy(offers[0][0])
        self._call("CommInitRank", byref(self._handle), collective.size, address, collective.rank)

    def add_up(self, address: int, nbytes: int, dtype: DataType, stream: int) -> None:
        """Queue a sum in place."""
        block, count = c_void_p(address), c_size_t(nbytes // dtype.itemsize)
        self._call("AllReduce", block, block, count, TYPES[dtype], SUM, self._handle, c_void_p(stream))

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, f"nccl{function}")(*arguments):
            reason = self._library.ncclGetErrorString(status).decode()
            raise DeviceError(f"nccl{function} failed: {reason}. With NCCL_DEBUG=WARN, the library says more.")
