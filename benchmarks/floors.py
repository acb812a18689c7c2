"""Where a step's time goes: each kernel beside its floor."""

from collections.abc import Mapping, Sequence

from benchmarks import imported, report, steps
from benchmarks.launches import MANY_THREADS, Kernel, speedup_bound
from benchmarks.models import Model
from benchmarks.peak import Limits, measure_limits
from benchmarks.timing import Machine
from benchmarks.workers import Worker
from benchmarks.workloads import Workload

SECONDS = 1.5
ROWS = 15


def print_kernels(name: str, kernels: Sequence[Kernel], limits: Limits, threads: int) -> None:
    """Those that lose the most time come first."""
    ranked = sorted(kernels, key=lambda kernel: kernel.floor(limits) - kernel.seconds)

    def row(label: str, members: Sequence[Kernel], tasks: str = "", limit: str = "") -> None:
        seconds, floor = sum(x.seconds for x in members), sum(x.floor(limits) for x in members)
        times = (f"{time * 1e6:,.0f}" for time in (seconds, floor))
        report.row(label, str(sum(x.launches for x in members)), tasks, *times, limit, f"{floor / seconds:.0%}")

    report.heading(f"Kernels of `{name}`", "Launches", "Tasks", "Time, us", "Floor, us", "Set by", "Floor over time")
    for kernel in ranked[:ROWS]:
        limit = "memory" if kernel.floor(limits) == kernel.nbytes / limits.bandwidth else "operations"
        row(kernel.label, [kernel], str(kernel.tasks), limit)
    if others := ranked[ROWS:]:
        row(f"{len(others)} other kernels", others)
    row("All", ranked)
    narrowest = max(kernels, key=lambda x: x.seconds * x.gain(threads) * (1 / x.gain(MANY_THREADS) - 1 / MANY_THREADS))
    print(
        f"\nBound on {MANY_THREADS} threads: {speedup_bound(kernels, threads):.1f}. It is held back most by "
        f"{narrowest.label} (tasks: {narrowest.tasks})."
    )


def print_profiles(subjects: Mapping[str, Workload | Model], machine: Machine, seconds: float = SECONDS) -> None:
    limits = measure_limits(machine.threads)
    print(f"\n{limits}")
    for name, subject in subjects.items():
        with Worker(steps.OURS if isinstance(subject, Workload) else imported.OURS) as worker:
            if isinstance(subject, Workload):
                ours = worker.make("Training", subject, machine)
            else:
                ours = worker.make("Inference", subject.file(), subject, machine)
            ours.call("block", 0)
            print_kernels(name, ours.call("kernels", seconds), limits, machine.threads)
