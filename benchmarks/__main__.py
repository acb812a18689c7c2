"""Time Ferrule beside its peers, and print Markdown tables."""

import argparse
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import NamedTuple

import ferrule as fr
from benchmarks import calls, footprint, imported, int4, steps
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
    "start": Table(lambda machine, _: footprint.print_start("cnn", WORKLOADS["cnn"], machine)),
    "memory": Table(lambda machine, _: footprint.print_memory({x: WORKLOADS[x] for x in ("mlp", "cnn")}, machine)),
    "minilm-tuning": Table(lambda *how: imported.print_fine_tuning("minilm", TUNING, *how)),
    "minilm-start": Table(lambda machine, _: imported.print_start("minilm", MODELS["minilm"], machine)),
    "int4": Table(int4.print_table, on_gpu=True),
    "decode": Table(_language("print_decode"), usual=False),
    "perplexity": Table(_language("print_perplexity"), on_gpu=True, usual=False),
}
USUAL_MODELS = ["resnet50", "minilm"]
FILTERED = ["layers", "kernels"]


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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"any of {', '.join([*WORKLOADS, *MODELS, *TABLES])}; or `layers` or `kernels`, then any words that its "
        "rows must contain one of. docs/performance.md says what runs by default",
    )
    parser.add_argument("--device", default="cpu", help="cpu, gpu or gpu:N (default: %(default)s)")
    parser.add_argument("--threads", type=int, default=usable_cores(), help="for both sides (default: %(default)s)")
    parser.add_argument(
        "--peers",
        nargs="+",
        choices=TRAINERS | RUNTIMES,
        metavar="PEER",
        help="on a CPU, any of %(choices)s (default: all)",
    )
    parser.add_argument("--compile", action="store_true", help="on a GPU, also try torch.compile under the CUDA graph")
    parser.add_argument(
        "--precision",
        choices=steps.TOLERANCES,
        default="float32",
        help="for the training workloads, with PyTorch under autocast (default: %(default)s)",
    )
    options = parser.parse_args()

    device = fr.Device(options.device)
    machine = Machine(str(device), options.threads, options.precision)
    tables = {name: table for name, table in TABLES.items() if table.on_gpu or not machine.is_gpu}
    models, is_mixed = {} if machine.is_gpu else MODELS, machine.precision != "float32"
    others = [name for name in USUAL_MODELS if name in models] + [name for name in tables if tables[name].usual]
    names, known = options.names or [*WORKLOADS, *([] if is_mixed else others)], [*WORKLOADS, *models, *tables]
    if not 1 <= machine.threads <= usable_cores():
        parser.error(f"--threads must be from 1 to {usable_cores()}, the cores that this process may use")
    if options.compile and not (machine.is_gpu and set(names) & set(WORKLOADS)):
        parser.error("--compile is for the training workloads on a GPU")
    if options.peers and (machine.is_gpu or not set(names) & {*WORKLOADS, *MODELS}):
        parser.error("--peers is for the training workloads and the ONNX models on a CPU")
    if is_mixed and not set(names) <= set(WORKLOADS):
        parser.error(f"--precision is for the training workloads, which are {', '.join(WORKLOADS)}")
    if names[0] not in FILTERED and (unknown := [name for name in names if name not in known]):
        parser.error(f"there is no benchmark {unknown[0]!r} for {device}. Choose from {', '.join(known + FILTERED)}")

    threads = "" if machine.is_gpu else f", threads: {machine.threads}"
    print(f"{device.name}{threads}, {machine.precision}. Ferrule {fr.__version__}, PyTorch {version('torch')}.")
    if names[0] in FILTERED:
        print_rows(names[0], names[1:], machine)
        return
    pace = steps.GPU_PACE if machine.is_gpu else steps.CPU_PACE
    workloads, chosen = ({name: kind[name] for name in names if name in kind} for kind in (WORKLOADS, models))
    trainers = choose_peers(TRAINERS, options.peers, machine.precision) if workloads and not machine.is_gpu else []
    runtimes = choose_peers(RUNTIMES, options.peers, machine.precision) if chosen else []
    if workloads and machine.is_gpu:
        steps.print_gpu_table(workloads, machine, pace, compiled=options.compile)
    if trainers:
        steps.print_cpu_table(workloads, trainers, machine, pace)
    if runtimes:
        imported.print_inference(chosen, runtimes, machine, pace)
    for name in dict.fromkeys(names):
        if name in tables:
            tables[name].run(machine, pace)


if __name__ == "__main__":
    try:
        main()
    except (fr.FerruleError, WorkerError, DisagreementError) as error:
        sys.exit(f"error: {error}")
