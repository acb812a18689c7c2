"""Making Ctrl-C wait for the end of a piece of work."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class Interrupts:
    """Between `hold` and `release`, a first Ctrl-C waits. A second does not, so that nothing can be uninterruptible.

    It has that effect inside `watching`, on the main thread, which is the only one that Python interrupts.
    If it is `lasting`, it holds from the start and `release` does nothing: its owner looks at `pending` instead.
    """

    def __init__(self, *, lasting: bool = False) -> None:
        self.held = self.lasting = lasting
        self.pending = False
        self._usual: Callable[[int, FrameType | None], Any] = signal.default_int_handler

    @contextmanager
    def watching(self) -> Iterator[None]:
        usual = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(usual):
            yield
            return
        self._usual = usual
        signal.signal(signal.SIGINT, self._handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)

    def hold(self) -> None:
        self.held = True

    def release(self) -> None:
        self.held = self.lasting
        if self.pending and not self.lasting:
            self._handle(signal.SIGINT, None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.pending = self.held and not self.pending
        if not self.pending:
            self._usual(number, frame)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A first Ctrl-C waits for the end of the block."""
    interrupts = Interrupts()
    try:
        with interrupts.watching():
            interrupts.hold()
            yield
    finally:
        interrupts.release()
