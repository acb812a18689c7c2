"""Time Ferrule beside its peers, and print Markdown tables."""

import argparse
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import ferrule as fr
from benchmarks import calls, feeding, floors, footprint, growth, imported, int4, recomputing, steps, sweep
from benchmarks.models import MODELS, TUNING
from benchmarks.peers import RUNTIMES, TRAINERS, Peer
from benchmarks.sides import DisagreementError
from benchmarks.timing import Machine, Pace
from benchmarks.workers import WorkerError
from benchmarks.workloads import WORKLOADS
from ferrule.backends.cpu.host import usable_cores


class Table(NamedTuple):
    """A benchmark that prints a table of its own. One that is not `usual` runs only when it is named."""

    run: Callable[[Machine, Pace], None]
    on_gpu: bool = False
    usual: bool = True


def _language(table: str) -> Callable[[Machine, Pace], None]:
    return lambda *arguments: getattr(import_module("benchmarks.language"), table)(*arguments)  # It needs extras.


TABLES = {
    "parts": Table(lambda *how: calls.print_parts("cnn", WORKLOADS["cnn"], *how), on_gpu=True),
    "alternating": Table(lambda *how: calls.print_alternating("tiny", WORKLOADS["tiny"], *how), on_gpu=True),
    "fit": Table(
        lambda machine, _: feeding.print_table({x: WORKLOADS[x] for x in ("mlp", "transformer", "resnet18")}, machine),
        on_gpu=True,
        usual=False,
    ),
    "start": Table(lambda machine, _: footprint.print_start("cnn", WORKLOADS["cnn"], machine)),
    "import": Table(lambda *_: footprint.print_imports()),
    "memory": Table(lambda machine, _: footprint.print_memory(WORKLOADS, machine)),
    "compiling": Table(lambda machine, _: footprint.print_compiling(WORKLOADS, machine), usual=False),
    "growth": Table(lambda machine, _: growth.print_table(growth.PAIRS, machine), usual=False),
    "recompute": Table(lambda *how: recomputing.print_table(recomputing.CHOICES, *how), on_gpu=True, usual=False),
    "minilm-tuning": Table(lambda *how: imported.print_fine_tuning("minilm", TUNING, *how)),
    "minilm-start": Table(lambda machine, _: imported.print_start("minilm", MODELS["minilm"], machine)),
    "ranks": Table(lambda _, pace: import_module("benchmarks.distributed").print_table(pace), usual=False),
    "int4": Table(int4.print_table, on_gpu=True),
    "decode": Table(_language("print_decode"), usual=False),
    "perplexity": Table(_language("print_perplexity"), on_gpu=True, usual=False),
}
USUAL_MODELS = ["resnet50", "minilm"]
FILTERED = ["layers", "kernels"]
SUBJECTS = WORKLOADS | MODELS


def print_rows(name: str, words: list[str], machine: Machine) -> None:
    """The rows of one of the long tables that contain any of `words`."""
    module = import_module(f"benchmarks.{name}")  # It imports PyTorch, which takes seconds.
    rows = module.matching(words) if name == "layers" else module.matching(words, machine)
    if not rows:
        sys.exit(f"error: no row of the table of {name} contains {' or '.join(words)}")
    module.print_table(rows, machine)


def choose_peers(peers: Mapping[str, Peer], names: list[str] | None, precision: str) -> list[Peer]:
    """Those of `peers` that are named, or else all that have the precision."""
    able = [name for name, peer in peers.items() if precision in peer.precisions]
    chosen = [name for name in peers if name in (names or able)]
    if not chosen or not set(chosen) <= set(able):
        sys.exit(f"error: for these workloads in {precision}, --peers takes {', '.join(able)}")
    if missing := [name for name in chosen if find_spec(peers[name].package) is None]:
        sys.exit(f"error: {missing[0]} is not installed. Install the extra `bench`, or leave it out with --peers")
    print(f"Peers: {', '.join(f'{peers[name].name} {version(peers[name].package)}' for name in chosen)}.")
    return [peers[name] for name in chosen]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"any of {', '.join([*SUBJECTS, *TABLES, 'sweep'])}; or `layers` or `kernels`, then any words that its "
        "rows must contain one of. docs/performance.md says what runs by default",
    )
    parser.add_argument("--device", default="cpu", help="cpu, gpu or gpu:N (default: %(default)s)")
    parser.add_argument("--threads", type=int, default=usable_cores(), help="for both sides (default: %(default)s)")
    parser.add_argument(
        "--peers",
        nargs="+",
        choices=TRAINERS | RUNTIMES,
        metavar="PEER",
        help="on a CPU, any of %(choices)s (default: all, but for `sweep` only pytorch)",
    )
    parser.add_argument("--profile", action="store_true", help="in place of peers, set each kernel beside its floor")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw the workloads beside their peers")
    parser.add_argument("--seed", type=int, help="for the sizes of `sweep` (default: 0)")
    parser.add_argument("--compile", action="store_true", help="on a GPU, also try torch.compile under the CUDA graph")
    parser.add_argument(
        "--precision",
        choices=steps.TOLERANCES,
        default="float32",
        help="for the training workloads, with PyTorch under autocast (default: %(default)s)",
    )
    return parser


def default_names(options: argparse.Namespace, machine: Machine) -> list[str]:
    if machine.precision != "float32":
        return [*WORKLOADS]
    subjects = [*WORKLOADS, *([] if machine.is_gpu else USUAL_MODELS)]
    usual = [name for name, table in TABLES.items() if table.usual and (table.on_gpu or not machine.is_gpu)]
    return subjects if options.profile or options.chart else subjects + usual


def objections(names: list[str], options: argparse.Namespace, machine: Machine) -> Iterator[str]:
    """What is wrong with the arguments, such as an option that would have no effect."""
    asked, on_cpu = set(names), not machine.is_gpu
    on_gpu = [*WORKLOADS, *(name for name, table in TABLES.items() if table.on_gpu)]
    known = [*SUBJECTS, *TABLES, "sweep"] if on_cpu else on_gpu
    if names[0] not in FILTERED and (unknown := [name for name in names if name not in known]):
        yield f"there is no benchmark {unknown[0]!r} for {machine.device}. Choose from {', '.join(known + FILTERED)}"
    if not 1 <= machine.threads <= usable_cores():
        yield f"--threads must be from 1 to {usable_cores()}, the cores that this process may use"
    if options.compile and (on_cpu or asked.isdisjoint(WORKLOADS)):
        yield "--compile is for the training workloads on a GPU"
    if machine.precision != "float32" and not asked <= set(WORKLOADS):
        yield f"--precision is for the training workloads, which are {', '.join(WORKLOADS)}"
    if options.profile and not (on_cpu and asked <= set(SUBJECTS)):
        yield "--profile is for the training workloads and the ONNX models on a CPU"
    meets_peers = on_cpu and not options.profile and names[0] not in FILTERED
    if options.peers and not (meets_peers and asked & {*SUBJECTS, "sweep"}):
        yield "--peers is for the training workloads, the ONNX models and `sweep` on a CPU, without --profile"
    if options.chart and not (meets_peers and asked & set(SUBJECTS)):
        yield "--chart is for the training workloads and the ONNX models on a CPU, without --profile"
    if options.chart and not (find_spec("matplotlib") and options.chart.parent.is_dir()):
        yield "--chart needs the extra `bench`, and a folder that exists"
    if options.seed is not None and "sweep" not in asked:
        yield "--seed is for `sweep`"


def print_beside_peers(names: list[str], options: argparse.Namespace, machine: Machine, caption: str) -> None:
    workloads, models = ({name: kind[name] for name in names if name in kind} for kind in (WORKLOADS, MODELS))
    trainers = choose_peers(TRAINERS, options.peers, machine.precision) if workloads else []
    runtimes = choose_peers(RUNTIMES, options.peers, machine.precision) if models else []
    standings = steps.print_cpu_table(workloads, trainers, machine, steps.CPU_PACE) if workloads else []
    standings += imported.print_inference(models, runtimes, machine, steps.CPU_PACE) if models else []
    if options.chart:
        import_module("benchmarks.chart").draw(standings, caption, options.chart)
    if "sweep" in names:
        peers = choose_peers(TRAINERS, options.peers or ["pytorch"], machine.precision)
        sweep.print_table(sweep.neighbours(options.seed or 0), peers, machine)


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    device = fr.Device(options.device)
    machine = Machine(str(device), options.threads, options.precision)
    names = list(dict.fromkeys(options.names)) or default_names(options, machine)
    for objection in objections(names, options, machine):
        parser.error(objection)

    caption = f"{device.name}{'' if machine.is_gpu else f', threads: {machine.threads}'}, {machine.precision}"
    print(f"{caption}. Ferrule {fr.__version__}, PyTorch {version('torch')}.")
    if names[0] in FILTERED:
        print_rows(names[0], names[1:], machine)
        return
    if options.profile:
        floors.print_profiles({name: SUBJECTS[name] for name in names}, machine)
    elif not machine.is_gpu:
        print_beside_peers(names, options, machine, caption)
    elif workloads := {name: WORKLOADS[name] for name in names if name in WORKLOADS}:
        steps.print_gpu_table(workloads, machine, steps.GPU_PACE, compiled=options.compile)
    for name in names:
        if name in TABLES:
            TABLES[name].run(machine, steps.GPU_PACE if machine.is_gpu else steps.CPU_PACE)


if __name__ == "__main__":
    try:
        main()
    except (fr.FerruleError, WorkerError, DisagreementError) as error:
        sys.exit(f"error: {error}")
