"""NumPy's running sums and products. Booleans and integers are taken as int64."""

from typing import Literal

from ferrule.core.arguments import flag
from ferrule.core.dtypes import working_type
from ferrule.graph.operations import Context, operation
from ferrule.graph.setting_types import Axis
from ferrule.graph.tensor import Tensor, along, apply
from ferrule.ir import elementwise as each
from ferrule.ir.joining import section, with_length
from ferrule.ir.reductions import total_type
from ferrule.ir.running import Running
from ferrule.ir.value import Value
from ferrule.ir.views import pad


def cumsum(x: Tensor, axis: int | None = None) -> Tensor:
    """The sum of each element and all before it: along `axis`, or in the flattened tensor."""
    x, axis = along(x, axis)
    return apply("running", x, function="cumsum", axis=axis)


def cumprod(x: Tensor, axis: int | None = None) -> Tensor:
    """The product of each element and all before it: along `axis`, or in the flattened tensor."""
    x, axis = along(x, axis)
    return apply("running", x, function="cumprod", axis=axis)


def prod(x: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The product along `axis`, or of everything."""
    source, position = along(x, axis)
    y = apply("running", source, function="prod", axis=position)
    return y.reshape((1,) * x.ndim if axis is None else y.shape) if flag("keepdims", keepdims) else y.squeeze(position)


@operation("running")
def _running(context: Context, x: Value, *, function: Literal["cumsum", "cumprod", "prod"], axis: Axis) -> Value:
    dtype = total_type(x.dtype)
    x, length = each.cast(x, working_type(dtype)), x.shape[axis]
    if function == "cumsum":
        return each.cast(Running(each.add, 0, axis)(x), dtype)
    if function == "cumprod":
        return each.cast(Running(each.multiply, 1, axis)(x), dtype)
    # One more factor of 1 gives an empty axis a last element too.
    factors = pad(x, (0,) * x.ndim, with_length(x.shape, axis, length + 1), 1)
    return each.cast(section(Running(each.multiply, 1, axis)(factors), axis, length, 1), dtype)
