"""The half of the CUDA back end that owns a GPU."""

import math

import numpy as np
from cuda.bindings import driver as cu

from ferrule.backends.cuda.compiler import CudaCompiler
from ferrule.backends.cuda.context import Context, checked
from ferrule.backends.cuda.exchange import Exchange
from ferrule.backends.cuda.launcher import LoadedProgram
from ferrule.backends.cuda.libraries.attention import CudnnAttention
from ferrule.backends.cuda.libraries.convolution import CudnnConvolution
from ferrule.backends.cuda.libraries.cublas import Cublas
from ferrule.backends.cuda.libraries.cudnn import Cudnn
from ferrule.backends.cuda.memory import Allocation
from ferrule.backends.cuda.staging import PinnedStage
from ferrule.core.dtypes import DataType, HostArray
from ferrule.target.backend import Data, DeviceArray
from ferrule.target.collective import Collective
from ferrule.target.program import Program

LIBRARIES: dict[str, type[Cublas | Cudnn]] = {
    "cublaslt": Cublas,
    "cudnn": CudnnConvolution,
    "cudnn_attention": CudnnAttention,
}


class CudaBackend:
    """Everything runs on one stream, in the order in which it was asked for."""

    def __init__(self, gpu: int) -> None:
        self.gpu, self.context = gpu, Context(gpu)
        self.name, self.stream = self.context.name, int(self.context.stream)
        self.compiler = CudaCompiler(self.context.architecture)
        self.exchange: Exchange | None = None
        self._libraries: dict[str, Cublas | Cudnn] = {}

    def library(self, name: str) -> Cublas | Cudnn:
        """A library is loaded when a program first needs it."""
        if name not in self._libraries:
            self._libraries[name] = LIBRARIES[name](self.context)
        return self._libraries[name]

    def free_bytes(self) -> int:
        return self.context.free_bytes()

    def allocate(self, shape: tuple[int, ...], dtype: DataType) -> DeviceArray:
        with self.context:
            memory = Allocation(self.context, math.prod(shape) * dtype.itemsize)
        return DeviceArray(memory.address, shape, dtype, self.gpu, memory)

    def address_of(self, array: DeviceArray) -> int:
        return array.address

    def clear(self, array: DeviceArray) -> None:
        with self.context:
            nbytes = math.prod(array.shape) * array.dtype.itemsize
            checked(cu.cuMemsetD8Async(array.address, 0, nbytes, self.context.stream))
            checked(cu.cuStreamSynchronize(self.context.stream))

    def upload(self, source: Data, destination: DeviceArray) -> None:
        nbytes, stream = math.prod(source.shape) * source.dtype.itemsize, self.context.stream
        with self.context:
            if isinstance(source, DeviceArray):
                checked(cu.cuMemcpyDtoDAsync(destination.address, source.address, nbytes, stream))
            else:
                dense = np.ascontiguousarray(source)
                checked(cu.cuMemcpyHtoDAsync(destination.address, dense.ctypes.data, nbytes, stream))
            checked(cu.cuStreamSynchronize(stream))

    def download(self, source: DeviceArray) -> HostArray:
        array = np.empty(source.shape, source.dtype.numpy)
        with self.context:
            checked(cu.cuMemcpyDtoHAsync(array.ctypes.data, source.address, array.nbytes, self.context.stream))
            checked(cu.cuStreamSynchronize(self.context.stream))
        return array

    def stage(self) -> PinnedStage:
        return PinnedStage(self.context, self.gpu)

    def join(self, collective: Collective) -> None:
        self.exchange = self.exchange or Exchange(self.context, collective)

    def load(self, program: Program, threads: int) -> LoadedProgram:
        return LoadedProgram(program, self)
