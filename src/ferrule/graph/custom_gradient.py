"""Functions of tensors that come with their own gradient.

The user's gradient is traced at once, into ordinary nodes that read stand-ins for `dy` and `y`. So a graph that
has one needs none of the user's code to be saved, copied or inlined.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from ferrule.core.errors import DataTypeError, ShapeError, blaming
from ferrule.graph.configured import call
from ferrule.graph.node import Node
from ferrule.graph.operations import Context, operation
from ferrule.graph.tensor import Tensor, apply, graph_of, tensors
from ferrule.ir.custom_gradient import CustomGradient, StandIn
from ferrule.ir.elementwise import cast
from ferrule.ir.value import Value
from ferrule.ir.views import assume_shape


def custom_gradient(function: Callable[..., Tensor], gradient: Callable[..., Any]) -> Callable[..., Tensor]:
    """`function(*sources)`, which returns one float tensor `y`, with `gradient(dy, y, *sources)` as its gradient.

    `gradient` returns a tensor of the source's shape, or a list with one for each source; None means that no gradient
    flows there. It can be differentiated in turn. Keyword arguments go to both functions. Parameters and other
    tensors that `function` uses without taking them as sources keep their ordinary gradient.
    """
    for role, given in {"function": function, "gradient": gradient}.items():
        if not callable(given):
            raise DataTypeError(f"{role} must be a function of tensors, but is {given!r}.")

    @wraps(function, updated=())
    def applied(*operands: Any, **options: Any) -> Tensor:
        with blaming(getattr(function, "__name__", type(function).__name__)):
            graph = graph_of(*operands)
            with graph._within(graph._scope, training=True):
                sources = tensors(*operands)
                detached = [x.detach() for x in sources]
                first = len(graph._nodes)
                y = graph._member(call(function, *detached, **options))
                if not y.dtype.is_float:
                    raise DataTypeError(f"only floats have gradients, but the result is {y._type}.")
                captures = _captures(y, graph._nodes[first:], detached)
                stand_ins = [apply("stand_in", y, role=role) for role in ("dy", "y")]
                gradients = each_gradient(sources, call(gradient, *stand_ins, *sources, **options))
                pairs = (x for pair in zip(sources, gradients, strict=True) if pair[1] is not None for x in pair)
                return apply("custom_gradient", y, *stand_ins, *map(graph._member, pairs), captures=captures)

    return applied


def _captures(y: Tensor, nodes: Sequence[Node], sources: Sequence[Tensor]) -> bool:
    """Whether `nodes`, which compute `y`, read a float that could have a gradient but is not among `sources`."""
    own = {*sources, *(x for node in nodes if node.operation != "parameter" for x in node.results)}
    read = [y, *(x for node in nodes for x in node.sources)]
    return any(x.dtype.is_float and x not in own and x._node.operation != "constant" for x in read)


def each_gradient(sources: Sequence[Tensor], returned: object) -> Sequence[object]:
    """What a user's gradient `returned`, as a gradient or None for each source."""
    gradients = returned if isinstance(returned, tuple | list) else [returned]
    if len(gradients) != len(sources):
        raise ShapeError(
            f"there are {len(sources)} sources, but the gradient returned {len(gradients)} results. "
            "Return None for a source that has no gradient."
        )
    for number, (source, gradient) in enumerate(zip(sources, gradients, strict=True)):
        if gradient is not None and not source.dtype.is_float:
            raise DataTypeError(f"source {number} is {source._type}, so its gradient must be None.")
    return gradients


def fitted(dx: Value, x: Value) -> Value:
    """A user's gradient `dx` with the shape and type of its source."""
    return cast(assume_shape(dx, x.shape, f"a source has shape {x.shape}, but its gradient has {dx.shape}."), x.dtype)


@operation("stand_in")
def _stand_in(context: Context, y: Value, *, role: str) -> Value:
    return StandIn(role)(y)


@operation("custom_gradient")
def _custom_gradient(context: Context, y: Value, dy: Value, result: Value, *pairs: Value, captures: bool) -> Value:
    sources = pairs[::2]
    return CustomGradient(captures)(y, dy, result, *sources, *map(fitted, pairs[1::2], sources))
