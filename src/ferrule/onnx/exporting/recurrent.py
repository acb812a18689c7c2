"""The LSTM."""

from ferrule.core.dtypes import DataType
from ferrule.ir.elementwise import cast, where
from ferrule.ir.joining import concatenate, section
from ferrule.ir.parts import Part
from ferrule.ir.value import Value
from ferrule.ir.views import full, reshape
from ferrule.onnx.exporting.layers import operation_rule
from ferrule.onnx.exporting.operators import operator, shaped

GATES = (0, 3, 1, 2)  # ONNX's order is input, output, forget, cell.
ACTIVATIONS = {("sigmoid", None, None): "Sigmoid", ("tanh", 1, 1): "Tanh", ("relu", 0, None): "Relu"}


def _reordered(stacked: Value) -> Value:
    """The four gates' rows in ONNX's order. Runtimes do this once, and the parameter keeps its name and meaning."""
    hidden = stacked.shape[0] // 4
    return concatenate([section(stacked, 0, gate * hidden, hidden) for gate in GATES], 0)


def _for_one_direction(x: Value | None) -> Value | None:
    return x and reshape(x, (1, *x.shape))


@operation_rule("lstm")
def _lstm(
    y: Value,
    x: Value,
    input_weight: Value,
    hidden_weight: Value,
    *others: Value,
    optional: tuple[str, ...],
    reverse: bool,
    peepholes: tuple[bool, ...],
    activations: tuple[tuple[str, float | None, float | None], ...],
) -> tuple[Value, ...] | None:
    """ONNX has one activation for the three gates, and no peephole into the candidate."""
    given = dict(zip(optional, others, strict=True))
    lengths = given.pop("lengths", None)
    names = [ACTIVATIONS.get(activation) for activation in activations]  # type: ignore[arg-type]
    single = all(z.dtype is DataType.FLOAT32 for z in (x, input_weight, hidden_weight, *given.values()))
    if not single or None in names or not names[0] == names[1] == names[3] or peepholes[2]:
        return None
    length, batch, hidden = y.shape
    bias = concatenate([_reordered(given["bias_ih"]), _reordered(given["bias_hh"])], 0) if "bias_ih" in given else None
    peephole = None
    if any(peepholes):
        rows = [
            section(given["peephole"], 0, sum(peepholes[:gate]), 1)
            if peepholes[gate]
            else full((1, hidden), 0, x.dtype)
            for gate in GATES[:3]
        ]
        peephole = concatenate(rows, 1)
    first = [reshape(given[name], (batch, hidden)) if name in given else None for name in "hc"]
    results = [shaped(x, (length, 1, batch, hidden)), *[shaped(x, (1, batch, hidden))] * 2]
    node = operator(
        "LSTM",
        results,
        x,
        *map(_for_one_direction, (_reordered(input_weight), _reordered(hidden_weight), bias)),
        lengths and cast(lengths, DataType.INT32),
        *map(_for_one_direction, first),
        peephole,
        hidden_size=hidden,
        direction="reverse" if reverse else "forward",
        activations=[names[0], names[2], names[4]],
    )
    output, *last = (Part(index, result)(node) for index, result in enumerate(results))
    last = [reshape(state, (batch, hidden)) for state in last]
    if lengths:  # For a sample of no steps, runtimes give zeros rather than its first state.
        started = reshape(lengths, (batch, 1)) > 0
        last = [where(started, new, old) if old else new for new, old in zip(last, first, strict=True)]
    return reshape(output, y.shape), *last
