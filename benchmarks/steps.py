"""The tables of whole training steps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from benchmarks import report, standings
from benchmarks.peers import Peer, start_peers
from benchmarks.sides import DisagreementError, start_sides
from benchmarks.standings import Standing
from benchmarks.timing import Machine, Pace, compare
from benchmarks.workers import Remote, Worker
from benchmarks.workloads import Workload

OURS, TORCH = "benchmarks.ferrule_side", "benchmarks.torch_side"
CPU_PACE = Pace(rounds=7, block=0.4, pause=0.1)
GPU_PACE = Pace(rounds=5, block=0.05, pause=0.01)
CHECKED_STEPS = 3
TOLERANCE = 1e-3
TOLERANCES = {"float32": TOLERANCE, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 3e-2}


def check_losses(ours: Remote, setups: Mapping[Any, Remote], precision: str = "float32") -> None:
    losses = ours.call("losses", CHECKED_STEPS)
    for name, contender in setups.items():
        expected = contender.call("losses", CHECKED_STEPS)
        if not np.allclose(losses, expected, rtol=TOLERANCES[precision], atol=TOLERANCES[precision]):
            raise DisagreementError(f"Ferrule's losses are {losses}, but those of {name} are {expected}.")


def standings_of(
    workloads: Mapping[str, Workload], peers: Sequence[Peer], machine: Machine, pace: Pace
) -> Iterator[Standing]:
    with Worker(OURS) as own, Worker(TORCH) as counter, start_peers(peers) as workers:
        for name, workload in workloads.items():
            ours = own.make("Training", workload, machine)
            arguments = workload, machine, ours.call("weights")
            setups = {setup: worker.make(setup.peer.contender, *arguments) for setup, worker in workers.items()}
            check_losses(ours, setups, machine.precision)
            yield standings.measure(name, ours, setups, counter.call("operations", workload), machine, pace)
            for worker in (own, *workers.values()):
                worker.clear()


def print_cpu_table(
    workloads: Mapping[str, Workload], peers: Sequence[Peer], machine: Machine, pace: Pace
) -> list[Standing]:
    results = []
    standings.print_heading("Training step", peers)
    for standing in standings_of({f"`{name}`": x for name, x in workloads.items()}, peers, machine, pace):
        standings.print_row(standing, peers)
        results.append(standing)
    _print_agreement(machine)
    return results


def print_gpu_table(workloads: Mapping[str, Workload], machine: Machine, pace: Pace, *, compiled: bool) -> None:
    print("\nPyTorch's step is replayed as a CUDA graph.")
    report.heading("Training step", *report.COMPARISON, "PyTorch's best")
    with start_sides(machine, OURS, TORCH) as sides:
        (worker,) = sides.theirs.values()
        for name, workload in workloads.items():
            ours = sides.ours.make("Training", workload, machine)
            arguments = workload, machine, ours.call("weights")
            # Without tensor cores, cuDNN is often faster with channels first.
            formats = sorted({"contiguous", workload.memory_format})
            setups = {
                f"{mode}, {layout}": worker.make("CapturedTraining", *arguments, layout, mode == "compiled")
                for mode in (["eager", "compiled"] if compiled else ["eager"])
                for layout in formats
            }
            check_losses(ours, setups, machine.precision)
            comparison = compare(ours, setups, pace)
            report.row(f"`{name}`", *report.cells(comparison), comparison.setup)
            sides.clear()
    _print_agreement(machine)


def _print_agreement(machine: Machine) -> None:
    tolerance = TOLERANCES[machine.precision]
    print(f"\nFrom the same weights, the losses of the first {CHECKED_STEPS} steps agree within {tolerance:g}.")
