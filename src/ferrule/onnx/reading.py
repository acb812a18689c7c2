"""A model's file, and the arrays in it or beside it."""

import math
import os
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, SparseTensorProto, TensorProto, numpy_helper

from ferrule.core.dtypes import HostArray
from ferrule.core.errors import ArgumentError, FileFormatError, MissingFileError
from ferrule.core.files import accessing
from ferrule.onnx.element_types import NARROW, data_type
from ferrule.onnx.faults import validating


def read_model(path: object) -> ModelProto:
    with accessing(path) as source:
        try:
            return ModelProto.FromString(source.read_bytes())
        except DecodeError as error:
            raise FileFormatError("the file is cut short or damaged, or is not an uncompressed ONNX file.") from error


def read_array(tensor: TensorProto | SparseTensorProto, model: Path | None) -> HostArray:
    """The values of `tensor`, which is part of the file `model`. They share no memory with either."""
    with validating("its data"):
        if isinstance(tensor, SparseTensorProto):
            values, places = (read_array(part, model) for part in (tensor.values, tensor.indices))
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            dense.flat[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape)] = values
            return dense
        dtype, shape = data_type(tensor.data_type).numpy, tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise FileFormatError(f"the shape {shape} has a negative length.")
        if tensor.data_location == TensorProto.EXTERNAL:
            bits = NARROW[tensor.data_type].bits if tensor.data_type in NARROW else 8 * dtype.itemsize
            data = _external_data(tensor, model, math.ceil(math.prod(shape) * bits / 8))
            if tensor.data_type not in NARROW:
                return data.view(dtype).reshape(shape)
            tensor = TensorProto(dims=shape, data_type=tensor.data_type, raw_data=data.tobytes())
        return numpy_helper.to_array(tensor).astype(dtype, copy=False)


def _external_data(tensor: TensorProto, model: Path | None, size: int) -> HostArray:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries["location"], int(entries.get("offset", 0))
    if model is None:
        raise ArgumentError(f"its data is in the file {location!r}, which needs the model's folder. Pass a path.")
    path = (model.parent / location.replace("\\", "/")).resolve()
    # A download cache keeps both the model and its data as links into one other folder.
    if os.path.isabs(location) or not any(map(path.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
        raise FileFormatError(f"its data is said to be in {location!r}, which lies outside the model's folder.")
    if not path.is_file():
        raise MissingFileError(f"its data is in the file {location!r}, which is not beside the model.")
    if offset < 0 or int(entries.get("length", size)) != size:
        raise FileFormatError(f"its shape needs {size} bytes, which does not fit its place {entries}.")
    if offset + size > path.stat().st_size:
        raise FileFormatError(
            f"its data ends at byte {offset + size} of {location!r}, but that file has only {path.stat().st_size}."
        )
    with accessing(path):
        return np.fromfile(path, np.uint8, size, offset=offset)
