"""The table of rules, and the driver that applies them from a function's results back to its inputs.

A rule says how one primitive is made of others, which are translated in their turn. It sees its operands as
they were written, so it can take several primitives as one operator; what is then unused is never translated.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from ferrule.core.errors import CompilerError
from ferrule.ir.composite import Composite
from ferrule.ir.function import Function
from ferrule.ir.leaves import Constant, Input, Literal
from ferrule.ir.parts import Part
from ferrule.ir.value import Primitive, Value, originating
from ferrule.onnx.exporting.operators import Absent, AxisLength, Initializer, Operator

Rule = TypeVar("Rule", bound=Callable[..., Value | None])
FINAL = (Operator, Part, Absent, AxisLength, Input, Initializer, Constant, Literal)
"""What a file is written from."""
RULES: dict[type[Primitive] | Primitive, Callable[..., Value | None]] = {}


def rule(*kinds: type[Primitive] | Primitive) -> Callable[[Rule], Rule]:
    """Register `translate(op, y, *operands)` for primitives, or for classes of them and their subclasses.

    It gives the equal of the result `y`. For a composite, it may give None to ask for the decomposition.
    """

    def register(translate: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, translate))
        return translate

    return register


def rule_for(op: Primitive) -> Callable[..., Value | None] | None:
    kinds: list[Any] = [op, *type(op).__mro__]
    return next((RULES[kind] for kind in kinds if kind in RULES), None)


def by_rule(y: Value) -> Value | None:
    """The equal of `y` that is one step nearer to ONNX, or None if it has arrived."""
    if isinstance(y.op, FINAL):
        return None
    translate = rule_for(y.op)
    if translate and (result := translate(y.op, y, *y.operands)):
        return result
    if isinstance(y.op, Composite):
        return y.op.decompose(*y.operands)
    raise CompilerError(f"{y.op} has no rule for export")


def translate(function: Function, step: Callable[[Value], Value | None]) -> Function:
    """Replace each value that the outputs need by `step(value)`, until that gives None. Equal values merge."""
    chosen: dict[Value, Value | None] = {}
    done: dict[Value, Value] = {}
    distinct: dict[tuple[Primitive, tuple[Value, ...]], Value] = {}
    pending = list(reversed(function.outputs))
    while pending:
        value = pending[-1]
        if value not in chosen:
            with originating(value.origin):
                new = chosen[value] = step(value)
            if new and new.type != value.type:
                raise CompilerError(f"export turned {value} into {new}")
            needs = [new] if new else value.operands
            pending += [x for x in reversed(needs) if x not in done]
            continue
        pending.pop()
        if new := chosen[value]:
            done[value] = done[new]
        elif value not in done:
            key = value.op, tuple(done[operand] for operand in value.operands)
            if key not in distinct:
                distinct[key] = Value(*key, value.origin)
            done[value] = distinct[key]
    return function.with_results(done.__getitem__)
