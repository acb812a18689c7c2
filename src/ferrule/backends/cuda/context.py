"""One GPU as the driver sees it: its context, its streams and its pool of memory."""

import ctypes
import os
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu
from cuda.pathfinder import load_nvidia_dynamic_lib

from ferrule.backends.cuda.install import HARDWARE, PACKAGES
from ferrule.core.errors import DeviceError, OutOfMemoryError
from ferrule.core.locks import Lock, after_fork

OLDEST_DRIVER = 13000
KEPT_BYTES = 2**28  # Freed memory that the pool keeps, so that each run's results need not be mapped anew.


def checked(result: tuple[Any, ...]) -> Any:
    """The last value of a call of the driver, whose first is its status."""
    if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise exhausted("the CUDA driver")
    if result[0]:
        raise DeviceError(f"the CUDA driver reports {result[0].name}.")
    return result[-1]


def exhausted(culprit: str) -> OutOfMemoryError:
    """Neither the driver nor a library says how much it wanted."""
    status, free, _ = cu.cuMemGetInfo()
    left = "" if status else f" The GPU has {free:,} bytes free."
    return OutOfMemoryError(f"{culprit} has run out of memory for its own use.{left}")


def load_library(name: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"NVIDIA's library {name} could not be loaded. {PACKAGES}") from error


def _forked() -> DeviceError:
    return DeviceError(f"a GPU cannot be used after a fork, as in process {os.getpid()}. Use 'spawn' instead.")


def count_devices() -> int:
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError as error:  # What the bindings raise if they cannot find the driver's library.
        raise DeviceError(f"there is no NVIDIA driver. {HARDWARE} {PACKAGES}") from error
    if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:  # Whichever library of the parent had started the driver.
        raise _forked()
    if status or checked(cu.cuDriverGetVersion()) < OLDEST_DRIVER:
        raise DeviceError(f"no GPU can be used: {status.name if status else 'the driver is too old'}. {HARDWARE}")
    return int(checked(cu.cuDeviceGetCount()))


def _find_device(number: int) -> Any:
    if number >= (present := count_devices()):
        raise DeviceError(f"there is no GPU {number}: this machine has {present}, counted from 0.")
    return checked(cu.cuDeviceGet(number))


class Context:
    """`with context:` makes the GPU current for the calling thread, and afterwards restores what was."""

    def __init__(self, number: int) -> None:
        device, attribute = _find_device(number), cu.CUdevice_attribute
        self.name: str = checked(cu.cuDeviceGetName(128, device)).split(b"\0")[0].decode()
        major = checked(cu.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
        minor = checked(cu.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
        if major < 8:
            raise DeviceError(f"{self.name} has compute capability {major}.{minor}. {HARDWARE}")
        self.architecture = f"sm_{major}{minor}"
        self.capturing = Lock()
        """Held while work is recorded on `capture_stream`, or while the whole GPU is waited for."""
        self.retired: list[Callable[[], object]] = []
        self.spares: list[int] = []
        self._inherited = False
        after_fork(self._disown)
        self._handle = checked(cu.cuDevicePrimaryCtxRetain(device))  # Shared with PyTorch and the like.
        with self:
            flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
            self.stream, self.capture_stream = (checked(cu.cuStreamCreate(flags)) for _ in range(2))
            self.pool = _make_pool(number)

    def __enter__(self) -> None:
        if self._inherited:
            raise _forked()
        checked(cu.cuCtxPushCurrent(self._handle))

    def __exit__(self, *failure: object) -> None:
        cu.cuCtxPopCurrent()

    def _disown(self) -> None:
        self._inherited = True

    def free_bytes(self) -> int:
        with self:
            self.collect()
            checked(cu.cuStreamSynchronize(self.stream))
            checked(cu.cuMemPoolTrimTo(self.pool, 0))
            status, free, _ = cu.cuMemGetInfo()
            return int(checked((status, free)))

    def peak_bytes(self) -> int:
        """The most memory that has been in use at one time."""
        with self:
            return int(
                checked(cu.cuMemPoolGetAttribute(self.pool, cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_HIGH))
            )

    def collect(self) -> None:
        """Release what is `retired`. That waits for the whole GPU, which must not happen in the middle of a
        capture, where Python's collector might call a destructor."""
        if self.retired:
            with self.capturing.held:
                # Taken first: the wait does not cover what other threads retire in the meantime.
                due = [self.retired.pop() for _ in range(len(self.retired))]
                checked(cu.cuCtxSynchronize())
                for release in due:
                    release()


def _make_pool(number: int) -> Any:
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = number
    pool = checked(cu.cuMemPoolCreate(properties))
    threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    checked(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(KEPT_BYTES)))
    return pool
