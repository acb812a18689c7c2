"""Cutting chains of views that would be too much for one formula. Ordinary networks have none."""

from typing import NamedTuple

from ferrule.ir.elements import Inline
from ferrule.ir.groups import index_symbols
from ferrule.ir.layout import Keep, Place
from ferrule.ir.value import Value
from ferrule.ir.views import View
from ferrule.passes.alignment import divided_symbols
from ferrule.target.backend import Rule

MOST_DIVISIONS = 4
"""A view that takes an index apart repeats it in each part, so nested ones make it grow exponentially."""
MOST_VIEWS = 32
"""Well below `DEEPEST_FORMULA`: a `Place` may be met by the value behind a run of views, and that no longer holds
if one of them gets memory of its own later."""


class _Tangle(NamedTuple):
    """The most views that divide an index on one path from a value to memory, and the views that end in it."""

    divisions: int = 0
    views: int = 0


def untangling() -> Rule:
    """A rule for one rewrite, which keeps in memory each view that reaches a limit."""
    tangles: dict[Value, _Tangle] = {}

    def untangle(value: Value) -> Value | None:
        if not isinstance(value.op, Inline) or isinstance(value.op, Keep | Place):
            return None
        behind = [tangles.get(operand, _Tangle()) for operand in value.operands]
        divisions, views = max((tangle.divisions for tangle in behind), default=0), 0
        if isinstance(value.op, View):
            divisions += bool(divided_symbols(value.op.source(index_symbols(value.shape), value.operands[0].type)))
            views = behind[0].views + 1
        tangles[value] = _Tangle(divisions, views)
        return Keep()(value) if divisions >= MOST_DIVISIONS or views >= MOST_VIEWS else None

    return untangle
