"""Time Ferrule beside PyTorch, and print Markdown tables."""

import argparse
import sys
from importlib.metadata import version

import ferrule as fr
from benchmarks import calls, footprint, imported, steps
from benchmarks.models import MODELS, TUNING
from benchmarks.sides import DisagreementError
from benchmarks.timing import Machine
from benchmarks.workers import WorkerError
from benchmarks.workloads import WORKLOADS
from ferrule.backends.cpu.host import usable_cores

INFERENCE = ["resnet50", "minilm"]
TABLES = ["layers", "kernels"]
CALLS = ["parts", "alternating"]
CPU_TABLES = ["start", "memory", *INFERENCE, "minilm-tuning", "minilm-start"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"any of {', '.join([*WORKLOADS, *CALLS, *CPU_TABLES])} (default: all; on a GPU, up to alternating); "
        f"{', '.join(name for name in MODELS if name not in INFERENCE)}; or "
        "`layers` or `kernels`, then any words that its rows must contain one of",
    )
    parser.add_argument("--device", default="cpu", help="cpu, gpu or gpu:N (default: %(default)s)")
    parser.add_argument("--threads", type=int, default=usable_cores(), help="for both sides (default: %(default)s)")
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
    known = [*WORKLOADS, *CALLS, *([] if machine.is_gpu else CPU_TABLES)]
    is_mixed = machine.precision != "float32"
    names = options.names or (list(WORKLOADS) if is_mixed else known)
    known = list(dict.fromkeys([*known, *([] if machine.is_gpu else MODELS)]))
    if not 1 <= machine.threads <= usable_cores():
        parser.error(f"--threads must be from 1 to {usable_cores()}, the cores that this process may use")
    if options.compile and (not machine.is_gpu or names[0] in TABLES):
        parser.error("--compile is for the training workloads on a GPU")
    if is_mixed and not set(names) <= set(WORKLOADS):
        parser.error(f"--precision is for the training workloads, which are {', '.join(WORKLOADS)}")
    if names[0] not in TABLES and (unknown := [name for name in names if name not in known]):
        parser.error(f"there is no benchmark {unknown[0]!r} for {device}. Choose from {', '.join([*known, *TABLES])}")

    threads = "" if machine.is_gpu else f", threads: {machine.threads}"
    print(f"{device.name}{threads}, {machine.precision}. Ferrule {fr.__version__}, PyTorch {version('torch')}.")
    if names[0] == "layers":
        from benchmarks import layers  # It imports PyTorch, which takes seconds.

        if not (cases := layers.matching(names[1:])):
            parser.error(f"no row of the layers' table contains {' or '.join(names[1:])}")
        layers.print_table(cases, machine)
        return
    if names[0] == "kernels":
        from benchmarks import kernels

        if not (rows := kernels.matching(names[1:], machine)):
            parser.error(f"no row of the kernels' table contains {' or '.join(names[1:])}")
        kernels.print_table(rows, machine)
        return
    pace = steps.GPU_PACE if machine.is_gpu else steps.CPU_PACE
    if workloads := {name: WORKLOADS[name] for name in names if name in WORKLOADS}:
        steps.print_table(workloads, machine, pace, compiled=options.compile)
    if "parts" in names:
        calls.print_parts("cnn", WORKLOADS["cnn"], machine, pace)
    if "alternating" in names:
        calls.print_alternating("tiny", WORKLOADS["tiny"], machine, pace)
    if "start" in names:
        footprint.print_start("cnn", WORKLOADS["cnn"], machine)
    if "memory" in names:
        footprint.print_memory({name: WORKLOADS[name] for name in ("mlp", "cnn")}, machine)
    if models := {name: MODELS[name] for name in names if name in MODELS}:
        imported.print_inference(models, machine, steps.CPU_PACE)
    if "minilm-tuning" in names:
        imported.print_fine_tuning("minilm", TUNING, machine, steps.CPU_PACE)
    if "minilm-start" in names:
        imported.print_start("minilm", MODELS["minilm"], machine)


if __name__ == "__main__":
    try:
        main()
    except (fr.FerruleError, WorkerError, DisagreementError) as error:
        sys.exit(f"error: {error}")
