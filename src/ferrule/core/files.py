"""Opening users' files, and writing one so that a crash leaves either the old contents or the new."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from ferrule.core.errors import DataTypeError, FerruleError, FileAccessError, MissingFileError, blaming

PREFIX, SUFFIX = ".ferrule-", ".tmp"
ABANDONED_SECONDS = 24 * 60 * 60  # Far longer than any write takes, on a file server with another clock too.


@contextmanager
def accessing(path: object) -> Iterator[Path]:
    """`path`, for a block whose errors are blamed on it."""
    if not isinstance(path, str | os.PathLike) or not isinstance(name := os.fspath(path), str):
        raise DataTypeError(f"expected the path of a file, but got a {type(path).__name__}.")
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
