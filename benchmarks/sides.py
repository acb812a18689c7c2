"""The processes that a comparison needs."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from benchmarks.timing import Machine
from benchmarks.workers import Worker

ALLOCATORS = {
    "default malloc": {},
    "tuned malloc": {"MALLOC_TRIM_THRESHOLD_": "4000000000", "MALLOC_MMAP_MAX_": "0"},
}


class DisagreementError(Exception):
    """The two sides computed different things, so their times cannot be compared."""


@dataclass(frozen=True)
class Sides:
    """A worker for Ferrule, and one for each of PyTorch's allocators."""

    ours: Worker
    theirs: Mapping[str, Worker]

    def clear(self) -> None:
        for worker in (self.ours, *self.theirs.values()):
            worker.clear()


@contextmanager
def start_sides(machine: Machine, ours: str, theirs: str) -> Iterator[Sides]:
    allocators = {"": {}} if machine.is_gpu else ALLOCATORS  # A GPU's memory does not come from malloc.
    with ExitStack() as stack:
        yield Sides(
            stack.enter_context(Worker(ours)),
            {name: stack.enter_context(Worker(theirs, settings)) for name, settings in allocators.items()},
        )
