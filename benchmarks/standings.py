"""The main tables on a CPU: Ferrule beside the fastest of its peers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from benchmarks import report
from benchmarks.launches import MANY_THREADS, speedup_bound
from benchmarks.peers import Peer, Setup
from benchmarks.timing import Comparison, Machine, Pace, race, summarize
from benchmarks.workers import Remote


@dataclass(frozen=True)
class Standing:
    """One workload: a comparison with each peer by its name, and Ferrule's bound on many threads."""

    name: str
    comparisons: Mapping[str, Comparison]
    operations: int
    bound: float

    @property
    def closest(self) -> Comparison:
        return min(self.comparisons.values(), key=lambda comparison: comparison.ratio)


def measure(
    name: str, ours: Remote, setups: Mapping[Setup, Remote], operations: int, machine: Machine, pace: Pace
) -> Standing:
    blocks = race(ours, setups.values(), pace)
    comparisons = {
        peer.name: summarize(blocks[ours], {str(x): blocks[remote] for x, remote in setups.items() if x.peer == peer})
        for peer in dict.fromkeys(setup.peer for setup in setups)
    }
    return Standing(name, comparisons, operations, speedup_bound(ours.call("kernels", pace.block), machine.threads))


def print_heading(title: str, peers: Sequence[Peer]) -> None:
    times = (f"{name}, ms" for name in ("Ferrule", *(peer.name for peer in peers)))
    figures = "GFLOP", "Share of the peak", f"Bound on {MANY_THREADS} threads"
    report.heading(title, *times, "Fastest peer", "Times faster", *figures)


def print_row(standing: Standing, peers: Sequence[Peer], peak: float) -> None:
    closest, comparisons = standing.closest, standing.comparisons
    report.row(
        standing.name,
        report.milliseconds(closest.ours),
        *(report.milliseconds(comparisons[peer.name].theirs) if peer.name in comparisons else "" for peer in peers),
        closest.setup,
        f"{closest.ratio:.2f}",
        f"{standing.operations / 1e9:.3g}",
        f"{standing.operations / closest.ours / peak:.0%}",
        f"{standing.bound:.1f}",
    )
