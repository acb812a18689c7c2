"""Values, their types, and what every primitive must say about itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType, HostArray, check_tensor_type
from ferrule.core.errors import CompilerError, ShapeError
from ferrule.core.operators import Operators

OPERATORS: dict[str, Callable[..., Value]] = {}
"""The element-wise primitives by NumPy's names. Defining one adds it here."""

_origin: ContextVar[str] = ContextVar("origin", default="")
_serials = count()


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: DataType

    def __post_init__(self) -> None:
        check_tensor_type(self.dtype)

    @property
    def nbytes(self) -> int:
        """The memory that it needs at its largest, in row-major order."""
        return math.prod(map(dims.bound, self.shape)) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(repr, self.shape))}]"


class Requirement(NamedTuple):
    """Sizes must make `slack` at least 0; `message` says what is wrong if they do not."""

    slack: Dim
    message: str


def equality(a: Dim, b: Dim, message: str) -> tuple[Requirement, ...]:
    return () if a == b else (Requirement(a - b, message), Requirement(b - a, message))


class Primitive:
    """An operation on tensors. Subclasses are frozen dataclasses, whose fields are its settings."""

    def infer(self, *args: Any, **kwargs: Any) -> TensorType:
        """The type of the result, given the type of each operand."""
        raise NotImplementedError

    def requirements(self, *args: Any, **kwargs: Any) -> Iterable[Requirement]:
        """What sizes must satisfy, given the type of each operand. Each call checks what building cannot."""
        return ()

    def reference(self, *args: Any, **kwargs: Any) -> HostArray:
        """The meaning in NumPy, given each operand. It serves tests and constant folding, never a run."""
        raise CompilerError(f"{self} has no meaning in NumPy")

    def gradient(self, *args: Any, **kwargs: Any) -> tuple[Value | None, ...]:
        """Given the result's gradient, the result and each operand: the gradient of each operand."""
        raise CompilerError(f"{self} has no gradient")

    def __call__(self, *args: Any, **kwargs: Any) -> Value:
        value = Value(self, args)
        for slack, message in value.requirements():
            if dims.at_most(slack, -1):
                raise ShapeError(message)
        return value


class Value(Operators):
    """The result of a primitive. It never changes, and is younger than its operands."""

    __slots__ = ("op", "operands", "origin", "serial", "type")

    def __init__(self, op: Primitive, operands: tuple[Value, ...], origin: str | None = None) -> None:
        self.op = op
        self.operands = operands
        self.type: TensorType = op.infer(*(operand.type for operand in operands))
        self.origin = _origin.get() if origin is None else origin
        self.serial = next(_serials)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DataType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.type.shape)

    def requirements(self) -> Iterable[Requirement]:
        return self.op.requirements(*(operand.type for operand in self.operands))

    def _operate(self, name: str, *operands: Any) -> Value:
        return OPERATORS[name](*operands)

    def __repr__(self) -> str:
        return f"<{self.op} {self.type}>"


@contextmanager
def originating(origin: str) -> Iterator[None]:
    """Credit the values that the block makes to the layer named `origin`."""
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)


def ancestry(results: Iterable[Value], known: Container[Value] = ()) -> list[Value]:
    """`results` and all that they need, oldest first, stopping short of the values in `known`."""
    found = {result for result in results if result not in known}
    pending = list(found)
    while pending:
        for operand in pending.pop().operands:
            if operand not in found and operand not in known:
                found.add(operand)
                pending.append(operand)
    return sorted(found, key=attrgetter("serial"))


def rebuild(results: Sequence[Value], replacements: Mapping[Value, Value]) -> list[Value]:
    """`results`, computed from the values of `replacements` in place of its keys."""
    new = dict(replacements)
    for value in ancestry(results, replacements):
        operands = tuple(new[operand] for operand in value.operands)
        new[value] = value if operands == value.operands else Value(value.op, operands, value.origin)
    return [new[result] for result in results]
