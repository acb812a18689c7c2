"""Choosing a processor."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from enum import auto
from functools import cache
from typing import TYPE_CHECKING

from ferrule.core.arguments import Choice
from ferrule.core.errors import ArgumentError, DeviceError
from ferrule.core.settings import Settings

if TYPE_CHECKING:
    from ferrule.target.backend import Backend


class DeviceType(Choice):
    """A kind of processor."""

    CPU = auto()
    GPU = auto()
    ANY = auto()
    ANE = auto()
    """Apple's neural engine, which is always absent."""


class Share:
    """What this process takes of its machine unless it is told otherwise. The ranks of a job each take a part."""

    gpu = 0
    """Its number among the ranks on the machine. With fewer GPUs than that, the count starts again."""
    threads = sys.maxsize


class Device:
    """One processor: `"cpu"`, `"gpu"`, `"gpu:1"`, or `"any"`, which is a GPU if one works and else the CPU.

    A GPU that is missing raises a `DeviceError` that says what to install.
    """

    def __init__(self, type: DeviceType | str = "any") -> None:
        if isinstance(type, str) and type == DeviceType.ANE:
            raise DeviceError("Ferrule cannot use Apple's neural engine. Choose 'cpu', 'gpu' or 'any'.")
        parts = re.fullmatch(r"(cpu|any|gpu)|gpu:(\d{1,4})", type) if isinstance(type, str) else None
        if parts is None:
            raise ArgumentError(f"device must be 'cpu', 'gpu', 'gpu:N', 'any' or a Device, but is {type!r}.")
        self._type = DeviceType(parts[1] or "gpu")
        self._gpu = None if self._type is DeviceType.CPU else int(parts[2] or _own_gpu())
        try:
            if self._gpu is not None:
                _gpu_backend(self._gpu)
        except DeviceError:
            if self._type is not DeviceType.ANY:
                raise
            self._gpu = None

    @staticmethod
    def cpu() -> Device:
        """The CPU."""
        return Device("cpu")

    @staticmethod
    def gpu() -> Device | None:
        """The first GPU or this rank's own, or None if none works."""
        return None if Device("any").actual_device_type is DeviceType.CPU else Device("gpu")

    @staticmethod
    def ane() -> Device | None:
        """None, as Ferrule cannot use Apple's neural engine."""
        return None

    @property
    def type(self) -> DeviceType:
        """What was asked for."""
        return self._type

    @property
    def actual_device_type(self) -> DeviceType:
        """What was picked: never `ANY`."""
        return DeviceType.CPU if self._gpu is None else DeviceType.GPU

    @property
    def name(self) -> str:
        """The processor's model, as its maker names it."""
        return backend_of(self).name

    def __eq__(self, other: object) -> bool:
        return self._gpu == other._gpu if isinstance(other, Device) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._gpu)

    def __str__(self) -> str:
        return "cpu" if self._gpu is None else f"gpu:{self._gpu}"

    def __repr__(self) -> str:
        return f"Device({str(self)!r})"


def devices() -> list[Device]:
    """The CPU, and then each GPU that works."""
    found = [Device.cpu()]
    for number in range(gpu_count()):
        with suppress(DeviceError):  # One that is too old does not hide those after it.
            found.append(Device(f"gpu:{number}"))
    return found


def as_device(device: Device | str) -> Device:
    return device if isinstance(device, Device) else Device(device)


def backend_of(device: Device) -> Backend:
    return _cpu_backend(Settings.read().cpu_target) if device._gpu is None else _gpu_backend(device._gpu)


# A back end's libraries are slow to import, so that waits until its device is used.


@cache
def _cpu_backend(target: str | None) -> Backend:
    from ferrule.backends.cpu.backend import CpuBackend
    from ferrule.backends.cpu.targets import choose_target

    return CpuBackend(choose_target(target))


def _own_gpu() -> int:
    return Share.gpu and Share.gpu % max(gpu_count(), 1)


def gpu_count() -> int:
    from ferrule.backends.cuda.install import require_packages

    try:
        require_packages()
        from ferrule.backends.cuda.context import count_devices

        return count_devices()
    except DeviceError:
        return 0


@cache
def _gpu_backend(number: int) -> Backend:
    from ferrule.backends.cuda.install import require_packages

    require_packages()
    from ferrule.backends.cuda.backend import CudaBackend

    return CudaBackend(number)
