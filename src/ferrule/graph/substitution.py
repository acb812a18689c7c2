"""Making a graph's nodes read one tensor in place of another."""

from collections.abc import Iterable
from contextlib import ExitStack

from ferrule.core.errors import ArgumentError, ShapeError
from ferrule.graph.graph import Graph
from ferrule.graph.lowering import result_types
from ferrule.graph.node import Call, Node, nodes_behind
from ferrule.graph.parameters import Parameter
from ferrule.graph.tensor import Tensor


def substitute(graph: Graph, old: Tensor, new: Tensor) -> None:
    if isinstance(old, Parameter) and old._weight.statistic:
        raise ArgumentError(f"{old.name!r} is a running statistic, which its layer changes. Write to it instead.")
    behind = set(nodes_behind([new, *graph._inputs.values()], {}))  # It may need any input for the size of an axis.
    readers = [node for node in graph._nodes if node not in behind and any(x is old for x in node.sources)]
    outputs = {name: new for name, tensor in graph._outputs.items() if tensor is old}
    assignments = {state: new if value is old else value for state, value in graph._assignments.items()}
    if old is new or not (readers or outputs or any(value is old for value in graph._assignments.values())):
        raise ArgumentError(f"nothing would change: no output, and no node that {new} does not need, reads {old}.")

    # What `new` needs moves ahead of the first reader, and all else keeps its order.
    first = readers[0].number if readers else len(graph._nodes)
    later = [node for node in graph._nodes[first:] if node not in behind]
    with ExitStack() as undo:
        for node in readers:
            undo.callback(setattr, node, "sources", node.sources)
            node.sources = _swapped(node.sources, old, new)
        _infer_again(later, {new} if new._type != old._type else set(), undo)
        _check_assignments(assignments)
        undo.pop_all()

    graph._nodes[first:] = [node for node in graph._nodes[first:] if node in behind] + later
    for number, node in enumerate(graph._nodes):
        node.number = number
    for call in _calls_around(readers):
        call.sources = _swapped(call.sources, old, new)
    graph._outputs |= outputs
    graph._assignments |= assignments
    graph._revision += 1


def _swapped(tensors: Iterable[Tensor], old: Tensor, new: Tensor) -> tuple[Tensor, ...]:
    return tuple(new if tensor is old else tensor for tensor in tensors)


def _infer_again(nodes: Iterable[Node], changed: set[Tensor], undo: ExitStack) -> None:
    """Carry a change of shape or type through `nodes`."""
    for node in nodes:
        if not changed.isdisjoint(node.sources):
            for result, inferred in zip(node.results, result_types(node), strict=True):
                if inferred != result._type:
                    undo.callback(setattr, result, "_type", result._type)
                    result._type = inferred
                    changed.add(result)


def _check_assignments(assignments: dict[Tensor, Tensor]) -> None:
    for state, value in assignments.items():
        if value._type != state._type:
            raise ShapeError(f"the state {state.label!r} is {state._type}, but its value would be {value._type}.")


def _calls_around(nodes: Iterable[Node]) -> set[Call]:
    calls: set[Call] = set()
    for node in nodes:
        call = node.call
        while call is not None and call not in calls:
            calls.add(call)
            call = call.parent
    return calls
