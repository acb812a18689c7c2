"""The long short-term memory."""

from collections.abc import Callable, Sequence
from enum import auto
from functools import partial
from typing import Any

from ferrule.core.arguments import Choice, flag, integer, number
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError
from ferrule.graph.descriptors import declared_lengths
from ferrule.graph.functions.joining import concatenate, stack
from ferrule.graph.initializers import by_fan_in
from ferrule.graph.layer import Layer
from ferrule.graph.operations import Context, operation
from ferrule.graph.tensor import Tensor, apply, apply_many, tensors
from ferrule.ir.joining import section
from ferrule.ir.matmul import matmul
from ferrule.ir.value import Value
from ferrule.layers.activation import Activation
from ferrule.layers.cells import Activations, Recurrence
from ferrule.layers.sources import fixed_length

Function = str | Activation | tuple[str, float | None, float | None]


class LSTMResultMode(Choice):
    """What `LSTM` returns."""

    OUTPUT = auto()
    OUTPUT_AND_STATES = auto()


class LSTM(Layer):
    """A stack of `layer_count` LSTMs, taking (batch, length, features) to (batch, length, directions * hidden_size).

    With z = weight_ih @ x + bias_ih + weight_hh @ h + bias_hh cut into four, peephole weights P, the four
    `gate_activations` A and the `output_activation` B, a step is

        i = A0(z0 + P0 * c)    f = A1(z1 + P1 * c)    g = A2(z2 + P2 * c)
        c = f * c + i * g      o = A3(z3 + P3 * c)    h = o * B(c)

    An activation is a name or an `Activation`. `peepholes` is one flag, or one for each gate.

    `state` is (h, c), each (layer_count * directions, batch, hidden_size), and by default zeros. Beyond its entry in
    `lengths`, a sample outputs zeros and keeps its state. Without `batch_first`, the first two axes of input and
    output change places. Without `return_sequences`, the output has length 1, and holds each direction's last h.
    `result_mode="output_and_states"` gives (output, h, c). `dropout` acts between the layers.

    Parameters are named as in `torch.nn.LSTM`; P is `weight_peephole_l0` and so on, with a row for each peephole.
    """

    def __init__(
        self,
        hidden_size: int,
        *,
        layer_count: int = 1,
        bidirectional: bool = False,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0,
        peepholes: bool | Sequence[bool] = False,
        return_sequences: bool = True,
        result_mode: LSTMResultMode | str = "output",
        gate_activations: Sequence[Function] = ("sigmoid", "sigmoid", "tanh", "sigmoid"),
        output_activation: Function = "tanh",
        init: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        peephole = partial(flag, "peepholes")
        self._settings = {
            "hidden_size": integer("hidden_size", hidden_size, least=1),
            "layer_count": integer("layer_count", layer_count, least=1),
            "bidirectional": flag("bidirectional", bidirectional),
            "bias": flag("bias", bias),
            "batch_first": flag("batch_first", batch_first),
            "dropout": number("dropout", dropout, least=0, below=1),
            "peepholes": _four("peepholes", peepholes, peephole)
            if isinstance(peepholes, Sequence)
            else peephole(peepholes),
            "return_sequences": flag("return_sequences", return_sequences),
            "result_mode": LSTMResultMode(result_mode),
            "gate_activations": _four("gate_activations", gate_activations, _described),
            "output_activation": _described(output_activation),
            "init": init,
        }
        if dropout and layer_count == 1:
            raise ArgumentError(
                "dropout acts between layers, so it has no effect with layer_count=1. Add a Dropout layer."
            )

    def forward(self, x: Tensor, state: Sequence[Tensor] | None = None, lengths: Any = None) -> Any:
        settings = self._settings
        form = "(batch, length, features)" if settings["batch_first"] else "(length, batch, features)"
        fixed_length(x, -1, "features", form, least_rank=3)
        if x.ndim != 3:
            raise ShapeError(f"the input must have shape {form}, but has {x.shape}.")
        if lengths is None and (lengths := declared_lengths(x)) is not None and not settings["batch_first"]:
            raise ArgumentError("an input with sequence lengths has the batch first, but batch_first is False.")
        x = x.swapaxes(0, 1) if settings["batch_first"] else x
        directions = 1 + settings["bidirectional"]
        first = self._first_states(x, state, settings["layer_count"] * directions)
        limits = {} if lengths is None else {"lengths": tensors(x, lengths)[1]}
        last: list[tuple[Tensor, ...]] = []
        for layer in range(settings["layer_count"]):
            if layer and settings["dropout"]:
                x = apply("dropout", x, rate=settings["dropout"], seed=None)
            for reverse in (False, True)[:directions]:
                given = {name: states[len(last)] for name, states in first.items()}
                last.append(self._run(x, f"_l{layer}{'_reverse' * reverse}", reverse, given | limits))
            x = concatenate([output for output, _, _ in last[-directions:]], -1)
        if not settings["return_sequences"]:
            x = concatenate([h for _, h, _ in last[-directions:]], -1)[None]
        output = x.swapaxes(0, 1) if settings["batch_first"] else x
        if settings["result_mode"] is LSTMResultMode.OUTPUT:
            return output
        return output, stack([h for _, h, _ in last]), stack([c for _, _, c in last])

    def _first_states(self, x: Tensor, state: Sequence[Tensor] | None, count: int) -> dict[str, Tensor]:
        if state is None:
            return {}
        if not isinstance(state, tuple | list) or len(state) != 2:
            raise DataTypeError(f"state must be a pair (h, c), but is {state!r}.")
        states = dict(zip("hc", tensors(x, *state)[1:], strict=True))
        shape = (count, x.shape[1], self._settings["hidden_size"])
        for name, given in states.items():
            if given.ndim != 3 or given.shape[::2] != shape[::2]:
                raise ShapeError(
                    f"{name} must be (layer_count * directions, batch, hidden_size) = {shape}, but is {given.shape}."
                )
        return states

    def _run(self, x: Tensor, suffix: str, reverse: bool, optional: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """One direction of one layer: its output, and its last h and c."""
        settings, hidden = self._settings, self._settings["hidden_size"]
        default = by_fan_in(hidden)
        init = default if settings["init"] is None else settings["init"]
        weights = [
            self.parameter(f"weight_{kind}{suffix}", (4 * hidden, n), init)
            for kind, n in (("ih", x.shape[2]), ("hh", hidden))
        ]
        for kind in ("ih", "hh") if settings["bias"] else ():
            optional[f"bias_{kind}"] = self.parameter(f"bias_{kind}{suffix}", (4 * hidden,), default)
        peepholes = settings["peepholes"] if isinstance(settings["peepholes"], tuple) else (settings["peepholes"],) * 4
        functions = (*settings["gate_activations"], settings["output_activation"])
        if any(peepholes):
            optional["peephole"] = self.parameter(f"weight_peephole{suffix}", (sum(peepholes), hidden), default)
        return apply_many(
            "lstm",
            x,
            *weights,
            *optional.values(),
            optional=tuple(optional),
            reverse=reverse,
            peepholes=peepholes,
            activations=tuple(tuple(_activation(function).descriptor.values()) for function in functions),
        )


def _four(name: str, items: Any, check: Callable[[Any], Any]) -> tuple[Any, ...]:
    if not isinstance(items, tuple | list) or len(items) != 4:
        raise ArgumentError(f"{name} needs an entry for each of the four gates, but is {items!r}.")
    return tuple(map(check, items))


def _activation(given: Any) -> Activation:
    if isinstance(given, tuple | list):
        return Activation(*given)
    return given if isinstance(given, Activation) else Activation(given)


def _described(given: Any) -> Any:
    """An activation's type; or its type, a and b, unless those are the defaults."""
    settings = _activation(given).descriptor
    return settings["type"] if settings == Activation(settings["type"]).descriptor else tuple(settings.values())


@operation("lstm")
def _lstm(
    context: Context,
    *sources: Value,
    optional: tuple[str, ...],
    reverse: bool,
    peepholes: tuple[bool, ...],
    activations: Activations,
) -> tuple[Value, ...]:
    """One direction of one layer."""
    layer = Recurrence(context, sources, optional, activations)
    if any(peepholes) and layer.given["peephole"].shape[0] != sum(peepholes):
        raise ShapeError(
            f"{sum(peepholes)} gates have peepholes, but their weights are {layer.given['peephole'].type}."
        )

    def cell(states: list[Value], driven: Value) -> tuple[list[Value], list[Value]]:
        h, c = states
        gates = matmul(h, layer.recurrent) + driven

        def gate(number: int, seen: Value) -> Value:
            z = layer.gates(gates, number)
            if peepholes[number]:
                z += section(layer.given["peephole"], 0, sum(peepholes[:number]), 1) * seen
            return layer.activate(number, z)

        kept = [gate(number, c) for number in range(3)]
        new_c = kept[1] * c + kept[0] * kept[2]
        kept += [gate(3, new_c), layer.activate(4, new_c)]
        # The gradient of an activation needs its argument or its result. Whichever it does not read costs nothing.
        return [kept[3] * kept[4], new_c], [gates, *kept]

    return layer.run(cell, "hc", ("bias_ih", "bias_hh"), reverse=reverse)
