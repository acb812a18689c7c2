"""Time the large workloads on a GPU beside torch.compile under a CUDA graph, and print Markdown tables."""

import argparse
import sys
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


def measure(benchmark: Benchmark, machine: Machine) -> tuple[list[str], list[tuple[str, int, int, float]]]:
    arguments = benchmark.contender, benchmark.workload, machine
    with TemporaryDirectory() as cache, Worker(THEIRS) as peer, Worker(OURS, {"FERRULE_CACHE_DIR": cache}) as own:
        with Worker(OURS, {"FERRULE_CACHE_DIR": cache}) as compiler:
            cold = compiler.make(*arguments)
            weights, starts = cold.call("weights"), [cold.call("first_step")]
        theirs, ours = peer.make(*arguments, weights), own.make(*arguments)
        ours.call("weights")  # Drawing them is not part of a step.
        starts.append(ours.call("first_step"))
        actual, expected = ours.call("result"), theirs.call("result")
        difference = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        if not difference < benchmark.tolerance:
            raise DisagreementError(f"Ferrule gives {actual}, but PyTorch {expected}.")
        cells = [
            *report.cells(compare(ours, {"compiled": theirs}, PACE)),
            *(f"{side.call('peak_bytes') / 2**20:.0f}" for side in (ours, theirs)),
            *(f"{seconds:.1f}" for seconds in starts),
            f"{difference:.1e}",
        ]
        return cells, ours.call("kernels")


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
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}. Choose from {', '.join(BENCHMARKS)}")
    device = fr.Device(options.device)
    if str(device) == "cpu":
        parser.error("these workloads are for a GPU")

    print(f"{device.name}. Ferrule {fr.__version__}, PyTorch {version('torch')}.")
    print(f"The difference is relative, in the outputs or in the losses of the first {CHECKED_STEPS} steps.")
    report.heading("Workload", *COLUMNS)
    profiles = {}
    for name in options.names or BENCHMARKS:
        cells, profiles[name] = measure(BENCHMARKS[name], Machine(str(device), 1, BENCHMARKS[name].precision))
        report.row(f"`{name}`", *cells)
    for name, kernels in profiles.items() if options.profile else ():
        print_profile(name, kernels)


if __name__ == "__main__":
    try:
        main()
    except (fr.FerruleError, WorkerError, DisagreementError) as error:
        sys.exit(f"error: {error}")
