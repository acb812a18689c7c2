"""A lock that a forked child never finds held by a thread that it did not inherit."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol


def after_fork(action: Callable[[], None]) -> None:
    """Run `action` in each forked child, on systems that fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


class Renewable(Protocol):
    def renew(self) -> None: ...


def renew_after_forks(lock: Renewable) -> None:
    """Renew `lock` now, and in each forked child."""
    lock.renew()
    _locks.add(lock)


class Lock:
    """A re-entrant lock, used as `with lock.held:`, that starts out free in a forked child."""

    def __init__(self) -> None:
        renew_after_forks(self)

    def renew(self) -> None:
        self.held: AbstractContextManager[object] = threading.RLock()


def _renew_all() -> None:
    for lock in _locks:
        lock.renew()


_locks: weakref.WeakSet[Renewable] = weakref.WeakSet()
after_fork(_renew_all)
