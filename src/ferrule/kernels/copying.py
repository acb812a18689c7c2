"""The methods of an array that may have to copy it."""

from typing import Any

from ferrule.core.errors import ArgumentError, ShapeError
from ferrule.kernels.array import Array
from ferrule.kernels.choices import Aliasing, flags
from ferrule.kernels.commands import CommandBuffer, checked_buffer
from ferrule.kernels.descriptor import ArrayDescriptor
from ferrule.kernels.identity import Identity
from ferrule.kernels.temporary import TemporaryArray

CONTRARY = (
    Aliasing.SHALL_ALIAS | Aliasing.SHALL_NOT_ALIAS,
    Aliasing.PREFER_TEMPORARY_MEMORY | Aliasing.PREFER_NON_TEMPORARY_MEMORY,
)


def copy(source: Array, destination: Array, cmd: CommandBuffer | None = None) -> None:
    """Copy now, or encode the copy in `cmd`."""
    if cmd is None:
        Identity(device=destination.device)(source, destination=destination)
    else:
        Identity(device=cmd.device).encode(cmd, source, destination)


def view(array: Array, descriptor: ArrayDescriptor, aliasing: Any, cmd: CommandBuffer | None) -> Array | None:
    rules, cmd = flags(Aliasing, aliasing), None if cmd is None else checked_buffer(cmd)
    for pair in CONTRARY:
        if pair in rules:
            raise ArgumentError(f"aliasing cannot be both {str(pair.name).lower().replace('|', ' and ')}.")
    if descriptor._storage().size != array._arrangement.size:
        raise ShapeError(f"shape {array.shape} has another number of elements than {descriptor._lengths}.")
    whole, converts = array._arrangement.reshaped(descriptor._lengths), descriptor.dtype is not array.dtype
    if whole is not None and not converts and Aliasing.SHALL_NOT_ALIAS not in rules:
        return array._view(descriptor._select(whole))
    if Aliasing.SHALL_ALIAS in rules:
        return None
    if converts and cmd is None:
        raise ArgumentError(f"a view of {array.dtype} as {descriptor.dtype} is a copy, which needs a cmd.")

    source = array if whole is None else array._view(descriptor._select(whole))
    packed = whole is None or descriptor.prefer_packed_rows
    wanted = ArrayDescriptor(descriptor.dtype, source.shape, prefer_packed_rows=packed)
    inherited = isinstance(array, TemporaryArray) and Aliasing.PREFER_NON_TEMPORARY_MEMORY not in rules
    temporary = inherited or Aliasing.PREFER_TEMPORARY_MEMORY in rules
    result = TemporaryArray(cmd, wanted) if cmd and temporary else Array(array.device, wanted)
    copy(source, result, cmd)
    return result if whole is not None else view(result, descriptor, Aliasing.SHALL_ALIAS, None)
