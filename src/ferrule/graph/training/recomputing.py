"""Which nodes of a graph the backward pass computes again."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING

from ferrule.core.errors import ArgumentError, DataTypeError, UnknownNameError, listing
from ferrule.graph.graph import Graph
from ferrule.graph.layer import Layer
from ferrule.graph.node import Call, Node
from ferrule.graph.parameters import matches
from ferrule.ir.recomputing import Twins
from ferrule.ir.value import Value, ancestry

if TYPE_CHECKING:
    from ferrule.graph.lowering import Lowering

Blocks = Layer | str | Iterable[Layer | str]


class Recomputation:
    """The blocks of `graph` that are `chosen`: each call of those layers, or of the layers whose names match those
    globs. Of two that are nested, the outer one counts. Without layers, a block is a common start of nodes' names."""

    def __init__(self, graph: Graph, chosen: Blocks | None) -> None:
        several = isinstance(chosen, Iterable) and not isinstance(chosen, str)
        items = () if chosen is None else chosen if several else [chosen]
        self.globs = [glob for item in items for glob in _globs(graph, item)]  # type: ignore[union-attr]
        places = {node: list(_places(node)) for node in graph._nodes if node.sources} if self.globs else {}
        names = dict.fromkeys(name for found in places.values() for name, _ in found)
        for glob in self.globs:
            if not any(matches(name, [glob]) for name in names):
                raise UnknownNameError(f"recompute= has {glob!r}, but no layer matches it. There are {listing(names)}.")
        is_chosen = cache(lambda name: matches(name, self.globs))
        self._blocks: dict[Call | str, list[Node]] = defaultdict(list)
        for node, found in places.items():
            if block := next((block for name, block in found if is_chosen(name)), None):
                self._blocks[block].append(node)

    def twins(self, lowering: Lowering) -> Twins:
        """For the forward pass that `lowering` holds."""
        of_tensors = set(lowering.values.values())

        def values(nodes: Iterable[Node]) -> list[Value]:
            results = [lowering.values[x] for node in nodes for x in node.results if x in lowering.values]
            return results + ancestry((operand for y in results for operand in y.operands), of_tensors)

        return Twins(map(values, self._blocks.values()), lowering.weights)


def _globs(graph: Graph, item: object) -> list[str]:
    if isinstance(item, str):
        return [item]
    if not isinstance(item, Layer):
        raise DataTypeError(f"recompute= takes layers, their names or globs, but got {item!r}.")
    names = list(dict.fromkeys(call.name for call in graph._calls_of(item)))
    if not names:
        raise UnknownNameError(f"recompute= has {item!r}, which has not been called in this graph.")
    if not all(names):
        raise ArgumentError("recompute= has the whole network, which would save nothing. Choose blocks within it.")
    return names


def _places(node: Node) -> Iterator[tuple[str, Call | str]]:
    """The blocks that `node` is in, with their names: its calls from the outermost, then the starts of its name."""
    calls, call = [], node.call
    while call:
        calls.append(call)
        call = call.parent
    yield from ((call.name, call) for call in reversed(calls) if call.name)
    starts = (node.name[: end.start()] for end in re.finditer(r"[./]|$", node.name))
    yield from ((start, start) for start in starts if start)
