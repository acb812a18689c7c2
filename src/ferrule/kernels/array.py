"""Arrays that kernels read and write: typed, strided views of a device's memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ferrule.core.arguments import axis_of, integer, text
from ferrule.core.dtypes import DataType, HostArray
from ferrule.core.errors import ArgumentError, DataTypeError, DeviceError, OutOfRangeError, ShapeError, one
from ferrule.kernels import host
from ferrule.kernels.arrangement import WORD_BYTES, Arrangement, checked_shape, checked_strides, dense
from ferrule.kernels.choices import Aliasing
from ferrule.kernels.commands import CommandBuffer, checked_buffer, wait_for_committed
from ferrule.kernels.descriptor import ArrayDescriptor, checked_descriptor
from ferrule.kernels.foreign import CPU, locate
from ferrule.runtime import array as results
from ferrule.runtime import dlpack
from ferrule.runtime.device import Device, as_device, backend_of
from ferrule.runtime.direct import allocate_bytes
from ferrule.runtime.feeding import host_array
from ferrule.target.backend import Data, DeviceArray

if TYPE_CHECKING:
    from ferrule.kernels.temporary import Lease


class Array(results.Array):
    """An array that kernels can write to, of any `DataType` and with any strides. It is also an `fr.Array`.

    A new one holds zeros. Given a `buffer` (contiguous, on the device: an array or anything with DLPack or the buffer
    protocol), it is a view of that from byte `offset` on. Reading or writing it on the host waits for committed work.
    It stands for that memory, so unlike a graph's result it equals only itself.
    """

    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    label: str | None = None
    """A name for messages and for the user."""

    _owner: object
    _address: int
    _arrangement: Arrangement
    _device = CPU
    _parent: Array | None = None
    _buffer: tuple[int, int] | None = None
    """The first address of its buffer, and that beyond the last, if the buffer is more than its own span."""
    _lease: Lease | None = None

    def __init__(
        self,
        device: Device | str,
        descriptor: ArrayDescriptor,
        buffer: Any = None,
        offset: int = 0,
        *,
        label: str | None = None,
    ) -> None:
        device, storage = as_device(device), checked_descriptor(descriptor)._storage()
        room = dense(DataType.UINT8, (storage.span[1],))
        whole = allocate(room, device, cleared=True) if buffer is None else buffer_of(buffer)
        if whole.device != device:
            raise DeviceError(f"the buffer is on {whole.device}, but the array is to be on {device}.")
        self._become(whole._over(descriptor._select(storage), offset), label)

    @staticmethod
    def from_numpy(values: Any, dtype: DataType | str | None = None, *, device: Device | str = "any") -> Array:
        """A contiguous copy of `values`, which may be a list or a scalar too, converted as `Identity` converts."""
        source = as_array(values, DataType.FLOAT32 if dtype is None else DataType.FLOAT64)
        array = Array(device, ArrayDescriptor(source.dtype if dtype is None else dtype, source.shape))
        if array.dtype is source.dtype:
            array._write(source._codes())
        else:
            _copying().copy(source, array)
        return array

    @staticmethod
    def share(source: Any) -> Array:
        """A view of the memory of a NumPy array, an `fr.Array` or anything with DLPack, on its own device."""
        array = shared(source)
        if array is None:
            raise DataTypeError(
                f"the memory of this {type(source).__name__} cannot be shared: it must be an array that is aligned "
                "and has the machine's byte order. Copy it with Array.from_numpy."
            )
        return array

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._arrangement.shape

    @property
    def dtype(self) -> DataType:
        """The type of the elements."""
        return self._arrangement.dtype

    @property
    def device(self) -> Device:
        """Where the values are."""
        return self._device

    @property
    def strides(self) -> tuple[int, ...]:
        """How many elements lie between neighbours along each axis."""
        return self._arrangement.strides

    @property
    def offset(self) -> int:
        """How many elements of the buffer lie before the first of this array."""
        return (self._address - self._bounds[0]) * 8 // self.dtype.bits + self._arrangement.offset

    @property
    def parent(self) -> Array | None:
        """The array that this one is a view of."""
        return self._parent

    @property
    def resource_size(self) -> int:
        """The bytes of the buffer, which views share."""
        return self._bounds[1] - self._bounds[0]

    def descriptor(self) -> ArrayDescriptor:
        """A new descriptor with this array's type and shape."""
        return ArrayDescriptor(self.dtype, self.shape)

    # Views

    def view(
        self, descriptor: ArrayDescriptor, aliasing: Any = Aliasing.DEFAULT, cmd: CommandBuffer | None = None
    ) -> Array | None:
        """The elements in the shape of `descriptor`, with its slices and transposes.

        It shares this array's memory if it can. Otherwise it is a copy, which is encoded in `cmd` if there is one,
        or with `"shall_alias"` it is None. Another type always takes a copy, and a `cmd`.
        """
        view: Array | None = _copying().view(self, checked_descriptor(descriptor), aliasing, cmd)
        return view

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Self:
        """A view of a contiguous array whose element `i` is `offset + sum(i * strides)` elements from its first."""
        if not self._arrangement.is_contiguous:
            raise ArgumentError(
                f"as_strided needs a contiguous array, but shape {self.shape} has strides {self.strides}."
            )
        shape, first = checked_shape(shape), self._arrangement.offset + integer("offset", offset)
        return self._view(Arrangement(self.dtype, shape, checked_strides(strides, shape), first))

    def slice(self, axis: int, start: int, length: int, step: int = 1) -> Self:
        """A view of `length` elements of `axis`, `step` apart, from `start` on."""
        axis, start = axis_of(axis, self.ndim), integer("start", start, least=0)
        length, step = integer("length", length, least=0), integer("step", step)
        if length and not all(0 <= at < self.shape[axis] for at in (start, start + (length - 1) * step)):
            raise OutOfRangeError(
                f"{length} elements from {start} on, {step} apart, leave axis {axis} of {self.shape}."
            )
        return self._view(self._arrangement.sliced(axis, start, length, step if length > 1 else 1))

    def transpose(self, *axes: Any) -> Self:
        """A view whose axis `k` is `axes[k]` of this array. With no `axes`, they are reversed."""
        given = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if given is None else self.descriptor().permute(given)._order
        return self._view(self._arrangement.transposed(order))

    @property
    def T(self) -> Self:
        """A view with the axes reversed."""
        return self.transpose()

    # The host's side

    def numpy(self) -> HostArray:
        """The values as a NumPy array. On the CPU it shares the memory, unless the type is sub-byte or normalized."""
        return host.values_of(self._codes(), self.dtype)

    def read_bytes(self, strides: Sequence[int] | None = None) -> bytes:
        """The elements, packed or `strides` bytes apart. The lowest of them is at byte 0."""
        codes = self._codes()
        if strides is None:
            return host.bytes_of(codes.flatten(), self.dtype).tobytes()
        layout = host.ByteLayout.of(self._arrangement, strides)
        data = Array(CPU, ArrayDescriptor(DataType.UINT8, (layout.nbytes,)))._codes()
        layout.codes_in(data)[...] = codes
        return data.tobytes()

    def write_bytes(self, data: Any, strides: Sequence[int] | None = None) -> None:
        """Set the elements from the bytes-like `data`, in which they lie as `read_bytes` would put them."""
        raw, packed = buffer_of(data)._codes(), dense(self.dtype, self.shape)
        layout = None if strides is None else host.ByteLayout.of(self._arrangement, strides)
        needed = packed.span[1] if layout is None else layout.nbytes
        if raw.size < needed or (layout is None and raw.size > needed):
            raise ShapeError(f"{self.dtype} of shape {self.shape} takes {needed} bytes, but got {raw.size}.")
        self._write(
            host.codes_among(host.slots_of(raw, self.dtype), packed) if layout is None else layout.codes_in(raw)
        )

    def export_data(
        self,
        cmd: CommandBuffer,
        buffer: Any,
        dtype: DataType | str | None = None,
        offset: int = 0,
        row_strides: Sequence[int] | None = None,
    ) -> None:
        """Encode a copy into `buffer` from byte `offset` on, as `dtype`. `row_strides` are the bytes between
        neighbours along each axis but the last; without them the copy is packed."""
        _copying().copy(self, self._in_buffer(buffer, dtype, offset, row_strides), checked_buffer(cmd))

    def import_data(
        self,
        cmd: CommandBuffer,
        buffer: Any,
        dtype: DataType | str | None = None,
        offset: int = 0,
        row_strides: Sequence[int] | None = None,
    ) -> None:
        """Encode a copy from `buffer`, where the elements lie as `export_data` would put them."""
        _copying().copy(self._in_buffer(buffer, dtype, offset, row_strides), self, checked_buffer(cmd))

    def synchronize(self, cmd: CommandBuffer) -> None:
        """Check that the host will be able to read what `cmd` writes here, which takes no work on any device."""
        self._check_host_access()
        if checked_buffer(cmd).device != self.device:
            raise DeviceError(f"the array is on {self.device}, but the command buffer is for {cmd.device}.")

    def __dlpack__(self, **options: Any) -> object:
        if self.dtype not in dlpack.ENCODINGS:
            raise BufferError(f"DLPack has no {self.dtype}. Convert the array with fr.kernels.Identity.")
        return super().__dlpack__(**options)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle has memory of its own."""
        return _restored, (str(self.device), self.dtype.value, self.shape, self.read_bytes())

    def __repr__(self) -> str:
        return (
            super().__repr__() if self._lease is None else f"<TemporaryArray {self.shape}, {self.dtype}, {self.device}>"
        )

    # What the rest of the package uses

    @property
    def _data(self) -> Data:  # type: ignore[override]
        """What a graph reads, or DLPack shares."""
        gpu = self._device._gpu
        if gpu is None or self.dtype not in dlpack.ENCODINGS or 0 in self.shape:
            return self.numpy()
        self._check_host_access()
        wait_for_committed()
        strides = None if self._arrangement.is_contiguous else self.strides
        return DeviceArray(self._address, self.shape, self.dtype, gpu, self._owner, strides)

    @property
    def _bounds(self) -> tuple[int, int]:
        low, high = self._arrangement.span
        return self._buffer or (self._address + low, self._address + high)

    @property
    def _is_writable(self) -> bool:
        return dlpack.is_writable(self._owner)

    def _become(self, view: Array, label: str | None) -> None:
        vars(self).update(vars(view), _parent=None, label=None if label is None else text("label", label))

    def _check_host_access(self) -> None:
        if self._lease is not None:
            raise ArgumentError("a temporary array cannot be used on the host. Copy it to an ordinary one first.")

    def _view(self, arrangement: Arrangement, shift: int = 0) -> Self:
        """The elements of this array's buffer that `arrangement` places from `shift` bytes after its address."""
        if self._lease is not None:
            self._lease.check(self._lease.cmd)
        bits, (first, last) = arrangement.dtype.bits, self._bounds
        address, (low, high) = self._address + shift, arrangement.span
        if arrangement.size and not first <= address + low <= address + high <= last:
            raise OutOfRangeError(
                f"a view of shape {arrangement.shape} with strides {arrangement.strides} would take bytes "
                f"{address + low - first} to {address + high - first - 1} of a buffer that has {last - first}."
            )
        place = 8 * address + arrangement.offset * bits * bool(arrangement.size)
        rest = place % (8 * WORD_BYTES) if bits < 8 else 0
        view = object.__new__(type(self))
        vars(view).update(vars(self), _parent=self, _buffer=(first, last), label=None)
        view._address, view._arrangement = (place - rest) // 8, arrangement._replace(offset=rest // bits)
        return view

    def _over(self, arrangement: Arrangement, offset: int) -> Self:
        """`arrangement` over this array of bytes, from `offset` on."""
        size = arrangement.dtype.itemsize
        if (self._address + integer("offset", offset, least=0)) % size:
            raise ArgumentError(
                f"{arrangement.dtype} must start at a multiple of {size} bytes, but byte {offset} is not."
            )
        return self._view(arrangement, offset)

    def _in_buffer(self, buffer: Any, dtype: DataType | str | None, offset: int, rows: Sequence[int] | None) -> Array:
        arrangement = dense(self.dtype if dtype is None else DataType(dtype), self.shape)
        if rows is not None:
            bits, strides = arrangement.dtype.bits, checked_strides(rows, self.shape[:-1])
            if any(8 * stride % bits for stride in strides):
                raise ArgumentError(f"row_strides {strides} are not whole elements of {arrangement.dtype}.")
            arrangement = arrangement._replace(strides=(*(8 * s // bits for s in strides), 1)[: self.ndim])
        return buffer_of(buffer)._over(arrangement, offset)

    def _span(self) -> Data:
        """The bytes from the lowest element to the highest."""
        (low, high), gpu = self._arrangement.span, self._device._gpu
        if gpu is not None:
            return DeviceArray(self._address + low, (high - low,), DataType.UINT8, gpu, self._owner)
        data = dlpack.host_view(self._owner, self._address + low, (high - low,), DataType.UINT8, None)
        data.flags.writeable = self._is_writable
        return data

    def _slots(self) -> HostArray:
        span = self._span()
        return host.slots_of(
            backend_of(self._device).download(span) if isinstance(span, DeviceArray) else span, self.dtype
        )

    def _codes(self, *, wait: bool = True) -> HostArray:
        if wait:
            self._check_host_access()
            wait_for_committed()
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype.carrier.numpy)
        return host.codes_among(self._slots(), self._arrangement)

    def _write(self, codes: HostArray, *, wait: bool = True) -> None:
        if wait:
            self._check_host_access()
            wait_for_committed()
        if not self._is_writable or self._arrangement.overlaps_itself():
            raise ArgumentError("the array is read-only or overlaps itself, so it cannot be written.")
        if self._device._gpu is not None and self._arrangement.is_contiguous and self.dtype.bits >= 8:
            slots = codes.flatten()
        else:
            slots = self._slots()
            host.codes_among(slots, self._arrangement)[...] = codes.view(slots.dtype)
        if slots.size:
            backend_of(self._device).upload(host.bytes_of(slots, self.dtype), self._span())


def _restored(device: str, dtype: str, shape: tuple[int, ...], data: bytes) -> Array:
    array = Array(device, ArrayDescriptor(dtype, shape))
    array.write_bytes(data)
    return array


def _copying() -> Any:
    from ferrule.kernels import copying  # It runs a kernel, and kernels are made of arrays.

    return copying


def over(owner: object, address: Any, arrangement: Arrangement, device: Device = CPU) -> Array:
    """The array at `address`, which stays valid while `owner` lives."""
    array = object.__new__(Array)
    array._owner, array._address, array._arrangement, array._device = owner, address, arrangement, device
    return array


def allocate(arrangement: Arrangement, device: Device, *, cleared: bool) -> Array:
    """An array in new memory, which holds arbitrary bytes unless it is `cleared`."""
    backend = backend_of(device)
    memory = allocate_bytes(backend, arrangement.span[1])
    if cleared:
        backend.clear(memory)
    return over(getattr(memory, "owner", memory), backend.address_of(memory), arrangement, device)


def buffer_of(source: Any) -> Array:
    """The bytes of a contiguous array or bytes-like object, without a copy."""
    try:
        array = Array.share(source if hasattr(source, "__dlpack__") else np.frombuffer(source, np.uint8))
    except (TypeError, BufferError) as error:
        raise DataTypeError(f"{one(type(source))} cannot serve as a buffer: {error}") from None
    arrangement = array._arrangement
    if not arrangement.is_contiguous or arrangement.offset * array.dtype.bits % 8:
        raise ArgumentError(f"a buffer must be contiguous and start on a byte, but this has strides {array.strides}.")
    low, high = arrangement.span
    data = array._view(dense(DataType.UINT8, (high - low,)), low)
    data._buffer = None
    return data


def shared(source: Any) -> Array | None:
    """`source` as an array over the same memory, if it can be."""
    if isinstance(source, Array):
        return source
    location = locate(source)
    return location and over(*location)


def as_array(source: Any, floats: DataType = DataType.FLOAT32) -> Array:
    """`source` as an array, which is a copy if it has to be. Python's floats become `floats`."""
    if (array := shared(source)) is not None:
        return array
    values = host_array(source, only_real=False)
    if not hasattr(source, "dtype") and values.dtype.kind in "fc":
        with np.errstate(over="ignore"):
            values = values.astype(floats.numpy if values.dtype.kind == "f" else np.complex64)
    array = Array(CPU, ArrayDescriptor(DataType(values.dtype), values.shape))
    array._write(values.astype(array.dtype.numpy).view(array.dtype.carrier.numpy), wait=False)
    return array
