"""The header of a GGUF file: its metadata, and where its tensors are.

The `gguf` package's reader trusts every count, so one damaged byte keeps it reading until memory runs out. It also
flattens arrays of arrays. Only its table of tensor types is used here.
"""

import math
import os
import struct
from itertools import pairwise
from typing import Any, BinaryIO, Literal, NamedTuple

from ferrule.core.errors import FileFormatError
from ferrule.core.extras import require_extra
from ferrule.core.limits import MOST_HEADER_BYTES, MOST_NESTING, MOST_RANK, check_shape

NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
"""The `struct` code for each type of value that is a number."""
STRING, ARRAY = 8, 9
VERSIONS = (2, 3)  # The first had 32-bit counts.
ALIGNMENT = 32
Order = Literal["<", ">"]


class Entry(NamedTuple):
    """A tensor whose type is called `kind`, at `offset` in the file. Its shape is in NumPy's order."""

    name: str
    kind: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int


def read_header(file: BinaryIO) -> tuple[list[Entry], dict[str, Any], Order]:
    """Where each tensor is, the metadata, and the byte order."""
    require_extra("gguf")
    try:
        return _Reader(file).header()
    except ValueError as error:
        raise FileFormatError(
            f"the file is cut short or damaged, or is not an uncompressed GGUF file ({str(error).rstrip('.')})."
        ) from error


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size
        self._left = min(self._size, MOST_HEADER_BYTES)
        self._order: Order = "<"

    def header(self) -> tuple[list[Entry], dict[str, Any], Order]:
        if self._bytes(4) != b"GGUF":
            raise ValueError("it does not start with those four letters")
        written = self._bytes(4)
        self._order = "<" if written[0] else ">"  # Nothing else tells the order.
        if (version := struct.unpack(f"{self._order}I", written)[0]) not in VERSIONS:
            raise ValueError(f"its version is {version}, and Ferrule reads 2 and 3")
        tensors, keys = self._numbers("Q", 2)
        metadata = {self._text(): self._values(self._numbers("I")[0], 1, 0)[0] for _ in range(keys)}
        entries = [self._entry() for _ in range(tensors)]
        if len(metadata) < keys or len({entry.name for entry in entries}) < tensors:
            raise ValueError("two keys or two tensors have one name")
        alignment = metadata.get("general.alignment", ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r:.50}")
        start = self._file.tell() + -self._file.tell() % alignment
        entries = [entry._replace(offset=start + entry.offset) for entry in entries]
        self._check_places(entries)
        return entries, metadata, self._order

    def _check_places(self, entries: list[Entry]) -> None:
        places = sorted((entry.offset, entry.offset + entry.nbytes, entry.name) for entry in entries)
        for (_, end, name), (start, _, _) in pairwise([*places, (self._size, 0, "")]):
            if end > start:
                raise ValueError(f"the tensor {name!r} reaches beyond the next one's start or the file's end")

    def _entry(self) -> Entry:
        from gguf import GGML_QUANT_SIZES

        name, (rank,) = self._text(), self._numbers("I")
        shape = self._numbers("Q", min(rank, MOST_RANK + 1))[::-1]
        check_shape(shape)
        (number,), (offset,) = self._numbers("I"), self._numbers("Q")
        kind = next((kind for kind in GGML_QUANT_SIZES if kind == number), None)
        if kind is None:
            return Entry(name, f"number {number}", shape, offset, 0)
        values, nbytes = GGML_QUANT_SIZES[kind]
        if math.prod(shape[-1:]) % values:
            raise ValueError(f"the rows of the tensor {name!r}, of shape {shape}, are not whole blocks of {values}")
        return Entry(name, kind.name, shape, offset, math.prod(shape) // values * nbytes)

    def _values(self, kind: int, count: int, depth: int) -> list[Any]:
        if kind in NUMBERS:
            return list(self._numbers(NUMBERS[kind], count))
        self._check_room(8 * count)  # Each has a length.
        if kind == STRING:
            return [self._text() for _ in range(count)]
        if kind != ARRAY:
            raise ValueError(f"a value has the unknown type {kind}")
        if depth > MOST_NESTING:
            raise ValueError(f"its arrays nest more than {MOST_NESTING} deep")
        return [self._values(self._numbers("I")[0], self._numbers("Q")[0], depth + 1) for _ in range(count)]

    def _text(self) -> str:
        return self._bytes(*self._numbers("Q")).decode()

    def _numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        data = self._bytes(count * struct.calcsize(code))
        return struct.unpack(f"{self._order}{count}{code}", data)

    def _bytes(self, count: int) -> bytes:
        self._check_room(count)
        self._left -= count
        return self._file.read(count)

    def _check_room(self, count: int) -> None:
        if count > self._left:
            raise ValueError(f"its header does not end within {min(self._size, MOST_HEADER_BYTES):,} bytes")
