"""From an ONNX file to a graph: its inputs, its weights and its outputs."""

import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from onnx import ModelProto

from ferrule.core.errors import DataTypeError, FileFormatError, blaming, one
from ferrule.graph.graph import Graph
from ferrule.graph.node import nodes_behind
from ferrule.graph.setting_types import check_settings
from ferrule.graph.tensor import Tensor
from ferrule.onnx.element_types import data_type
from ferrule.onnx.faults import validating
from ferrule.onnx.importing import Importer
from ferrule.onnx.initializers import Initializers
from ferrule.onnx.inputs import Shapes, declare_inputs, element_type
from ferrule.onnx.reading import read_model
from ferrule.onnx.structure import as_text, opsets_of
from ferrule.onnx.support import check_size, check_supported, functions_of

Trainable = bool | str | Iterable[str]


def load(
    model: str | os.PathLike[str] | ModelProto,
    *,
    trainable: Trainable = "auto",
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    seed: int | None = None,
) -> Graph:
    """The graph of an ONNX model, given its path or a `ModelProto`. docs/onnx.md lists the operators.

    Every float initializer is a parameter under its own name. With `trainable="auto"`, those that look like
    weights start trainable; otherwise `trainable` is True, False, or globs as `Parameters.select` takes them.

    `shapes` maps the name of an input to another shape than the file declares, or the name of an axis to its
    length. `constants` maps names of inputs to values, which are built in, as a shape or a list of axes must be.
    `seed` is the graph's.
    """
    for name, given in {"shapes": shapes, "constants": constants}.items():
        if not isinstance(given, Mapping | None):
            raise DataTypeError(f"{name} must be a mapping from names, but is {one(type(given))}.")
    if isinstance(trainable, Mapping):
        raise DataTypeError("trainable must be 'auto', True, False or globs, but is a mapping.")
    if isinstance(trainable, Iterable) and not isinstance(trainable, str):
        trainable = tuple(trainable)
    proto, path = (model, None) if isinstance(model, ModelProto) else (read_model(model), Path(model))
    with blaming(str(path)) if path else nullcontext():
        check_model(proto)
        return build(Importer(proto, path, Graph(seed=seed)), trainable, shapes or {}, constants or {})


@validating("the model")
def check_model(model: ModelProto) -> None:
    """Refuse, before any weight is read, a model that no choice of shapes or constants would help."""
    if not (model.graph.output and model.opset_import):
        raise FileFormatError("the model has no outputs or no opset. It is cut short, or is not an ONNX model.")
    check_size(model.graph.node, functions_of(model))
    check_supported(model.graph.node, opsets_of(model.opset_import), functions_of(model))
    for value in model.graph.input:
        with blaming(f"input {value.name!r}"):
            data_type(element_type(value))


@validating("the model")
def build(importer: Importer, trainable: Trainable, shapes: Shapes, constants: Mapping[str, Any]) -> Graph:
    model, graph = importer.model, importer.graph
    initializers = Initializers(importer)
    values = declare_inputs(importer, initializers.names, shapes, constants)
    values |= initializers.declare(without=values)
    initializers.choose(trainable)
    importer.run(initializers.other_nodes, values)
    for output in model.graph.output:
        if output.name not in values:
            raise FileFormatError(f"no node computes the output {output.name!r}.")
        if as_text(output.name) not in graph.outputs:
            graph.output(as_text(output.name), values[output.name])
    _tidy(graph, values)
    return graph


def _tidy(graph: Graph, names: dict[str, Tensor]) -> None:
    """Drop the nodes that only served to work out shapes or packed weights, and give the rest their `names`."""
    floats = [parameter for parameter in graph.parameters.values() if parameter.dtype.is_float]
    kept = dict.fromkeys(nodes_behind([*graph.inputs.values(), *floats, *graph.outputs.values()], {}))
    graph._nodes = []
    for node in kept:
        if node.sources:
            with blaming(f"node {node.label!r}"):
                check_settings(node.operation, node.settings, node.sources[0].ndim)
        graph._enter(node)
    graph._parameters = {name: parameter for name, parameter in graph._parameters.items() if parameter._node in kept}
    graph._adopted = {key: parameter for key, parameter in graph._adopted.items() if parameter._node in kept}
    graph._reserve_names(node.name for node in kept)
    # A tensor shows the last name that it is given, which should be its first in the file.
    first = {tensor: name for name, tensor in reversed(names.items())}
    for name, tensor in sorted(names.items(), key=lambda item: item[0] == first[item[1]]):
        if tensor._node in kept:
            graph._label(as_text(name), tensor)
