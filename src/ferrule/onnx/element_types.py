"""ONNX's element types as ours."""

from onnx import TensorProto

from ferrule.core.dtypes import DataType
from ferrule.core.errors import UnsupportedError

_NAMES = {DataType.FLOAT32: "FLOAT", DataType.FLOAT64: "DOUBLE"}

CODES: dict[DataType, int] = {
    dtype: getattr(TensorProto, _NAMES.get(dtype, dtype.name))
    for dtype in DataType
    if not (dtype.is_normalized or dtype is DataType.COMPLEX64)
}
NARROW: dict[int, DataType] = {code: dtype for dtype, code in CODES.items() if dtype.bits < 8}
"""The integer types of less than a byte. A tensor holds each such value in a byte of its own."""
_TYPES = {code: dtype.carrier for dtype, code in CODES.items()}


def data_type(code: int) -> DataType:
    """The type of the tensors that hold ONNX's type number `code`."""
    if code not in _TYPES:
        name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code
        raise UnsupportedError(f"tensors of type {name} are not supported.")
    return _TYPES[code]
