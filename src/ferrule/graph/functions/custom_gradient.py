"""Functions of tensors that come with their own gradient.

The user's gradient is traced at once, into ordinary nodes that read stand-ins for `dy` and `y`. So a graph that
has one needs none of the user's code to be saved, copied or inlined.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

from ferrule.core.errors import DataTypeError, ShapeError, blaming, listing
from ferrule.graph.configured import call
from ferrule.graph.graph import Graph
from ferrule.graph.node import Node
from ferrule.graph.operations import Context, operation
from ferrule.graph.setting_types import Count
from ferrule.graph.tensor import Tensor, apply, apply_many, graph_of, tensors
from ferrule.ir.custom_gradient import CustomGradient, StandIn, results_of
from ferrule.ir.elementwise import cast
from ferrule.ir.value import Value
from ferrule.ir.views import assume_shape


def custom_gradient(function: Callable[..., Any], gradient: Callable[..., Any]) -> Callable[..., Any]:
    """`y = function(*sources)` with `gradient(dy, y, *sources)` as its gradient.

    `y` is a tensor or a tuple of them, and `dy` is like it, with zeros for a result that has no gradient. `gradient`
    returns a tensor of the source's shape, or a list with one for each source; None means that no gradient flows
    there. It can be differentiated in turn. Keyword arguments go to both functions. Parameters and other tensors that
    `function` uses without taking them as sources keep their ordinary gradient.
    """
    for role, given in {"function": function, "gradient": gradient}.items():
        if not callable(given):
            raise DataTypeError(f"{role} must be a function of tensors, but is {given!r}.")

    @wraps(function, updated=())
    def applied(*operands: Any, **options: Any) -> Any:
        with blaming(getattr(function, "__name__", type(function).__name__)):
            graph = graph_of(*operands)
            with graph._within(graph._scope, training=True):
                return _traced(graph, function, gradient, tensors(*operands), options)

    return applied


def _traced(
    graph: Graph,
    function: Callable[..., Any],
    gradient: Callable[..., Any],
    sources: Sequence[Tensor],
    options: Mapping[str, Any],
) -> Tensor | tuple[Tensor, ...]:
    detached = [x.detach() for x in sources]
    first = len(graph._nodes)
    returned = call(function, *detached, **options)
    several = isinstance(returned, tuple | list)
    ys = graph._members(returned if several else [returned])
    if not any(y.dtype.is_float for y in ys):
        raise DataTypeError(f"only floats have gradients, but it returned {listing(y.dtype.value for y in ys)}.")
    captures = _captures(ys, graph._nodes[first:], detached)
    dy, y = (tuple(apply("stand_in", x, role=role) for x in ys) for role in ("dy", "y"))
    gradients = each_gradient(sources, call(gradient, *((dy, y) if several else (*dy, *y)), *sources, **options))
    pairs = graph._members([x for pair in zip(sources, gradients, strict=True) if pair[1] is not None for x in pair])
    results = apply_many("custom_gradient", *ys, *dy, *y, *pairs, count=len(ys), captures=captures)
    return results if several else results[0]


def _captures(ys: Sequence[Tensor], nodes: Sequence[Node], sources: Sequence[Tensor]) -> bool:
    """Whether `nodes`, which compute `ys`, read a float that could have a gradient but is not among `sources`."""
    own = {*sources, *(x for node in nodes if node.operation != "parameter" for x in node.results)}
    read = [*ys, *(x for node in nodes for x in node.sources)]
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
def _custom_gradient(context: Context, *operands: Value, captures: bool, count: Count = 1) -> tuple[Value, ...]:
    """After the results and their two kinds of stand-ins come pairs of a source and its gradient."""
    ys, sources, gradients = operands[: 3 * count], operands[3 * count :: 2], operands[3 * count + 1 :: 2]
    return results_of(CustomGradient(count, captures)(*ys, *sources, *map(fitted, gradients, sources)))
