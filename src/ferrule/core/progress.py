"""What a person who waits sees on standard error: notices, and a bar."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

from ferrule.core.display import duration, figures, printable

LOGGER = logging.getLogger("ferrule")
PATIENCE_SECONDS = 1.0
REDRAW_SECONDS = 0.1
BAR = "{desc}  {bar:20}  {n_fmt}/{total_fmt}  {remaining} left{unit}"
COUNTER = "{desc}  batch {n_fmt}  {elapsed}{unit}"


def notice(message: str) -> None:
    """Say something that is no fault. It is logged as a warning, the lowest level that shows without any setup."""
    LOGGER.warning("ferrule: %s", printable(message))


@contextmanager
def noticing_delay(message: str) -> Iterator[None]:
    """Give the notice `message` as soon as the block has taken a second."""
    timer = threading.Timer(PATIENCE_SECONDS, notice, [message])
    with suppress(RuntimeError):  # No thread can start while Python exits, and the work matters more.
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if timer.is_alive():
            timer.join()


class Bar:
    """Shows how far a loop is, on a terminal or in a notebook, and vanishes after it. A log file gets only `finish`."""

    def __init__(self, title: str, total: int | None, *, shown: bool, done: int = 0) -> None:
        self._title, self._total, self._shown, self._done = title, total, shown, done
        self._start = time.perf_counter()
        self._live = shown and sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._drawn, self._stack = self._start, ExitStack()
        self._meter: Any = None

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._stack.close()

    def advance(self, values: Mapping[str, float]) -> None:
        """Count a batch. `values` are read only if the bar is due to be drawn."""
        self._done += 1
        if self._live and time.perf_counter() - self._drawn >= REDRAW_SECONDS:
            if self._meter is None:
                self._meter = self._open(figures(values))
            else:
                self._meter.unit = figures(values)
                self._meter.update(self._done - self._meter.n)
            self._drawn = time.perf_counter()

    def finish(self, values: Mapping[str, float]) -> None:
        """Replace the bar by a line that stays."""
        self._stack.close()
        if self._shown:
            print(f"{self._title}{figures(values)}  ({duration(self.seconds)})", file=sys.stderr, flush=True)

    def _open(self, text: str) -> Any:
        from tqdm import tqdm  # It is slow to import.
        from tqdm.contrib.logging import logging_redirect_tqdm

        if not LOGGER.hasHandlers():  # A notice then goes above the bar, not through it.
            self._stack.enter_context(logging_redirect_tqdm([LOGGER]))
        meter = tqdm(
            desc=self._title,
            total=self._total,
            initial=self._done,
            unit=text,  # Not `postfix`, which puts a comma first.
            bar_format=BAR if self._total else COUNTER,
            file=sys.stderr,
            leave=False,
            mininterval=0,
            miniters=1,
            dynamic_ncols=True,
        )
        return self._stack.enter_context(meter)
