"""What ten times the batch, the length or the depth costs: in time, in memory and in compiling."""

import time
from collections.abc import Mapping
from dataclasses import replace
from tempfile import TemporaryDirectory

from benchmarks import report
from benchmarks.footprint import isolated
from benchmarks.steps import OURS, TORCH
from benchmarks.timing import Machine, Pace, compare
from benchmarks.workers import Remote, Worker
from benchmarks.workloads import WORKLOADS, Workload

FACTOR = 10
PACE = Pace(rounds=3, block=0.1, pause=0.02)


def _batch(workload: Workload) -> tuple[Workload, Workload]:
    return workload, replace(workload, batch=FACTOR * workload.batch)


def _length(workload: Workload) -> tuple[Workload, Workload]:
    length, features = workload.shape
    return workload, replace(workload, shape=(FACTOR * length, features))


def _depth(workload: Workload) -> tuple[Workload, Workload]:
    name = "depth" if "depth" in workload.settings else "widths"
    return workload, replace(workload, settings=workload.settings | {name: FACTOR * workload.settings[name]})


_MLP, _CNN, _LSTM = (WORKLOADS[name] for name in ("mlp", "cnn", "lstm"))
_TRANSFORMER = replace(WORKLOADS["transformer"], batch=1)
PAIRS = {
    "`mlp`, batch 128": _batch(_MLP),
    "`cnn`, batch 64": _batch(_CNN),
    "`transformer`, batch 1": _batch(_TRANSFORMER),
    "`transformer`, length 128, at batch 1": _length(_TRANSFORMER),
    "`lstm`, length 64, at batch 8": _length(replace(_LSTM, batch=8)),
    "`mlp`, depth 2": _depth(_MLP),
    "`transformer`, depth 4, at batch 1": _depth(_TRANSFORMER),
    "`lstm`, depth 2, at batch 8": _depth(replace(_LSTM, batch=8)),
}


def _start(worker: Worker, workload: Workload, machine: Machine) -> tuple[Remote, float, int]:
    """A contender after its first step, the seconds until that ended, and what the process has grown by."""
    worker.make("Training", WORKLOADS["tiny"], machine).call("losses", 1)  # What any first step loads.
    before, start = worker.peak_bytes(), time.perf_counter()
    contender = worker.make("Training", workload, machine)
    contender.call("losses", 1)
    return contender, time.perf_counter() - start, worker.peak_bytes() - before


def print_table(pairs: Mapping[str, tuple[Workload, Workload]], machine: Machine, pace: Pace = PACE) -> None:
    report.heading(f"At {FACTOR} times", "Operations", "Time of a step", "Memory", "Time to the first step")
    with Worker(TORCH) as counter:
        for name, (small, large) in pairs.items():
            work = counter.call("operations", large) / counter.call("operations", small)
            with (
                TemporaryDirectory() as first_cache,
                TemporaryDirectory() as second_cache,
                Worker(OURS, isolated(first_cache)) as first,
                Worker(OURS, isolated(second_cache)) as second,
            ):
                second.clear()  # It answers once it has done its imports, which would slow the first.
                base, base_seconds, base_bytes = _start(first, small, machine)
                grown, seconds, nbytes = _start(second, large, machine)
                step = compare(base, {name: grown}, pace).ratio
            factors = work, step, nbytes / max(base_bytes, 1), seconds / base_seconds
            report.row(name, *(f"{factor:.1f}x" for factor in factors))
