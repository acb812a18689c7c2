"""Where the elements of other libraries' arrays lie, so that kernels can work on them in place."""

from functools import lru_cache
from typing import Any

import numpy as np

from ferrule.backends.cpu.memory import address_of
from ferrule.core.dtypes import DataType
from ferrule.kernels.arrangement import Arrangement, checked_shape, row_major
from ferrule.runtime import array as results
from ferrule.runtime import dlpack
from ferrule.runtime.device import Device, backend_of
from ferrule.runtime.feeding import host_array
from ferrule.target.backend import DeviceArray

CPU = Device("cpu")

Location = tuple[object, int, Arrangement, Device]
"""What keeps the memory alive, its address, the elements in it, and its device."""


def locate(source: Any) -> Location | None:
    """That of a NumPy array, a graph's result or anything with DLPack. None if kernels cannot use it as it is."""
    if type(source) is np.ndarray:
        arrangement, address = _arrangement_of(source.dtype, source.shape, source.strides), address_of(source)
        return None if arrangement is None or address % source.itemsize else (source, address, arrangement, CPU)
    if isinstance(source, np.ndarray):
        return locate(host_array(source, only_real=False))
    if isinstance(source, results.Array):
        data = source._data
    elif hasattr(source, "__dlpack__"):
        kind, number = source.__dlpack_device__()
        backend = backend_of(Device(f"gpu:{number}") if kind in (dlpack.CUDA, dlpack.CUDA_MANAGED) else CPU)
        data = dlpack.consume(source, backend.gpu, backend.stream)
    else:
        return None
    if not isinstance(data, DeviceArray):
        return locate(data)
    arrangement = Arrangement(data.dtype, checked_shape(data.shape), data.strides or row_major(data.shape))
    return data.owner, data.address, arrangement, Device(f"gpu:{data.gpu}")


@lru_cache(maxsize=1024)
def _arrangement_of(dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]) -> Arrangement | None:
    """That of a NumPy array, if kernels can work on its memory."""
    ours = DataType(dtype)
    if not dtype.isnative or ours.bits < 8 or any(stride % ours.itemsize for stride in strides):
        return None
    return Arrangement(ours, checked_shape(shape), tuple(stride // ours.itemsize for stride in strides))
