"""A model's inputs, with the shapes and the values that the user gives some of them."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from onnx import TensorShapeProto, ValueInfoProto

from ferrule.core.arguments import integer
from ferrule.core.dims import Dim
from ferrule.core.dtypes import convert_losslessly
from ferrule.core.errors import ShapeError, UnknownNameError, UnsupportedError, blaming, listing
from ferrule.graph.tensor import Tensor
from ferrule.onnx.element_types import data_type
from ferrule.onnx.importing import Importer
from ferrule.onnx.structure import as_text
from ferrule.runtime.feeding import host_array

Shapes = Mapping[str, Sequence[Dim | str] | int]
UNNAMED = ("", "?", "None", "-1")


def declare_inputs(
    importer: Importer, defaults: Container[str], shapes: Shapes, constants: Mapping[str, Any]
) -> dict[str, Tensor]:
    """An input that has an initializer too is that initializer, unless `constants` has a value for it."""
    declared = {as_text(value.name): value for value in importer.model.graph.input}
    fed = {name: value for name, value in declared.items() if value.name not in defaults and name not in constants}
    if unknown := [name for name in constants if name not in declared]:
        raise UnknownNameError(f"constants has {listing(unknown)}, but the model's inputs are {listing(declared)}.")
    given_shapes = {name: given for name, given in shapes.items() if name in fed and isinstance(given, tuple | list)}
    chosen = (given_shapes.get(name, _declared_shape(value)) for name, value in fed.items())
    axes = dict.fromkeys(axis for shape in chosen for axis in shape if isinstance(axis, str))
    lengths = {
        name: integer(f"axis {name!r}", given, least=0)
        for name, given in shapes.items()
        if name in axes and name not in given_shapes
    }
    if unknown := [name for name in shapes if name not in fed and name not in lengths]:
        raise UnknownNameError(
            f"shapes has {listing(unknown)}, but the inputs are {listing(fed)} and their named axes {listing(axes)}."
        )
    values = {}
    for name, value in declared.items():
        with blaming(f"input {name!r}"):
            if name in constants:
                values[value.name] = _constant(importer, value, constants[name])
            elif name in fed:
                shape = shapes[name] if name in shapes and name not in lengths else None
                values[value.name] = _input(importer, value, shape, lengths)
    return values


def element_type(value: ValueInfoProto) -> int:
    if (kind := value.type.WhichOneof("value")) != "tensor_type":
        raise UnsupportedError(f"only tensors are supported, but this is a {str(kind).removesuffix('_type')}.")
    return value.type.tensor_type.elem_type


def _declared_shape(value: ValueInfoProto) -> list[int | str]:
    """An axis that may vary but has no name of its own is called after its input and its position."""

    def length(number: int, axis: TensorShapeProto.Dimension) -> int | str:
        if axis.HasField("dim_value") and axis.dim_value >= 0:
            return axis.dim_value
        return f"{as_text(value.name)}_{number}" if axis.dim_param in UNNAMED else as_text(axis.dim_param)

    return [length(number, axis) for number, axis in enumerate(value.type.tensor_type.shape.dim)]


def _input(importer: Importer, value: ValueInfoProto, shape: Any, lengths: Mapping[str, int]) -> Tensor:
    code, declared = element_type(value), _declared_shape(value)
    has_rank = value.type.tensor_type.HasField("shape")
    if shape is None and not has_rank:
        raise ShapeError(f"the file does not say how many axes it has. Pass shapes={{{value.name!r}: (...)}}.")
    if shape is not None and (not isinstance(shape, tuple | list) or (has_rank and len(shape) != len(declared))):
        raise ShapeError(f"the file gives it the shape {tuple(declared)}, but shapes gives {shape!r}.")
    axes = [
        lengths.get(axis, axis) if isinstance(axis, str) else axis for axis in (declared if shape is None else shape)
    ]
    return importer.typed(importer.graph.input(as_text(value.name), axes, data_type(code)), code)


def _constant(importer: Importer, value: ValueInfoProto, given: Any) -> Tensor:
    code, declared, array = element_type(value), _declared_shape(value), host_array(given)
    fits = array.ndim == len(declared) and all(
        isinstance(a, str) or a == b for a, b in zip(declared, array.shape, strict=True)
    )
    if value.type.tensor_type.HasField("shape") and not fits:
        raise ShapeError(f"the file gives it the shape {tuple(declared)}, but its constant has {array.shape}.")
    dtype = data_type(code)
    array = convert_losslessly(array, dtype).copy() if array.size else array.astype(dtype.numpy)
    return importer.typed(importer.folder.constant(array), code)
