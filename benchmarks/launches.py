"""The time of each launch of a program on a CPU, and what it says of the floor and of more threads."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import ferrule as fr
from benchmarks.peak import Limits
from ferrule.backends.cpu.launcher import SHARED_LAUNCH
from ferrule.core import dims
from ferrule.passes.specialize import bucket_of
from ferrule.target.program import SPLITS, Launch, Space

MANY_THREADS = 32
WORD = 4


@dataclass(frozen=True)
class Kernel:
    """All the `launches` of one kernel in a step. Its `tasks` are those of one launch, and are `shared` out among
    threads unless that is short. The rest are totals.

    `work` is the compiler's count of operations on single numbers, in which a multiply-add is one.
    """

    label: str
    launches: int
    tasks: int
    shared: bool
    work: float
    nbytes: float
    seconds: float

    def floor(self, limits: Limits) -> float:
        return max(2 * self.work / limits.peak, self.nbytes / limits.bandwidth)

    def gain(self, threads: int) -> float:
        """The most that `threads` can speed it up by, if its tasks are equal."""
        return self.tasks / math.ceil(self.tasks / threads) if self.shared else 1


def _kernel(launch: Launch, sizes: Mapping[str, int], seconds: float) -> Kernel:
    """The compiler counts work and bytes for the largest sizes of a plan. They are scaled to the real ones."""
    axes = {symbol.name for size in launch.sizes for symbol in dims.symbols_of(size)} - {SPLITS}
    filled = math.prod(sizes[axis] / bucket_of(sizes[axis])[1] for axis in axes)
    tasks, work = (dims.evaluate(count, sizes) for count in (launch.tasks * launch.splits, launch.work))
    nbytes = sum(
        # A lookup reads little of its table.
        min(buffer.nbytes * (1 if buffer.slot.space in (Space.STATE, Space.PREPARED) else filled), WORD * work)
        for buffer in launch.buffers
    )
    return Kernel(f"{launch.layer}: {launch.kind}", 1, tasks, work >= SHARED_LAUNCH, work * filled, nbytes, seconds)


def time_kernels(
    runner: fr.TrainingGraph | fr.InferenceGraph, inputs: Mapping[str, Any], seconds: float
) -> list[Kernel]:
    """Run launch by launch for `seconds`, and take the median time of each."""
    routine = runner._main()
    arrays = routine.accept(inputs)
    sizes = routine.executable.sized(tuple(array.shape for array in arrays)).sizes
    rounds, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end or not rounds:
        routine.executable.run(arrays, timings := [])
        rounds.append([taken for _, taken in timings])
    alike: dict[tuple[str, int], list[Kernel]] = {}
    for (launch, _), taken in zip(timings, np.median(rounds, 0), strict=True):
        if (kernel := _kernel(launch, sizes, taken)).tasks:
            alike.setdefault((launch.routine, kernel.tasks), []).append(kernel)
    totals = "launches", "work", "nbytes", "seconds"
    return [replace(xs[0], **{name: sum(getattr(x, name) for x in xs) for name in totals}) for xs in alike.values()]


def speedup_bound(kernels: Iterable[Kernel], threads: int) -> float:
    """How many times faster than one thread `MANY_THREADS` could be, judging by kernels timed on `threads`."""
    alone = [(kernel, kernel.seconds * kernel.gain(threads)) for kernel in kernels]
    return sum(seconds for _, seconds in alone) / sum(seconds / x.gain(MANY_THREADS) for x, seconds in alone)
