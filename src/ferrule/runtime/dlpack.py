"""Sharing memory with other array libraries through DLPack, for what NumPy cannot: GPUs and bfloat16."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

import numpy as np

from ferrule.core.dtypes import DataType, HostArray
from ferrule.core.errors import DataTypeError, DeviceError
from ferrule.target.backend import Data, DeviceArray, Lendable

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
ENCODINGS = {x: (TYPE_CODES[x._kind], x.bits) for x in DataType if x._kind in TYPE_CODES and x.bits >= 8}
DATA_TYPES = {encoding: dtype for dtype, encoding in ENCODINGS.items()}
MAJOR_VERSION = 1
READ_ONLY, IS_COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_is_capsule = ctypes.PYFUNCTYPE(c_int32, py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def _versioned_in(capsule: object) -> _Versioned | None:
    name = b"dltensor_versioned"
    return _Versioned.from_address(_capsule_pointer(capsule, name)) if _is_capsule(capsule, name) else None


def _tensor_in(capsule: object) -> _Tensor:
    if (versioned := _versioned_in(capsule)) is None:
        if not _is_capsule(capsule, b"dltensor"):
            raise DataTypeError("the array cannot be shared: its __dlpack__ gives no capsule, or a used one.")
        return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    if versioned.major != MAJOR_VERSION:  # Its other fields may lie anywhere.
        raise DataTypeError(f"the array has version {versioned.major} of DLPack, and Ferrule knows {MAJOR_VERSION}.")
    tensor: _Tensor = versioned.tensor
    return tensor


def is_writable(owner: object) -> bool:
    """Whether the memory that `owner` keeps alive may be written, and the array that it came from would show that."""
    if isinstance(owner, np.ndarray):
        return owner.flags.writeable
    versioned = _versioned_in(owner)
    return versioned is None or not versioned.flags & (READ_ONLY | IS_COPIED)


class _Memory:
    """Lets NumPy describe memory, as unsigned integers, and keep its `owner` alive."""

    def __init__(
        self, owner: object, address: int, shape: tuple[int, ...], width: int, strides: tuple[int, ...] | None
    ) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": shape,
            "typestr": np.dtype(f"u{width}").str,
            "strides": strides and tuple(stride * width for stride in strides),
        }


def host_view(
    owner: object, address: int, shape: tuple[int, ...], dtype: DataType, strides: tuple[int, ...] | None
) -> HostArray:
    """The memory at `address` as an array that keeps `owner` alive. `strides` count elements."""
    return np.asarray(_Memory(owner, address, shape, dtype.itemsize, strides or None)).view(dtype.numpy)


def consume(source: Any, gpu: int | None, stream: int | None) -> Data:
    """The memory of `source`, which is on the host or on `gpu`, ready to be read on `stream`."""
    device_type, number = source.__dlpack_device__()
    on_host = device_type in (CPU, CUDA_HOST)
    if not on_host and (device_type not in (CUDA, CUDA_MANAGED) or number != gpu):
        here = "the CPU" if gpu is None else f"GPU {gpu}"
        raise DeviceError(f"the array is on another device than {here}. Move it there, or to the host.")
    try:
        capsule = _export(source, {} if on_host else {"stream": stream})
    except (BufferError, RuntimeError) as error:
        raise DataTypeError(f"the array cannot be shared: {error}") from error
    # The capsule is kept unconsumed, so that its own destructor gives the memory back.
    tensor = _tensor_in(capsule)
    dtype = DATA_TYPES.get((tensor.code, tensor.bits)) if tensor.lanes == 1 else None
    if dtype is None:
        raise DataTypeError(f"arrays of {getattr(source, 'dtype', 'this type')} are not supported.")
    address, shape = (tensor.data or 0) + tensor.byte_offset, tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
    if 0 in shape:
        return np.empty(shape, dtype.numpy)
    if on_host:
        view = host_view(capsule, address, shape, dtype, strides)
        view.flags.writeable = is_writable(capsule)
        return view
    return DeviceArray(address, shape, dtype, number, capsule, None if _is_row_major(shape, strides) else strides)


def _export(source: Any, options: dict[str, Any]) -> object:
    if getattr(source, "requires_grad", False):  # PyTorch shares a parameter's values only without their history.
        source = source.detach()
    try:
        return source.__dlpack__(max_version=(MAJOR_VERSION, 0), **options)  # It can share read-only memory.
    except TypeError:
        return source.__dlpack__(**options)


def _is_row_major(shape: tuple[int, ...], strides: tuple[int, ...] | None) -> bool:
    expected = 1
    for extent, stride in zip(reversed(shape), reversed(strides or ()), strict=False):
        if extent != 1 and stride != expected:
            return False
        expected *= extent
    return True


def device_of(data: Data) -> tuple[int, int]:
    return (CUDA, data.gpu) if isinstance(data, DeviceArray) else (CPU, 0)


def produce(data: Data, max_version: tuple[int, int] | None, copy: bool | None = None) -> object:
    """A capsule for `data`. NumPy makes it, with a native deleter, and then it is told the type and device."""
    if isinstance(data, DeviceArray):
        dtype = data.dtype
        if isinstance(data.owner, Lendable):
            data.owner.lend()
        stand_in: HostArray = np.asarray(_Memory(data, data.address, data.shape, dtype.itemsize, data.strides))
    else:
        dtype = DataType(data.dtype)
        stand_in = data.view(f"u{dtype.itemsize}")
    capsule = stand_in.__dlpack__(max_version=max_version, copy=copy)
    tensor = _tensor_in(capsule)
    tensor.code, tensor.bits = ENCODINGS[dtype]
    tensor.device_type, tensor.device_id = device_of(data)
    if 0 in data.shape:
        tensor.data = None
    return capsule
