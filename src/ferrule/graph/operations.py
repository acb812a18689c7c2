"""The registry of what a graph's nodes can do.

An operation is a function from IR values to IR values. Its settings are keyword arguments that JSON can
hold, or sizes; together with its name they are all that a saved graph records, so neither may change.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from ferrule.ir.value import Value


class Context(Protocol):
    """What an operation may ask of the function that it is lowered into."""

    @property
    def training(self) -> bool:
        """Whether the node runs in training mode."""

    def random_key(self, seed: int | None = None) -> Value:
        """A key that is fresh for this node and run. It derives from `seed`, or else from the graph's."""

    def is_frozen(self, parameter: Value) -> bool: ...

    def update(self, parameter: Value, change: Callable[[Value], Value]) -> None:
        """Apply `change` to a parameter at the end of the run, after any changes asked for earlier."""


Lower = TypeVar("Lower", bound=Callable[..., Value | tuple[Value, ...]])
OPERATIONS: dict[str, Callable[..., Any]] = {}


def operation(name: str) -> Callable[[Lower], Lower]:
    """Register `lower(context, *sources, **settings)` under `name`."""

    def register(lower: Lower) -> Lower:
        OPERATIONS[name] = lower
        return lower

    return register
