"""The table of single layers."""

from collections.abc import Mapping, Sequence

import numpy as np

from benchmarks import report
from benchmarks.layer_cases import CASES, Case
from benchmarks.sides import DisagreementError, start_sides
from benchmarks.timing import Machine, Pace, compare

PACE = Pace(rounds=5, block=0.03, pause=0.015)
TOLERANCE = 1e-3
RANDOM_TOLERANCE = 2e-2


def matching(words: Sequence[str]) -> list[Case]:
    return [case for case in CASES if any(word.lower() in case.name.lower() for word in words or [""])]


def check(case: Case, ours: Mapping[str, np.ndarray], theirs: Mapping[str, np.ndarray]) -> None:
    """Errors are measured against an array's largest element, since a sum that cancels keeps its terms' errors."""
    shapes = [{name: array.shape for name, array in side.items()} for side in (ours, theirs)]
    if shapes[0] != shapes[1]:
        raise DisagreementError(f"{case.name}: Ferrule gives {shapes[0]}, but PyTorch {shapes[1]}.")
    for name in theirs:
        result, expected = np.asarray(ours[name], np.float32), np.asarray(theirs[name], np.float32)
        if case.random:
            agree = np.isclose(result.std(), expected.std(), rtol=RANDOM_TOLERANCE, atol=0)
        else:
            agree = np.allclose(result, expected, rtol=0, atol=TOLERANCE * np.abs(expected).max())
        if not agree:
            raise DisagreementError(f"{case.name}: the two sides differ for {name}.")


def print_table(cases: Sequence[Case], machine: Machine, pace: Pace = PACE) -> None:
    report.heading("Forward and backward", "First input", *report.COMPARISON, "PyTorch's best")
    with start_sides(machine, "benchmarks.layer_sides", "benchmarks.layer_sides") as sides:
        for case in cases:
            arguments = case.name, case.batch, machine
            ours = sides.ours.make("Ours", *arguments)
            weights, results = ours.call("weights"), ours.call("results")
            setups = {
                ", ".join(filter(None, [allocator, layout])): worker.make("Theirs", *arguments, weights, bool(layout))
                for allocator, worker in sides.theirs.items()
                for layout in (["", "channels-last"] if case.has_images else [""])
            }
            for contender in setups.values():
                check(case, results, contender.call("results"))
            comparison = compare(ours, setups, pace)
            shape = "x".join(map(str, (case.batch, *case.sources[0].shape)))
            report.row(case.name, shape, *report.cells(comparison), comparison.setup)
            sides.clear()
    print(f"\nResults and gradients agree within {TOLERANCE:g} of their largest element; dropout's in their spread.")
