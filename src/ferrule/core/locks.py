"""A lock that a forked child never finds held by a thread that it did not inherit."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager


def after_fork(action: Callable[[], None]) -> None:
    """Run `action` in each forked child, on systems that fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


class Lock:
    """A re-entrant lock, used as `with lock.held:`, that starts out free in a forked child."""

    def __init__(self) -> None:
        self.renew()
        _locks.add(self)

    def renew(self) -> None:
        self.held: AbstractContextManager[object] = threading.RLock()


def _renew_all() -> None:
    for lock in _locks:
        lock.renew()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
after_fork(_renew_all)
