"""The time of each launch of a program on a CPU, and what it says of the floor and of more threads."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import ferrule as fr
from benchmarks.peak import Limits
from ferrule.backends.cpu.launcher import SHARED_LAUNCH
from ferrule.core import dims

MANY_THREADS = 32
WORD = 4


@dataclass(frozen=True)
class Kernel:
    """All the `launches` of one kernel in a step. Its `tasks` are those of one launch; the rest are totals.

    `work` is the compiler's count of operations on single numbers, in which a multiply-add is one.
    """

    label: str
    launches: int
    tasks: int
    work: int
    nbytes: int
    seconds: float

    def floor(self, limits: Limits) -> float:
        return max(2 * self.work / limits.peak, self.nbytes / limits.bandwidth)

    def gain(self, threads: int) -> float:
        """The most that `threads` can speed it up by, if its tasks are equal. A short launch is not shared out."""
        return self.tasks / math.ceil(self.tasks / threads) if self.work >= SHARED_LAUNCH * self.launches else 1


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
    totals: dict[tuple[str, int], tuple[str, np.ndarray]] = {}
    for (launch, _), taken in zip(timings, np.median(rounds, 0), strict=True):
        tasks, work = (dims.evaluate(count, sizes) for count in (launch.tasks, launch.work))
        nbytes = sum(
            min(buffer.nbytes, WORD * work) for buffer in launch.buffers
        )  # A lookup reads little of its table.
        _, total = totals.setdefault((launch.routine, tasks), (launch.label, np.zeros(4)))
        total += 1, work, nbytes, taken
    return [
        Kernel(label, int(launches), tasks, int(work), int(nbytes), taken)
        for (_, tasks), (label, (launches, work, nbytes, taken)) in totals.items()
        if tasks
    ]


def speedup_bound(kernels: Iterable[Kernel], threads: int) -> float:
    """How many times faster than one thread `MANY_THREADS` could be, judging by kernels timed on `threads`."""
    alone = [(kernel, kernel.seconds * kernel.gain(threads)) for kernel in kernels]
    return sum(seconds for _, seconds in alone) / sum(seconds / x.gain(MANY_THREADS) for x, seconds in alone)
