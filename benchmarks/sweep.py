"""Random neighbours of the workloads, which show whether other sizes are as efficient."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle, islice
from statistics import median

from benchmarks import report, steps
from benchmarks.launches import MANY_THREADS
from benchmarks.peak import measure_limits
from benchmarks.peers import Peer
from benchmarks.timing import Machine, Pace
from benchmarks.workloads import Workload

COUNT = 20
PACE = Pace(rounds=2, block=0.05, pause=0.02)
LARGEST_BATCH = 256

Draw = Callable[[int, int], int]


def _batch(draw: Draw, sample: float, most: float) -> int:
    """A batch whose samples together have no more than the `most`, so that no step is very long."""
    return draw(1, max(min(int(most / sample), LARGEST_BATCH), 1))


def _mlp(draw: Draw) -> Workload:
    widths = tuple(draw(20, 2000) for _ in range(draw(1, 3)))
    return Workload("mlp", {"widths": widths}, draw(1, LARGEST_BATCH), (draw(10, 2000),), draw(2, 100))


def _cnn(draw: Draw) -> Workload:
    side, widths = draw(12, 96), (draw(3, 64), draw(3, 128))
    batch = _batch(draw, side**2 * widths[0], 2**22)
    return Workload("cnn", {"widths": widths, "hidden": draw(20, 200)}, batch, (draw(1, 4), side, side))


def _resnet(draw: Draw) -> Workload:
    side, width = draw(32, 160), draw(8, 80)
    batch = _batch(draw, (side * width) ** 2, 2**28)
    return Workload("resnet", {"widths": (width, 2 * width + draw(1, 9))}, batch, (3, side, side), optimizer="SGD")


def _transformer(draw: Draw) -> Workload:
    length, heads, size = draw(16, 2048), draw(1, 8), draw(16, 80)
    settings = {"depth": 1, "heads": heads, "hidden": draw(100, 1500)}
    return Workload("transformer", settings, _batch(draw, length, 2**11), (length, heads * size), optimizer="AdamW")


def _lstm(draw: Draw) -> Workload:
    length, settings = draw(8, 512), {"depth": draw(1, 2), "hidden": draw(20, 400)}
    return Workload("lstm", settings, _batch(draw, length, 2**12), (length, draw(3, 200)))


def neighbours(seed: int, count: int = COUNT) -> dict[str, Workload]:
    """The kinds of network take turns. Small sizes are as likely as large ones: their logarithms are uniform."""
    generator = random.Random(seed)

    def draw(least: int, most: int) -> int:
        return int(math.exp(generator.uniform(math.log(least), math.log(most + 1))))

    workloads = [kind(draw) for kind in islice(cycle([_mlp, _cnn, _resnet, _transformer, _lstm]), count)]
    return {str(workload): workload for workload in sorted(workloads, key=lambda workload: workload.network)}


def print_table(workloads: Mapping[str, Workload], peers: Sequence[Peer], machine: Machine, pace: Pace = PACE) -> None:
    limits, ratios = measure_limits(machine.threads), []
    print(f"\n{limits}")
    figures = "Share of the peak", "Floor over time", f"Bound on {MANY_THREADS} threads"
    report.heading("Network", "Ferrule, ms", "Times faster", *figures, "Most time lost in", "Share of the step")
    for standing in steps.standings_of(workloads, peers, machine, pace):
        closest, kernels = standing.closest, standing.kernels
        limits = limits._replace(peak=standing.peak)
        seconds, floor = sum(x.seconds for x in kernels), sum(x.floor(limits) for x in kernels)
        worst = max(kernels, key=lambda kernel: kernel.seconds - kernel.floor(limits))
        ratios.append(closest.ratio)
        report.row(
            standing.name,
            report.milliseconds(closest.ours),
            f"{closest.ratio:.2f}",
            f"{standing.share:.0%}",
            f"{floor / seconds:.0%}",
            f"{standing.bound:.1f}",
            worst.label,
            f"{(worst.seconds - worst.floor(limits)) / seconds:.0%}",
        )
    print(f"\nTimes faster: {median(ratios):.2f} at the median, and {min(ratios):.2f} at the least.")
