"""Checks and conversions that many layers apply to their sources."""

from functools import reduce

from ferrule.core.dtypes import DataType, promote, working_type
from ferrule.core.errors import DataTypeError, ShapeError
from ferrule.graph.tensor import Tensor, graph_of
from ferrule.ir.elementwise import cast
from ferrule.ir.value import Value


def fixed_length(x: Tensor, axis: int, meaning: str, form: str, *, least_rank: int = 1) -> int:
    """The length of `axis`, on which the shape of a parameter depends. `form` describes the expected shape."""
    graph_of(x)
    if x.ndim < least_rank:
        raise ShapeError(f"the input must have shape {form}, but has {x.shape}.")
    length = x.shape[axis]
    if not isinstance(length, int):
        raise ShapeError(f"the input has shape {x.shape}, but its number of {meaning} must be fixed, not a named axis.")
    return length


def floats(*sources: Value) -> tuple[DataType, list[Value]]:
    """The type that `sources` promote to, and each of them in the type to compute that in."""
    if not sources[0].dtype.is_float:
        raise DataTypeError(f"the input must hold floats, but is {sources[0].type}. Convert it with astype.")
    dtype = reduce(promote, (source.dtype for source in sources))
    return dtype, [cast(source, working_type(dtype)) for source in sources]
