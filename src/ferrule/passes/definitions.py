"""What each value with its own formula reads, and the layout that follows from that."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ferrule.core import dims
from ferrule.core.errors import CompilerError
from ferrule.ir.elements import Element, Inline, Read, Scheduled
from ferrule.ir.function import Function
from ferrule.ir.groups import index_symbols, slowest_first
from ferrule.ir.layout import Layout, Transient
from ferrule.ir.leaves import Constant, Input, State
from ferrule.ir.parts import Bundle
from ferrule.ir.value import Value
from ferrule.passes.formulas import Access, Writer, accesses_of, domain_of
from ferrule.passes.placement import Placement
from ferrule.passes.specialize import depends_on_sizes

TURNED = 2**16  # Elements from which a transposition is worth a kernel of its own.


@dataclass(frozen=True, eq=False)
class Definition:
    """A value to compute. `accesses` are in terms of `index_symbols` of its domain, largest tensor first.

    It is `invariant` if it is the same in every run for as long as nobody else changes the state.
    """

    value: Value
    accesses: tuple[Access, ...]
    operands: tuple[Read, ...]
    invariant: bool
    transposes: bool
    """Whether it is best written in tiles: it is large, and its largest source has another fastest axis."""
    transient: bool
    """Whether its formula has a `Transient`, so that it should be in memory as briefly as can be."""

    @property
    def sources(self) -> list[Value]:
        return list(dict.fromkeys([use.tensor for use in self.accesses] + [use.tensor for use in self.operands]))


def read_from(placement: Placement, access: Access) -> Read:
    tensor = access.tensor
    return Read(tensor.dtype, tensor, placement.layouts[tensor].offset(access.index, tensor.shape), access.guards)


def define(
    function: Function, own: set[Value], placement: Placement, *, prepare: bool, turns_tiles: bool
) -> list[Definition]:
    """Define each value in `own`, and give a layout to those that `placement` has left open.

    Such a value is laid out as the largest tensor that it reads is, so that one loop order suits both:
    this is how a convolution's channels-last order spreads to the layers around it.
    """
    fixed = _unchanging(function, placement) if prepare else set()
    reader = Writer(own, lambda access: read_from(placement, access))
    definitions = []
    transient: set[Value] = set()
    for value in function.values:
        if isinstance(value.op, Transient) or any(x in transient and x not in own for x in value.operands):
            transient.add(value)
        if value not in own or not (value.operands or isinstance(value.op, Inline)):
            continue
        index = index_symbols(domain_of(value))
        accesses = sorted(accesses_of(value, index, own), key=_importance, reverse=True)
        order = slowest_first(read_from(placement, accesses[0]).offset if accesses else 0, index)
        placement.layouts.setdefault(value, Layout(order))
        fastest = [axes[-1:] for axes in (order, placement.layouts[value].order)]
        turned = turns_tiles and bool(accesses) and fastest[0] != fastest[1] and dims.bound(value.size) > TURNED
        operands = [
            _plain_read(value, reader.use(Access(operand, index_symbols(operand.shape), ())))
            for operand in value.operands
            if isinstance(value.op, Scheduled)
        ]
        definitions.append(
            Definition(value, tuple(accesses), tuple(operands), value in fixed, turned, value in transient)
        )
    return _needed(definitions, placement.homes)


def _needed(definitions: Sequence[Definition], results: Iterable[Value]) -> list[Definition]:
    """Leave out what no formula reads, such as a part of a concatenation that a slice cuts off again."""
    needed = set(results)
    for definition in reversed(definitions):
        if definition.value in needed:
            needed.update(definition.sources)
    return [definition for definition in definitions if definition.value in needed]


def _importance(access: Access) -> tuple[int, bool]:
    return dims.bound(access.tensor.size), bool(access.tensor.operands)


def _plain_read(value: Value, element: Element) -> Read:
    if not isinstance(element, Read) or element.guards:
        raise CompilerError(f"an operand of {value} is not a view of a placed value")
    return element


def _unchanging(function: Function, placement: Placement) -> set[Value]:
    """The values that depend on no input, no named axis, and no state that the function changes."""
    fixed: set[Value] = set()
    for value in function.values:
        if isinstance(value.op, Bundle | Transient):
            settled = False
        elif value.operands:
            settled = fixed.issuperset(value.operands) and value not in placement.homes
        elif isinstance(value.op, State):
            settled = function.is_lasting(value.op.index)
        elif isinstance(value.op, Input):
            settled = value.op.index in function.steady
        else:
            settled = isinstance(value.op, Constant | Inline)
        # A loop's body is prepared anew in each run, so it may count on the sizes.
        if settled and (function.steady or not depends_on_sizes(value.op)):
            fixed.add(value)
    return fixed
