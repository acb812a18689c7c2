"""Branches that can be resolved at import, and loops over sequences."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from onnx import GraphProto

from ferrule.core.arguments import integer
from ferrule.graph.functions.joining import stack
from ferrule.graph.functions.scanning import repeat_step
from ferrule.graph.functions.shaping import moveaxis
from ferrule.graph.tensor import Tensor
from ferrule.onnx.operators.registry import Call, Ints, Steps, operator

MOST_STEPS = 512


@operator("If", repeatable=False)
def _if(call: Call, condition: Tensor, *, then_branch: GraphProto, else_branch: GraphProto) -> Steps:
    branch = then_branch if call.number(condition, "the condition") else else_branch
    return (yield call.importer.subgraph(branch, [], call.scope))  # type: ignore[no-any-return]


@operator("Scan", since=9, repeatable=False)
def _scan(
    call: Call,
    *sources: Tensor,
    body: GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> Steps:
    """Up to `MOST_STEPS`, the body is imported once for each step, and may hold any operator. More are a loop."""
    kept = len(sources) - integer("num_scan_inputs", num_scan_inputs, least=1)
    states, walks = sources[:kept], zip(sources[kept:], _walks(scan_input_axes, scan_input_directions), strict=False)
    sequences = [moveaxis(x, axis, 0)[::step] for x, (axis, step) in walks]
    length, rows = sequences[0].shape[0], []
    if isinstance(length, int) and 1 <= length <= MOST_STEPS and all(x.shape[0] == length for x in sequences):
        scope = replace(call.scope, repeats=call.scope.repeats * length)
        for elements in zip(*sequences, strict=True):
            results = yield call.importer.subgraph(body, [*states, *elements], scope)
            states = results[:kept]
            rows.append(results[kept:])
        columns = [stack(column) for column in zip(*rows, strict=True)]
    else:
        arguments = [*(x.detach() for x in states), *(x[0] for x in sequences)]
        results = yield call.importer.subgraph(body, arguments, call.scope)
        results = repeat_step(states, sequences, arguments, results)
        states, columns = results[:kept], list(results[kept:])
    outputs = zip(columns, _walks(scan_output_axes, scan_output_directions), strict=False)
    return [*states, *(moveaxis(column[::step], 0, axis) for column, (axis, step) in outputs)]


def _walks(axes: Ints, reverse: Ints) -> Iterator[tuple[int, int]]:
    """The axis and the step of each sequence."""
    for number in count():
        yield axes[number] if axes else 0, -1 if reverse and reverse[number] else 1
