"""From an ONNX file to a graph: its inputs, its weights and its outputs."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorShapeProto, ValueInfoProto

from ferrule.core.arguments import integer
from ferrule.core.dims import Dim
from ferrule.core.dtypes import convert_losslessly
from ferrule.core.errors import (
    DataTypeError,
    FileFormatError,
    ShapeError,
    UnknownNameError,
    UnsupportedError,
    blaming,
    listing,
)
from ferrule.graph.graph import Graph
from ferrule.graph.node import nodes_behind
from ferrule.graph.tensor import Tensor
from ferrule.onnx.element_types import data_type
from ferrule.onnx.importing import Importer
from ferrule.onnx.initializers import Initializers
from ferrule.onnx.reading import read_model
from ferrule.onnx.structure import opsets_of
from ferrule.onnx.support import check_supported, functions_of
from ferrule.runtime.feeding import host_array

Shapes = Mapping[str, Sequence[Dim | str] | int]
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
            raise DataTypeError(f"{name} must be a mapping from names, but is a {type(given).__name__}.")
    proto, path = (model, None) if isinstance(model, ModelProto) else (read_model(model), Path(model))
    with blaming(str(path)) if path else nullcontext():
        check_model(proto)
        return build(Importer(proto, path, Graph(seed=seed)), trainable, shapes or {}, constants or {})


def check_model(model: ModelProto) -> None:
    """Refuse, before any weight is read, a model that no choice of shapes or constants would help."""
    if not (model.graph.output and model.opset_import):
        raise FileFormatError("the model has no outputs or no opset. It is cut short, or is not an ONNX model.")
    check_supported(model.graph.node, opsets_of(model.opset_import), functions_of(model))
    for value in model.graph.input:
        with blaming(f"input {value.name!r}"):
            data_type(_element_type(value))


def build(importer: Importer, trainable: Trainable, shapes: Shapes, constants: Mapping[str, Any]) -> Graph:
    model, graph = importer.model, importer.graph
    initializers = Initializers(importer)
    values = _inputs(importer, initializers.names, shapes, constants)
    values |= initializers.declare(without=values)
    initializers.choose(trainable)
    importer.run(initializers.other_nodes, values)
    for output in model.graph.output:
        if output.name not in values:
            raise FileFormatError(f"no node computes the output {output.name!r}.")
        if output.name not in graph.outputs:
            graph.output(output.name, values[output.name])
    _tidy(graph, values)
    return graph


def _inputs(
    importer: Importer, defaults: Iterable[str], shapes: Shapes, constants: Mapping[str, Any]
) -> dict[str, Tensor]:
    """An input that has an initializer too is that initializer, unless `constants` has a value for it."""
    declared = {value.name: value for value in importer.model.graph.input}
    fed = dict(declared)
    for name in (*defaults, *constants):
        fed.pop(name, None)
    if unknown := [name for name in constants if name not in declared]:
        raise UnknownNameError(f"constants has {listing(unknown)}, but the model's inputs are {listing(declared)}.")
    axes = dict.fromkeys(axis for value in fed.values() for axis in _declared_shape(value) if isinstance(axis, str))
    lengths = {
        name: integer(f"axis {name!r}", given, least=0)
        for name, given in shapes.items()
        if name in axes and not isinstance(given, Sequence)
    }
    if unknown := [name for name in shapes if name not in fed and name not in lengths]:
        raise UnknownNameError(
            f"shapes has {listing(unknown)}, but the inputs are {listing(fed)} and their named axes {listing(axes)}."
        )
    values = {}
    for name, value in declared.items():
        with blaming(f"input {name!r}"):
            if name in constants:
                values[name] = _constant(importer, value, constants[name])
            elif name in fed:
                shape = shapes[name] if name in shapes and name not in lengths else None
                values[name] = _input(importer, value, shape, lengths)
    return values


def _element_type(value: ValueInfoProto) -> int:
    if (kind := value.type.WhichOneof("value")) != "tensor_type":
        raise UnsupportedError(f"only tensors are supported, but this is a {str(kind).removesuffix('_type')}.")
    return value.type.tensor_type.elem_type


def _declared_shape(value: ValueInfoProto) -> list[int | str]:
    """An axis that may vary but has no name of its own is called after its input and its position."""

    def length(number: int, axis: TensorShapeProto.Dimension) -> int | str:
        if axis.HasField("dim_value") and axis.dim_value >= 0:
            return axis.dim_value
        return f"{value.name}_{number}" if axis.dim_param in ("", "?", "None", "-1") else axis.dim_param

    return [length(number, axis) for number, axis in enumerate(value.type.tensor_type.shape.dim)]


def _input(importer: Importer, value: ValueInfoProto, shape: Any, lengths: Mapping[str, int]) -> Tensor:
    code, declared = _element_type(value), _declared_shape(value)
    has_rank = value.type.tensor_type.HasField("shape")
    if shape is None and not has_rank:
        raise ShapeError(f"the file does not say how many axes it has. Pass shapes={{{value.name!r}: (...)}}.")
    if shape is not None and (not isinstance(shape, tuple | list) or (has_rank and len(shape) != len(declared))):
        raise ShapeError(f"the file gives it the shape {tuple(declared)}, but shapes gives {shape!r}.")
    axes = [
        lengths.get(axis, axis) if isinstance(axis, str) else axis for axis in (declared if shape is None else shape)
    ]
    return importer.typed(importer.graph.input(value.name, axes, data_type(code)), code)


def _constant(importer: Importer, value: ValueInfoProto, given: Any) -> Tensor:
    code, declared, array = _element_type(value), _declared_shape(value), host_array(given)
    fits = array.ndim == len(declared) and all(
        isinstance(a, str) or a == b for a, b in zip(declared, array.shape, strict=True)
    )
    if value.type.tensor_type.HasField("shape") and not fits:
        raise ShapeError(f"the file gives it the shape {tuple(declared)}, but its constant has {array.shape}.")
    dtype = data_type(code)
    array = convert_losslessly(array, dtype).copy() if array.size else array.astype(dtype.numpy)
    return importer.typed(importer.folder.constant(array), code)


def _tidy(graph: Graph, names: Mapping[str, Tensor]) -> None:
    """Drop the nodes that only served to work out shapes or packed weights, and give the rest their `names`."""
    floats = [parameter for parameter in graph.parameters.values() if parameter.dtype.is_float]
    kept = dict.fromkeys(nodes_behind([*graph.inputs.values(), *floats, *graph.outputs.values()], {}))
    graph._nodes = []
    for node in kept:
        graph._enter(node)
    for table in (graph._parameters, graph._adopted):
        for key in [key for key, parameter in table.items() if parameter._node not in kept]:
            del table[key]
    graph._reserve_names(node.name for node in kept)
    for name, tensor in names.items():
        if tensor._node in kept:
            graph._label(name, tensor)
