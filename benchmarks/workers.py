"""Objects that live in other processes.

glibc reads its allocator's settings when a process starts, and Ferrule's memory must be measured without PyTorch's.
So each contender has a process of its own, which sleeps while another is timed.
"""

import os
import pickle
import pkgutil
import subprocess
import sys
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class WorkerError(Exception):
    """A call in a worker failed."""


class Worker:
    """A process of `python`, with `environment` added to this one's. It starts by importing `module`."""

    def __init__(
        self,
        module: str,
        environment: Mapping[str, str] | None = None,
        python: Sequence[str | Path] = (sys.executable,),
    ) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
        paths = [str(Path(__file__).parent.parent), *map(os.path.abspath, sys.path)]
        self._module = module
        self._process = subprocess.Popen(
            [*python, "-m", __name__, module],
            env={**inherited, "PYTHONPATH": os.pathsep.join(paths), **(environment or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def make(self, name: str, *arguments: Any) -> "Remote":
        """Call the module's class or function `name`, and leave the result in the worker."""
        return Remote(self, self.request("make", f"{self._module}:{name}", arguments))

    def call(self, name: str, *arguments: Any) -> Any:
        """Call the module's function `name`, and fetch its result."""
        return self.request("fetch", f"{self._module}:{name}", arguments)

    def clear(self) -> None:
        """Drop everything that was made."""
        self.request("clear")

    def peak_bytes(self) -> int:
        """The most memory that the process has had resident. `ru_maxrss` would count its parent's too."""
        status = Path(f"/proc/{self._process.pid}/status").read_text(encoding="utf-8")
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    def request(self, *message: Any) -> Any:
        try:
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()
            result = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise WorkerError(f"the process for {self._module} ended with status {self._process.wait()}.") from None
        if isinstance(result, WorkerError):
            raise result
        return result

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.communicate()


@dataclass(frozen=True)
class Remote:
    """An object in a worker."""

    worker: Worker
    number: int

    def call(self, method: str, *arguments: Any) -> Any:
        return self.worker.request("call", self.number, method, arguments)


def _answer(objects: list[Any], message: tuple[Any, ...]) -> Any:
    match message:
        case "make", name, arguments:
            objects.append(pkgutil.resolve_name(name)(*arguments))
            return len(objects) - 1
        case "fetch", name, arguments:
            return pkgutil.resolve_name(name)(*arguments)
        case "call", number, method, arguments:
            return getattr(objects[number], method)(*arguments)
        case ("clear",):
            return objects.clear()


def serve(module: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not end up among the replies.
    pkgutil.resolve_name(module)
    objects: list[Any] = []
    while sys.stdin.buffer.peek(1):
        try:
            result = _answer(objects, pickle.load(sys.stdin.buffer))
        except Exception:
            result = WorkerError(traceback.format_exc())
        pickle.dump(result, replies)
        replies.flush()


if __name__ == "__main__":
    # By its full name, so that `WorkerError` is the class that the parent knows.
    pkgutil.resolve_name("benchmarks.workers:serve")(sys.argv[1])
