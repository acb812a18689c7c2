"""The disk cache of compiled code.

Damaged object code can crash the loader or give wrong numbers, so each entry starts with a hash of its key
and contents, and one that does not match is a miss. A cache that cannot be written only costs time.
"""

import hashlib
import os
import re
import struct
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ferrule.core.files import accessing, remove_abandoned, replacing
from ferrule.core.settings import Optimization, Settings

LENGTH = struct.Struct("<Q")
KEY = re.compile("[0-9a-f]{64}")
KEPT = 0.9
"""The share of the limit that a sweep leaves."""
SWEEPS = 128
"""How many there are on average while the limit's worth is written. The rest fills up without one once in e^12.8."""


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


class Entry(NamedTuple):
    """A file of the cache. `used` is when it was last read or written, in seconds since the epoch."""

    used: float
    nbytes: int
    key: str


class DiskCache:
    """Lists of byte strings by key, in about `limit` bytes of `directory`. Other files there are left alone."""

    def __init__(self, settings: Settings) -> None:
        self.directory, self.limit = settings.cache_directory, settings.cache_bytes
        self._enabled = settings.enables(Optimization.CACHE)

    def get(self, key: str) -> list[bytes] | None:
        if not self._enabled:
            return None
        try:
            entry = (self.directory / key).read_bytes()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(self.directory / key)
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
        body = b"".join(LENGTH.pack(len(part)) + part for part in parts)
        if not self._enabled or len(body) > self.limit * KEPT:
            return
        checksum = _checksum(key, body)
        with suppress(OSError):
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(self.directory / key, durable=False) as temporary:
                temporary.write_bytes(checksum + body)
            # Listing a full cache takes longer than compiling a kernel. The checksum draws lots for it, with a
            # chance that follows the bytes written, so processes need no count in common.
            if int.from_bytes(checksum) % self.limit < len(body) * SWEEPS:
                self._sweep()

    def entries(self) -> list[Entry]:
        """All that the cache holds, the least recently used first."""
        found = []
        with suppress(FileNotFoundError, NotADirectoryError):
            for name in filter(KEY.fullmatch, os.listdir(self.directory)):
                with suppress(FileNotFoundError):  # Another process has just removed it.
                    status = os.stat(os.path.join(self.directory, name))
                    found.append(Entry(status.st_mtime, status.st_size, name))
        return sorted(found)

    def clear(self) -> list[Entry]:
        """Remove every entry, and return them. Programs that are running keep their code."""
        with accessing(self.directory):
            entries = self.entries()
            for entry in entries:
                (self.directory / entry.key).unlink(missing_ok=True)
            remove_abandoned(self.directory)
        return entries

    def _sweep(self) -> None:
        entries = self.entries()
        excess = sum(entry.nbytes for entry in entries) - self.limit * KEPT
        for entry in entries:
            if excess <= 0:
                break
            (self.directory / entry.key).unlink(missing_ok=True)
            excess -= entry.nbytes
        remove_abandoned(self.directory)


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()
