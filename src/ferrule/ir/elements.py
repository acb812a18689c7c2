"""Formulas for one element of a tensor, and the primitives that can give one.

Fusion is substitution: a primitive writes its element in terms of its operands' elements, and whoever
asks decides whether those are formulas again or reads from memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from ferrule.core.dims import Dim, Shape, Symbol
from ferrule.core.dtypes import DataType, Number
from ferrule.ir.value import Primitive, Value
from ferrule.lang import kernel as lang
from ferrule.lang.indexing import Guards

LOOKED_UP = "$g"
"""Starts the name of each symbol that a `Lookup` binds."""


@dataclass(frozen=True, eq=False)
class Element:
    """A formula over the symbols of a loop nest."""

    dtype: DataType

    @property
    def parts(self) -> tuple[Element, ...]:
        """The formulas that this one is made of."""
        return ()


@dataclass(frozen=True, eq=False)
class Scalar(Element):
    number: Number


@dataclass(frozen=True, eq=False)
class Position(Element):
    """An index or a size, as a number."""

    dim: Dim


@dataclass(frozen=True, eq=False)
class Read(Element):
    """The element at `offset` in the memory of `tensor`. Where `guards` fail, memory is not touched."""

    tensor: Value
    offset: Dim
    guards: Guards


@dataclass(frozen=True, eq=False)
class Apply(Element):
    """A function in the kernel language, which takes about `cost` instructions."""

    function: Callable[..., lang.Value]
    operands: tuple[Element, ...]
    cost: int

    @property
    def parts(self) -> tuple[Element, ...]:
        return self.operands


@dataclass(frozen=True, eq=False)
class Choose(Element):
    """`inside` where `guards` hold, else `outside`."""

    guards: Guards
    inside: Element
    outside: Element

    @property
    def parts(self) -> tuple[Element, ...]:
        return self.inside, self.outside


@dataclass(frozen=True, eq=False)
class Lookup(Element):
    """`body`, in which `symbol` stands for the integer `position`, clamped to the symbol's extent."""

    symbol: Symbol
    position: Element
    body: Element

    @property
    def parts(self) -> tuple[Element, ...]:
        return self.position, self.body


@dataclass(frozen=True, eq=False)
class Total(Element):
    """`term` combined over the reduced axes of the loop nest, starting from `identity`."""

    combine: Callable[[lang.Value, lang.Value], lang.Value]
    identity: Number
    term: Element

    @property
    def parts(self) -> tuple[Element, ...]:
        return (self.term,)


@dataclass(frozen=True, eq=False)
class Supplied(Element):
    """The element that a written schedule, such as a matrix product's, hands to its epilogue."""

    section: int = 0


def walk(elements: Iterable[Element], stop: Callable[[Element], bool] = lambda _: False) -> list[Element]:
    """`elements` and their parts, each once and after its own parts. It does not look inside a `stop`."""
    ordered: dict[Element, None] = {}
    pending = [(element, False) for element in reversed(list(elements))]
    while pending:
        element, expanded = pending.pop()
        if expanded or stop(element):
            ordered[element] = None
        elif element not in ordered:
            pending += [(element, True), *((part, False) for part in reversed(element.parts))]
    return list(ordered)


def cost_of(elements: Iterable[Element]) -> int:
    """About how many instructions `elements` take together."""
    return sum(part.cost if isinstance(part, Apply) else not isinstance(part, Scalar) for part in walk(elements))


class Reader(Protocol):
    def __call__(self, tensor: Value, index: Shape, guards: Guards = ()) -> Element:
        """The element of `tensor` at `index`, which is in range wherever `guards` hold."""


class Inline(Primitive):
    """A primitive whose elements can be computed one at a time, inside any kernel that needs them."""

    @property
    def cost(self) -> int:
        """About how many instructions an element takes. 0 means that it only moves data."""
        return 0

    def element(self, y: Value, index: Shape, read: Reader) -> Element:
        """The formula for the result `y` at `index`."""
        raise NotImplementedError

    def repeats(self, y: Value) -> bool:
        """Whether an element of an operand can serve several elements of the result `y`."""
        return False


class Scheduled(Primitive):
    """A primitive that has a written schedule, in one back end or shared by all, or is a library call.

    Its operands are in memory, and its own result is row-major unless it `takes_epilogue`.
    """

    takes_epilogue = False
    overwrites_operand = False
    """Whether its schedule lets the result have the memory of the first operand."""

    def takes_sections(self, y: Value, width: Dim) -> bool:
        """Whether the epilogue can have, all at once, the elements of `y` that lie `width` apart in a row."""
        return False

    def work(self, y: Value) -> Dim:
        """About how many arithmetic operations the result `y` takes."""
        raise NotImplementedError
