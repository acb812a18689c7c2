"""The table of whole training steps."""

from collections.abc import Mapping

import numpy as np

from benchmarks import report
from benchmarks.peak import measure_peak
from benchmarks.sides import DisagreementError, Sides, start_sides
from benchmarks.timing import Machine, Pace, compare
from benchmarks.workers import Remote
from benchmarks.workloads import Workload

CPU_PACE = Pace(rounds=7, block=0.4, pause=0.1)
GPU_PACE = Pace(rounds=5, block=0.05, pause=0.01)
CHECKED_STEPS = 3
TOLERANCE = 1e-3
TOLERANCES = {"float32": TOLERANCE, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 3e-2}


def contenders(sides: Sides, workload: Workload, machine: Machine, compiled: bool) -> tuple[Remote, dict[str, Remote]]:
    """Ferrule's step and each set-up of PyTorch's, once they have given the same losses from the same weights."""
    ours = sides.ours.make("Training", workload, machine)
    arguments = workload, machine, ours.call("weights")
    if machine.is_gpu:
        (worker,) = sides.theirs.values()
        # Without tensor cores, cuDNN is often faster with channels first.
        formats = sorted({"contiguous", workload.memory_format})
        setups = {
            f"{mode}, {layout}": worker.make("CapturedTraining", *arguments, layout, mode == "compiled")
            for mode in (["eager", "compiled"] if compiled else ["eager"])
            for layout in formats
        }
    else:
        layout = workload.memory_format
        setups = {name: worker.make("Training", *arguments, layout) for name, worker in sides.theirs.items()}
    check_losses(ours, setups, machine.precision)
    return ours, setups


def check_losses(ours: Remote, setups: Mapping[str, Remote], precision: str = "float32") -> None:
    losses = ours.call("losses", CHECKED_STEPS)
    for name, contender in setups.items():
        expected = contender.call("losses", CHECKED_STEPS)
        if not np.allclose(losses, expected, rtol=TOLERANCES[precision], atol=TOLERANCES[precision]):
            raise DisagreementError(f"Ferrule's losses are {losses}, but PyTorch's ({name}) are {expected}.")


def print_table(workloads: Mapping[str, Workload], machine: Machine, pace: Pace, *, compiled: bool = False) -> None:
    if machine.is_gpu:
        print("\nPyTorch's step is replayed as a CUDA graph.")
        report.heading("Training step", *report.COMPARISON, "PyTorch's best")
    else:
        peak = measure_peak(machine.threads)
        print(f"\nMeasured float32 peak: {peak / 1e9:.0f} GFLOP/s.")
        report.heading("Training step", *report.COMPARISON, "PyTorch's best", "GFLOP", "Ferrule's share of the peak")
    with start_sides(machine, "benchmarks.ferrule_side", "benchmarks.torch_side") as sides:
        for name, workload in workloads.items():
            comparison = compare(*contenders(sides, workload, machine, compiled), pace)
            cells = [f"`{name}`", *report.cells(comparison), comparison.setup]
            if not machine.is_gpu:
                operations = next(iter(sides.theirs.values())).make("Operations").call("count", workload)
                cells += [f"{operations / 1e9:.3g}", f"{operations / comparison.ours / peak:.0%}"]
            report.row(*cells)
            sides.clear()
    tolerance = TOLERANCES[machine.precision]
    print(f"\nFrom the same weights, the losses of the first {CHECKED_STEPS} steps agree within {tolerance:g}.")
