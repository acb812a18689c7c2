"""Writing a model and its weights, so that a crash leaves either the old model or the new."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from os import PathLike
from pathlib import Path

import numpy as np
import onnx
from onnx.serialization import registry

from ferrule.core.errors import ArgumentError, DataTypeError, FerruleError, one
from ferrule.core.files import accessing, real_path, replacing
from ferrule.graph.graph import Graph
from ferrule.onnx.exporting.interface import interface_of
from ferrule.onnx.exporting.pipeline import as_operators
from ferrule.onnx.exporting.quantized import with_parts_shared
from ferrule.onnx.exporting.writing import Unfilled, Writer
from ferrule.onnx.reading import format_of, read_model

LARGEST_FILE = 2**31 - 1  # Protobuf's limit.
FRAMING = 64  # More bytes than protobuf adds around a tensor's values.
SMALLEST_EXTERNAL = 1024  # Shape inference must find shapes and axes in the model itself.
ALIGNMENT = 4096  # Lets a runtime map each tensor into memory.


def save(graph: Graph, path: str | PathLike[str]) -> None:
    """Write the graph's outputs, in inference mode, as an ONNX model. A file already there is replaced in one step.

    Inputs, outputs, named axes and parameters keep their names. A state becomes an input, and its new value the
    output "name.next". Weights that do not fit in one file go into a second one beside it.
    """
    if not isinstance(graph, Graph):
        raise DataTypeError(f"expected a Graph, but got {one(type(graph))}.")
    if not graph.outputs:
        raise ArgumentError("there is nothing to export. Declare an output with Graph.output.")
    with graph._locked():
        interface = interface_of(graph)
        writer = Writer(interface.inputs, interface.names)
        try:
            writer.write(with_parts_shared(as_operators(interface.function)), interface.outputs)
        except UnicodeEncodeError as error:
            raise ArgumentError(f"the name {error.object!r} is not valid Unicode, as names in ONNX are.") from None
        with accessing(path) as target:
            _write(writer.model, writer.unfilled, real_path(target), format_of(target))


def _write(model: onnx.ModelProto, tensors: Sequence[Unfilled], path: Path, format: str) -> None:
    fits = model.ByteSize() + sum(x.nbytes + FRAMING for x in tensors) <= LARGEST_FILE
    outside = [] if fits else [x for x in tensors if x.nbytes >= SMALLEST_EXTERNAL]
    # The old model must stay whole until the new one has its name, so new weights never replace old ones.
    names = (f"{path.name}.{number}.data" if number else f"{path.name}.data" for number in count())
    weights = next(file for file in map(path.with_name, names) if not (outside and file.exists()))
    outdated = _weights_of(path)
    try:
        with replacing(path, durable=True) as temporary, temporary.open("wb") as file:
            if outside:
                _write_outside(outside, weights)
            for tensor, _, read in tensors:
                if not tensor.external_data:
                    tensor.raw_data = read().tobytes()
            file.write(registry.get(format).serialize_proto(model))
    except BaseException:
        if outside and weights not in _weights_of(path):  # Ctrl-C may have come after the renaming.
            weights.unlink(missing_ok=True)
        raise
    for old in outdated:
        old.unlink(missing_ok=True)


def _write_outside(tensors: Sequence[Unfilled], path: Path) -> None:
    with replacing(path, durable=True) as temporary, temporary.open("wb") as file:
        for tensor, nbytes, read in tensors:
            file.write(bytes(-file.tell() % ALIGNMENT))
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": path.name, "offset": file.tell(), "length": nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.ascontiguousarray(read()).reshape(-1).view(np.uint8).data)


def _weights_of(path: Path) -> list[Path]:
    """The files of weights that are named after the model at `path`, and that it uses."""
    pattern = re.compile(rf"{re.escape(path.name)}(\.\d+)?\.data")
    files = [file for file in path.parent.iterdir() if pattern.fullmatch(file.name)]
    if files:
        with suppress(FerruleError):
            tensors = read_model(path).graph.initializer
            used = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
            return [file for file in files if file.name in used]
    return []
