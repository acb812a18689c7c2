"""Operators that make a tensor from nothing but shapes and numbers."""

from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto

from ferrule.core import dims
from ferrule.core.dims import Shape
from ferrule.core.dtypes import DataType, working_type
from ferrule.core.errors import ArgumentError
from ferrule.graph.functions.elementary import ceil
from ferrule.graph.functions.shaping import broadcast_to
from ferrule.graph.tensor import Tensor
from ferrule.onnx.element_types import data_type
from ferrule.onnx.operators.registry import Call, Ints, as_type, only, operator
from ferrule.onnx.reading import read_array


def _stored(call: Call, value: TensorProto | SparseTensorProto) -> Tensor:
    tensor = call.importer.folder.constant(read_array(value, call.importer.path))
    return call.importer.typed(tensor, value.data_type) if isinstance(value, TensorProto) else tensor


@operator("Constant")
def _constant(
    call: Call,
    *,
    value: TensorProto | None = None,
    sparse_value: SparseTensorProto | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Tensor:
    found = [_stored(call, stored) for stored in (value, sparse_value) if stored is not None]
    found += [call.constant(x, "float32") for x in (value_float, value_floats) if x is not None]
    found += [call.constant(x, "int64") for x in (value_int, value_ints) if x is not None]
    return only(found, "its value")


@operator("ConstantOfShape")
def _constant_of_shape(call: Call, shape: Tensor, *, value: TensorProto | None = None) -> Tensor:
    fill = np.float32(0) if value is None else read_array(value, call.importer.path).reshape(())
    filled = broadcast_to(call.importer.folder.constant(np.asarray(fill)), call.sizes(shape, "the shape"))
    return filled if value is None else call.importer.typed(filled, value.data_type)


@operator("Shape")
def _shape(call: Call, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return call.importer.folder.shape(x.shape[start:end])


@operator("Size")
def _size(call: Call, x: Tensor) -> Tensor:
    folder = call.importer.folder
    return folder.fold(folder.shape([x.size]).reshape(()))


@operator("Range")
def _range(call: Call, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = TensorProto.FLOAT) -> Tensor:
    step = call.number(delta, "delta")
    if step == 0:
        raise ArgumentError("delta cannot be 0.")
    if start.dtype.is_float:
        wide = data_type(stash_type) if start.dtype.itemsize == 2 else start.dtype
        first, last = (as_type(x.reshape(()), working_type(wide)) for x in (start, limit))
        count = only(call.sizes(ceil((last - first) / step).astype(DataType.INT64), "the range"), "the range")
        return as_type(first + call.graph.arange(dims.maximum(count, 0)).astype(first.dtype) * step, start.dtype)
    begin, end = (only(call.sizes(x, "the range"), "each end of the range") for x in (start, limit))
    y = call.graph.arange(dims.maximum(dims.ceildiv(end - begin if step > 0 else begin - end, abs(step)), 0))
    y = y if step == 1 else y * step
    return as_type(y if begin == 0 else y + begin, start.dtype)


@operator("EyeLike")
def _eye_like(call: Call, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = map(call.graph.arange, x.shape)
    return (rows[:, None] + k == columns).astype(x.dtype if dtype is None else data_type(dtype))


# Every run draws fresh numbers from the graph's seed. The standard leaves open what a node's own seed gives.


@operator("RandomUniform", repeatable=False)
def _uniform(
    call: Call, *, shape: Shape, dtype: int = TensorProto.FLOAT, low: float = 0, high: float = 1, seed: Any = None
) -> Tensor:
    return as_type(low + (high - low) * call.graph.random_uniform(shape), data_type(dtype))


@operator("RandomNormal", repeatable=False)
def _normal(
    call: Call, *, shape: Shape, dtype: int = TensorProto.FLOAT, mean: float = 0, scale: float = 1, seed: Any = None
) -> Tensor:
    return as_type(mean + scale * call.graph.random_normal(shape), data_type(dtype))


@operator("RandomUniformLike", repeatable=False)
def _uniform_like(call: Call, x: Tensor, **attributes: Any) -> Tensor:
    return _uniform(call, shape=x.shape, **{"dtype": call.importer.code(x), **attributes})


@operator("RandomNormalLike", repeatable=False)
def _normal_like(call: Call, x: Tensor, **attributes: Any) -> Tensor:
    return _normal(call, shape=x.shape, **{"dtype": call.importer.code(x), **attributes})
