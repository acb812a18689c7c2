"""The steps of the kernel whose code is running, and the scopes that they lie in."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from ferrule.core import dims
from ferrule.core.dims import Atom, Compound, Dim, Symbol
from ferrule.core.dtypes import DataType, Number
from ferrule.core.errors import ArgumentError
from ferrule.lang.user.script import LANES, Step

Typing = Callable[[str, Sequence[DataType | Number]], DataType]
"""The type in which an element-wise function, given by NumPy's name, uses operands of some types, and numbers."""
LAST_POSITION = 2**62

_current: ContextVar[Recording | None] = ContextVar("recording", default=None)


@dataclass(eq=False)
class Scope:
    """The whole kernel, or the body of a loop or of a condition.

    It runs for every combination of its `counters`, each up to its extent, unless it is `conditional`. Only the lanes
    in `mask` take effect.
    """

    counters: dict[Symbol, Dim] = field(default_factory=dict)
    conditional: bool = False
    mask: Register | None = None
    steps: list[Step] = field(default_factory=list)


class Register(NamedTuple):
    """The result of a step, which exists until its scope ends."""

    number: int
    scope: Scope


class Recording:
    """`axes` are the named axes of the kernel's sources. Any other symbol stands for one of the `registers`."""

    def __init__(self, typing: Typing, axes: frozenset[Symbol]) -> None:
        self.typing, self.axes = typing, axes
        self.scopes = [Scope()]
        self.written: set[int] = set()
        self.unopened: list[Any] = []  # The blocks that no `with` has entered yet.
        self.registers: dict[Symbol, Register] = {}
        self.reaches: dict[Dim, None] = {}
        self._numbers = count()
        self.lane = Symbol("$lane", 0, LANES - 1)
        self.registers[self.lane] = self.add("lane", (), DataType.INT64, True)
        self.scopes[0].counters[self.lane] = LANES
        self._largest: dict[Symbol, Dim] = {self.lane: LANES}

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def symbol(self, register: Register, extent: Dim | None = None) -> Symbol:
        """A symbol for a uniform int64: a counter up to `extent`, or without that, any number."""
        symbol = Symbol(f"$u{register.number}", *((-math.inf, math.inf) if extent is None else (0, LAST_POSITION)))
        self.registers[symbol], self._largest[symbol] = register, 0 if extent is None else self.reach(extent)
        return symbol

    def reach(self, form: Dim) -> Dim:
        """A size that `form` does not exceed in magnitude, apart from what data adds. It joins the `reaches`."""
        terms = dims.terms_of(form).items()
        reach = sum(abs(factor) * dims.product(map(self._reach_of, atoms)) for atoms, factor in terms)
        self.reaches[reach] = None
        return reach

    def _reach_of(self, atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return self._largest.get(atom, atom.dim)
        assert isinstance(atom, Compound)
        left, right = map(self.reach, atom.operands)
        divides = atom.function == "floordiv" and isinstance(atom.operands[1], int)
        return left // right + 1 if divides else left + right

    def is_size(self, dim: Dim | None) -> bool:
        """Whether `dim` depends on the sizes of the sources alone."""
        return dim is not None and dims.symbols_of(dim) <= self.axes

    def add(
        self, op: str, operands: Sequence[Register], dtype: DataType, per_lane: bool, detail: Any = None
    ) -> Register:
        scope = self.scopes[-1]
        scope.steps.append(Step(next(self._numbers), op, self._checked(operands), dtype, per_lane, detail))
        return Register(scope.steps[-1].number, scope)

    @contextmanager
    def nested(self, op: str, operand: Register, scope: Scope, detail: Any = None) -> Iterator[Register]:
        """Add a step whose body is `scope`. Its result exists in there."""
        number, operands, outer = next(self._numbers), self._checked([operand]), self.scopes[-1]
        self.scopes.append(scope)
        try:
            yield Register(number, scope)
        finally:
            self.scopes.remove(scope)
        outer.steps.append(Step(number, op, operands, DataType.INT64, False, detail, tuple(scope.steps)))

    def _checked(self, operands: Sequence[Register]) -> tuple[int, ...]:
        if any(operand.scope not in self.scopes for operand in operands):
            raise ArgumentError(
                "a value is used outside the loop or the `when` that computed it. To carry it out, make a "
                "k.variable(...) before the block, and assign to its .value inside."
            )
        return tuple(operand.number for operand in operands)


def current(owner: Recording | None = None) -> Recording:
    """The recording of the kernel whose code is running, which must be `owner` if that is given."""
    recording = _current.get()
    if recording is None:
        raise ArgumentError("the values and functions of fr.lang work only inside the `code` method of a kernel.")
    if owner not in (None, recording):
        raise ArgumentError("a value, view or variable was kept from another run of a kernel's `code` method.")
    return recording
