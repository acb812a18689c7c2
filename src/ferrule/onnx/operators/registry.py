"""What an operator is: a function from tensors to tensors, whose keywords are the node's attributes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ferrule.core.cached import cached_property
from ferrule.core.dims import Dim, Symbolic
from ferrule.core.dtypes import DataType, HostArray
from ferrule.core.errors import ArgumentError, FileFormatError, UnsupportedError, listing
from ferrule.graph.graph import Graph
from ferrule.graph.node import nodes_behind
from ferrule.graph.tensor import Tensor

if TYPE_CHECKING:
    from ferrule.onnx.importing import Importer, Scope

Ints = tuple[int, ...]
Steps = Generator["Steps", Any, Sequence[Any]]
"""Work that yields each body it needs imported, is sent that body's outputs, and returns its own."""
Function = TypeVar("Function", bound=Callable[..., Any])
T = TypeVar("T")

STANDARD_BODY: Sequence[Any] = ()
"""What an operator returns for a node that it leaves to the body which the standard gives."""


class NotKnownError(UnsupportedError):
    """A value that decides a shape or a branch is not known at import. It depends on `inputs` and named `axes`."""

    inputs: Sequence[str] = ()


@dataclass(frozen=True)
class Call:
    """The node that is being imported. `wanted` says for each of its outputs whether anything reads it."""

    importer: Importer
    name: str
    opset: int
    wanted: tuple[bool, ...]
    scope: Scope

    @property
    def graph(self) -> Graph:
        return self.importer.graph

    def wants(self, output: int) -> bool:
        return output < len(self.wanted) and self.wanted[output]

    def constant(self, value: Any, dtype: DataType | str) -> Tensor:
        return self.importer.folder.constant(np.array(value).astype(DataType(dtype).numpy))

    def sizes(self, x: Tensor, what: str) -> list[Dim]:
        """The integers in `x`, which must be known at import but may depend on named axes."""
        if x.dtype.is_float:
            raise FileFormatError(f"{what} must be integers, but are {x.dtype}.")
        return self._known(x, what, symbolic=True).ravel().tolist()

    def numbers(self, x: Tensor, what: str) -> list[Any]:
        """The elements of `x`, which must be known at import."""
        return self.array(x, what).ravel().tolist()

    def number(self, x: Tensor, what: str) -> Any:
        return only(self.numbers(x, what), what)

    def array(self, x: Tensor, what: str) -> HostArray:
        return self._known(x, what, symbolic=False)

    def axes(self, x: Tensor | Ints | None) -> Ints | None:
        """Axes, which later opsets give as an input and earlier ones as an attribute."""
        return tuple(self.numbers(x, "the axes")) if isinstance(x, Tensor) else x

    def _known(self, x: Tensor, what: str, *, symbolic: bool) -> HostArray:
        folder = self.importer.folder
        array = np.empty(0, x.dtype.numpy) if x.size == 0 else folder.value(x)
        if array is not None and (symbolic or array.dtype != object):
            folder.fix(x)
            return array
        behind = nodes_behind([x], {})
        inputs = [node.name for node in behind if node.operation == "input"]
        axes = sorted({axis for node in behind for axis in node.named_axes()})
        if inputs:
            cause = f"the values of the input {listing(inputs)}. Pass those as constants="
        elif axes:
            cause = f"the length of the axis {listing(axes)}. Fix that with shapes="
        else:
            cause = "the run"
        error = NotKnownError(f"{what} must be known at import, but that depends on {cause}.")
        error.inputs = inputs
        raise error


@dataclass(frozen=True)
class Operator:
    """The meaning of an operator from opset `since` on. If `repeatable`, equal nodes have equal results."""

    function: Callable[..., Any]
    since: int
    repeatable: bool

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())[1:]

    @cached_property
    def _attributes(self) -> set[str] | None:
        if any(p.kind is p.VAR_KEYWORD for p in self._parameters):
            return None
        return {p.name for p in self._parameters if p.kind is not p.VAR_POSITIONAL}

    @cached_property
    def _required(self) -> list[str]:
        return [p.name for p in self._parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty]

    def __call__(
        self, call: Call, sources: Sequence[Tensor | None], attributes: Mapping[str, Any]
    ) -> Sequence[Any] | Steps:
        if self._attributes is not None and (unknown := attributes.keys() - self._attributes):
            raise UnsupportedError(f"the attribute {listing(sorted(unknown))} is not supported.")
        for position, name in enumerate(self._required):
            if name not in attributes and (position >= len(sources) or sources[position] is None):
                raise FileFormatError(f"its input number {position}, {name}, is missing.")
        results = self.function(call, *sources, **attributes)
        return [results] if isinstance(results, Tensor) else results


OPERATORS: dict[tuple[str, str], list[Operator]] = {}
"""By domain and name, each operator's meanings, the newest first."""


def operator(*names: str, since: int = 1, domain: str = "", repeatable: bool = True) -> Callable[[Function], Function]:
    """Register `function(call, *inputs, **attributes)`. An input that is left out is None.

    Where a later opset only turns an attribute into an input, one parameter takes either.
    """

    def register(function: Function) -> Function:
        for name in names:
            meanings = OPERATORS.setdefault((domain, name), [])
            meanings.append(Operator(function, since, repeatable))
            meanings.sort(key=lambda meaning: -meaning.since)
        return function

    return register


def one_of(name: str, value: Any, choices: Mapping[Any, T]) -> T:
    """What `choices` has for the `value` of the attribute `name`."""
    if value not in choices:
        raise UnsupportedError(f"{name} is {value!r}, but only {listing(choices, len(choices))} are supported.")
    return choices[value]


def only(values: Sequence[T], what: str) -> T:
    if len(values) != 1:
        raise ArgumentError(f"{what} must be one number, but is {len(values)}.")
    return values[0]


def fixed(length: Dim, what: str) -> int:
    """`length`, for an operator that cannot work on a named axis."""
    if isinstance(length, Symbolic):
        raise NotKnownError(f"{what} must be known at import, but is {length}. Fix that axis with shapes=.")
    return length


def as_type(x: Tensor, dtype: DataType | str) -> Tensor:
    return x if x.dtype == dtype else x.astype(dtype)


def given(*sources: Tensor | None) -> list[Tensor]:
    """Those of `sources` that were not left out."""
    return [x for x in sources if x is not None]
