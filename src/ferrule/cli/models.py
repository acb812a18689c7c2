"""The model that a command is given, and the lengths of its axes."""

import os
from argparse import Namespace
from collections.abc import Iterable, Mapping

import ferrule as fr
from ferrule.cli.arrays import name_and_path
from ferrule.core import dims
from ferrule.core.errors import ArgumentError, FileFormatError, UnknownNameError, blaming, listing
from ferrule.core.files import accessing, check_writable, is_safetensors, start_of


def is_saved_graph(path: str) -> bool:
    """Whether the file is in safetensors' format, whatever it is called, or is a damaged one by its name."""
    with accessing(path) as source:
        try:
            return is_safetensors(start_of(source)) or source.suffix.lower() == ".safetensors"
        except FileFormatError as error:
            if source.suffix.lower() in (".npy", ".npz"):
                error.add_note("The model comes first, and its inputs after it.")
            raise


def load(options: Namespace) -> fr.Graph:
    if not is_saved_graph(options.model):
        return fr.onnx.load(options.model, shapes=dict(options.shape), seed=0)
    check_no_shapes(options)
    return fr.Graph.load(options.model)


def check_no_shapes(options: Namespace) -> None:
    if options.shape:
        raise ArgumentError("--shape is for ONNX files. The shapes of a saved graph are settled.")


def check_output(path: str, options: Namespace) -> None:
    """Refuse, before the work, a file that cannot be written, or that the command reads."""
    check_writable(path)
    inputs = (name_and_path(argument)[1] for argument in getattr(options, "inputs", ()))
    for source in (options.model, *inputs):
        if os.path.exists(source) and os.path.exists(path) and os.path.samefile(source, path):
            with blaming(path):
                raise ArgumentError("the command reads this file, which would be lost. Name another.")


def inference(graph: fr.Graph, options: Namespace, select: Iterable[str] = ()) -> fr.InferenceGraph:
    """What computes the tensors that `select` names, or else the graph's outputs."""
    known = graph.tensors
    outputs = {name: graph.outputs[name] if name in graph.outputs else known[name] for name in select} or graph.outputs
    if not outputs:
        with blaming(options.model):
            raise ArgumentError("the graph has no outputs. Declare one with Graph.output before saving it.")
    threads = getattr(options, "threads", None)
    return fr.InferenceGraph(
        graph, device=options.device, threads=threads, outputs=outputs, precision=options.precision
    )


def sizes(graph: fr.Graph, given: Mapping[str, int]) -> dict[str, int]:
    """The length of every named axis: as `given`, or else 1."""
    symbols = (dims.as_symbol(length) for tensor in graph.inputs.values() for length in tensor.shape)
    axes = {symbol.name: 1 for symbol in symbols if symbol}
    if unknown := [name for name in given if name not in axes]:
        raise UnknownNameError(f"--size has {listing(unknown)}, but the model's named axes are {listing(axes)}.")
    return axes | dict(given)


def at_sizes(lengths: Mapping[str, int]) -> str:
    """The words that follow a figure which depends on these `lengths`."""
    return f" at {', '.join(f'{axis}={length}' for axis, length in lengths.items())}" if lengths else ""
