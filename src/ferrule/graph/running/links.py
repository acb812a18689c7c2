"""Handing one executable's results to another's inputs, and their gradients back. No program knows of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ferrule.core.errors import ArgumentError, CallOrderError, DataTypeError, ShapeError, blaming, listing
from ferrule.graph.node import nodes_behind
from ferrule.graph.tensor import Tensor
from ferrule.runtime.array import Array
from ferrule.runtime.guards import Guard

if TYPE_CHECKING:
    from ferrule.graph.running.runner import Runner


class Links:
    """One executable's end of its links. With `keeps`, it holds its results even while nothing reads them."""

    def __init__(self, guard: Guard, *, keeps: bool) -> None:
        self.guard, self.keeps = guard, keeps
        self.sources: dict[str, Links] = {}
        """By the name of an input."""
        self.readers: list[tuple[str, Links]] = []
        """With the name of the output that each reads."""
        self._results: Mapping[str, Array] = {}
        self._taken: dict[str, Any] = {}
        self._returned: dict[tuple[str, Links], Array] = {}

    @property
    def guards(self) -> set[Guard]:
        """Those of the graphs at the other ends."""
        return {other.guard for _, other in (*self.sources.items(), *self.readers)}

    def read(self, name: str, source: Links) -> None:
        if earlier := self.sources.get(name):
            earlier.readers.remove((name, self))
        self.sources[name], source.keeps = source, True
        source.readers.append((name, self))

    def offered(self, given: Mapping[str, Any], needed: Sequence[str]) -> dict[str, Array]:
        """The inputs that are `needed`, are not `given`, and come from another graph."""
        wanted = {name: source for name, source in self.sources.items() if name in needed and name not in given}
        if early := [name for name, source in wanted.items() if name not in source._results]:
            raise CallOrderError(f"input {listing(early)} comes from a linked graph, which has not run yet.")
        return {name: source._results[name] for name, source in wanted.items()}

    def note_run(self, inputs: Mapping[str, Any], results: Mapping[str, Array]) -> None:
        if self.sources:
            self._taken = {name: inputs[name] for name in self.sources if name in inputs}
        if self.keeps:
            self._results, self._returned = dict(results), {}

    def send_back(self, name: str, gradient: Array) -> None:
        """Hand the gradient of an input to the run that gave it, if that is still its graph's latest."""
        source = self.sources[name]
        if name in self._taken and self._taken[name] is source._results.get(name):
            source._returned[name, self] = gradient

    def returned(self, wanted: Sequence[str], given: Mapping[str, Any]) -> list[tuple[str, Array]]:
        """The gradients that have come back for the outputs in `wanted`. One that is `given` need not have."""
        links = [link for link in self.readers if link[0] in wanted]
        if missing := [name for name, reader in links if (name, reader) not in self._returned and name not in given]:
            raise CallOrderError(
                f"the gradient of {listing(missing)} has not come back from the linked graph that reads it. "
                "Gradient passes go from the last graph to the first."
            )
        return [(link[0], self._returned[link]) for link in links if link in self._returned]


def joints(runners: Sequence[Runner]) -> list[tuple[Runner, str, Runner]]:
    """Each input that a graph needs and that an earlier one has an output for, between the nearest such and it."""
    found = []
    for position, reader in enumerate(runners[1:], start=1):
        with blaming(f"linked graph {position}"):
            if type(reader) is not type(runners[0]):
                raise DataTypeError(f"it must be of the kind {type(runners[0]).__name__}, but is {reader!r}.")
            if reader in runners[:position]:
                raise ArgumentError("it is in the list already.")
            offers = {name: (x, tensor) for x in runners[:position] for name, tensor in x._linkable().items()}
            passed_on = {
                name for x in runners[position + 1 :] if isinstance(x, type(reader)) for name in x.graph.inputs
            }
            results = (x for name, x in reader._linkable().items() if name in reader._outputs or name in passed_on)
            nodes = nodes_behind(results, {})
            needed = {node.name: node.results[0] for node in nodes if node.operation == "input"}
            names = [name for name in needed if name in offers and name not in reader._feeds.fixed]
            if not names:
                raise ArgumentError(f"none of its inputs {listing(needed)} is among the outputs {listing(offers)}.")
            for name in names:
                _check_fit(name, offers[name][1], needed[name])
                found.append((offers[name][0], name, reader))
    return found


def _check_fit(name: str, output: Tensor, input: Tensor) -> None:
    message = f"its input {name!r} is {input._type}, but the output of that name is {output._type}."
    if output.dtype is not input.dtype:
        raise DataTypeError(message)
    lengths = zip(output.shape, input.shape, strict=False)
    if output.ndim != input.ndim or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in lengths):
        raise ShapeError(message)
