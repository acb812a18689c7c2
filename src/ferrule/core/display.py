"""What a person who waits sees on standard error: notices, and a bar."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self

LOGGER = logging.getLogger("ferrule")
REDRAW_SECONDS = 0.1
BAR = "{desc}  {bar:20}  {n_fmt}/{total_fmt}  {remaining} left{unit}"
COUNTER = "{desc}  batch {n_fmt}  {elapsed}{unit}"


def notice(message: str) -> None:
    """Say something that is no fault. It is logged as a warning, the lowest level that shows without any setup."""
    LOGGER.warning("ferrule: %s", message)


def duration(seconds: float) -> str:
    """`seconds` to about three digits, in the unit that suits them."""
    if seconds >= 100:
        hours, minutes = divmod(round(seconds) // 60, 60)
        return f"{hours} h {minutes:02} min" if hours else f"{minutes} min {round(seconds) % 60:02} s"
    value, unit = next(
        ((seconds * k, u) for k, u in ((1, "s"), (1e3, "ms")) if seconds * k >= 1), (seconds * 1e6, "us")
    )
    return f"{value:.{(value < 10) + (value < 100)}f} {unit}"


def figures(values: Mapping[str, float]) -> str:
    """Named numbers in one line, each to four decimals unless it is very small or large."""
    return "".join(
        f"  {name} {x:.4f}" if x == 0 or 1e-3 <= abs(x) < 1e5 else f"  {name} {x:.2e}" for name, x in values.items()
    )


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
            meter = self._meter = self._open() if self._meter is None else self._meter
            meter.unit = figures(values)  # The field that is meant for this puts a comma first.
            meter.update(self._done - meter.n)
            self._drawn = time.perf_counter()

    def finish(self, values: Mapping[str, float]) -> None:
        """Replace the bar by a line that stays."""
        self._stack.close()
        if self._shown:
            print(f"{self._title}{figures(values)}  ({duration(self.seconds)})", file=sys.stderr, flush=True)

    def _open(self) -> Any:
        from tqdm import tqdm  # It is slow to import.
        from tqdm.contrib.logging import logging_redirect_tqdm

        if not LOGGER.hasHandlers():  # A notice then goes above the bar, not through it.
            self._stack.enter_context(logging_redirect_tqdm([LOGGER]))
        meter = tqdm(
            desc=self._title,
            total=self._total,
            initial=self._done - 1,
            unit="",
            bar_format=BAR if self._total else COUNTER,
            file=sys.stderr,
            leave=False,
            mininterval=0,
            miniters=1,
            dynamic_ncols=True,
        )
        return self._stack.enter_context(meter)
