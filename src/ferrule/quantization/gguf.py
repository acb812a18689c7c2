"""Reading llama.cpp's files. Each type of block becomes codes and scales with the very same values."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ferrule.core.dtypes import HostArray
from ferrule.core.errors import FileFormatError, listing
from ferrule.core.files import accessing
from ferrule.ir.quantized import Parts
from ferrule.quantization.array import QuantizedArray, assemble, pack_codes
from ferrule.quantization.gguf_header import Entry, Order, read_header

IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
PLAIN = {"F64": "f8", "F32": "f4", "F16": "f2", "BF16": "u2", "I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8"}
BAND = 2**15  # Blocks that are decoded at a time, so that a large tensor is never unpacked whole.


class _Block(NamedTuple):
    """A type of block: its `fields` as NumPy reads them, and how an array of them gives one code for each byte."""

    fields: str
    bits: int
    group_size: int
    zero: int
    decode: Callable[..., Parts[HostArray]]


def _fields(x: HostArray, bits: int, run: int) -> HostArray:
    """The bit fields of each `run` of bytes in the rows of `x`: first the lowest of every byte, then the next."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.reshape((x.reshape(len(x), -1, 1, run) >> shifts) & (2**bits - 1), (len(x), -1))


def _five_bits(high: HostArray, low: HostArray) -> HostArray:
    fifths = (high[:, None] >> np.arange(32, dtype=np.uint32)) & 1
    return np.asarray(_fields(low, 4, 16) | fifths << 4, np.uint8)


def _k_parts(codes: HostArray, d: HostArray, dmin: HostArray, packed: HostArray) -> Parts[HostArray]:
    """Eight scales and eight minima of six bits share twelve bytes."""
    first, second, rest = np.split(packed, 3, 1)
    scales = np.hstack([first & 63, rest & 15 | first >> 6 << 4])
    minima = np.hstack([second & 63, rest >> 4 | second >> 6 << 4])
    return Parts(codes, d[:, None].astype(np.float32) * scales, minima=-dmin[:, None].astype(np.float32) * minima)


def _q5_k(d: HostArray, dmin: HostArray, packed: HostArray, high: HostArray, low: HostArray) -> Parts[HostArray]:
    return _k_parts(_fields(low, 4, 32) | _fields(high, 1, 32) << 4, d, dmin, packed)


def _q6_k(low: HostArray, high: HostArray, scales: HostArray, d: HostArray) -> Parts[HostArray]:
    return Parts(_fields(low, 4, 64) | _fields(high, 2, 32) << 4, d[:, None].astype(np.float32) * scales)


BLOCKS = {
    "Q4_0": _Block("f2, 16u1", 4, 32, 8, lambda d, q: Parts(_fields(q, 4, 16), d)),
    "Q4_1": _Block("f2, f2, 16u1", 4, 32, 0, lambda d, m, q: Parts(_fields(q, 4, 16), d, minima=m)),
    "Q5_0": _Block("f2, u4, 16u1", 8, 32, 16, lambda d, high, q: Parts(_five_bits(high, q), d)),
    "Q5_1": _Block("f2, f2, u4, 16u1", 8, 32, 0, lambda d, m, high, q: Parts(_five_bits(high, q), d, minima=m)),
    "Q8_0": _Block("f2, 32u1", 8, 32, 128, lambda d, q: Parts(q ^ 128, d)),
    "IQ4_NL": _Block("f2, 16u1", 4, 32, 0, lambda d, q: Parts(_fields(q, 4, 16), d)),
    "Q4_K": _Block("f2, f2, 12u1, 128u1", 4, 32, 0, lambda d, dmin, s, q: _k_parts(_fields(q, 4, 32), d, dmin, s)),
    "Q5_K": _Block("f2, f2, 12u1, 32u1, 128u1", 8, 32, 0, _q5_k),
    "Q6_K": _Block("128u1, 64u1, 16i1, f2", 8, 16, 32, _q6_k),
}


def load_gguf(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors of a GGUF file by name, and its metadata. It needs the `gguf` extra.

    A quantized tensor is a `QuantizedArray` with the file's exact values, in which codes of 5 or 6 bits take 8.
    Any other is a NumPy array. Shapes are in NumPy's order.
    """
    with accessing(path) as source, source.open("rb") as file:
        entries, metadata, order = read_header(file)
        if metadata.get("split.count", 1) not in (0, 1):
            raise FileFormatError(
                "the file is one part of a split model. Join the parts with llama-gguf-split --merge."
            )
        if unknown := [entry for entry in entries if entry.kind not in PLAIN | BLOCKS]:
            raise FileFormatError(
                f"the tensors {listing(entry.name for entry in unknown)} have the block types "
                f"{listing(sorted({entry.kind for entry in unknown}))}. Ferrule reads {', '.join(PLAIN | BLOCKS)}."
            )
        tensors = {}
        for entry in entries:
            file.seek(entry.offset)  # Pages of a map would count as the process's memory.
            tensors[entry.name] = _tensor(entry, np.fromfile(file, np.uint8, entry.nbytes), order)
    return tensors, metadata


def _tensor(entry: Entry, data: HostArray, order: Order) -> HostArray | QuantizedArray:
    if entry.kind in PLAIN:
        values = data.view(np.dtype(PLAIN[entry.kind]).newbyteorder(order)).astype(PLAIN[entry.kind], copy=False)
        return (values.view(ml_dtypes.bfloat16) if entry.kind == "BF16" else values).reshape(entry.shape)
    block, bands = BLOCKS[entry.kind], []
    native = np.dtype(block.fields)
    blocks = data.view(native.newbyteorder(order)).astype(native, copy=False)
    for start in range(0, len(blocks), BAND):
        parts = block.decode(*(blocks[name][start : start + BAND] for name in native.names or ()))
        bands.append(parts._replace(codes=pack_codes(parts.codes, block.bits)).present())
    rows = int(np.prod(entry.shape[:-1]))
    if not bands:
        raise FileFormatError(f"the quantized tensor {entry.name!r} is empty.")
    joined = {name: np.concatenate([band[name] for band in bands]).reshape(rows, -1) for name in bands[0]}
    table = np.array(IQ4_NL, np.float32) if entry.kind == "IQ4_NL" else None
    return assemble(entry.shape, block.bits, block.group_size, Parts(**joined, table=table), zero=block.zero)
