"""Timing Ferrule against several set-ups of its peers, on a machine whose speed drifts."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

from benchmarks.workers import Remote

HEATS = 2
OUT_OF_REACH = 1.5


@dataclass(frozen=True)
class Machine:
    """Where both sides run, and at which precision."""

    device: str
    threads: int
    precision: str = "float32"

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"


@dataclass(frozen=True)
class Pace:
    """In each of `rounds`, every contender waits `pause` seconds and then runs for `block` seconds.

    The pause lets the spinning threads of the contender before it fall asleep.
    """

    rounds: int
    block: float
    pause: float


@dataclass(frozen=True)
class Comparison:
    """Seconds for a step, and how many times faster Ferrule is than the best set-up, which is called `setup`."""

    ours: float
    theirs: float
    ratio: float
    setup: str


class Contender:
    def step(self) -> object:
        """Do the work once, and wait for the device."""
        raise NotImplementedError

    def block(self, seconds: float) -> float:
        """The median time of the steps in `seconds`. The first one wakes threads and fills caches, and is left out."""
        self.step()
        times: list[float] = []
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end or not times:
            self.step()
            times.append(time.perf_counter() - start)
        return median(times)


def alternate(contenders: Iterable[Remote], pace: Pace) -> dict[Remote, list[float]]:
    """The time of each contender's step in each round."""
    blocks: dict[Remote, list[float]] = {contender: [] for contender in contenders}
    for _ in range(pace.rounds):
        for contender, times in blocks.items():
            time.sleep(pace.pause)
            times.append(contender.call("block", pace.block))
    return blocks


def race(stayers: Sequence[Remote], others: Iterable[Remote], pace: Pace) -> dict[Remote, list[float]]:
    """As `alternate`, but whoever is far behind the fastest of `others` in each of the first rounds then drops out."""
    others, heats = list(others), min(HEATS, pace.rounds)
    blocks = alternate([*stayers, *others], replace(pace, rounds=heats))
    reach = OUT_OF_REACH * min(max(blocks[contender]) for contender in others)
    finalists = [*stayers, *(contender for contender in others if min(blocks[contender]) <= reach)]
    for contender, times in alternate(finalists, replace(pace, rounds=pace.rounds - heats)).items():
        blocks[contender] += times
    return blocks


def compare(ours: Remote, setups: Mapping[str, Remote], pace: Pace) -> Comparison:
    blocks = alternate([ours, *setups.values()], pace)
    return summarize(blocks[ours], {name: blocks[contender] for name, contender in setups.items()})


def summarize(ours: list[float], setups: Mapping[str, list[float]]) -> Comparison:
    """A ratio compares blocks of one round, which met the machine in much the same state."""
    ratios = {name: median(b / a for a, b in zip(ours, times, strict=False)) for name, times in setups.items()}
    best = min(ratios, key=ratios.get)
    return Comparison(median(ours), median(setups[best]), ratios[best], best)
