"""Rotary embedding, with a pair's members side by side or half the features apart."""

from typing import NamedTuple

from ferrule.core.dims import Shape
from ferrule.ir import elementwise as each
from ferrule.ir.groups import index_symbols
from ferrule.ir.joining import Concatenate
from ferrule.ir.rotary import Rotate, paired
from ferrule.ir.value import Value
from ferrule.ir.views import Reshape, reshape
from ferrule.passes.recognize.looking import both_ways, plain, sources


class Pairs(NamedTuple):
    """A tensor of `shape` that is joined from the `first` and the `second` member of each pair of its features."""

    shape: Shape
    first: Value
    second: Value
    interleaved: bool

    @property
    def half(self) -> Shape:
        return (*self.shape[:-1], self.shape[-1] // 2)

    def whole(self, a: Value, b: Value) -> Value | None:
        """The tensor whose pairs have the members `a` and `b`, if there is one."""
        if not a.shape == b.shape == self.half:
            return None
        *outer, pair = index = index_symbols(self.half)
        places = (2 * pair, 2 * pair + 1) if self.interleaved else (pair, pair + self.half[-1])
        behind_a, behind_b = (
            [x for x, at in sources(member, index) if x.shape == self.shape and at == (*outer, place)]
            for member, place in zip((a, b), places, strict=True)
        )
        return next((x for x in behind_a if x in behind_b), None)

    def turn(self, x: Value, cos: Value, sin: Value, *, members: int) -> Value | None:
        """`x` rotated. The tables have a column for each feature if `members` is 2, and for each pair if it is 1."""

        def split(y: Value, members: int) -> Value:
            return reshape(y, (*y.shape[:-1], *paired(self.half[-1], members, self.interleaved)))

        if not cos.shape[-1:] == sin.shape[-1:] == (members * self.half[-1],):
            return None
        return reshape(Rotate(self.interleaved)(split(x, 2), split(cos, members), split(sin, members)), self.shape)


def rotary(value: Value) -> Value | None:
    return _with_partners(value) if value.op is each.add else _by_members(value)


def _with_partners(value: Value) -> Value | None:
    """x * cos + join(-b, a) * sin, where x is join(a, b)."""
    for straight, turned in both_ways(value, each.add):
        for partners, sin in both_ways(plain(turned), each.multiply):
            pairs = _pairs(partners)
            if pairs is None or pairs.shape != value.shape or (negated := _behind(pairs, 0)).op is not each.negative:
                continue
            x = pairs.whole(_behind(pairs, 1), negated.operands[0])
            for factor, cos in both_ways(plain(straight), each.multiply):
                if x is not None and plain(factor) is plain(x):
                    return pairs.turn(x, plain(cos), plain(sin), members=2)
    return None


def _by_members(value: Value) -> Value | None:
    """join(a * cos - b * sin, b * cos + a * sin), where x is join(a, b)."""
    if (pairs := _pairs(value)) is None or (first := _behind(pairs, 0)).op is not each.subtract:
        return None
    products = {frozenset(map(plain, y.operands)) for y in _terms(_behind(pairs, 1)) if y.op is each.multiply}
    for a, cos in both_ways(plain(first.operands[0]), each.multiply):
        for b, sin in both_ways(plain(first.operands[1]), each.multiply):
            wanted = {frozenset(map(plain, factors)) for factors in ((b, cos), (a, sin))}
            if products == wanted and (x := pairs.whole(a, b)):
                return pairs.turn(x, plain(cos), plain(sin), members=1)
    return None


def _terms(value: Value) -> list[Value]:
    return list(map(plain, value.operands)) if value.op is each.add else []


def _pairs(value: Value) -> Pairs | None:
    interleaved = isinstance(value.op, Reshape)
    joined = value.operands[0] if interleaved else value
    if joined.op != Concatenate(joined.ndim - 1) or len(joined.operands) != 2:
        return None
    pairs = Pairs(value.shape, joined.operands[0], joined.operands[1], interleaved)
    fits = pairs.first.shape == pairs.second.shape == ((*pairs.half, 1) if interleaved else pairs.half)
    return pairs if fits else None


def _behind(pairs: Pairs, member: int) -> Value:
    """A member as it was before it was given an axis to be stacked along."""
    value, index = (pairs.first, pairs.second)[member], index_symbols(pairs.half)
    behind = sources(value, (*index, 0) if pairs.interleaved else index)
    return [value, *(x for x, at in behind if x.shape == pairs.half and at == index)][-1]
