"""Recurrent layers, one direction at a time. What ONNX's operators cannot say is exported as a `Scan`."""

from collections.abc import Mapping, Sequence
from typing import Any

from ferrule.core.dtypes import DataType
from ferrule.ir.elementwise import cast, where
from ferrule.ir.joining import concatenate, section
from ferrule.ir.parts import Part
from ferrule.ir.value import Value
from ferrule.ir.views import full, reshape
from ferrule.layers.cells import Activations
from ferrule.onnx.exporting.layers import operation_rule
from ferrule.onnx.exporting.operators import operator, shaped

GATES = (0, 3, 1, 2)  # ONNX's order for an LSTM is input, output, forget, cell.
ACTIVATIONS: Mapping[tuple[str, float | None, float | None], str] = {
    ("sigmoid", None, None): "Sigmoid",
    ("tanh", 1, 1): "Tanh",
    ("relu", 0, None): "Relu",
}


def _by_name(sources: Sequence[Value], optional: Sequence[str]) -> dict[str, Value]:
    return dict(zip(("x", "ih", "hh", *optional), sources, strict=True))


def _recurrent(
    name: str, y: Value, given: Mapping[str, Value], states: str, reverse: bool, activations: Activations, **more: Any
) -> tuple[Value, ...] | None:
    """The output of the operator `name`, and the last value of each of its `states`."""
    single = all(x.dtype is DataType.FLOAT32 for key, x in given.items() if key != "lengths")
    if not single or not all(activation in ACTIVATIONS for activation in activations):
        return None
    x, lengths, (length, batch, hidden) = given["x"], given.get("lengths"), y.shape
    bias = concatenate([given["bias_ih"], given["bias_hh"]], 0) if "bias_ih" in given else None
    first = [reshape(given[state], (batch, hidden)) if state in given else None for state in states]
    weights = [given["ih"], given["hh"], bias, *first, given.get("peephole")]
    ih, hh, bias, *others = (z and reshape(z, (1, *z.shape)) for z in weights)
    results = [shaped(x, (length, 1, batch, hidden)), *(shaped(x, (1, batch, hidden)) for _ in states)]
    node = operator(
        name,
        results,
        *(x, ih, hh, bias, lengths and cast(lengths, DataType.INT32), *others),
        hidden_size=hidden,
        direction="reverse" if reverse else "forward",
        activations=[ACTIVATIONS[activation] for activation in activations],
        **more,
    )
    output, *last = (Part(index, result)(node) for index, result in enumerate(results))
    last = [reshape(state, (batch, hidden)) for state in last]
    if lengths:  # For a sample of no steps, runtimes give zeros rather than its first state.
        started = reshape(lengths, (batch, 1)) > 0
        last = [where(started, new, old) if old else new for new, old in zip(last, first, strict=True)]
    return reshape(output, y.shape), *last


@operation_rule("rnn")
def _rnn(y: Value, *sources: Value, optional: tuple[str, ...], **settings: Any) -> tuple[Value, ...] | None:
    return _recurrent("RNN", y, _by_name(sources, optional), "h", **settings)


@operation_rule("gru")
def _gru(
    y: Value, *sources: Value, optional: tuple[str, ...], reset_after: bool, **settings: Any
) -> tuple[Value, ...] | None:
    return _recurrent("GRU", y, _by_name(sources, optional), "h", linear_before_reset=int(reset_after), **settings)


@operation_rule("lstm")
def _lstm(
    y: Value,
    *sources: Value,
    optional: tuple[str, ...],
    reverse: bool,
    peepholes: tuple[bool, ...],
    activations: Activations,
) -> tuple[Value, ...] | None:
    """ONNX has one activation for the three gates, and no peephole into the candidate.

    The file puts the gates in order itself, which runtimes do once, so that each parameter keeps its meaning.
    """
    if not activations[0] == activations[1] == activations[3] or peepholes[2]:
        return None
    given, hidden = _by_name(sources, optional), y.shape[2]
    for name, stacked in given.items():
        if name.endswith(("ih", "hh")):
            given[name] = concatenate([section(stacked, 0, gate * hidden, hidden) for gate in GATES], 0)
    if present := given.get("peephole"):
        zeros = full((1, hidden), 0, present.dtype)
        rows = [section(present, 0, sum(peepholes[:gate]), 1) if peepholes[gate] else zeros for gate in GATES[:3]]
        given["peephole"] = reshape(concatenate(rows, 0), [3 * hidden])
    return _recurrent("LSTM", y, given, "hc", reverse, activations[::2])
