"""What `fit` adds to a step: shuffling, gathering and, on a GPU, the upload."""

import time
from collections.abc import Callable, Mapping
from statistics import median

import numpy as np

from benchmarks import report
from benchmarks.ferrule_side import Training
from benchmarks.timing import Machine
from benchmarks.workloads import Workload

DATA_BYTES = 2**28
MOST_BATCHES = 256
ROUNDS = 5


class Epochs(Training):
    """Three ways to take `steps` steps."""

    def __init__(self, workload: Workload, machine: Machine) -> None:
        super().__init__(workload, machine)
        batch, self._size = workload.data(), workload.batch
        self.steps = min(max(DATA_BYTES // batch["x"].nbytes, 8), MOST_BATCHES)
        self._data = {name: np.concatenate([array] * self.steps) for name, array in batch.items()}

    def resident(self) -> None:
        for _ in range(self.steps):
            float(self.step())

    def loop(self) -> None:
        for rows in np.random.default_rng(0).permutation(self.steps * self._size).reshape(self.steps, -1):
            float(self._training.execute({name: array[rows] for name, array in self._data.items()})["loss"])

    def fit(self) -> None:
        self._training.fit(self._data, epochs=1, batch_size=self._size, progress=False)


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def print_table(workloads: Mapping[str, Workload], machine: Machine) -> None:
    report.heading("A step", "One batch on the device, ms", "A loop over shuffled arrays, ms", "`fit`, ms")
    for name, workload in workloads.items():
        epochs = Epochs(workload, machine)
        ways = epochs.resident, epochs.loop, epochs.fit
        rounds = [[_seconds(way) / epochs.steps for way in ways] for _ in range(1 + ROUNDS)][1:]
        report.row(f"`{name}`", *(report.milliseconds(median(times)) for times in zip(*rounds, strict=True)))
