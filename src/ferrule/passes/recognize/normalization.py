"""Layer and RMS normalization, and the gain and bias that follow them."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

from ferrule.ir import elementwise as each
from ferrule.ir.leaves import literal
from ferrule.ir.normalization import Normalize, RMSNormalize
from ferrule.ir.reductions import Reduce, count
from ferrule.ir.value import Value
from ferrule.ir.views import broadcast
from ferrule.passes.recognize.looking import both_ways, number, plain, with_rank
from ferrule.passes.recognize.polynomials import ARITHMETIC, expand, matches, nearby


def normalization(value: Value, near: Sequence[Value]) -> Value | None:
    """x, perhaps less its mean, over the root of the mean square of that plus epsilon; perhaps times a gain."""
    for root, inverse in _roots(near):
        for squares in nearby(root.operands[0]):
            if not (isinstance(squares.op, Reduce) and squares.op == Reduce(each.add, squares.op.axes)):
                continue
            n = count(value, squares.op.axes) if squares.operands[0].shape == value.shape else None
            if not (isinstance(n, int) and n > 0):
                continue
            spread = expand(root.operands[0], {squares: "squares"}.get, since=squares)
            epsilon = spread.get((), 0.0)
            if 0 <= epsilon < math.inf and matches({(): 0, **spread}, {"squares": 1 / n, "": epsilon}, value.dtype):
                # A centred value has a root mean square too, so that reading comes last.
                for centred, x in product((True, False), nearby(squares.operands[0])):
                    if found := _normalized(value, x, squares, root, inverse, n, epsilon, centred=centred):
                        return found
    return None


def _roots(values: Sequence[Value]) -> Iterator[tuple[Value, str]]:
    """The square roots among `values`, and for each, called r, the factor that divides by the root of its operand."""
    for x in values:
        exponent = 0.5 if x.op is each.sqrt else number(x.operands[1]) if x.op is each.power else None
        if exponent in (0.5, -0.5):
            yield x, "1/r" if exponent == 0.5 else "r"


def _normalized(
    value: Value, x: Value, squares: Value, root: Value, inverse: str, n: int, epsilon: float, *, centred: bool
) -> Value | None:
    """`value` as a normalization of `x`, if `squares` sums what it should and `value` divides by `root`."""
    assert isinstance(squares.op, Reduce)
    axes = squares.op.axes
    others: dict[Value, str] = {}

    def name(y: Value) -> str | None:
        if y.op == squares.op and y.operands[0].shape == value.shape and plain(y.operands[0]) is x:
            return "sum"
        if y is not x and y is not root and _is_affine_term(y, value, axes) and y.op not in ARITHMETIC:
            return others.setdefault(y, f"term{len(others)}")
        return {x: "x", root: "r"}.get(y)

    square = {"x x": 1, "x sum": -2 / n, "sum sum": 1 / n**2} if centred else {"x x": 1}
    if not matches(expand(squares.operands[0], name), square, value.dtype):
        return None
    found = expand(value, name)
    numerator = {"x": 1, "sum": -1 / n} if centred else {"x": 1}
    for gain, bias in product([None, *others], [None, *(others if centred else ())]):
        wanted = {f"{term} {inverse} {others[gain] if gain else ''}": share for term, share in numerator.items()}
        if matches(found, wanted | ({others[bias]: 1} if bias else {}), value.dtype):
            x, gain = broadcast(x, value.shape), _term(gain, 1, value)
            if centred:
                return Normalize(axes, epsilon)(x, gain, _term(bias, 0, value))
            return RMSNormalize(axes, epsilon)(x, gain)
    return None


def affine(value: Value) -> Value | None:
    """A gain or a bias joins the normalization before it, if that has none yet."""
    for normalized, term in both_ways(value, each.multiply) + both_ways(value, each.add):
        normalized, term = plain(normalized), plain(term)
        op = normalized.op
        if not (isinstance(op, Normalize | RMSNormalize) and normalized.shape == value.shape):
            continue
        x, gain, *bias = normalized.operands
        if not _is_affine_term(term, value, op.axes) or any(number(old) != 0 for old in bias):
            continue
        if value.op is each.multiply and number(gain) == 1:
            return op(x, _term(term, 1, value), *bias)
        if value.op is each.add and bias:
            return op(x, gain, _term(term, 0, value))
    return None


def _is_affine_term(term: Value, value: Value, axes: tuple[int, ...]) -> bool:
    """Whether `term`, which broadcasts to `value`, varies along `axes` and no others."""
    first = value.ndim - term.ndim
    return term.size != 1 and all(extent == 1 or axis in axes for axis, extent in enumerate(term.shape, first))


def _term(term: Value | None, neutral: int, value: Value) -> Value:
    return with_rank(term or literal(neutral, value.dtype), value.ndim)
