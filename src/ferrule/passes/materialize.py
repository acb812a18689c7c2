"""Choosing which values get a formula of their own, and which are written into each formula that uses them.

A value with its own formula is computed once. It goes to memory unless fusion finds all its readers in
its own kernel. Any other value costs no memory, but is computed again by each of its readers.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ferrule.core import dims
from ferrule.core.dtypes import DataType
from ferrule.ir.elements import Inline, Scheduled
from ferrule.ir.elementwise import Cast
from ferrule.ir.function import Function
from ferrule.ir.layout import Keep, Recompute
from ferrule.ir.reductions import UnrolledReduce
from ferrule.ir.value import Value
from ferrule.ir.views import Overlay

# LLVM's code generation takes time that is quadratic in the length of a basic block.
LARGEST_FORMULA = 250
DEEPEST_FORMULA = 60
CHEAP_WITHOUT_READS = 40  # `Grid.cheap` for a formula that reads nothing large, such as a dropout mask.
REREAD = 1.6  # A recomputed value may read this many times its own number of elements.


@dataclass(frozen=True)
class Formula:
    """What it takes to compute one element of a value from memory."""

    cost: int
    depth: int
    sources: frozenset[Value]
    ends_epilogue: bool
    """Whether it is the only use of a schedule's result, in whose place it could be stored for nothing."""


def materialize(function: Function, placed: Iterable[Value], *, fuse: bool, cheap: int) -> set[Value]:
    """The values with their own formulas: those already `placed`, and more. Without `fuse`, all that compute."""
    own = {
        *placed,
        *(value for value in function.values if isinstance(value.op, Keep) or not isinstance(value.op, Inline)),
    }
    consumers = Counter(operand for value in function.values for operand in set(value.operands))
    uses, repeated = _count_uses(function, own)
    formulas: dict[Value, Formula] = {}

    def as_operand(value: Value) -> Formula:
        if value not in own:
            return formulas[value]
        return Formula(1, 0, frozenset([value]), isinstance(value.op, Scheduled) and value.op.takes_epilogue)

    def measure(value: Value) -> Formula:
        assert isinstance(value.op, Inline)
        parts = {operand: as_operand(operand) for operand in value.operands}
        terms = value.op.terms(value) if isinstance(value.op, UnrolledReduce) else 1
        return Formula(
            terms * (value.op.cost + sum(part.cost for part in parts.values())),
            1 + max((part.depth for part in parts.values()), default=0),
            frozenset().union(*(part.sources for part in parts.values())),
            any(part.ends_epilogue and consumers[x] == 1 and x.size == value.size for x, part in parts.items()),
        )

    def shorten(value: Value) -> bool:
        """Give its own formula to the costliest value behind `value` that is not a mere rearrangement."""
        inlined = [operand for operand in value.operands if operand not in own and operand.operands]
        if inlined:
            costliest = max(inlined, key=lambda operand: formulas[operand].cost)
            if not (only_moves(costliest) and shorten(costliest)) and formulas[costliest].cost > 1:
                own.add(costliest)
            formulas[costliest] = measure(costliest)
            return costliest in own or only_moves(costliest)
        return False

    for value in function.values:
        if not isinstance(value.op, Inline):
            continue
        # An overlay's formula is evaluated all over its background, however little of that it covers.
        sparse = isinstance(value.op, Overlay) and dims.bound(value.size) >= 2 * dims.bound(value.operands[1].size)
        for _ in value.operands:
            if measure(value).cost > (cheap if sparse else LARGEST_FORMULA):
                shorten(value)
        formula = formulas[value] = measure(value)
        if formula.depth > DEEPEST_FORMULA or (
            not only_moves(value)
            and (not fuse or _worth_keeping(value, formula, uses[value], value in repeated, cheap))
        ):
            own.add(narrow if fuse and (narrow := _before_widening(value)) else value)
            formulas[value] = measure(value)
    return own


def _before_widening(value: Value) -> Value | None:
    """The computed 16-bit value that `value` only widens, if any. That takes half the memory."""
    if value.op != Cast(DataType.FLOAT32):
        return None
    (x,) = value.operands
    is_computed = bool(x.operands) and (isinstance(x.op, Keep) or not only_moves(x))
    return x if is_computed and x.dtype.is_float and x.dtype.itemsize == 2 else None


def only_moves(value: Value) -> bool:
    return isinstance(value.op, Inline) and value.op.cost == 0


def _count_uses(function: Function, own: set[Value]) -> tuple[Counter[Value], set[Value]]:
    """How many formulas use each value, looking through views; and the values used by several elements."""
    uses: Counter[Value] = Counter()
    repeated: set[Value] = set()
    for value in reversed(function.values):
        transparent = only_moves(value) and value not in own and not isinstance(value.op, Recompute)
        for operand in set(value.operands):
            uses[operand] += uses[value] if transparent else 1
            if (transparent and value in repeated) or (isinstance(value.op, Inline) and value.op.repeats(value)):
                repeated.add(operand)
    return uses, repeated


def _worth_keeping(value: Value, formula: Formula, uses: int, repeated: bool, cheap: int) -> bool:
    if not formula.sources:
        return (repeated or uses > 1) and formula.cost > CHEAP_WITHOUT_READS
    if repeated or uses == 1:
        return repeated
    read = sum(dims.bound(source.size) for source in formula.sources) / max(dims.bound(value.size), 1)
    return formula.ends_epilogue or read > REREAD or formula.cost > (cheap if read > 0.1 else CHEAP_WITHOUT_READS)
