"""Who may use a storage when: one thread at a time, and after all the work that was submitted earlier."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import count

from ferrule.core.errors import CallOrderError
from ferrule.core.interrupts import uninterrupted
from ferrule.core.locks import Lock, renew_after_forks

_submitting = Lock()
_numbers = count()


class Turn:
    """The place of a piece of submitted work: after all with a lower `number` that have one of its `guards`."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self.guards, self.number, self.done = frozenset(guards), -1, threading.Event()

    def needs_this_thread(self) -> bool:
        """Whether it cannot end before the work that the calling thread is doing."""
        own = _this_thread.turn
        return own is not None and own.number <= self.number and not own.guards.isdisjoint(self.guards)


class _ThisThread(threading.local):
    turn: Turn | None = None


_this_thread = _ThisThread()


class Guard:
    """Protects a family of storages. While `visits` stands still, each has its true copy in the same place and no
    new writer, so a program that runs again need not look at them one by one.
    """

    visits = 0

    def __init__(self) -> None:
        renew_after_forks(self)

    def renew(self) -> None:
        self.bare: AbstractContextManager[object] = threading.RLock()
        self.turns: deque[Turn] = deque()

    @property
    def held(self) -> AbstractContextManager[object]:
        """The lock, once submitted work has had its `turns`. Being native, it is released even at Ctrl-C."""
        if self.turns:
            self.wait()
        return self.bare

    def wait(self) -> None:
        own = _this_thread.turn
        # Submitted work needs the lock, so whoever holds that cannot wait for it.
        if not self.turns or (own and self in own.guards) or self.bare._is_owned():  # type: ignore[attr-defined]
            return
        with _submitting.held:  # A handler waits only for earlier work, so no two wait for each other.
            ahead = next((turn for turn in reversed(self.turns) if own is None or turn.number < own.number), None)
        if ahead:
            ahead.done.wait()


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

    def submit(self, work: Callable[[], None], turn: Turn) -> None:
        """Do `work` after all that was submitted under the guards of `turn`, and before whoever takes one from now."""
        with uninterrupted(), _submitting.held:  # Ctrl-C could leave one of the executor's locks held.
            if os.getpid() not in self._workers:
                self._workers[os.getpid()] = ThreadPoolExecutor(1, "ferrule")
            turn.number, earlier = next(_numbers), [guard.turns[-1] for guard in turn.guards if guard.turns]
            try:
                self._workers[os.getpid()].submit(_take, turn, earlier, work)
            except RuntimeError as error:
                raise CallOrderError(f"nothing can be submitted now: {error}.") from error
            for guard in turn.guards:
                guard.turns.append(turn)


def _take(turn: Turn, earlier: Iterable[Turn], work: Callable[[], None]) -> None:
    _this_thread.turn = turn
    try:
        for other in earlier:
            other.done.wait()
        work()
    finally:
        _this_thread.turn = None
        with _submitting.held:
            for guard in turn.guards:
                if turn in guard.turns:  # It is not, if a second Ctrl-C came in the middle of `submit`.
                    guard.turns.remove(turn)
        turn.done.set()
