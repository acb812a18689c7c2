"""Arrays of codes with their scales."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

from ferrule.core.dims import Symbol
from ferrule.core.dtypes import DataType, HostArray
from ferrule.core.errors import ArgumentError, ShapeError
from ferrule.ir.function import Function
from ferrule.ir.leaves import Input
from ferrule.ir.quantized import WORD, Dequantize, Packing, Parts
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import reshape, transpose
from ferrule.runtime.array import Array
from ferrule.runtime.device import Device, backend_of
from ferrule.runtime.executable import Executable
from ferrule.runtime.guards import Guard
from ferrule.runtime.plan import Site
from ferrule.runtime.storage import Storage

WIDTHS = (2, 4, 8)


class QuantizedArray:
    """Codes of 2, 4 or 8 bits, with a scale for each group of them along the last axis. It never changes.

    `fr.quantize` and `fr.load_gguf` make one. It can be a parameter's values, or a source of
    `fr.kernels.QuantizedMatrixMultiplication`. `np.asarray` gives its values in float32.
    """

    def __init__(
        self, packing: Packing, storages: Sequence[Storage], shape: tuple[int, ...], transposed: bool = False
    ) -> None:
        self._packing, self._storages, self._shape, self._transposed = packing, tuple(storages), shape, transposed

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values that it stands for."""
        return self._shape[::-1] if self._transposed else self._shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def bits(self) -> int:
        """The width of a code."""
        return self._packing.bits

    @property
    def group_size(self) -> int:
        """How many neighbouring values share a scale. The last group of a row may have fewer."""
        return min(self._packing.group_size, self._packing.length)

    @property
    def nbytes(self) -> int:
        """The memory that the codes, the scales and all else take."""
        return sum(TensorType(storage.shape, storage.dtype).nbytes for storage in self._storages)

    @property
    def T(self) -> QuantizedArray:
        """The same codes with the axes in reverse order, so that groups run along the first."""
        return QuantizedArray(self._packing, self._storages, self._shape, not self._transposed)

    def dequantize(self) -> Array:
        """The values, in float32 on the CPU."""
        parts = [storage.read() for storage in self._storages]
        (values,) = _dequantizer(self._packing, tuple(storage.dtype for storage in self._storages)).run(parts)
        assert isinstance(values, np.ndarray)
        return Array(values.reshape(self._shape).T if self._transposed else values.reshape(self._shape))

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ArgumentError("a quantized array cannot be read as floats without a copy.")
        return np.asarray(self.dequantize().numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_description, self._describe()

    def __repr__(self) -> str:
        return f"<QuantizedArray {self.shape}, {self.bits} bits in groups of {self.group_size}, {self.nbytes:,} bytes>"

    def _value(self, operands: Sequence[Value]) -> Value:
        """Its values in the IR, given those of its storages."""
        values = reshape(Dequantize(self._packing)(*operands), self._shape)
        return transpose(values, reversed(range(self.ndim))) if self._transposed else values

    def _under(self, guard: Guard) -> QuantizedArray:
        """The same values in storages of their own, which `guard` protects."""
        storages = [Storage(storage.shape, storage.dtype, storage.read, guard) for storage in self._storages]
        return QuantizedArray(self._packing, storages, self._shape, self._transposed)

    def _describe(self) -> tuple[dict[str, Any], dict[str, HostArray]]:
        """What a file records, as JSON and as arrays by name. `from_description` is the inverse."""
        packing = self._packing
        parts = packing.parts([storage.read() for storage in self._storages]).present()
        record = {
            "parts": list(parts),
            "shape": self._shape,
            "transposed": self._transposed,
            "bits": packing.bits,
            "group_size": packing.group_size,
            "zero": packing.zero,
        }
        return record, parts


def from_description(record: Mapping[str, Any], arrays: Mapping[str, HostArray]) -> QuantizedArray:
    shape = tuple(record["shape"])
    array = assemble(shape, record["bits"], record["group_size"], Parts(**arrays), zero=record["zero"])
    return array.T if record["transposed"] else array


def assemble(
    shape: tuple[int, ...], bits: int, group_size: int, parts: Parts[HostArray], *, zero: int = 0
) -> QuantizedArray:
    """The array of `shape` that `parts` stand for. They must not change afterwards.

    The codes may be bytes as well as words, in rows that cover at least the last axis.
    """
    if bits not in WIDTHS or not all(isinstance(n, int) and n > 0 for n in (*shape, group_size)):
        raise ArgumentError(f"codes of {bits} bits in groups of {group_size} cannot make an array of shape {shape}.")
    if not (isinstance(zero, int) and 0 <= zero < (2**bits if parts.table is None else 1)):
        raise ArgumentError(f"{zero!r} is not a code of {bits} bits.")
    rows, length = int(np.prod(shape[:-1])), shape[-1]
    if group_size >= length:  # With one group its size says nothing, so it may as well fill words.
        group_size = -(-length // WORD) * WORD
    packing = Packing(bits, group_size, length, zero, tuple(parts.present())[2:])
    if parts.codes.ndim != 2 or parts.codes.dtype.kind != "u" or parts.codes[:1].nbytes * 8 < length * bits:
        raise ShapeError(f"codes of shape {parts.codes.shape} do not cover rows of {length} values.")
    codes = np.ascontiguousarray(parts.codes).view(np.uint8)[:, : 4 * packing.words]
    if spare := 4 * packing.words - codes.shape[1]:
        codes = np.pad(codes, [(0, 0), (0, spare)])
    arrays = parts._replace(codes=np.ascontiguousarray(codes).view(np.uint32)).present()
    for (name, array), expected in zip(arrays.items(), part_shapes(packing, rows), strict=True):
        if array.shape != expected:
            raise ShapeError(f"the {name} of an array of shape {shape} must have shape {expected}, not {array.shape}.")
    guard = Guard()
    storages = [Storage(array.shape, DataType(array.dtype), array.view, guard) for array in arrays.values()]
    return QuantizedArray(packing, storages, shape)


def pack_codes(codes: HostArray, bits: int) -> HostArray:
    """Rows of unsigned codes, one in each uint8, as rows of bytes that are filled from their lowest bits."""
    count = 8 // bits
    codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % count)])
    packed = codes[:, ::count].copy()
    for number in range(1, count):
        packed |= codes[:, number::count] << (number * bits)
    return packed


def part_shapes(packing: Packing, rows: Any) -> list[tuple[Any, ...]]:
    of_groups = (rows, packing.groups)
    extras = [(2**packing.bits,) if name == "table" else of_groups for name in packing.extras]
    return [(rows, packing.words), of_groups, *extras]


@lru_cache(maxsize=16)
def _dequantizer(packing: Packing, dtypes: tuple[DataType, ...]) -> Executable:
    types = tuple(map(TensorType, part_shapes(packing, Symbol("rows").dim), dtypes))
    values = Dequantize(packing)(*(Input(number, part)() for number, part in enumerate(types)))
    site = Site(backend_of(Device("cpu")), 1, Guard())
    return Executable(Function(types, (), (values,)), ["codes", "scales", *packing.extras], [], site)
