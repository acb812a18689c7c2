"""A model's file, and the arrays in it or beside it."""

import json
import math
import mmap
import os
from pathlib import Path

import numpy as np
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError
from onnx import ModelProto, SparseTensorProto, TensorProto, numpy_helper, parser
from onnx.serialization import registry

from ferrule.core.dtypes import HostArray
from ferrule.core.errors import SYMPTOMS, ArgumentError, FileFormatError, MissingFileError
from ferrule.core.files import accessing
from ferrule.onnx.element_types import NARROW, data_type
from ferrule.onnx.faults import validating
from ferrule.onnx.skimming import LARGE, WITHIN, skim

BINARY = "protobuf"
MOST_SPARSE = 2**24
"""Elements of a sparse tensor, which is made dense, unless it gives at least one in a thousand."""


def format_of(path: Path) -> str:
    """As in the `onnx` package, a suffix such as .json or .txtpb means a text format."""
    return registry.get_format_from_file_extension(path.suffix.lower()) or BINARY


def read_model(path: object) -> ModelProto:
    with accessing(path) as source, source.open("rb") as file:
        try:
            if format_of(source) != BINARY:
                text = (whole := file.read()).decode(json.detect_encoding(whole))
                return registry.get(format_of(source)).deserialize_proto(text, ModelProto())
            if source.stat().st_size < LARGE:
                return ModelProto.FromString(file.read())
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return skim(data)
        except (DecodeError, json_format.Error, text_format.Error, parser.ParseError, *SYMPTOMS) as error:
            where = "" if format_of(source) == BINARY else f" ({error!s:.200})"
            raise FileFormatError(
                f"the file is cut short or damaged, or is not in ONNX's {format_of(source)} format{where}. "
                "Unpack a compressed model first, and fetch one that is only a Git LFS pointer."
            ) from error


def read_array(tensor: TensorProto | SparseTensorProto, model: Path | None) -> HostArray:
    """The values of `tensor`, which is part of the file `model`. They share no memory with either."""
    with validating("its data"):
        if isinstance(tensor, SparseTensorProto):
            values, places = (read_array(part, model) for part in (tensor.values, tensor.indices))
            if math.prod(tensor.dims) > max(MOST_SPARSE, 1000 * values.size):
                raise FileFormatError(f"{values.size} values cannot stand for a tensor of shape {tuple(tensor.dims)}.")
            if places.min(initial=0) < 0 or len(places) != values.size:
                raise FileFormatError(f"its {values.size} values need as many indices, none of them negative.")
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
    path = model if model and WITHIN in entries else _beside(model, entries["location"])
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
    if offset < 0 or length != size:
        raise FileFormatError(f"its shape needs {size} bytes, but its data is {length} bytes from byte {offset} on.")
    if offset + size > (whole := path.stat().st_size):
        raise FileFormatError(
            f"its data ends at byte {offset + size} of {path.name!r}, but that file has only {whole}."
        )
    with accessing(path):
        return np.fromfile(path, np.uint8, size, offset=offset)


def _beside(model: Path | None, location: str) -> Path:
    if model is None:
        raise ArgumentError(f"its data is in the file {location!r}, which needs the model's folder. Pass a path.")
    path = model.parent / location.replace("\\", "/")
    # A download cache keeps both the model and its data as links into one other folder.
    folders = model.parent.resolve(), model.resolve().parent
    if os.path.isabs(location) or not any(map(path.resolve().is_relative_to, folders)):
        raise FileFormatError(f"its data is said to be in {location!r}, which lies outside the model's folder.")
    if not path.is_file():
        raise MissingFileError(f"its data is in the file {location!r}, which is not beside the model.")
    return path
