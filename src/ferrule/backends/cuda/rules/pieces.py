"""Seeing that pieces of one tensor are put back together, as are the gradients of queries, keys and values."""

from collections.abc import Sequence

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.ir import elementwise as each
from ferrule.ir.elementwise import cast
from ferrule.ir.groups import index_symbols, slowest_first
from ferrule.ir.parts import Part
from ferrule.ir.products import source_of, unconverted
from ferrule.ir.value import Value
from ferrule.ir.views import Overlay, index_in, inverse, reshape, transpose
from ferrule.passes.precision import widened_from
from ferrule.passes.simplify import uniform_number

MOST_PIECES = 3


def position_in_source(x: Value, index: Shape) -> Dim:
    """The row-major position in `source_of(x)` of the element at `index`."""
    source = source_of(x)
    return dims.ravel(index_in(source, x, index), source.shape)


def cover(spans: Sequence[tuple[Dim, Dim]], extent: Dim) -> bool:
    """Whether the `spans`, each a start and a length, lie end to end over all of `extent`."""
    starts, ends = {start for start, _ in spans}, {start + length for start, length in spans}
    return {*starts, extent} == {0, *ends} and sum(length for _, length in spans) == extent


def reassembled(total: Value) -> Value | None:
    """A view of a library's 16-bit result, if `total` adds up all its pieces, each padded with zeros. This keeps the
    sign of a zero, which the sum would lose."""
    pieces = _padded_terms(total)
    axes = {axis for starts, _ in pieces for axis, at in enumerate(starts) if at != 0}
    if len(axes) != 1:
        return None
    (axis,), (_, first) = axes, pieces[0]
    whole = source_of(first)
    if not isinstance(whole.op, Part) or any(source_of(x) is not whole for _, x in pieces):
        return None
    covered = cover([(starts[axis], x.shape[axis]) for starts, x in pieces], total.shape[axis])
    if not (covered and whole.size == total.size == sum(x.size for _, x in pieces)):
        return None

    # A piece may have length 1 along `axis`, and then does not tell where that axis goes.
    index = index_symbols(first.shape)
    others = [number for number in slowest_first(position_in_source(first, index), index) if number != axis]
    for place in range(total.ndim):
        order = (*others[:place], axis, *others[place:])
        shape = [total.shape[number] for number in order]
        if all(_lies_at(x, starts, order, shape) for starts, x in pieces):
            return transpose(reshape(cast(whole, total.dtype), shape), inverse(order))
    return None


def _padded_terms(total: Value) -> list[tuple[Shape, Value]]:
    """Where each term of `total` starts among its zeros, and the term in 16 bits; or nothing, unless all are such."""
    terms = [total]
    while len(terms) < MOST_PIECES and (pair := next((x for x in terms if x.op is each.add), None)):
        terms.remove(pair)
        terms += pair.operands
    pieces = [
        (x.op.starts, unconverted(x.operands[1]))
        for x in terms
        if isinstance(x.op, Overlay)
        and set(x.op.steps) == {1}
        and uniform_number(x.operands[0]) == 0
        and widened_from(x.operands[1])
    ]
    return pieces if len(pieces) == len(terms) else []


def _lies_at(piece: Value, starts: Shape, order: tuple[int, ...], shape: list[Dim]) -> bool:
    index = index_symbols(piece.shape)
    return position_in_source(piece, index) == dims.ravel([starts[axis] + index[axis] for axis in order], shape)
