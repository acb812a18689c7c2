"""What it costs to make several calls in place of one: a step in parts, and inference between steps."""

import numpy as np

from benchmarks import report
from benchmarks.sides import DisagreementError, start_sides
from benchmarks.steps import CHECKED_STEPS, TOLERANCE
from benchmarks.timing import Machine, Pace, compare
from benchmarks.workers import Remote, Worker
from benchmarks.workloads import Workload


def print_parts(name: str, workload: Workload, machine: Machine, pace: Pace) -> None:
    with Worker("benchmarks.ferrule_side") as worker:
        whole, parts = (worker.make(kind, workload, machine) for kind in ("Training", "Parts"))
        check("losses", whole, {"three calls": parts})
        comparison = compare(whole, {"three calls": parts}, pace)
    report.heading("Forward, gradient and update", "One call, ms", "Three calls, ms", "Times as long")
    report.row(f"`{name}`", *report.cells(comparison))


def print_alternating(name: str, workload: Workload, machine: Machine, pace: Pace) -> None:
    with start_sides(machine, "benchmarks.ferrule_side", "benchmarks.torch_side") as sides:
        ours = sides.ours.make("Alternating", workload, machine)
        arguments = workload, machine, ours.call("weights")
        setups = {setup or "eager": worker.make("Alternating", *arguments) for setup, worker in sides.theirs.items()}
        check("logits", ours, setups)
        comparison = compare(ours, setups, pace)
    report.heading("A step, then inference on one sample", *report.COMPARISON, "PyTorch's best")
    report.row(f"`{name}`", *report.cells(comparison), comparison.setup)


def check(results: str, first: Remote, others: dict[str, Remote]) -> None:
    expected = first.call(results, CHECKED_STEPS)
    for name, contender in others.items():
        actual = contender.call(results, CHECKED_STEPS)
        if not np.allclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE):
            raise DisagreementError(f"the {results} are {expected}, but with {name} they are {actual}.")
