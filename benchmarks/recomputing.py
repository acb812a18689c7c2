"""What recomputing blocks in the backward pass saves in memory, and costs in time."""

from collections.abc import Mapping

from benchmarks import report
from benchmarks.steps import OURS, check_losses
from benchmarks.timing import Machine, Pace, compare
from benchmarks.workers import Worker
from benchmarks.workloads import WORKLOADS, Workload

CHOICES = {
    "`transformer`, each block": (WORKLOADS["transformer"], "[0-3]"),
    "`resnet18`, each residual block": (WORKLOADS["resnet18"], "[3-6].?"),
}


def print_table(choices: Mapping[str, tuple[Workload, str]], machine: Machine, pace: Pace) -> None:
    report.heading("Recomputing", "Without, MiB", "With, MiB", "Without, ms", "With, ms", "Times as long")
    for name, (workload, blocks) in choices.items():
        with Worker(OURS) as worker:
            plain, lean = (worker.make("recomputing", workload, machine, chosen) for chosen in (None, blocks))
            check_losses(plain, {"recomputing": lean})
            sizes = (f"{contender.call('device_memory_size') / 2**20:.3g}" for contender in (plain, lean))
            report.row(name, *sizes, *report.cells(compare(plain, {"recomputing": lean}, pace)))
