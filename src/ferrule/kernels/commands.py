"""Command buffers: work that is recorded now and done later, in order."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import auto
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Self

from ferrule.core.arguments import Choice
from ferrule.core.errors import ArgumentError, DataTypeError, blaming, one
from ferrule.core.locks import Lock, after_fork
from ferrule.runtime.device import Device, as_device

if TYPE_CHECKING:
    from ferrule.kernels.temporary import Block


class CommandBufferStatus(Choice):
    """How far a command buffer has come."""

    NOT_COMMITTED = auto()
    COMMITTED = auto()
    COMPLETED = auto()
    ERROR = auto()


class _Queue:
    """Command buffers run one after another, in the order of their commits. `last` is set when all have."""

    def __init__(self) -> None:
        self.lock = Lock()
        self.forget()
        after_fork(self.forget)

    def forget(self) -> None:
        self.last: threading.Event | None = None


_queue = _Queue()


def wait_for_committed() -> None:
    if (last := _queue.last) is not None and not last.is_set():
        last.wait()


@cache
def default_device() -> Device:
    return Device("any")  # Looking for a GPU that is not there takes longer than a small kernel.


class CommandBuffer:
    """Work for one device. Kernels `encode` into it; `commit` starts it on a thread of its own.

    The work runs in the order of its encoding, reads its arrays when it runs, and keeps them alive until then.
    After a fault the rest is skipped.
    """

    def __init__(self, device: Device | str | None = None) -> None:
        self._device = default_device() if device is None else as_device(device)
        self._status = CommandBufferStatus.NOT_COMMITTED
        self._error: Exception | None = None
        self._steps: list[tuple[str, bool, Callable[[], None]]] = []
        self._handlers: list[Callable[[CommandBuffer], object]] = []
        self._trace: list[str] = []
        self._encoders: list[Encoder] = []
        self._spare_blocks: list[Block] = []
        self._thread: threading.Thread | None = None

    @property
    def device(self) -> Device:
        """Where the work runs."""
        return self._device

    @property
    def status(self) -> CommandBufferStatus:
        """`"not_committed"`, `"committed"`, `"completed"` or `"error"`."""
        return self._status

    @property
    def error(self) -> Exception | None:
        """The fault that ended the work, if any."""
        return self._error

    @property
    def trace(self) -> tuple[str, ...]:
        """What has been encoded: "run NAME" for each kernel, between "push NAME" and "pop NAME" for a debug group."""
        return tuple(self._trace)

    def encoder(self) -> Encoder:
        """Open a group of launches, which must be ended before the commit."""
        self._check_open()
        self._encoders.append(Encoder(self))
        return self._encoders[-1]

    def add_completed_handler(self, handler: Callable[[CommandBuffer], object]) -> None:
        """Have `handler(cmd)` called on the buffer's thread when its work has ended, well or not."""
        self._check_open()
        if not callable(handler):
            raise DataTypeError(f"a handler must be a function, but is {handler!r}.")
        self._handlers.append(handler)

    def commit(self) -> None:
        """Start the work, after that of all buffers committed before. It returns at once."""
        self._check_open()
        if self._encoders:
            raise ArgumentError("an encoder of this command buffer is still open. End it before the commit.")
        done = threading.Event()
        with _queue.lock.held:
            self._thread = threading.Thread(target=self._run, args=(_queue.last, done), name="ferrule commands")
            self._status, _queue.last = CommandBufferStatus.COMMITTED, done
            self._thread.start()

    def wait_until_completed(self) -> None:
        """Wait for the work and its handlers, and raise its fault if it had one."""
        if self._thread is None:
            raise ArgumentError("the command buffer has not been committed, so it would never complete.")
        if self._thread is not threading.current_thread():
            self._thread.join()
        if self._error is not None:
            raise self._error

    def _check_open(self, encoder: Encoder | None = None) -> None:
        if self._thread is not None:
            raise ArgumentError("the command buffer has been committed. Make a new one for more work.")
        if encoder is not None and encoder not in self._encoders:
            raise ArgumentError("the encoder has ended, or belongs to another command buffer.")

    def _add(self, name: str, step: Callable[[], None], *, grouped: bool) -> None:
        self._steps.append((name, grouped, step))
        self._trace += [f"{verb} {name}" for verb in (("push", "run", "pop") if grouped else ("run",))]

    def _run(self, previous: threading.Event | None, done: threading.Event) -> None:
        try:
            if previous is not None:
                previous.wait()
            for name, grouped, step in self._steps:
                with blaming(name), _nvtx_range(name) if grouped else nullcontext():
                    step()
        except Exception as error:
            self._error = error
        finally:
            self._steps, self._spare_blocks = [], []
            self._status = CommandBufferStatus.ERROR if self._error else CommandBufferStatus.COMPLETED
            done.set()
        for handler in self._handlers:
            try:
                handler(self)
            except Exception as error:
                self._error = self._error or error


class Encoder:
    """An open group of launches in a command buffer, from `cmd.encoder()`. A `with` block ends it."""

    def __init__(self, cmd: CommandBuffer) -> None:
        self._cmd = cmd

    def end_encoding(self) -> None:
        """Close the group."""
        self._cmd._check_open(self)
        self._cmd._encoders.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        if self in self._cmd._encoders:
            self.end_encoding()


def checked_buffer(cmd: object, encoder: Encoder | None = None) -> CommandBuffer:
    """`cmd`, which must be a command buffer that still takes work."""
    if not isinstance(cmd, CommandBuffer):
        raise DataTypeError(f"expected a CommandBuffer, but got {one(type(cmd))}.")
    cmd._check_open(encoder)
    return cmd


def _nvtx_range(name: str) -> AbstractContextManager[object]:
    return import_module("nvtx").annotate(name) if find_spec("nvtx") else nullcontext()
