"""The record of one operation in a graph, and of the layer's call that added it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from ferrule.core.dims import Symbolic

if TYPE_CHECKING:
    from ferrule.graph.layer import Layer
    from ferrule.graph.tensor import Tensor


@dataclass(eq=False)
class Call:
    """One use of `layer`, which this graph knows as `name`, from within the call `parent`."""

    layer: Layer
    name: str
    parent: Call | None
    sources: tuple[Tensor, ...]
    results: tuple[Tensor, ...] = ()


@dataclass(eq=False)
class Node:
    """Node `number` of its graph, added by the layer called `name`. Unless `training`, it runs in inference mode.

    The leaves `input`, `parameter`, `state` and `constant` are not in the registry; the last three have a `payload`.
    `call` is the innermost call of a layer that the node belongs to. `stream` tells its random numbers from those of
    other nodes, and stays the same when its `number` changes.
    """

    number: int
    operation: str
    sources: tuple[Tensor, ...]
    settings: Mapping[str, Any]
    name: str
    training: bool = True
    payload: Any = None
    results: tuple[Tensor, ...] = ()
    call: Call | None = None
    stream: int = 0

    @property
    def label(self) -> str:
        """What messages and profiles call this node."""
        return self.name or str(self.settings.get("function", self.operation))

    def named_axes(self) -> set[str]:
        """The axes whose sizes the settings mention."""
        return {symbol.name for size in _sizes_in(tuple(self.settings.values())) for symbol in size.symbols}


def _sizes_in(setting: object) -> Iterator[Symbolic]:
    if isinstance(setting, Symbolic):
        yield setting
    elif isinstance(setting, tuple):
        for item in setting:
            yield from _sizes_in(item)


def nodes_behind(tensors: Iterable[Tensor], known: Mapping[Tensor, object]) -> list[Node]:
    """The nodes that `tensors` need, in the graph's order, stopping short of the `known` tensors."""
    found: set[Node] = set()
    pending = list(tensors)
    while pending:
        tensor = pending.pop()
        if tensor not in known and tensor._node not in found:
            found.add(tensor._node)
            pending += tensor._node.sources
    return sorted(found, key=attrgetter("number"))


def nodes_that_run(
    tensors: Iterable[Tensor], assignments: Mapping[Tensor, Tensor], given: Iterable[Tensor] = ()
) -> set[Node]:
    """The nodes behind `tensors`, and behind the `assignments` to the states that those read, short of `given`."""
    known, nodes, pending = dict.fromkeys(given), set(), list(tensors)
    while found := nodes_behind(pending, known):
        nodes.update(found)
        known |= {result: None for node in found for result in node.results}
        pending = [assignments[x] for node in found for x in node.results if x in assignments]
    return nodes
