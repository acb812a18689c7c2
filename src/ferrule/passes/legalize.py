"""Reducing a function to what a back end can run."""

from functools import partial

from ferrule.core.settings import Optimization
from ferrule.ir.composite import Composite
from ferrule.ir.function import Function
from ferrule.ir.layout import Place
from ferrule.ir.reductions import Reduce
from ferrule.ir.scan import Scan
from ferrule.ir.user import UserKernel, in_memory
from ferrule.ir.value import Value
from ferrule.ir.views import full
from ferrule.passes.precision import narrow_operands
from ferrule.passes.rewrite import rewrite
from ferrule.passes.simplify import uniform_number
from ferrule.passes.slices import writing_slices
from ferrule.passes.untangle import untangling
from ferrule.target.backend import Compiler, Rule


def legalize(function: Function, compiler: Compiler, disabled: frozenset[Optimization]) -> Function:
    """Offer each value to the back end, and decompose the composites that it leaves."""

    def offer(value: Value) -> Value | None:
        is_empty = any(operand.size == 0 for operand in value.operands)
        return None if is_empty else compiler.legalize(value, function.precision, disabled)

    narrow = partial(narrow_operands, precision=function.precision)
    rules: list[Rule] = [drop_empty, narrow, offer, writing_slices(function), decompose, place_operands, untangling()]
    return rewrite(function, rules)


def decompose(value: Value) -> Value | None:
    return value.op.decompose(*value.operands) if isinstance(value.op, Composite) else None


def place_operands(value: Value) -> Value | None:
    """A scan's body takes its inputs in row-major order, as every function does, and so does a user's kernel."""
    if isinstance(value.op, UserKernel) and (placed := tuple(map(in_memory, value.operands))) != value.operands:
        return Value(value.op, placed)
    if isinstance(value.op, Scan) and not all(operand.op == Place() for operand in value.operands):
        return value.op(*(x if x.op == Place() else Place()(x) for x in value.operands))
    return None


def drop_empty(value: Value) -> Value | None:
    """A tensor without elements needs no kernel, and a reduction of one is its identity."""
    if value.size == 0 and uniform_number(value) is None and not isinstance(value.op, Place):
        return full(value.shape, 0, value.dtype)
    if isinstance(value.op, Reduce) and value.operands[0].size == 0:
        return full(value.shape, value.op.identity(value.dtype), value.dtype)
    return None
