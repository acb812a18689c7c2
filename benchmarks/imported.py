"""The tables of models that come as ONNX files: inference, fine-tuning, and the time to the first result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import report, standings
from benchmarks.footprint import compile_sources, first_seconds, isolated
from benchmarks.models import Model, Tuning
from benchmarks.peers import Peer, Setup, start_peers
from benchmarks.sides import DisagreementError, start_sides
from benchmarks.standings import Standing
from benchmarks.steps import check_losses
from benchmarks.timing import Machine, Pace, compare
from benchmarks.workers import Remote, Worker
from ferrule.backends.cpu.targets import host_targets

OURS, TORCH, RUNTIME = "benchmarks.ferrule_models", "benchmarks.torch_models", "benchmarks.onnxruntime_side"
ERRORS = {"float32": 1e-4, "bfloat16": 5e-2}  # Of a result, over its largest element.


def check_results(name: str, ours: Remote, setups: Mapping[Setup, Remote], precision: str) -> None:
    result = ours.call("result")
    for setup, contender in setups.items():
        expected = contender.call("result")
        if (
            result.shape != expected.shape
            or not abs(result - expected).max() <= ERRORS[precision] * abs(expected).max()
        ):
            raise DisagreementError(f"for {name}, Ferrule's result is not that of {setup}.")


def print_inference(models: Mapping[str, Model], peers: Sequence[Peer], machine: Machine, pace: Pace) -> list[Standing]:
    """A row for each model, and one more in bfloat16 if the CPU has instructions for that and a peer has too."""
    results = []
    has_bfloat16 = any("avx512bf16" in target.features for target in host_targets())
    standings.print_heading("Inference from ONNX", peers)
    with Worker(OURS) as own, Worker(TORCH) as counter, start_peers(peers) as workers:
        for precision, (name, model) in product(ERRORS if has_bfloat16 else ["float32"], models.items()):
            arguments = model.file(), model, replace(machine, precision=precision)
            able = [setup for setup in workers if precision in setup.peer.precisions]
            if setups := {setup: workers[setup].make(setup.peer.contender, *arguments) for setup in able}:
                ours = own.make("Inference", *arguments)
                check_results(name, ours, setups, precision)
                title = f"`{name}`" if precision == "float32" else f"`{name}` in {precision}"
                results.append(standings.measure(title, ours, setups, counter.call("operations", model), machine, pace))
                standings.print_row(results[-1], peers)
            for worker in (own, *workers.values()):
                worker.clear()
    if not has_bfloat16:
        print("\nThis CPU has no bfloat16 instructions (avx512bf16), so there are no rows in bfloat16.")
    return results


def print_fine_tuning(name: str, tuning: Tuning, machine: Machine, pace: Pace) -> None:
    report.heading("Fine-tuning from ONNX", *report.COMPARISON, "PyTorch's best")
    with start_sides(machine, OURS, TORCH) as sides:
        ours = sides.ours.make("FineTuning", tuning.model.file(), tuning, machine)
        setups = {setup: side.make("FineTuning", tuning, machine) for setup, side in sides.theirs.items()}
        check_losses(ours, setups)
        comparison = compare(ours, setups, pace)
        report.row(f"`{name}`", *report.cells(comparison), comparison.setup)


def first_result_seconds(module: str, environment: Mapping[str, str], *arguments: object) -> tuple[float, float]:
    return first_seconds(module, environment, "Inference", arguments, "result")


def print_start(name: str, model: Model, machine: Machine, rounds: int = 5) -> None:
    """`torch.compile` takes so long that it has only one round."""
    compile_sources()
    arguments = model.file(), model, machine
    with TemporaryDirectory() as cache, TemporaryDirectory() as torch_cache:
        empty = first_result_seconds(OURS, isolated(cache), *arguments)
        warm = [
            [first_result_seconds(module, isolated(cache), *arguments) for module in (OURS, RUNTIME)]
            for _ in range(rounds)
        ]
        compiled = first_result_seconds(TORCH, {"TORCHINDUCTOR_CACHE_DIR": torch_cache}, *arguments, True)
    report.heading(f"Loading `{name}`, and its first result", "Ferrule, s", "Peer", "Peer, s", "Ratio")
    for state, peer, pairs in (("Empty", "torch.compile", [[empty, compiled]]), ("Warm", "ONNX Runtime", warm)):
        for since, (ours, theirs) in zip(("with", "without"), np.transpose(pairs), strict=True):
            cells = f"{median(ours):.2f}", peer, f"{median(theirs):.2f}", f"{median(ours / theirs):.2f}"
            report.row(f"{state} cache, {since} imports", *cells)
