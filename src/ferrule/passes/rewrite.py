"""The driver that applies rules to a function."""

from collections.abc import Sequence

from ferrule.core.errors import CompilerError
from ferrule.ir.function import Function
from ferrule.ir.value import Primitive, Value, ancestry, originating
from ferrule.target.backend import Rule


def rewrite(function: Function, rules: Sequence[Rule]) -> Function:
    """Apply `rules` to every value, and to what they return, until none applies. Equal values merge.

    Values are rebuilt in order of age, so the result keeps the order in which they were written.
    """
    rewritten: dict[Value, Value] = {}
    distinct: dict[tuple[Primitive, tuple[Value, ...]], Value] = {}

    def settle(value: Value) -> Value:
        rewritten[value] = value
        with originating(value.origin):
            for rule in rules:
                replacement = rule(value)
                if replacement is not None:
                    if replacement.type != value.type:
                        raise CompilerError(f"{rule} turned {value} into {replacement}")
                    visit(ancestry([replacement], rewritten))
                    return rewritten[replacement]
        return value

    def visit(values: Sequence[Value]) -> None:
        for value in values:
            key = value.op, tuple(rewritten[operand] for operand in value.operands)
            if key not in distinct:
                distinct[key] = settle(Value(*key, value.origin))
            rewritten[value] = distinct[key]

    visit(function.values)
    return function.with_results(rewritten.__getitem__)
