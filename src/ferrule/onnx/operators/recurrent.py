"""Recurrent layers, each direction of which is one scan."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.core.errors import ShapeError, UnsupportedError
from ferrule.graph.functions.joining import concatenate, split, stack
from ferrule.graph.tensor import Tensor, apply_many
from ferrule.layers.activation import Activation
from ferrule.onnx.operators.registry import Call, one_of, operator

Function = tuple[str, float | None, float | None]
FUNCTIONS: Mapping[str, tuple[str, tuple[float, ...]]] = {
    # Our name for each activation, and the defaults of the alpha and the beta that it takes.
    "relu": ("relu", ()),
    "tanh": ("tanh", ()),
    "sigmoid": ("sigmoid", ()),
    "softsign": ("soft_sign", ()),
    "softplus": ("soft_plus", ()),
    "leakyrelu": ("relu", (0.01,)),
    "elu": ("elu", (1.0,)),
    "affine": ("linear", (1.0, 0.0)),
    "scaledtanh": ("tanh", (1.0, 1.0)),
    "hardsigmoid": ("hard_sigmoid", (0.2, 0.5)),
}


@dataclass(frozen=True)
class Recurrence:
    """The attributes that all three layers have."""

    hidden_size: int | None = None
    direction: str = "forward"
    layout: int = 0
    activations: tuple[str, ...] = ()
    activation_alpha: tuple[float, ...] = ()
    activation_beta: tuple[float, ...] = ()
    clip: float | None = None

    def run(
        self,
        scan: Callable[[Tensor, dict[str, Tensor], list[Function], bool], Sequence[Tensor]],
        gates: int,
        defaults: tuple[str, ...],
        x: Tensor,
        weights: Mapping[str, Tensor | None],
        states: Mapping[str, Tensor | None],
        lengths: Tensor | None,
    ) -> list[Tensor]:
        """All outputs and the last states, given what `scan(x, operands, activations, reverse)` does one way."""
        if self.clip is not None:
            raise UnsupportedError("the attribute 'clip' is not supported.")
        ways = one_of(
            "direction", self.direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
        )
        given = {name: w for name, w in weights.items() if w is not None}
        given |= {name: s.swapaxes(0, 1) if self.layout else s for name, s in states.items() if s is not None}
        hidden = self.hidden_size or given["hh"].shape[-1]
        if x.ndim != 3 or given["hh"].shape != (len(ways), gates * hidden, hidden):
            raise ShapeError(f"input {x.shape} and weights {given['hh'].shape} do not fit a hidden size of {hidden}.")
        x, functions, results = x.swapaxes(0, 1) if self.layout else x, self._functions(defaults * len(ways)), []
        for number, reverse in enumerate(ways):
            operands = {name: operand[number] for name, operand in given.items()}
            operands |= {} if lengths is None else {"lengths": lengths}
            if "bias" in operands:
                operands["bias_ih"], operands["bias_hh"] = split(operands.pop("bias"), 2)
            results.append(scan(x, operands, [next(functions) for _ in defaults], reverse))
        outputs, *last = zip(*results, strict=True)
        y = stack(outputs, 1)
        return [y.transpose(2, 0, 1, 3) if self.layout else y, *(stack(state, self.layout) for state in last)]

    def _functions(self, defaults: tuple[str, ...]) -> Iterator[Function]:
        """Each activation takes the next alpha and beta, if it has a use for them."""
        supplies = iter(self.activation_alpha), iter(self.activation_beta)
        for name in self.activations or defaults:
            kind, settings = one_of("an activation", name.lower(), FUNCTIONS)
            chosen = (next(supply, default) for supply, default in zip(supplies, settings, strict=False))
            yield tuple(Activation(kind, *chosen).descriptor.values())


def _scan(operation: str, x: Tensor, operands: dict[str, Tensor], **settings: Any) -> Sequence[Tensor]:
    weights = operands.pop("ih"), operands.pop("hh")
    return apply_many(operation, x, *weights, *operands.values(), optional=tuple(operands), **settings)


def _in_our_order(operands: Mapping[str, Tensor], order: Sequence[int]) -> dict[str, Tensor]:
    """`operands`, with the gates of the weights and biases in `order`."""

    def reordered(weight: Tensor) -> Tensor:
        gates = split(weight, len(order))
        return concatenate([gates[number] for number in order])

    return {name: reordered(x) if name.endswith(("ih", "hh")) else x for name, x in operands.items()}


@operator("RNN")
def _rnn(
    call: Call,
    x: Tensor,
    ih: Tensor,
    hh: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    def scan(x: Tensor, operands: dict[str, Tensor], functions: list[Function], reverse: bool) -> Sequence[Tensor]:
        return _scan("rnn", x, operands, reverse=reverse, activations=tuple(functions))

    return Recurrence(**attributes).run(scan, 1, ("Tanh",), x, {"ih": ih, "hh": hh, "bias": bias}, {"h": h}, lengths)


@operator("GRU")
def _gru(
    call: Call,
    x: Tensor,
    ih: Tensor,
    hh: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    def scan(x: Tensor, operands: dict[str, Tensor], functions: list[Function], reverse: bool) -> Sequence[Tensor]:
        return _scan(
            "gru", x, operands, reverse=reverse, activations=tuple(functions), reset_after=bool(linear_before_reset)
        )

    return Recurrence(**attributes).run(
        scan, 3, ("Sigmoid", "Tanh"), x, {"ih": ih, "hh": hh, "bias": bias}, {"h": h}, lengths
    )


@operator("LSTM")
def _lstm(
    call: Call,
    x: Tensor,
    ih: Tensor,
    hh: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peephole: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    """The file has the gates in the order input, output, forget, cell."""
    one_of("input_forget", input_forget, {0: None})
    peeps = peephole is not None

    def scan(x: Tensor, operands: dict[str, Tensor], functions: list[Function], reverse: bool) -> Sequence[Tensor]:
        operands, (gate, cell, output) = _in_our_order(operands, (0, 2, 3, 1)), functions
        if peeps:
            into, out, forget = split(operands["peephole"], 3)
            operands["peephole"] = stack([into, forget, out])
        activations = (gate, gate, cell, gate, output)
        return _scan(
            "lstm", x, operands, reverse=reverse, activations=activations, peepholes=(peeps, peeps, False, peeps)
        )

    weights = {"ih": ih, "hh": hh, "bias": bias, "peephole": peephole}
    return Recurrence(**attributes).run(scan, 4, ("Sigmoid", "Tanh", "Tanh"), x, weights, {"h": h, "c": c}, lengths)
