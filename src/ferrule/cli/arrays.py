"""NumPy's files: a command's inputs, and its results."""

import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from ferrule.core.dtypes import DataType, HostArray
from ferrule.core.errors import ArgumentError, FileFormatError, blaming, listing
from ferrule.core.files import accessing, check_no_pipe, writing
from ferrule.core.progress import notice

DAMAGE = (ValueError, EOFError, RuntimeError, OverflowError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)
"""What NumPy lets through from a file that it cannot read."""


def read_inputs(arguments: Sequence[str], needed: Sequence[str]) -> dict[str, HostArray]:
    """The arrays that the command line gives for the inputs called `needed`."""
    inputs: dict[str, HostArray] = {}
    for argument in arguments:
        name, path = name_and_path(argument)
        arrays = _read(path)
        with blaming(path):
            for key, array in _named(arrays, name, needed).items():
                if inputs.setdefault(key, array) is not array:
                    raise ArgumentError(f"input {key!r} is given twice.")
    return inputs


def name_and_path(argument: str) -> tuple[str, str]:
    """The two parts of NAME=FILE. The name is empty for a file alone, whose own name may have a "=" too."""
    name, _, path = argument.partition("=")
    return (name, path) if path and not os.path.exists(argument) else ("", argument)


def _read(path: str) -> dict[str, HostArray]:
    """The arrays of a .npz file, or that of a .npy file under the file's name, which is mapped and not read."""
    with accessing(path) as source:
        check_no_pipe(source)
        try:
            loaded = np.load(source, mmap_mode="r")
            if isinstance(loaded, np.ndarray):
                return {source.stem: np.asarray(loaded)}
            with loaded:
                arrays = {name: x for name, x in loaded.items() if isinstance(x, np.ndarray)}
        except DAMAGE as error:
            raise FileFormatError("this is not a .npy or .npz file of numbers, or it is damaged.") from error
        if not arrays:
            raise FileFormatError("this archive holds no array.")
        return arrays


def _named(arrays: Mapping[str, HostArray], name: str, needed: Sequence[str]) -> dict[str, HostArray]:
    if name:
        if name not in needed:
            raise ArgumentError(f"it is given for {name!r}, but the inputs are {listing(needed)}.")
        if len(arrays) != 1 and name not in arrays:
            raise ArgumentError(f"it is not clear which of its arrays, {listing(arrays)}, is for {name!r}.")
        return {name: arrays[name if name in arrays else next(iter(arrays))]}
    if len(arrays) == len(needed) == 1:
        return dict(zip(needed, arrays.values(), strict=True))
    if not (taken := {key: array for key, array in arrays.items() if key in needed}):
        raise ArgumentError(f"it has {listing(arrays)}, but the inputs are {listing(needed)}. Pass NAME=FILE.")
    if others := [key for key in arrays if key not in taken]:
        notice(f"leaving out {listing(others)}, which the results do not depend on.")
    return taken


def check_destination(path: str, names: Sequence[str]) -> None:
    """Refuse, before the run, a file that cannot take the results called `names`."""
    with blaming(path):
        if (suffix := Path(path).suffix.lower()) not in (".npy", ".npz"):
            raise ArgumentError("the file for the results must end in .npy or .npz.")
        if suffix == ".npy" and len(names) > 1:
            raise ArgumentError(f"a .npy file holds one array, but there are {listing(names)}. Use .npz, or --select.")


def portable(array: HostArray) -> HostArray:
    """`array` in a type that NumPy's files can name."""
    return array.astype(np.float32) if DataType(array.dtype) is DataType.BFLOAT16 else array


def write_results(path: str, results: Mapping[str, HostArray]) -> None:
    with writing(path) as temporary, temporary.open("wb") as file:
        if Path(path).suffix.lower() == ".npy":
            np.save(file, next(iter(results.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:  # np.savez takes names as keywords, so not all are possible.
            for name, array in results.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
