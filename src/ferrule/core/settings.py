"""The environment variables that Ferrule reads. Each is read when an executable is made."""

import os
from dataclasses import dataclass
from enum import IntEnum, auto
from pathlib import Path

import platformdirs

from ferrule.core.arguments import Choice
from ferrule.core.errors import ArgumentError, blaming


class Debug(IntEnum):
    """How much `FERRULE_DEBUG` prints. Each level includes those before it."""

    OFF = 0
    TIMES = 1
    PASSES = 2
    SOURCE = 3


class Optimization(Choice):
    """What `FERRULE_DISABLE` can switch off, to find the step that changed a result."""

    RECOGNIZE = auto()
    SIMPLIFY = auto()
    MERGE = auto()
    WINOGRAD = auto()
    RACES = auto()
    SPLIT = auto()
    FUSE = auto()
    ALIGN = auto()
    PREPARE = auto()
    REUSE = auto()
    CACHE = auto()


@dataclass(frozen=True)
class Settings:
    """One reading of the environment."""

    debug: Debug
    disabled: frozenset[Optimization]
    cpu_target: str | None
    cache_directory: Path
    cache_bytes: int

    @classmethod
    def read(cls) -> "Settings":
        level = os.environ.get("FERRULE_DEBUG") or "0"
        if level not in {str(int(member)) for member in Debug}:
            raise ArgumentError(f"FERRULE_DEBUG must be a level from 0 to {max(Debug):d}, but is {level!r}.")
        with blaming("FERRULE_DISABLE"):
            names = os.environ.get("FERRULE_DISABLE", "").replace(",", " ").split()
            disabled = frozenset(map(Optimization, names))
        directory = os.environ.get("FERRULE_CACHE_DIR") or platformdirs.user_cache_dir("ferrule")
        mebibytes = os.environ.get("FERRULE_CACHE_MIB") or "1024"
        if not mebibytes.isdecimal():
            raise ArgumentError(f"FERRULE_CACHE_MIB must be a whole number of MiB, but is {mebibytes!r}.")
        target = os.environ.get("FERRULE_CPU_TARGET") or None
        return cls(Debug(int(level)), disabled, target, Path(directory), int(mebibytes) * 2**20)

    def enables(self, optimization: Optimization) -> bool:
        return optimization not in self.disabled
