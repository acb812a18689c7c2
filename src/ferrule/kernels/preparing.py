"""From what a user passes to a kernel to the work that it stands for, with every check but those of the values."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.backends.cpu.memory import address_of
from ferrule.core.errors import ArgumentError, DataTypeError, DeviceError, ShapeError, one
from ferrule.core.recent import remember
from ferrule.graph.tensor import Tensor
from ferrule.kernels.arrangement import Arrangement, checked_shape, dense, overlap
from ferrule.kernels.array import Array, as_array, over, shared
from ferrule.kernels.binding import MOST_BINDINGS, Binding, bind
from ferrule.kernels.choices import KernelOptions
from ferrule.kernels.commands import CommandBuffer
from ferrule.kernels.descriptor import ArrayDescriptor
from ferrule.kernels.temporary import ordinary_allocator
from ferrule.quantization.array import QuantizedArray
from ferrule.runtime.storage import Storage

if TYPE_CHECKING:
    from ferrule.kernels.multiary import MultiaryKernel

UNCHECKED = KernelOptions.SKIP_API_VALIDATION.value

Uploads = list[tuple[Array, Array]]
"""Sources on the host, each with the array on the GPU that it is copied to when the work runs."""


def at_a_glance(sources: Sequence[Any], destination: Any) -> tuple[tuple[Any, ...] | None, list[Any]]:
    """All but the addresses of a call's arrays, and those addresses. None unless each is plainly an array.

    A `QuantizedArray` has storages for addresses: the first in its place, and the others after all sources.
    """
    looks: list[Any] = [destination is None]
    addresses: list[Any] = []
    end = len(sources)
    others: list[Storage] = []
    for x in sources if destination is None else (*sources, destination):
        if type(x) is np.ndarray:
            addresses.append(address := address_of(x))
            looks += x.dtype, x.shape, x.strides, x is destination and x.flags.writeable, address % (x.itemsize or 1)
        elif type(x) is Array and x._lease is None and (x is not destination or x._is_writable):
            addresses.append(x._address)
            looks += x._arrangement, x._device._gpu
        elif type(x) is QuantizedArray and x is not destination:
            addresses.append(x._storages[0])
            others += x._storages[1:]
            looks += x._packing, x._shape, x._transposed, *[storage.dtype for storage in x._storages]
        else:
            return None, []
    if others:
        addresses[end:end] = others
    return tuple(looks), addresses


def in_place(kernel: MultiaryKernel, parts: Sequence[Any], sources: Sequence[Any]) -> tuple[Arrangement, ...] | None:
    """The arrangements of the `parts` that `sources` expand to, if `kernel` reads each where a glance finds it."""
    found = []
    for part, source in zip_longest(parts, sources):
        if isinstance(part, Storage):
            found.append(_stored(part))
        elif part is source and (array := shared(part)) is not None and array.device == kernel.device:
            found.append(array._arrangement)
        else:
            return None
    return tuple(found)


def _stored(storage: Storage) -> Arrangement:
    return dense(storage.dtype, storage.shape)._replace(stored=True)


def prepare(
    kernel: MultiaryKernel, sources: Sequence[Any], destination: Any, cmd: CommandBuffer | None
) -> tuple[Array, Callable[[], None]]:
    """The destination, and what computes it."""
    gpu = kernel.device._gpu
    uploads: Uploads = []
    arrays = []
    for source in sources:
        array = shared(source)
        if array is None or array._lease or array._device._gpu != gpu:
            array = _admit_source(kernel, source, cmd, uploads)
        arrays.append(array)
    arrangements = tuple([array._arrangement for array in arrays])
    if destination is None and kernel._allocator is ordinary_allocator:
        binding = binding_for(kernel, arrangements, None)
        result = binding.allocate()
    else:
        is_new = destination is None
        result = _admit_destination(kernel, _allocated(kernel, arrangements, cmd) if is_new else destination, cmd)
        binding = binding_for(kernel, arrangements, result._arrangement, is_new=is_new)
        if not kernel._options & UNCHECKED:
            _check_apart(kernel, arrays, result, binding)
    arrays.append(result)
    run = binding.run

    def step() -> None:
        for source, copy in uploads:
            copy._write(source._codes(wait=False), wait=False)
        run([array._address for array in arrays])

    return result, step


def binding_for(
    kernel: MultiaryKernel, sources: tuple[Arrangement, ...], destination: Arrangement | None, *, is_new: bool = False
) -> Binding:
    """A destination that `is_new` has nothing to keep, so it is written even where the kernel clips."""
    bindings: dict[Hashable, Binding] | None = kernel._memo.get("bindings")
    if bindings is None:
        bindings = kernel._memo["bindings"] = _bindings_of((kernel._key(), kernel._options, kernel._environment()))
    binding = bindings.get(key := (sources, destination, is_new))
    if binding is None:
        binding = _bind(kernel, *key)
        remember(bindings, key, binding, MOST_BINDINGS)
    return binding


@lru_cache(maxsize=MOST_BINDINGS)
def _bindings_of(key: Hashable) -> dict[Hashable, Binding]:
    """Equal kernels share what they have worked out."""
    return {}


def _bind(
    kernel: MultiaryKernel, sources: Sequence[Arrangement], destination: Arrangement | None, is_new: bool
) -> Binding:
    kernel = kernel if destination is None else kernel._fitted(destination.shape)
    natural = _result_of(kernel, sources)
    result = destination or natural
    if result.shape != natural.shape:
        raise ShapeError(f"the destination has shape {result.shape}, but the result has shape {natural.shape}.")
    converts = kernel._converts or (natural.dtype.is_float and result.dtype.is_float)
    if result.dtype is not natural.dtype and not converts:
        raise DataTypeError(f"the destination holds {result.dtype}, but the result is {natural.dtype}.")
    if not kernel._options & UNCHECKED and result.overlaps_itself():
        raise ArgumentError(f"the destination overlaps itself: shape {result.shape} has strides {result.strides}.")
    kernel, part = (kernel, result) if destination is None or is_new else kernel._clipped(result)
    environment = kernel._environment()
    return Binding(bind(kernel, sources, part, environment), sources, result, environment)


def _result_of(kernel: MultiaryKernel, sources: Sequence[Arrangement]) -> Arrangement:
    shape, dtype = kernel._describe([(source.shape, source.dtype) for source in sources])
    return dense(dtype, checked_shape(shape))


def _allocated(kernel: MultiaryKernel, sources: Sequence[Arrangement], cmd: CommandBuffer | None) -> Array:
    assert cmd is not None
    wanted = _result_of(kernel, sources)
    array = shared(made := kernel._allocator(cmd, ArrayDescriptor(wanted.dtype, wanted.shape), kernel))
    if array is None or (array.dtype, array.shape) != (wanted.dtype, wanted.shape):
        got = f"{one(type(made))}" if array is None else f"{array.dtype} of shape {array.shape}"
        raise ArgumentError(
            f"destination_allocator was asked for {wanted.dtype} of shape {wanted.shape}, but returned {got}."
        )
    return array


def _admit_source(kernel: MultiaryKernel, source: Any, cmd: CommandBuffer | None, uploads: Uploads) -> Array:
    """A source that is temporary, or is not yet an array on the kernel's device."""
    if isinstance(source, Storage):  # The plan finds its address.
        return over(None, source, _stored(source))
    if isinstance(source, Tensor | QuantizedArray | ArrayDescriptor):
        raise DataTypeError(f"{one(type(source))} cannot be a source here.")
    array = as_array(source)
    if array._lease:
        array._lease.check(cmd)
    if array.device == kernel.device:
        if array is not source:
            kernel._note(f"copies {one(type(source))}, whose memory it cannot read as it is")
        return array
    if array.device._gpu is not None:
        raise DeviceError(f"a source is on {array.device}, but the kernel is for {kernel.device}.")
    kernel._note(f"copies a source of shape {array.shape} to {kernel.device}")
    uploads.append((array, Array(kernel.device, array.descriptor())))
    return uploads[-1][1]


def _admit_destination(kernel: MultiaryKernel, destination: Any, cmd: CommandBuffer | None) -> Array:
    array = Array.share(destination)
    if array._lease:
        array._lease.check(cmd)
    if array._device._gpu != kernel.device._gpu:
        raise DeviceError(f"the destination is on {array.device}, but the kernel is for {kernel.device}.")
    if not array._is_writable:
        raise ArgumentError("the destination is read-only.")
    return array


def _check_apart(kernel: MultiaryKernel, sources: Sequence[Array], destination: Array, binding: Binding) -> None:
    address, arrangement = destination._address, destination._arrangement
    for number in binding.near([array._address for array in (*sources, destination)]):
        source = sources[number]
        same = (source._address, source._arrangement) == (address, arrangement)
        if same and number == kernel._overwritable(len(sources)):
            continue
        if overlap(source._arrangement, source._address, arrangement, address):
            raise ArgumentError(f"the destination overlaps source {number}. Write to another array.")
