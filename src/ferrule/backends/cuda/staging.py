"""Uploads that overlap the running step: from pinned memory, on a stream of their own."""

import ctypes
import math
from collections.abc import Callable
from functools import partial

import numpy as np
from cuda.bindings import driver as cu

from ferrule.backends.cuda.context import Context, checked
from ferrule.backends.cuda.memory import Allocation
from ferrule.core.dtypes import DataType, HostArray
from ferrule.core.errors import OutOfMemoryError
from ferrule.target.backend import DeviceArray


class _Buffers:
    """`nbytes` of pinned memory at `host`, as many on the GPU, and a stream between them."""

    def __init__(self, context: Context, nbytes: int) -> None:
        self._context, self.nbytes = context, nbytes
        self._releases: list[Callable[[], object]] = []
        with context, context.capturing.held:
            self.device = Allocation(context, nbytes)
            checked(cu.cuStreamSynchronize(context.stream))  # Only then may another stream use that memory.
            status, pointer = cu.cuMemAllocHost(nbytes)
            if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise OutOfMemoryError(f"the host cannot pin {nbytes:,} bytes for a batch. Use a smaller one.")
            self.host = int(checked((status, pointer)))
            self._releases.append(partial(cu.cuMemFreeHost, self.host))
            self.stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._releases.append(partial(cu.cuStreamDestroy, self.stream))

    def __del__(self) -> None:
        self._context.retired += self._releases


class PinnedStage:
    """A `Stage`, which grows to the largest array that has passed through it."""

    def __init__(self, context: Context, gpu: int) -> None:
        self._context, self._gpu = context, gpu
        self._buffers: _Buffers | None = None

    def room(self, shape: tuple[int, ...], dtype: DataType) -> HostArray:
        buffers = self._holding(math.prod(shape) * dtype.itemsize)
        memory = (ctypes.c_char * buffers.nbytes).from_address(buffers.host)
        memory.owner = buffers  # type: ignore[attr-defined]
        return np.ndarray(shape, dtype.numpy, memoryview(memory))

    def send(self, array: HostArray) -> DeviceArray:
        buffers, dtype = self._holding(array.nbytes), DataType(array.dtype)
        if array.ctypes.data != buffers.host:
            self.room(array.shape, dtype)[...] = array
        with self._context:
            checked(cu.cuMemcpyHtoDAsync(buffers.device.address, buffers.host, array.nbytes, buffers.stream))
            checked(cu.cuStreamSynchronize(buffers.stream))
        return DeviceArray(buffers.device.address, array.shape, dtype, self._gpu, buffers)

    def _holding(self, nbytes: int) -> _Buffers:
        if self._buffers is None or self._buffers.nbytes < nbytes:
            self._buffers = _Buffers(self._context, nbytes + nbytes // 8 + 1)  # Lengths may vary from batch to batch.
        return self._buffers
