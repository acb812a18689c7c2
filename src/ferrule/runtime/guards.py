"""Who may use a storage when: one thread at a time, and after all the work that was submitted earlier."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from ferrule.core.locks import Lock

_submitting = Lock()
_this_thread = threading.local()


class Guard(Lock):
    """Protects a family of storages. While `visits` stands still, each has its true copy in the same place and no
    new writer, so a program that runs again need not look at them one by one.

    `held` is the bare lock, except while work is `pending`: then it first waits for that.
    """

    visits = 0

    def renew(self) -> None:
        super().renew()
        self.bare = self.held
        self.pending: threading.Event | None = None

    def wait(self) -> None:
        pending = self.pending
        # Queued work already has its turn. And it needs the lock, so whoever holds that cannot wait for it.
        if pending and not hasattr(_this_thread, "is_worker") and not self.bare._is_owned():  # type: ignore[attr-defined]
            pending.wait()

    def __enter__(self) -> None:
        self.wait()
        self.bare.__enter__()

    def __exit__(self, *failure: object) -> None:
        self.bare.__exit__(None, None, None)


class Guards:
    """Several guards, used as one. Whoever holds a guard must not go on to take others, so take them all at once."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._guards = sorted(guards, key=id)  # One order for all, so that no two threads wait for each other.

    @property
    def visits(self) -> int:
        return sum(guard.visits for guard in self._guards)

    @property
    @contextmanager
    def held(self) -> Iterator[None]:
        for guard in self._guards:
            guard.wait()
        with ExitStack() as stack:
            for guard in self._guards:
                stack.enter_context(guard.bare)
            yield


def combine(guards: Iterable[Guard]) -> Guard | Guards:
    distinct = set(guards)
    return distinct.pop() if len(distinct) == 1 else Guards(distinct)


class Queue:
    """A thread for work that its caller does not wait for. It starts with the first piece."""

    def __init__(self) -> None:
        self._workers: dict[int, ThreadPoolExecutor] = {}  # By process, because a forked child has no threads.

    def submit(self, work: Callable[[], None], guards: Iterable[Guard]) -> None:
        """Do `work` after all that was submitted under any of `guards`, and before whoever takes one from now on."""
        guards, done = list(guards), threading.Event()

        def take_turn(earlier: list[threading.Event]) -> None:
            _this_thread.is_worker = True
            try:
                for event in earlier:
                    event.wait()
                work()
            finally:
                with _submitting.held:
                    for guard in guards:
                        if guard.pending is done:
                            guard.pending, guard.held = None, guard.bare
                done.set()

        with _submitting.held:
            if os.getpid() not in self._workers:
                self._workers[os.getpid()] = ThreadPoolExecutor(1, "ferrule")
            self._workers[os.getpid()].submit(take_turn, [guard.pending for guard in guards if guard.pending])
            for guard in guards:
                guard.pending, guard.held = done, guard
