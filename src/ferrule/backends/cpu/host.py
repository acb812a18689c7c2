"""What this process may really use of the machine, control groups included."""

import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

CONTROL_GROUPS = Path("/sys/fs/cgroup")
STATUS = Path("/proc/self/status")


def _text(path: Path) -> str:
    """The contents of a system file, or nothing on a system without it."""
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _limits(*names: str) -> Iterator[list[int]]:
    """The numbers in the files `names`, for this process's control group and each above it that sets them."""
    own = re.search(r"^0::/(.*)$", _text(Path("/proc/self/cgroup")), re.MULTILINE)
    group = Path(own[1] if own else "")
    for folder in (group, *group.parents):
        words = " ".join(_text(CONTROL_GROUPS / folder / name) for name in names).split()
        if words and all(word.isdigit() for word in words):
            yield [int(word) for word in words]


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def core_quota() -> int:
    """How many cores' worth of time the process's control groups may use."""
    quotas = [*_limits("cpu.max"), *_limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")]
    return min((max(1, math.floor(quota / period)) for quota, period in quotas), default=sys.maxsize)


def usable_cores() -> int:
    return min(len(allowed_cores()), core_quota())


def _bytes_of(name: str, path: Path) -> int | None:
    found = re.search(rf"^{name}:\s*(\d+) kB", _text(path), re.MULTILINE)
    return int(found[1]) * 1024 if found else None


def free_bytes() -> int:
    """Memory that can be had without swapping. Where the system does not say, all that it has."""
    if (available := _bytes_of("MemAvailable", Path("/proc/meminfo"))) is not None:
        caps = [*_limits("memory.max"), *_limits("memory/memory.limit_in_bytes")]
        # What a group counts as used includes cached files, which give way. This process's own memory does not.
        rooms = [available, *(cap - (_bytes_of("RssAnon", STATUS) or 0) for (cap,) in caps)]
        if space := re.search(r"^Max address space +(\d+)", _text(Path("/proc/self/limits")), re.MULTILINE):
            rooms.append(int(space[1]) - (_bytes_of("VmSize", STATUS) or 0))
        return max(min(rooms), 0)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else sys.maxsize


def processor_name() -> str:
    model = re.search(r"^model name\s*: (.*)$", _text(Path("/proc/cpuinfo")), re.MULTILINE)
    return model[1] if model else platform.machine()
