"""The command line's grammar and its help."""

import argparse
import math
import textwrap
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from typing import Any, NoReturn

from ferrule import __version__
from ferrule.core.precision import Precision

SCHEMES = ("int8", "int4", "int2", "nf4", "lut4", "lut2")
MODEL = "a graph or run that Ferrule saved, or an ONNX file"
INPUTS = "NAME=FILE.npy, or a .npz file of arrays by name. A .npy file alone is for the only input, or for its namesake"


class UsageError(Exception):
    """A command line that cannot be parsed. `usage` is how it should look."""

    def __init__(self, message: str, usage: str) -> None:
        super().__init__(message)
        self.usage = usage


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message, self.format_usage())


def parse(arguments: Sequence[str]) -> Namespace:
    if not arguments:
        raise UsageError("a COMMAND is required.", _parser().format_help())
    options, others = _parser().parse_known_args(arguments)
    if others and ("inputs" not in options or any(word.startswith("-") for word in others)):
        options.parser.error(f"unrecognized arguments: {' '.join(others)}")
    if others:  # argparse takes no more inputs once an option has come between them.
        options.inputs = [*options.inputs, *others]
    return options


def _parser() -> ArgumentParser:
    parser = _Parser(
        prog="ferrule",
        description="Look into, run, time and convert neural networks: saved graphs and ONNX files.",
        epilog="`ferrule COMMAND --help` has each command's options, and examples.",
    )
    parser.add_argument("--version", action="version", version=f"ferrule {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add in (_devices, _inspect, _run, _bench, _convert, _cache):
        add(commands).add_argument("--json", action="store_true", help="print the result, or the error, as JSON")
    return parser


def _devices(commands: Any) -> ArgumentParser:
    return _command(commands, "devices", "devices", "list the processors that were found, and why a GPU was not")


def _inspect(commands: Any) -> ArgumentParser:
    parser = _command(
        commands,
        "inspect",
        "inspecting",
        "show a model's layers, shapes, parameters, operations and memory",
        "inspect model.onnx --size batch=32",
        "inspect model.safetensors --dot | dot -Tsvg -o model.svg",
    )
    _add_model(parser)
    _add_sizes(parser)
    parser.add_argument("--dot", action="store_true", help="print the graph in Graphviz's language instead")
    _add_device(parser, threads=False)
    return parser


def _run(commands: Any) -> ArgumentParser:
    parser = _command(
        commands,
        "run",
        "running",
        "run a model on arrays from .npy or .npz files",
        "run model.onnx images.npy -o logits.npy",
        "run model.onnx input_ids=ids.npy attention_mask=mask.npy -o results.npz",
        "run model.safetensors test.npz --batch-size 256 --select fc1 -o features.npy",
    )
    _add_model(parser)
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help=INPUTS)
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="write one result to a .npy file or all to a .npz, and not print them"
    )
    _add_repeated(parser, "--select", "NAME", "compute this output, layer or named tensor (default: all outputs)")
    parser.add_argument("--batch-size", type=_count, metavar="N", help="run N samples at a time (default: all at once)")
    _add_device(parser)
    return parser


def _bench(commands: Any) -> ArgumentParser:
    parser = _command(
        commands,
        "bench",
        "timing",
        "time a model, as a whole and layer by layer",
        "bench model.onnx --size batch=8 --threads 4",
        "bench run.safetensors batch.npz --train --trace trace.json",
    )
    _add_model(parser)
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help=f"{INPUTS} (default: random floats, integers of 0)")
    _add_sizes(parser)
    parser.add_argument("--train", action="store_true", help="time a whole training step of a saved run")
    parser.add_argument("--seconds", type=_seconds, default=1.0, metavar="S", help="how long to time (default: 1)")
    parser.add_argument("--top", type=_count, default=20, metavar="N", help="list the N slowest layers (default: 20)")
    parser.add_argument("--trace", metavar="FILE", help="write each kernel's time as a JSON trace for Perfetto")
    _add_device(parser)
    return parser


def _convert(commands: Any) -> ArgumentParser:
    parser = _command(
        commands,
        "convert",
        "converting",
        "convert a model to or from ONNX, and quantize its weights",
        "convert model.onnx model.safetensors",
        "convert run.safetensors model.onnx",
        "convert model.onnx small.onnx --quantize int4 --exclude 'embeddings.*'",
    )
    _add_model(parser)
    parser.add_argument("output", metavar="OUTPUT", help="the file to write: .safetensors or .onnx")
    group = parser.add_argument_group("quantization")
    group.add_argument(
        "--quantize",
        choices=SCHEMES,
        metavar="SCHEME",
        help="pack the weight matrices: int8, int4 or int2 with even steps, nf4, or lut4 or lut2 with a fitted table",
    )
    group.add_argument("--group-size", type=_count, metavar="N", help="weights that share a scale (default: 32)")
    group.add_argument("--symmetric", action="store_true", help="keep no minima for even steps: smaller, less exact")
    _add_repeated(group, "--only", "GLOB", "quantize only the matrices of these parameters")
    _add_repeated(group, "--exclude", "GLOB", "leave these parameters as they are")
    return parser


def _cache(commands: Any) -> ArgumentParser:
    parser = _command(commands, "cache", "cache", "show or clear the cache of compiled code", "cache", "cache clear")
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show", help="(default: show)")
    return parser


def _command(commands: Any, name: str, module: str, purpose: str, *examples: str) -> ArgumentParser:
    parser: ArgumentParser = commands.add_parser(
        name,
        help=purpose,
        description=textwrap.fill(f"{purpose[0].upper()}{purpose[1:]}.", 78),
        epilog="\n  ferrule ".join(["examples:", *examples]) if examples else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(module=module, parser=parser)
    return parser


def _add_repeated(parser: Any, flag: str, metavar: str, purpose: str, **more: Any) -> None:
    parser.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{purpose}; may be repeated", **more)


def _add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    purpose = "give an ONNX input another shape than the file does, such as x=batch,3,224,224"
    _add_repeated(parser, "--shape", "INPUT=SHAPE", purpose, type=_shape)


def _add_sizes(parser: ArgumentParser) -> None:
    _add_repeated(parser, "--size", "AXIS=N", "the length of a named axis (default: 1)", type=_size)


def _add_device(parser: ArgumentParser, *, threads: bool = True) -> None:
    group = parser.add_argument_group("device")
    group.add_argument("--device", default="any", help="cpu, gpu or gpu:N (default: a GPU if one works)")
    if threads:
        group.add_argument("--threads", type=_count, metavar="N", help="the most CPU threads (default: all cores)")
    names = [precision.value for precision in Precision]
    group.add_argument("--precision", choices=names, metavar="TYPE", help=f"of products: {', '.join(names)}")


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise ArgumentTypeError(f"expected a whole number of at least 1, but got {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"expected a number of seconds, but got {text!r}")


def _size(text: str) -> tuple[str, int]:
    axis, _, length = text.rpartition("=")
    if not axis:
        raise ArgumentTypeError(f"expected an axis and its length, such as batch=32, but got {text!r}")
    return axis, _count(length)


def _shape(text: str) -> tuple[str, list[int | str]]:
    name, _, shape = text.rpartition("=")
    axes = [axis.strip() for axis in shape.split(",")] if shape else []
    if not name or not all(axis.isdecimal() or axis.isidentifier() for axis in axes):
        raise ArgumentTypeError(f"expected an input and its shape, such as x=batch,3,224,224, but got {text!r}")
    return name, [int(axis) if axis.isdecimal() else axis for axis in axes]
