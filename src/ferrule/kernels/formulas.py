"""Letting a user's function of tensors extend IR that is already being built, as a kernel's gradient does."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Never

from ferrule.core import dims
from ferrule.core.errors import ArgumentError
from ferrule.graph.graph import Graph
from ferrule.graph.lowering import lower_node
from ferrule.graph.node import nodes_behind
from ferrule.graph.tensor import Tensor
from ferrule.ir.leaves import constant
from ferrule.ir.value import Value


class Formulas:
    """A graph whose inputs stand for IR values. What is computed in it must depend on those and on constants alone."""

    training = False

    def __init__(self) -> None:
        self._graph = Graph(seed=0)
        self._values: dict[Tensor, Value] = {}

    def tensor(self, value: Value) -> Tensor:
        axes = sorted({symbol for length in value.shape for symbol in dims.symbols_of(length)})
        self._graph.input(str(len(self._values)), [axis.dim for axis in axes])  # Only an input makes an axis known.
        stand_in = self._graph._leaf(Tensor, "input", "", value.type)
        self._values[stand_in] = value
        return stand_in

    def called(self, name: str) -> AbstractContextManager[None]:
        """Credit what the block computes to `name`."""
        return self._graph._within(name, training=False)

    def value(self, tensor: object) -> Value:
        tensor = self._graph._member(tensor)
        for node in nodes_behind([tensor], self._values):
            if node.operation in ("input", "parameter", "state"):
                self._refuse(f"the {node.operation} {node.name!r}")
            sources = [self._values[source] for source in node.sources]
            results = [constant(node.payload)] if node.operation == "constant" else lower_node(node, self, sources)
            self._values.update(zip(node.results, results, strict=True))
        return self._values[tensor]

    # The context of the operations

    def random_key(self, seed: int | None = None) -> Value:
        self._refuse("random numbers")

    def is_frozen(self, parameter: Value) -> bool:
        return True

    def update(self, parameter: Value, change: Callable[[Value], Value]) -> None:
        self._refuse("running statistics")

    def _refuse(self, what: str) -> Never:
        raise ArgumentError(f"a gradient can use only its arguments and constants, but not {what}. Pass a source.")
