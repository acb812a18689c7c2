"""The disk cache of compiled code.

Damaged object code can crash the loader or give wrong numbers, so each entry starts with a hash of its key
and contents, and one that does not match is a miss. A cache that cannot be written only costs time.
"""

import hashlib
import struct
from contextlib import suppress
from functools import cache
from pathlib import Path

from ferrule.core.files import replacing

LENGTH = struct.Struct("<Q")


@cache
def source_digest() -> str:
    """Changes whenever Ferrule's own code does."""
    root = Path(__file__).parent.parent
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def key_of(*texts: object) -> str:
    return hashlib.sha256(repr(texts).encode()).hexdigest()


class DiskCache:
    """Lists of byte strings by key. With no `directory`, it keeps nothing."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory

    def get(self, key: str) -> list[bytes] | None:
        if self._directory is None:
            return None
        try:
            entry = (self._directory / key).read_bytes()
        except OSError:
            return None
        checksum, body = entry[:32], entry[32:]
        if checksum != _checksum(key, body):
            return None
        parts, start = [], 0
        while start < len(body):
            (length,) = LENGTH.unpack_from(body, start)
            start += LENGTH.size + length
            parts.append(body[start - length : start])
        return parts

    def put(self, key: str, parts: list[bytes]) -> None:
        if self._directory is None:
            return
        body = b"".join(LENGTH.pack(len(part)) + part for part in parts)
        with suppress(OSError):
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(self._directory / key, durable=False) as temporary:
                temporary.write_bytes(_checksum(key, body) + body)


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()
