"""The model that a command is given, and the lengths of its axes."""

from argparse import Namespace
from collections.abc import Iterable, Mapping

import ferrule as fr
from ferrule.core import dims
from ferrule.core.errors import ArgumentError, FileFormatError, UnknownNameError, blaming, listing
from ferrule.core.files import accessing

STRANGERS = {
    b"PK\x03\x04": "a zip archive, such as NumPy's .npz or PyTorch's .pt. Export the network to ONNX",
    b"\x93NUMPY": "an array. The model comes first, and its inputs after it",
    b"GGUF": "a GGUF file, which has weights but no graph. Read it with fr.load_gguf",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
}
"""By how they start: files that are often taken for a model."""


def is_saved_graph(path: str) -> bool:
    """Whether the file is in safetensors' format, whatever it is called: a length, and then a JSON object."""
    with accessing(path) as source, source.open("rb") as file:
        start = file.read(9)
        if start[4:] == b"\0\0\0\0{":
            return True
        if kind := next((kind for magic, kind in STRANGERS.items() if start.startswith(magic)), None):
            raise FileFormatError(f"this is neither a saved graph nor an ONNX model, but {kind}.")
        return source.suffix.lower() == ".safetensors"  # It is damaged, as the reader of such files will say.


def load(options: Namespace) -> fr.Graph:
    if not is_saved_graph(options.model):
        return fr.onnx.load(options.model, shapes=dict(options.shape), seed=0)
    check_no_shapes(options)
    return fr.Graph.load(options.model)


def check_no_shapes(options: Namespace) -> None:
    if options.shape:
        raise ArgumentError("--shape is for ONNX files. The shapes of a saved graph are settled.")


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
