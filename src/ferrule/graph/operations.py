"""The registry of what a graph's nodes can do.

An operation is a function from IR values to IR values. Its settings are keyword arguments that JSON can
hold, or sizes; together with its name they are all that a saved graph records, so neither may change.
"""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, Protocol, TypeVar

from ferrule.core.errors import CompilerError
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
HOMES: dict[str, str] = {}
"""The module that registers an operation, if that is not imported at the start."""

Revive = Callable[[Mapping[str, Any], Mapping[str, type]], Mapping[str, Any]]
"""Makes a node's settings from those in a file, and from the user's classes that were passed to `load`, by name."""
REVIVERS: dict[str, Revive] = {}


def is_operation(name: str) -> bool:
    """Whether there is such an operation. If so, it is in `OPERATIONS` afterwards."""
    if name in HOMES:
        import_module(HOMES[name])
    return name in OPERATIONS


def operation(name: str, *, revive: Revive | None = None) -> Callable[[Lower], Lower]:
    """Register `lower(context, *sources, **settings)` under `name`."""
    if name in OPERATIONS:
        raise CompilerError(f"there is an operation {name!r} already, which files know by that name")
    if revive:
        REVIVERS[name] = revive

    def register(lower: Lower) -> Lower:
        OPERATIONS[name] = lower
        return lower

    return register
