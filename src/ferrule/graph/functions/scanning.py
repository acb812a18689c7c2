"""A loop over sequences as one operation, whose settings hold the operations of its step."""

from collections.abc import Sequence
from typing import Any

from ferrule.core import dims
from ferrule.core.errors import UnsupportedError
from ferrule.graph.node import nodes_behind
from ferrule.graph.operations import OPERATIONS, Context, operation
from ferrule.graph.setting_types import Count, Natural, check_settings
from ferrule.graph.tensor import Tensor, apply_many
from ferrule.ir.checks import CheckRange
from ferrule.ir.scan import scan
from ferrule.ir.value import Value, ancestry
from ferrule.ir.views import assume_shape

Step = tuple[str, tuple[Natural, ...], tuple[tuple[str, Any], ...]]
"""An operation, its sources and its settings. Tensors are numbered: the scan's sources, then each step's results."""


def repeat_step(
    first: Sequence[Tensor], sequences: Sequence[Tensor], arguments: Sequence[Tensor], results: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Compute `results` from `arguments` for each position along the first axis of `sequences`.

    The arguments were made just before the step's own tensors. They stand for the states, which start as `first`, and
    an element of each sequence. The results are the new states and further outputs. Returns the last states, and
    those outputs stacked.
    """
    start = min(argument._node.number for argument in arguments)
    older = {x: None for node in arguments[0].graph._nodes[start:] for x in node.sources if x._node.number < start}
    varying, nodes = set(arguments), []
    for node in nodes_behind(results, older | dict.fromkeys(arguments)):
        if node.operation == "random" and node.number > start:
            raise UnsupportedError("a step of a loop cannot draw random numbers.")
        if not varying.isdisjoint(node.sources):
            varying.update(node.results)
            nodes.append(node)
    read = (*(x for node in nodes for x in node.sources), *results)
    shared = [x for x in dict.fromkeys(read) if x not in varying]
    numbers = {x: n for n, x in enumerate((*arguments, *shared, *(y for node in nodes for y in node.results)))}
    steps = tuple((n.operation, tuple(numbers[x] for x in n.sources), tuple(n.settings.items())) for n in nodes)
    sizes = {"states": len(first), "sequences": len(sequences)}
    return apply_many(
        "scan", *first, *sequences, *shared, steps=steps, results=tuple(map(numbers.get, results)), **sizes
    )


def _is_conditional(x: Value) -> bool:
    return not all(dims.at_most(0, slack) for slack, _ in x.requirements())


@operation("scan")
def _scan(
    context: Context,
    *sources: Value,
    states: Natural,
    sequences: Count,
    steps: tuple[Step, ...],
    results: tuple[Natural, ...],
) -> tuple[Value, ...]:
    first, walked, shared = sources[:states], sources[states : states + sequences], sources[states + sequences :]

    def step(carries: list[Value], elements: list[Value]) -> tuple[list[Value], list[Value]]:
        values = [*carries, *elements, *shared]
        for name, read, settings in steps:
            check_settings(name, dict(settings), values[read[0]].ndim)
            made = OPERATIONS[name](context, *(values[number] for number in read), **dict(settings))
            values += made if isinstance(made, tuple) else [made]
        outputs = [values[number] for number in results]
        if any(isinstance(x.op, CheckRange) or _is_conditional(x) for x in ancestry(outputs, set(shared))):
            raise UnsupportedError("a step of a loop cannot check indices or sizes as it runs.")
        if [x.type for x in outputs[:states]] != [x.type for x in carries]:
            raise UnsupportedError("a step of a loop cannot change the shape or type of its states.")
        return outputs[:states], outputs[states:]

    message = "the sequences of a loop must have one length."
    last, stacked = scan(step, first, [assume_shape(x, (walked[0].shape[0], *x.shape[1:]), message) for x in walked])
    return (*last, *stacked)
