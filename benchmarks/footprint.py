"""What a fresh process costs: the time to its first step, and its memory."""

import compileall
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import ferrule
from benchmarks import report
from benchmarks.sides import ALLOCATORS
from benchmarks.steps import OURS, TORCH
from benchmarks.timing import Machine
from benchmarks.workers import Worker
from benchmarks.workloads import Workload

MEMORY_STEPS = 5


def isolated(folder: str) -> dict[str, str]:
    """An environment with its own cache, and with no program on the path, so with no C compiler."""
    return {"FERRULE_CACHE_DIR": folder, "PATH": folder}


def first_seconds(
    module: str, environment: Mapping[str, str], contender: str, arguments: Sequence[object], *call: object
) -> tuple[float, float]:
    """The time until a new contender has answered `call`: from the start of its process, and from its imports' end."""
    start = time.perf_counter()
    with Worker(module, environment) as worker:
        worker.clear()  # It answers once it has imported the module.
        imported = time.perf_counter()
        worker.make(contender, *arguments).call(*call)
        return time.perf_counter() - start, time.perf_counter() - imported


def first_step_seconds(workload: Workload, machine: Machine, cache: str) -> tuple[float, float]:
    return first_seconds(OURS, isolated(cache), "Training", (workload, machine), "losses", 1)


def torch_start_seconds() -> float:
    start = time.perf_counter()
    with Worker(TORCH) as worker:
        worker.make("bare_optimizer")
        return time.perf_counter() - start


def compile_sources() -> None:
    """Installing a peer has compiled its Python files. A checkout's may not be yet."""
    compileall.compile_dir(Path(ferrule.__file__).parent, quiet=1)


def print_start(name: str, workload: Workload, machine: Machine, rounds: int = 3) -> None:
    compile_sources()
    empty, warm, theirs = [], [], []
    for _ in range(rounds):
        with TemporaryDirectory() as cache:
            empty.append(first_step_seconds(workload, machine, cache)[0])
            warm.append(first_step_seconds(workload, machine, cache)[0])
        theirs.append(torch_start_seconds())
    report.heading("From the start of the process", "Ferrule, s", "PyTorch to import and make an optimizer, s", "Ratio")
    for state, ours in {"empty": empty, "warm": warm}.items():
        ratio = median(a / b for a, b in zip(ours, theirs, strict=True))
        figures = (f"{figure:.2f}" for figure in (median(ours), median(theirs), ratio))
        report.row(f"First step of `{name}`, {state} cache", *figures)


def print_compiling(workloads: Mapping[str, Workload], machine: Machine) -> None:
    """`torch.compile` takes so long that there is only one round."""
    compile_sources()
    report.heading("First step with an empty cache", "Ferrule, s", "torch.compile, s", "Ratio", "Ratio without imports")
    for name, workload in workloads.items():
        with TemporaryDirectory() as cache, TemporaryDirectory() as torch_cache:
            ours = first_step_seconds(workload, machine, cache)
            # Precompiled headers go into the temporary folder, wherever the cache is.
            empty = dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TMPDIR"], torch_cache)
            theirs = first_seconds(TORCH, empty, "CompiledTraining", (workload, machine), "losses", 1)
        ratios = (f"{a / b:.3f}" for a, b in zip(ours, theirs, strict=True))
        report.row(f"`{name}`", f"{ours[0]:.2f}", f"{theirs[0]:.1f}", *ratios)


def _statement_seconds(statement: str) -> float:
    code = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    environment = os.environ | {"PYTHONPATH": str(Path(ferrule.__file__).parents[1])}
    return float(subprocess.check_output([sys.executable, "-c", code], env=environment))


def print_imports(rounds: int = 9) -> None:
    """The package's names load at the first use of one, so the second row is what a program really pays."""
    compile_sources()
    statements = ["import numpy", "import ferrule", "import ferrule; ferrule.Graph"]
    times = zip(*([_statement_seconds(statement) for statement in statements] for _ in range(rounds)), strict=True)
    theirs, *ours = map(median, times)
    report.heading("In a new process", "ms", "`import numpy`, ms", "Ratio")
    for statement, seconds in zip(statements[1:], ours, strict=True):
        report.row(f"`{statement}`", *map(report.milliseconds, (seconds, theirs)), f"{seconds / theirs:.2f}")


def _peak_bytes(module: str, environment: Mapping[str, str], *arguments: object) -> int:
    with Worker(module, environment) as worker:
        worker.make("Training", *arguments).call("losses", MEMORY_STEPS)
        return worker.peak_bytes()


def print_memory(workloads: Mapping[str, Workload], machine: Machine) -> None:
    peaks = "Ferrule, empty cache, MiB", "Ratio", "Warm cache, MiB", "Ratio"
    intermediates = "`device_memory_size`, MiB", "Really held, MiB", "Ratio"
    report.heading("Peak memory of the process", "PyTorch, MiB", *peaks, *intermediates)
    for name, workload in workloads.items():
        with TemporaryDirectory() as cache:
            ours = [_peak_bytes(OURS, isolated(cache), workload, machine) for _ in ("empty", "warm")]
            with Worker(OURS, isolated(cache)) as worker:
                stated, held = worker.call("intermediate_bytes", workload, machine)
        theirs = min(_peak_bytes(TORCH, settings, workload, machine) for settings in ALLOCATORS.values())
        report.row(
            f"`{name}`",
            f"{theirs / 2**20:.0f}",
            *(cell for peak in ours for cell in (f"{peak / 2**20:.0f}", f"{peak / theirs:.2f}")),
            *(f"{stated / 2**20:.3g}", f"{held / 2**20:.3g}", f"{stated / held:.2f}"),
        )
