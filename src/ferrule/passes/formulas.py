"""Writing out the formula of a value, down to the values that have formulas of their own."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import cache

from ferrule.core.dims import Shape
from ferrule.ir.elements import Element, Inline, Supplied
from ferrule.ir.reductions import Reduce
from ferrule.ir.value import Value
from ferrule.lang.indexing import Guards


@dataclass(frozen=True)
class Access:
    """A formula's use of the element of `tensor` at `index`, wherever `guards` hold."""

    tensor: Value
    index: Shape
    guards: Guards


def is_reduction(value: Value) -> bool:
    """Whether `value` needs a loop over its operand."""
    return isinstance(value.op, Reduce) and not isinstance(value.op, Inline)


def domain_of(value: Value) -> Shape:
    """The shape that a loop nest which computes `value` runs over."""
    return value.operands[0].shape if is_reduction(value) else value.shape


class Writer:
    """Writes formulas that share their common parts. `fetch` supplies the elements of the values in `own`."""

    def __init__(self, own: Container[Value], fetch: Callable[[Access], Element]) -> None:
        self._own = own
        self._fetch = fetch
        self.use = cache(self._use)

    def define(self, value: Value, index: Shape) -> Element:
        """The formula of `value` itself, at `index` in its domain."""
        if isinstance(value.op, Inline):
            return self._expand(Access(value, index, ()))
        if isinstance(value.op, Reduce):
            return value.op.total_of(self.use(Access(value.operands[0], index, ())))
        return Supplied(value.dtype)

    def _use(self, access: Access) -> Element:
        return self._fetch(access) if access.tensor in self._own else self._expand(access)

    def _expand(self, access: Access) -> Element:
        def read(tensor: Value, index: Shape, guards: Guards = ()) -> Element:
            return self.use(Access(tensor, index, access.guards + guards))

        assert isinstance(access.tensor.op, Inline)
        return access.tensor.op.element(access.tensor, access.index, read)


def accesses_of(value: Value, index: Shape, own: Container[Value]) -> list[Access]:
    """What the formula of `value` at `index` uses."""
    accesses: list[Access] = []

    def record(access: Access) -> Element:
        accesses.append(access)
        return Supplied(access.tensor.dtype)

    Writer(own, record).define(value, index)
    return accesses
