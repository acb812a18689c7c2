"""Opening users' files, and writing one so that a crash leaves either the old contents or the new."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ferrule.core.errors import DataTypeError, FerruleError, FileAccessError, MissingFileError, blaming


@contextmanager
def accessing(path: object) -> Iterator[Path]:
    """`path`, for a block whose errors are blamed on it."""
    if not isinstance(path, str | os.PathLike):
        raise DataTypeError(f"expected the path of a file, but got a {type(path).__name__}.")
    with blaming(os.fspath(path)):
        try:
            yield Path(path)
        except FerruleError:
            raise
        except OSError as error:
            kind = MissingFileError if isinstance(error, FileNotFoundError) else FileAccessError
            raise kind(f"{error.strerror or error}.") from error


@contextmanager
def replacing(path: Path, *, durable: bool) -> Iterator[Path]:
    """Yield a temporary path to fill, then rename it to `path`; if `durable`, sync it to disk first."""
    temporary = path.with_name(f".ferrule-{secrets.token_hex(8)}.tmp")
    try:
        yield temporary
        if durable:
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
