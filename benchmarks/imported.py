"""The tables of models that come as ONNX files: inference, fine-tuning, and the time to the first result."""

import time
from collections.abc import Mapping
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import report
from benchmarks.footprint import compile_sources, isolated
from benchmarks.models import Model, Tuning
from benchmarks.sides import DisagreementError, start_sides
from benchmarks.steps import TOLERANCE, check_losses
from benchmarks.timing import Machine, Pace, alternate, compare, summarize
from benchmarks.workers import Worker

OURS, TORCH, RUNTIME = "benchmarks.ferrule_models", "benchmarks.torch_models", "benchmarks.onnxruntime_side"


def print_inference(models: Mapping[str, Model], machine: Machine, pace: Pace) -> None:
    report.heading("Inference from ONNX", *report.COMPARISON, "ONNX Runtime, ms", "Times faster")
    with start_sides(machine, OURS, TORCH) as sides, Worker(RUNTIME) as worker:
        for name, model in models.items():
            ours, runtime = (side.make("Inference", model.file(), model, machine) for side in (sides.ours, worker))
            eager = {setup: side.make("Inference", model, machine) for setup, side in sides.theirs.items()}
            result = ours.call("result")
            for peer, contender in {"ONNX Runtime": runtime, **{f"PyTorch ({n})": x for n, x in eager.items()}}.items():
                if not np.allclose(result, contender.call("result"), rtol=TOLERANCE, atol=TOLERANCE):
                    raise DisagreementError(f"for {name}, Ferrule's result is not that of {peer}.")
            times = alternate([ours, runtime, *eager.values()], pace)
            torch_cells = report.cells(summarize(times[ours], {setup: times[x] for setup, x in eager.items()}))
            report.row(f"`{name}`", *torch_cells, *report.cells(summarize(times[ours], {"": times[runtime]}))[1:])
            sides.clear()
            worker.clear()


def print_fine_tuning(name: str, tuning: Tuning, machine: Machine, pace: Pace) -> None:
    report.heading("Fine-tuning from ONNX", *report.COMPARISON, "PyTorch's best")
    with start_sides(machine, OURS, TORCH) as sides:
        ours = sides.ours.make("FineTuning", tuning.model.file(), tuning, machine)
        setups = {setup: side.make("FineTuning", tuning, machine) for setup, side in sides.theirs.items()}
        check_losses(ours, setups)
        comparison = compare(ours, setups, pace)
        report.row(f"`{name}`", *report.cells(comparison), comparison.setup)


def first_result_seconds(module: str, environment: Mapping[str, str], *arguments: object) -> tuple[float, float]:
    """The time from the start of a process, and from the end of its imports."""
    start = time.perf_counter()
    with Worker(module, environment) as worker:
        worker.clear()  # It answers once it has imported the module.
        imported = time.perf_counter()
        worker.make("Inference", *arguments).call("result")
        return time.perf_counter() - start, time.perf_counter() - imported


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
        compiled = first_result_seconds(TORCH, {"TORCHINDUCTOR_CACHE_DIR": torch_cache}, model, machine, True)
    report.heading(f"Loading `{name}`, and its first result", "Ferrule, s", "Peer", "Peer, s", "Ratio")
    for state, peer, pairs in (("Empty", "torch.compile", [[empty, compiled]]), ("Warm", "ONNX Runtime", warm)):
        for since, (ours, theirs) in zip(("with", "without"), np.transpose(pairs), strict=True):
            cells = f"{median(ours):.2f}", peer, f"{median(theirs):.2f}", f"{median(ours / theirs):.2f}"
            report.row(f"{state} cache, {since} imports", *cells)
