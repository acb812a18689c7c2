"""The container of every saved thing: a safetensors file, with a JSON description in its metadata."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ferrule.core.arguments import integer
from ferrule.core.dtypes import HostArray
from ferrule.core.errors import (
    SYMPTOMS,
    ArgumentError,
    FerruleError,
    FileAccessError,
    FileFormatError,
    OutOfMemoryError,
    blaming,
)
from ferrule.core.files import accessing, is_safetensors, start_of, writing
from ferrule.core.limits import check_nesting
from ferrule.quantization.array import QuantizedArray, from_description

FORMAT_VERSION = 1
PRIVATE = "ferrule/"
"""Starts the name of every saved array that is not a parameter."""
Arrays = dict[str, Any]
"""NumPy arrays and quantized arrays by name."""


def _checksum(array: HostArray) -> int:
    """Covers the values, and the type and shape that give them their meaning."""
    return zlib.crc32(
        array.reshape(-1).view(np.uint8).data, zlib.crc32(f"{array.dtype.name}{list(array.shape)}".encode())
    )


def _part_name(name: str, part: str) -> str:
    return f"{PRIVATE}{part}/{name}"


def write(path: object, description: Mapping[str, Any], arrays: Arrays) -> None:
    description, arrays = dict(description), dict(arrays)
    for name in [name for name, array in arrays.items() if isinstance(array, QuantizedArray)]:
        description.setdefault("quantized", {})[name], parts = arrays.pop(name)._describe()
        arrays |= {_part_name(name, part): array for part, array in parts.items()}
    check_nesting(description)
    checksums = {name: _checksum(array) for name, array in arrays.items()}
    text = json.dumps({"version": FORMAT_VERSION, **description, "checksums": checksums}, allow_nan=False)
    metadata = {"ferrule": text, "ferrule_checksum": str(zlib.crc32(text.encode()))}
    with writing(path) as temporary:
        temporary.touch()  # The operating system's own error is clearer than the library's.
        mode = temporary.stat().st_mode
        try:
            save_file(arrays, temporary, metadata)
        except UnicodeEncodeError as error:
            raise ArgumentError(f"the name {error.object!r} is not valid Unicode, as names in a file are.") from None
        except SafetensorError as error:
            raise FileAccessError(f"the file could not be written: {error}") from error
        temporary.chmod(mode)  # The library makes its files private, whatever the user's umask says.


def read(path: object) -> tuple[dict[str, Any] | None, Arrays]:
    """The arrays of any safetensors file; and its description, checked, if Ferrule wrote it."""
    with accessing(path) as source:
        if not is_safetensors(start_of(source)) and source.suffix.lower() == ".onnx":
            raise FileFormatError("this is not a safetensors file. Read an ONNX model with fr.onnx.load.")
        try:
            with safe_open(source, "np") as file:
                metadata = file.metadata() or {}
                arrays = {name: _array_in(file, name) for name in file.keys()}  # noqa: SIM118  (it is no mapping)
        except SafetensorError as error:
            raise FileFormatError(
                f"the file is damaged, or is not an uncompressed safetensors file ({error})."
            ) from error
        return (_verified(metadata, arrays) if "ferrule" in metadata else None), arrays


def _array_in(file: Any, name: str) -> Any:
    try:
        return file.get_tensor(name)
    except (TypeError, AttributeError) as error:  # The library has looked for the type in NumPy.
        kind = file.get_slice(name).get_dtype()
        raise FileFormatError(f"the tensor {name!r} has the type {kind}, which Ferrule does not have.") from error


def _verified(metadata: Mapping[str, str], arrays: Arrays) -> dict[str, Any]:
    """The description. The parts of each quantized array in `arrays` are put together."""
    if str(zlib.crc32(metadata["ferrule"].encode())) != metadata.get("ferrule_checksum"):
        raise FileFormatError("the file is damaged: its description does not match its checksum.")
    with _interpreting():
        description: dict[str, Any] = json.loads(metadata["ferrule"])
        check_nesting(description)
        if integer("version", description["version"], least=1) > FORMAT_VERSION:
            raise FileFormatError(
                f"the file has format version {description['version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade Ferrule."
            )
        for name, checksum in description["checksums"].items():
            if name not in arrays or _checksum(arrays[name]) != checksum:
                raise FileFormatError(
                    f"the file is damaged: the tensor {name!r} is missing or does not match its checksum."
                )
        for name, record in description.get("quantized", {}).items():
            parts = {part: arrays.pop(_part_name(name, part)) for part in record["parts"]}
            arrays[name] = from_description(record, parts)
    return description


@contextmanager
def _interpreting() -> Iterator[None]:
    """Whatever goes wrong in the block, it is because a description makes no sense."""
    try:
        yield
    except FileFormatError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError("the host has no room for what the file describes.") from error
    except (FerruleError, *SYMPTOMS) as error:
        raise FileFormatError(f"the file's description is not valid ({type(error).__name__}: {error}).") from error


@contextmanager
def reading(path: Any) -> Iterator[tuple[dict[str, Any], Arrays]]:
    """The description and arrays of a file that Ferrule wrote. An error in the block is blamed on the file."""
    description, arrays = read(path)
    with blaming(os.fspath(path)), _interpreting():
        if description is None:
            raise FileFormatError("the file holds weights but no graph. Build the graph, and use load_state_dict.")
        yield description, arrays
