"""Time the large workloads on a GPU beside torch.compile under a CUDA graph, and print Markdown tables."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from tempfile import TemporaryDirectory

import numpy as np

import ferrule as fr
from benchmarks import report
from benchmarks.gpu.workloads import BENCHMARKS, CHECKED_STEPS, Benchmark
from benchmarks.sides import DisagreementError
from benchmarks.timing import Machine, Pace, compare
from benchmarks.workers import Worker, WorkerError

OURS, THEIRS = "benchmarks.gpu.ferrule_side", "benchmarks.gpu.torch_side"
PACE = Pace(rounds=5, block=0.15, pause=0.01)
COLUMNS = (*report.COMPARISON, "Ferrule, MiB", "PyTorch, MiB", "First step, s", "With a warm cache, s", "Difference")
LISTED_SHARE = 0.002


class Match:
    """The processes of one benchmark. Ferrule has two, of which the first fills the cache for the second."""

    def __init__(self, benchmark: Benchmark, device: str, options: list[str], stack: ExitStack) -> None:
        self._tolerance, self._options = benchmark.tolerance, options
        self._arguments = benchmark.contender, benchmark.workload, Machine(device, 1, benchmark.precision)
        cache = {"FERRULE_CACHE_DIR": stack.enter_context(TemporaryDirectory())}
        self._cold, self._warm = (stack.enter_context(Worker(OURS, cache)) for _ in range(2))
        self._peer = stack.enter_context(Worker(THEIRS))

    def start_cold(self) -> None:
        ours = self._cold.make(*self._arguments, self._options)
        self._weights, self._starts = ours.call("weights"), [ours.call("first_step")]
        self._cold.clear()

    def prepare(self) -> None:
        """All that is slow and is not timed."""
        self.ours = self._warm.make(*self._arguments, self._options)
        self.ours.call("weights")  # Drawing them is no part of a step.
        self._theirs = self._peer.make(*self._arguments, self._weights)

    def cells(self) -> list[str]:
        sides, starts = (self.ours, self._theirs), [*self._starts, self.ours.call("first_step")]
        actual, expected = (side.call("result") for side in sides)
        difference = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        if not difference < self._tolerance:
            raise DisagreementError(f"Ferrule gives {actual}, but PyTorch {expected}.")
        return [
            *report.cells(compare(self.ours, {"compiled": self._theirs}, PACE)),
            *(f"{side.call('peak_bytes') / 2**20:.0f}" for side in sides),
            *(f"{seconds:.1f}" for seconds in starts),
            f"{difference:.1e}",
        ]


def print_tables(matches: dict[str, Match], *, profile: bool) -> None:
    for match in matches.values():
        match.start_cold()
    with ThreadPoolExecutor() as pool:  # torch.compile takes up to a minute for each.
        list(pool.map(Match.prepare, matches.values()))
    report.heading("Workload", *COLUMNS)
    for name, match in matches.items():
        report.row(f"`{name}`", *match.cells())
    for name, match in matches.items() if profile else ():
        print_profile(name, match.ours.call("kernels"))


def print_profile(name: str, kernels: list[tuple[str, int, int, float]]) -> None:
    """Launches run one at a time here, between timers, so they add up to more than a step."""
    total = sum(seconds for *_, seconds in kernels)
    report.heading(f"Kernels of `{name}`", "Launches", "ms", "Each, µs", "GB/s")
    for kind, launches, nbytes, seconds in sorted(kernels, key=lambda kernel: -kernel[-1]):
        if seconds >= LISTED_SHARE * total:
            figures = report.milliseconds(seconds), f"{seconds / launches * 1e6:.1f}", f"{nbytes / seconds / 1e9:.0f}"
            report.row(kind, str(launches), *figures)
    report.row("All", str(sum(kernel[1] for kernel in kernels)), report.milliseconds(total), "", "")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--device", default="gpu", help="gpu or gpu:N (default: %(default)s)")
    parser.add_argument("--profile", action="store_true", help="also list the time of each of Ferrule's kernels")
    parser.add_argument("--deterministic", action="store_true", help="give Ferrule that compilation option")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}. Choose from {', '.join(BENCHMARKS)}")
    device = fr.Device(options.device)
    if str(device) == "cpu":
        parser.error("these workloads are for a GPU")

    print(f"{device.name}. Ferrule {fr.__version__}, PyTorch {version('torch')}.")
    print(f"The difference is relative, in the outputs or in the losses of the first {CHECKED_STEPS} steps.")
    chosen = ["deterministic"] * options.deterministic
    with ExitStack() as stack:
        matches = {name: Match(BENCHMARKS[name], str(device), chosen, stack) for name in options.names or BENCHMARKS}
        print_tables(matches, profile=options.profile)


if __name__ == "__main__":
    try:
        main()
    except (fr.FerruleError, WorkerError, DisagreementError) as error:
        sys.exit(f"error: {error}")
