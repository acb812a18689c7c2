"""Opening users' files, and writing one so that a crash leaves either the old contents or the new."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from ferrule.core.errors import (
    DataTypeError,
    FerruleError,
    FileAccessError,
    FileFormatError,
    MissingFileError,
    blaming,
    one,
)

PREFIX, SUFFIX = ".ferrule-", ".tmp"
ABANDONED_SECONDS = 24 * 60 * 60  # Far longer than any write takes, on a file server with another clock too.
STRANGERS = {
    b"PK\x03\x04": "a zip archive, such as NumPy's .npz or PyTorch's .pt. Read it with np.load or torch.load, "
    "or export the network to ONNX",
    b"\x93NUMPY": "a single array of NumPy's",
    b"GGUF": "a GGUF file, which has weights but no graph. Read it with fr.load_gguf",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"version https://git-lfs": "only a Git LFS pointer. Fetch the file with `git lfs pull`",
}
"""By how they start: files that are often taken for a model or its weights."""


@contextmanager
def accessing(path: object) -> Iterator[Path]:
    """`path`, for a block whose errors are blamed on it."""
    if not isinstance(path, str | os.PathLike) or not isinstance(name := os.fspath(path), str):
        raise DataTypeError(f"expected the path of a file, but got {one(type(path))}.")
    try:
        if b"\0" in os.fsencode(name):
            raise FileAccessError(f"the path {name!r} has a NUL, which no file's name can have.")
    except UnicodeEncodeError as error:
        raise FileAccessError(f"the path {name!r} has a character that no file's name can have.") from error
    with blaming(name):
        try:
            yield Path(name)
        except FerruleError:
            raise
        except OSError as error:
            kind = MissingFileError if isinstance(error, FileNotFoundError) else FileAccessError
            raise kind(f"{error.strerror or error}.") from error


def real_path(path: Path) -> Path:
    """Where `path` leads through any links, whether or not a file is there yet."""
    with suppress(FileNotFoundError):
        path.stat()  # Of a loop of links, `resolve` makes a RuntimeError or nothing, by the version of Python.
    return path.resolve()


def start_of(path: Path) -> bytes:
    """The first bytes of a model's file, which its reader may open again. One of the `STRANGERS` is refused."""
    check_no_pipe(path)
    with path.open("rb") as file:
        start = file.read(max(map(len, STRANGERS)))
    for magic, kind in STRANGERS.items():
        if start.startswith(magic) and not is_safetensors(start):
            raise FileFormatError(f"this file is {kind}.")
    return start


def check_no_pipe(path: Path) -> None:
    if path.is_fifo():
        raise FileAccessError("it is a pipe, which cannot be read twice. Save what it carries to a file.")


def is_safetensors(start: bytes) -> bool:
    """Whether a file that has this `start` is in that format: a length, and then a JSON object."""
    return start[4:9] == b"\0\0\0\0{"


@contextmanager
def replacing(path: Path, *, durable: bool) -> Iterator[Path]:
    """Yield a temporary path to fill, then rename it to `path`. If `durable`, it is on the disk when the block ends.

    The path lies in a folder of its own, which also holds whatever a library writes beside it.
    """
    _check_replaceable(path)
    if durable:
        remove_abandoned(path.parent)
    with TemporaryDirectory(SUFFIX, PREFIX, path.parent, ignore_cleanup_errors=True) as folder:
        temporary = Path(folder, "file")
        yield temporary
        if durable:
            _sync(temporary, os.O_RDWR)
        with suppress(OSError):
            shutil.copymode(path, temporary)
        temporary.replace(path)
    if durable:
        with suppress(OSError):  # Not every system can sync a folder, and the file has been replaced by now.
            _sync(path.parent, os.O_RDONLY)


@contextmanager
def writing(path: object) -> Iterator[Path]:
    """`replacing` for a user's `path`: durably, through any links, and with errors blamed on it."""
    with accessing(path) as target, replacing(real_path(target), durable=True) as temporary:
        yield temporary


def check_writable(path: object) -> None:
    """Fail now, if a file that is to be written after long work has no folder that takes it."""
    with accessing(path) as target:
        _check_replaceable(target)
        TemporaryDirectory(SUFFIX, PREFIX, real_path(target).parent).cleanup()


def _check_replaceable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise FileAccessError("it is a directory, a device or a pipe, and only a file can be replaced.")


def remove_abandoned(folder: Path) -> None:
    """Remove what processes left in `folder` that were killed while they wrote."""
    for leftover in folder.glob(f"{PREFIX}*{SUFFIX}"):
        with suppress(OSError):
            if time.time() - leftover.stat().st_mtime > ABANDONED_SECONDS:
                shutil.rmtree(leftover)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
