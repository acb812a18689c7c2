"""One direction of a recurrent layer, as a scan: what all kinds share, the plain RNN and the GRU."""

from collections.abc import Callable, Sequence

from ferrule.core.dtypes import DataType
from ferrule.core.errors import DataTypeError
from ferrule.graph.operations import Context, operation
from ferrule.ir.checks import CheckRange
from ferrule.ir.elementwise import cast, where
from ferrule.ir.joining import section
from ferrule.ir.leaves import Iota
from ferrule.ir.matmul import matmul, swap
from ferrule.ir.scan import scan
from ferrule.ir.value import Requirement, Value
from ferrule.ir.views import assume_shape, full, require, reshape
from ferrule.layers.activation import activation
from ferrule.layers.sources import floats

Activations = tuple[tuple[str, float | None, float | None], ...]
Cell = Callable[[list[Value], Value], tuple[list[Value], Sequence[Value]]]
"""From the states and the input's share of the gates: the new states, h first, and values to keep for the gradient."""


class Recurrence:
    """The sources of a recurrent operation: x of shape (length, batch, features), the weights for it and for h, and
    the others that `optional` names."""

    def __init__(
        self, context: Context, sources: Sequence[Value], optional: Sequence[str], activations: Activations
    ) -> None:
        given = dict(zip(("x", "ih", "hh", *optional), sources, strict=True))
        self._lengths = given.pop("lengths", None)
        self._dtype, widened = floats(*given.values())
        self.given = dict(zip(given, widened, strict=True))
        self.hidden = self.given["hh"].shape[1]
        self.recurrent = swap(self.given["hh"])
        self._context, self._activations = context, activations

    def activate(self, number: int, z: Value) -> Value:
        kind, a, b = self._activations[number]
        return activation(self._context, z, type=kind, a=a, b=b)

    def gates(self, z: Value, first: int, count: int = 1) -> Value:
        """Some of the gates that lie side by side along the last axis of `z`."""
        message = f"the weights give {z.shape[-1]} values, which are too few for gates of size {self.hidden}."
        z = require(z, [Requirement(z.shape[-1] - (first + count) * self.hidden, message)])
        return section(z, z.ndim - 1, first * self.hidden, count * self.hidden)

    def run(self, cell: Cell, states: str, biases: Sequence[str], *, reverse: bool) -> tuple[Value, ...]:
        """The output, and the last value of each of `states`. `biases` are added to the input's share."""
        given, x = self.given, self.given["x"]
        shape = (x.shape[1], self.hidden)
        message = f"the state must have the input's batch, of {shape[0]}."
        first = [assume_shape(given[n], shape, message) if n in given else full(shape, 0, x.dtype) for n in states]
        active = [] if self._lengths is None else [_active(self._lengths, x)]
        x = where(active[0], x, 0) if active else x  # Padding may hold anything.
        # The input's share of the gates does not depend on the state, so it is one large product before the loop.
        driven = matmul(x, swap(given["ih"]))
        if terms := [given[name] for name in biases if name in given]:
            driven = driven + sum(terms[1:], terms[0])

        def step(old: list[Value], elements: list[Value]) -> tuple[list[Value], list[Value]]:
            new, kept = cell(old, elements[0])
            output = new[0]
            for live in elements[1:]:
                output, new = where(live, output, 0), [where(live, *pair) for pair in zip(new, old, strict=True)]
            return new, [output, *kept]

        last, (outputs, *_) = scan(step, first, [driven, *active], reverse=reverse)
        return tuple(cast(result, self._dtype) for result in (outputs, *last))


def _active(lengths: Value, x: Value) -> Value:
    """(length, batch, 1): whether each step lies within its sample."""
    steps, batch, _ = x.shape
    if not lengths.dtype.is_integer:
        raise DataTypeError(f"lengths must be integers, but are {lengths.type}.")
    lengths = assume_shape(
        lengths, (batch,), f"lengths must have one entry for each of {batch} samples, but have shape {lengths.shape}."
    )
    lengths = cast(CheckRange("length", 0, steps + 1)(lengths), DataType.INT64)
    return reshape(Iota(steps, DataType.INT64)(), (steps, 1, 1)) < reshape(lengths, (batch, 1))


@operation("rnn")
def _rnn(
    context: Context, *sources: Value, optional: tuple[str, ...], reverse: bool, activations: Activations
) -> tuple[Value, ...]:
    layer = Recurrence(context, sources, optional, activations)

    def cell(states: list[Value], driven: Value) -> tuple[list[Value], list[Value]]:
        z = matmul(states[0], layer.recurrent) + driven
        return [layer.activate(0, z)], [z]

    return layer.run(cell, "h", ("bias_ih", "bias_hh"), reverse=reverse)


@operation("gru")
def _gru(
    context: Context,
    *sources: Value,
    optional: tuple[str, ...],
    reverse: bool,
    activations: Activations,
    reset_after: bool,
) -> tuple[Value, ...]:
    """The gates are update, reset and candidate. With `reset_after`, the reset gate scales the product of h rather
    than h itself, as in PyTorch."""
    layer = Recurrence(context, sources, optional, activations)

    def product(h: Value, first: int, count: int) -> Value:
        z = matmul(h, layer.gates(layer.recurrent, first, count))
        return z + layer.gates(layer.given["bias_hh"], first, count) if "bias_hh" in layer.given else z

    def cell(states: list[Value], driven: Value) -> tuple[list[Value], list[Value]]:
        (h,) = states
        z = product(h, 0, 3 if reset_after else 2)
        update, reset = (layer.activate(0, layer.gates(z, n) + layer.gates(driven, n)) for n in range(2))
        recalled = reset * layer.gates(z, 2) if reset_after else product(reset * h, 2, 1)
        candidate = layer.activate(1, recalled + layer.gates(driven, 2))
        return [candidate + update * (h - candidate)], [z, recalled, update, reset, candidate]

    return layer.run(cell, "h", ("bias_ih",), reverse=reverse)
