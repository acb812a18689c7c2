"""What a fresh process costs: the time to its first step, and its memory."""

import compileall
import time
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import ferrule
from benchmarks import report
from benchmarks.sides import ALLOCATORS
from benchmarks.timing import Machine
from benchmarks.workers import Worker
from benchmarks.workloads import Workload

MEMORY_STEPS = 20


def isolated(folder: str) -> dict[str, str]:
    """An environment with its own cache, and with no program on the path, so with no C compiler."""
    return {"FERRULE_CACHE_DIR": folder, "PATH": folder}


def first_step_seconds(workload: Workload, machine: Machine, cache: str) -> float:
    start = time.perf_counter()
    with Worker("benchmarks.ferrule_side", isolated(cache)) as worker:
        worker.make("Training", workload, machine).call("losses", 1)
        return time.perf_counter() - start


def torch_start_seconds() -> float:
    start = time.perf_counter()
    with Worker("benchmarks.torch_side") as worker:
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
            empty.append(first_step_seconds(workload, machine, cache))
            warm.append(first_step_seconds(workload, machine, cache))
        theirs.append(torch_start_seconds())
    report.heading("From the start of the process", "Ferrule, s", "PyTorch to import and make an optimizer, s", "Ratio")
    for state, ours in {"empty": empty, "warm": warm}.items():
        ratio = median(a / b for a, b in zip(ours, theirs, strict=True))
        figures = (f"{figure:.2f}" for figure in (median(ours), median(theirs), ratio))
        report.row(f"First step of `{name}`, {state} cache", *figures)


def _peak_bytes(module: str, environment: Mapping[str, str], *arguments: object) -> int:
    with Worker(module, environment) as worker:
        worker.make("Training", *arguments).call("losses", MEMORY_STEPS)
        return worker.peak_bytes()


def print_memory(workloads: Mapping[str, Workload], machine: Machine) -> None:
    report.heading("Peak memory of the process", "Ferrule, MiB", "PyTorch, MiB", "Ratio")
    for name, workload in workloads.items():
        with TemporaryDirectory() as cache:  # Empty, so that the compiler's memory counts.
            ours = _peak_bytes("benchmarks.ferrule_side", isolated(cache), workload, machine)
        theirs = min(
            _peak_bytes("benchmarks.torch_side", settings, workload, machine) for settings in ALLOCATORS.values()
        )
        report.row(f"`{name}`", f"{ours / 2**20:.0f}", f"{theirs / 2**20:.0f}", f"{ours / theirs:.2f}")
