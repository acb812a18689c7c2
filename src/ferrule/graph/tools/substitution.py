"""Making a graph's nodes read one tensor in place of another."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from ferrule.core.errors import ArgumentError, FerruleError, ShapeError, blaming
from ferrule.graph.graph import Graph
from ferrule.graph.lowering import result_types
from ferrule.graph.node import Call, Node, nodes_behind, nodes_that_run
from ferrule.graph.parameters import Parameter
from ferrule.graph.tensor import Tensor
from ferrule.ir.value import TensorType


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

    graph._arrange([*graph._nodes[:first], *(node for node in graph._nodes[first:] if node in behind), *later])
    for call in _calls_around(readers):
        call.sources = _swapped(call.sources, old, new)
    graph._outputs |= outputs
    graph._assignments |= assignments
    if old._node in (dead := _left_behind(graph, old, new)):
        graph._labels |= {label: new for label, tensor in graph._labels.items() if tensor is old}
        for call in graph._calls:
            call.sources, call.results = _swapped(call.sources, old, new), _swapped(call.results, old, new)
        _remove(graph, dead)
    graph._revision += 1


def _left_behind(graph: Graph, old: Tensor, new: Tensor) -> set[Node]:
    """The nodes that served only `old`. Any other node counts as wanted, since the user may hold its result."""
    served = nodes_that_run([old], graph._assignments)
    # What a layer computed on the side goes too, but only if all its results do. A block may have kept such a tensor.
    blocks = {call.parent for call in graph._calls}
    spent = {call for call in graph._calls if call not in blocks and any(x._node in served for x in call.results)}
    while True:
        doubtful = served | {node for node in graph._nodes if node.call in spent}
        wanted = (x for node in graph._nodes if node not in doubtful or node.operation == "input" for x in node.results)
        dead = doubtful - nodes_that_run([new, *graph._outputs.values(), *wanted], graph._assignments)
        if not (living := {call for call in spent if any(x._node not in dead for x in call.results)}):
            return dead
        spent -= living


def _remove(graph: Graph, dead: set[Node]) -> None:
    """Forget these nodes, and the calls of layers of which nothing else is left."""
    graph._arrange([node for node in graph._nodes if node not in dead])
    graph._assignments = {state: value for state, value in graph._assignments.items() if state._node not in dead}
    tables: list[Any] = [graph._parameters, graph._adopted, graph._states, graph._labels]
    for table in tables:
        for key in [key for key, tensor in table.items() if tensor._node in dead]:
            del table[key]
    ended = _calls_around(dead) - _calls_around(node for node in graph._nodes if node.payload is None)
    for call in graph._calls:  # Children come after their parents.
        ended |= {call} if call.parent in ended else set()
        call.sources = tuple(x for x in call.sources if x._node not in dead)
        call.results = tuple(x for x in call.results if x._node not in dead)
    graph._calls = [call for call in graph._calls if call not in ended]
    graph._layer_results.clear()
    for call in graph._calls:
        graph._end_call(call, call.results)
    for node in graph._nodes:
        node.call = None if node.call in ended else node.call


def _swapped(tensors: Iterable[Tensor], old: Tensor, new: Tensor) -> tuple[Tensor, ...]:
    return tuple(new if tensor is old else tensor for tensor in tensors)


def _infer_again(nodes: Iterable[Node], changed: set[Tensor], undo: ExitStack) -> None:
    """Carry a change of shape or type through `nodes`."""
    for node in nodes:
        if not changed.isdisjoint(node.sources):
            for result, inferred in zip(node.results, _result_types(node), strict=True):
                if inferred != result._type:
                    undo.callback(setattr, result, "_type", result._type)
                    result._type = inferred
                    changed.add(result)


def _result_types(node: Node) -> list[TensorType]:
    """An operation counts on the checks that its layer made in `forward`, which the new sources have not passed."""
    try:
        return result_types(node)
    except FerruleError:
        raise
    except (LookupError, TypeError, ValueError, AssertionError) as error:
        sources = ", ".join(str(source._type) for source in node.sources)
        with blaming(node.label):
            raise ShapeError(f"its sources would be {sources}, which it cannot take.") from error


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
