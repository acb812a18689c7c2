"""Arithmetic multiplied out, which is the same in whatever order and grouping it was written."""

import math
from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np

from ferrule.core.dtypes import DataType
from ferrule.ir import elementwise as each
from ferrule.ir.value import Value
from ferrule.passes.recognize.looking import number, plain

Term = tuple[str, ...]
"""The sorted names of a product's factors. Dividing by x is the factor 1/x."""

Polynomial = Mapping[Term, float]
Naming = Callable[[Value], str | None]

ARITHMETIC = frozenset([each.add, each.subtract, each.multiply, each.divide, each.negative, each.power])
MOST_STEPS = 24
MOST_TERMS = 6
NEARBY = 10
ROUNDINGS = 4  # A file's constants were rounded, and several may meet in one coefficient.


def nearby(value: Value) -> list[Value]:
    """`value` and the first few that it is made from by arithmetic, nearest first and without numbers."""
    found = [plain(value)]
    for x in found:
        if x.op in ARITHMETIC and len(found) < NEARBY:
            found += [y for y in dict.fromkeys(map(plain, x.operands)) if y not in found and number(y) is None]
    return found


def expand(value: Value, name: Naming, *, since: Value | None = None) -> Polynomial:
    """`value` in terms of the values that have a `name`. It is empty if it needs another, or is too large.

    If no value older than `since` has a name, saying so saves the search. Terms that cancel stay, with a
    coefficient of 0: they would pass on an infinity as NaN.
    """
    steps = iter(range(MOST_STEPS))

    def visit(x: Value) -> Polynomial:
        x = plain(x)
        if (constant := number(x)) is not None:
            return {(): constant}
        if known := name(x):
            return {(known,): 1}
        if x.op not in ARITHMETIC or (since and x.serial < since.serial) or next(steps, None) is None:
            return {}
        operands = []
        for operand in x.operands:
            operands.append(visit(operand))
            if not 0 < len(operands[-1]) <= MOST_TERMS:
                return {}
        return _combine(x, *operands)

    return visit(value)


def _combine(x: Value, a: Polynomial, b: Polynomial | None = None) -> Polynomial:
    if b is None:
        return _product(a, {(): -1})
    if x.op is each.multiply:
        return _product(a, b)
    if x.op is each.divide:
        (term, coefficient), *others = b.items()
        return {} if others or not coefficient else _product(a, {tuple(f"1/{n}" for n in term): 1 / coefficient})
    if x.op is each.power:
        return reduce(_product, [a] * int(b[()])) if b in ({(): 1}, {(): 2}, {(): 3}) else {}
    sign = 1 if x.op is each.add else -1
    return {term: a.get(term, 0) + sign * b.get(term, 0) for term in (*a, *b)}


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    result: dict[Term, float] = {}
    for left, x in a.items():
        for right, y in b.items():
            term = tuple(sorted(left + right))
            result[term] = result.get(term, 0) + x * y
    return result


def matches(found: Polynomial, wanted: Mapping[str, float], dtype: DataType) -> bool:
    """Whether `found` is `wanted`, whose terms are names between spaces, but for the rounding of coefficients."""
    terms = {tuple(sorted(term.split())): coefficient for term, coefficient in wanted.items()}
    tolerance = ROUNDINGS * float(np.finfo(dtype.numpy).eps)
    return found.keys() == terms.keys() and all(math.isclose(found[t], terms[t], rel_tol=tolerance) for t in terms)
