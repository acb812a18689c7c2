"""The main tables on a CPU: Ferrule beside the fastest of its peers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from benchmarks import report
from benchmarks.launches import MANY_THREADS, Kernel, speedup_bound
from benchmarks.peers import Peer, Setup
from benchmarks.timing import Comparison, Machine, Pace, race, summarize
from benchmarks.workers import Remote


@dataclass(frozen=True)
class Standing:
    """One workload: a comparison with each peer by its name; the `peak` during those, and Ferrule's `share` of it;
    its kernels, and their `bound` on many threads."""

    name: str
    comparisons: Mapping[str, Comparison]
    operations: int
    peak: float
    share: float
    kernels: Sequence[Kernel]
    bound: float

    @property
    def closest(self) -> Comparison:
        return min(self.comparisons.values(), key=lambda comparison: comparison.ratio)


def measure(
    name: str, ours: Remote, setups: Mapping[Setup, Remote], operations: int, machine: Machine, pace: Pace
) -> Standing:
    spinner = Remote(ours.worker, ours.worker.request("make", "benchmarks.peak:Spinner", (machine.threads,)))
    blocks = race([spinner, ours], setups.values(), pace)
    comparisons = {
        peer.name: summarize(blocks[ours], {str(x): blocks[remote] for x, remote in setups.items() if x.peer == peer})
        for peer in dict.fromkeys(setup.peer for setup in setups)
    }
    spun, kernels = summarize(blocks[ours], {"": blocks[spinner]}), ours.call("kernels", pace.block)
    peak, share, bound = 1 / spun.theirs, operations * spun.ratio, speedup_bound(kernels, machine.threads)
    return Standing(name, comparisons, operations, peak, share, kernels, bound)


def print_heading(title: str, peers: Sequence[Peer]) -> None:
    times = (f"{name}, ms" for name in ("Ferrule", *(peer.name for peer in peers)))
    figures = "GFLOP", "Peak, GFLOP/s", "Share of the peak", f"Bound on {MANY_THREADS} threads"
    report.heading(title, *times, "Fastest peer", "Times faster", *figures)


def print_row(standing: Standing, peers: Sequence[Peer]) -> None:
    closest, comparisons = standing.closest, standing.comparisons
    report.row(
        standing.name,
        report.milliseconds(closest.ours),
        *(report.milliseconds(comparisons[peer.name].theirs) if peer.name in comparisons else "" for peer in peers),
        closest.setup,
        f"{closest.ratio:.2f}",
        f"{standing.operations / 1e9:.3g}",
        f"{standing.peak / 1e9:.0f}",
        f"{standing.share:.0%}",
        f"{standing.bound:.1f}",
    )
