"""A run that its caller does not wait for: its future, and its completion handler."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future

from ferrule.core.errors import CallOrderError
from ferrule.graph.running.options import ExecutionOption
from ferrule.graph.running.requests import Request
from ferrule.runtime.array import Array
from ferrule.runtime.guards import Turn

Results = dict[str, Array]
CompletionHandler = Callable[[Array | None, BaseException | None, float], object]


class Submitted(Future[Results]):
    """A future that refuses a wait which could never end."""

    def __init__(self, turn: Turn) -> None:
        super().__init__()
        self._turn = turn

    def result(self, timeout: float | None = None) -> Results:
        self._check_wait(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_wait(timeout)
        return super().exception(timeout)

    def _check_wait(self, timeout: float | None) -> None:
        if timeout is None and not self.done() and self._turn.needs_this_thread():
            raise CallOrderError("a handler cannot wait for its own run, or for a later one on the same weights.")


def complete(
    future: Future[Results],
    run: Callable[[], Results],
    request: Request,
    handler: CompletionHandler | None,
    main: str | None,
) -> None:
    """Make the `run`, unless its future has been cancelled. The handler is given the result called `main`."""
    if not future.set_running_or_notify_cancel():
        return
    results, fault, start = Results(), None, time.perf_counter()
    try:
        results = run()
    except BaseException as error:
        fault = error
    seconds = time.perf_counter() - start
    if request.timings is not None and ExecutionOption.PROFILING in request.options:
        seconds = sum(each for _, each in request.timings)
    try:
        if handler is not None:
            handler(results.get(main) if main else None, fault, seconds)
    except Exception:  # The run is over, and its future must say how it went.
        logging.getLogger("ferrule").exception("A completion handler failed.")
    finally:
        if fault:
            future.set_exception(fault)
        else:
            future.set_result(results)
    if isinstance(fault, KeyboardInterrupt):  # Only a synchronous run can meet one, and its caller must see it.
        raise fault
