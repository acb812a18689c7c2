"""Writing a file so that a crash leaves either the old contents or the new."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
