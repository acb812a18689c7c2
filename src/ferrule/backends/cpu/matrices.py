"""Matrix products as contractions, and the layouts that those want of their operands."""

from itertools import pairwise

from ferrule.backends.cpu.contraction import contract, panel_width
from ferrule.backends.cpu.targets import Target
from ferrule.core import dims
from ferrule.ir.groups import index_symbols
from ferrule.ir.layout import Place
from ferrule.ir.matmul import swap
from ferrule.ir.value import Value, rebuild
from ferrule.ir.views import Broadcast, Identity, Reshape, Transpose, broadcast, through_views

ROW_PANEL = 24  # Rows of a packed left operand. Tiles of 4, 6 and 8 rows never straddle two panels.
REARRANGING = (Identity, Reshape, Transpose)
NEAR = 256  # Bytes between successive terms that the prefetcher and the cache's sets still cope with.


def lower_matmul(target: Target, a: Value, b: Value) -> Value:
    return contract(target, _left(a), _right(target, b), a.ndim - 2, 1)


def _left(a: Value) -> Value:
    if isinstance(a.op, Broadcast) and a.shape[-2:] == a.operands[0].shape[-2:]:
        return broadcast(_left(a.operands[0]), a.shape)
    if isinstance(a.op, Transpose) and a.op.order[-1] != a.ndim - 1:
        far = dims.bound(a.shape[-2]) * a.dtype.itemsize > NEAR
        return swap(Place(ROW_PANEL if far else None)(swap(a)))
    return _in_rows(a)


def _right(target: Target, b: Value) -> Value:
    """`b` with adjacent columns, and successive rows near each other."""
    if isinstance(b.op, Broadcast) and b.shape[-2:] == b.operands[0].shape[-2:]:
        return broadcast(_right(target, b.operands[0]), b.shape)
    if dims.bound(b.shape[-1]) * b.dtype.itemsize <= NEAR and not isinstance(b.op, Transpose):
        return Place()(b)
    return _in_rows(b, panel_width(target, b.shape[-1]))


def _in_rows(x: Value, tile: int | None = None) -> Value:
    """`x` with adjacent columns, in panels if there is a `tile`.

    The rows of a batch of matrices are often runs of longer ones, as the heads of attention are. They are then read
    where they lie, and the layout goes to the tensor that has the longer rows.
    """
    *_, row, column = index = index_symbols(x.shape)
    holder = x
    for (view, _), (base, at) in pairwise(through_views(x, index)) if x.ndim > 2 and x.shape[-1] != 1 else ():
        if type(view.op) not in REARRANGING:
            break
        start = at[-1] - column
        is_run = not any(dims.as_symbol(column) in dims.symbols_of(place) for place in (*at[:-1], start))
        if is_run and start != 0 and start % (tile or 1) == 0 and dims.as_symbol(row) not in dims.symbols_of(start):
            holder = base
    return rebuild([x], {holder: Place(tile)(holder)})[0]
