"""Making one wide product of several that share their left operand, such as those for queries, keys and values.

The joined weights are prepared once, so this is only for weights that stay as they are. It may change the order
of a sum, but not what is rounded.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

from ferrule.core import dims
from ferrule.core.dims import Shape
from ferrule.ir.elementwise import Cast, Elementwise
from ferrule.ir.function import Function
from ferrule.ir.joining import MOST_JOINED, concatenate, sections
from ferrule.ir.layout import Keep
from ferrule.ir.leaves import Constant, Literal, State
from ferrule.ir.matmul import MatMul, swap
from ferrule.ir.products import unconverted, widened
from ferrule.ir.value import Value, originating
from ferrule.ir.views import Broadcast, Reshape, Transpose, View, broadcast, reshape
from ferrule.passes.precision import widened_from
from ferrule.passes.rewrite import rewrite

LARGEST_WEIGHT = 2**20  # Elements. Beside a larger product, a launch costs too little to be worth a copy.
Users = Mapping[Value, Sequence[Value]]


def merge_siblings(function: Function, fewest_rows: int) -> Function:
    function = rewrite(function, [])  # Each product has rounded the left operand for itself.
    users: dict[Value, list[Value]] = defaultdict(list)
    for value in function.values:
        for operand in value.operands:
            users[operand].append(value)
    families: dict[tuple[MatMul, Value], list[Value]] = defaultdict(list)
    for y in function.values:
        if isinstance(y.op, MatMul) and y.ndim == 2 and _is_own_weight(y.operands[1], function, users):
            families[y.op, y.operands[0]].append(y)
    ends: dict[Value, list[list[Value]]] = {}
    for family in families.values():
        if 1 < len(family) <= MOST_JOINED and dims.bound(family[0].shape[0]) >= fewest_rows:
            steps = _common_steps(family, function, users)
            # Work that only one of them goes on to would lose its place in the epilogue.
            if all(isinstance(user.op, View) for y in steps[-1] for user in users[y]):
                ends |= dict.fromkeys(steps[-1], steps)

    new: dict[Value, Value] = {}
    for value in function.values:
        if value in ends and value not in new:
            with originating(value.origin):
                new.update(zip(ends[value][-1], _merged(ends[value], new), strict=True))
        elif value not in new:
            new[value] = Value(value.op, tuple(new[operand] for operand in value.operands), value.origin)
    return function.with_results(new.__getitem__)


def _stored(x: Value, function: Function) -> list[Value]:
    """`x` and all behind it, if it only rearranges or converts a tensor that the function leaves as it is."""
    chain = [x]
    while isinstance(x.op, Reshape | Transpose | Broadcast | Cast):
        (x,) = x.operands
        chain.append(x)
    stays = isinstance(x.op, Constant | Literal) or (isinstance(x.op, State) and function.is_lasting(x.op.index))
    return chain if stays and x.dtype.is_float else []


def _is_own_weight(w: Value, function: Function, users: Users) -> bool:
    """If anything else reads a weight too, the joined copy would not take its place."""
    chain = _stored(w, function)
    is_small = isinstance(w.size, int) and 0 < w.size <= LARGEST_WEIGHT
    return bool(chain) and is_small and all(len(users[x]) == 1 for x in chain)


def _common_steps(products: list[Value], function: Function, users: Users) -> list[list[Value]]:
    """The `products`, and each step that all of them go through alike, such as adding a bias."""

    def form(x: Value) -> object:
        (y,) = users[x]
        if isinstance(y.op, Reshape):
            return y.shape[:-1] if y.shape[-1:] == x.shape[-1:] else None
        others = [operand for operand in y.operands if operand is not x]
        fits = isinstance(y.op, Elementwise | Cast) and all(_row_of(other, function) for other in others)
        return (y.op, y.operands.index(x), *(other.dtype for other in others)) if fits else None

    steps = [products]
    while (
        all(len(users[x]) == 1 for x in steps[-1])
        and len(forms := set(map(form, steps[-1]))) == 1
        and None not in forms
    ):
        steps.append([users[x][0] for x in steps[-1]])
    return steps


def _row_of(x: Value, function: Function) -> bool:
    """Whether `x` repeats one stored row or number."""
    row = x.operands[0] if isinstance(x.op, Broadcast) else x
    return dims.product(row.shape[:-1]) == 1 and bool(_stored(x, function))


def _merged(steps: list[list[Value]], new: Mapping[Value, Value]) -> Sequence[Value]:
    """The last of `steps`, as sections of one wide value."""
    weights = [y.operands[1] for y in steps[0]]
    widths = [w.shape[1] for w in weights]
    # A back end chooses the kind of product by whether its operand is transposed.
    turned = isinstance(weights[0].op, Transpose)
    joined = swap(_joined(list(map(swap, weights)), 0)) if turned else _joined(weights, 1)
    wide = steps[0][0].op(new[steps[0][0].operands[0]], joined)
    for before, after in pairwise(steps):
        shape = (*after[0].shape[:-1], sum(widths))
        if isinstance(after[0].op, Reshape):
            wide = reshape(wide, shape)
            continue
        columns = zip(*(y.operands for y in after), strict=True)
        wide = Value(after[0].op, tuple(wide if xs[0] is before[0] else _joined_rows(xs, shape) for xs in columns))
    return sections(wide, wide.ndim - 1, widths)


def _joined_rows(operands: Sequence[Value], shape: Shape) -> Value:
    ones = (1,) * (len(shape) - 1)
    rows = [broadcast(x.operands[0], (*ones, x.shape[-1])) if isinstance(x.op, Broadcast) else x for x in operands]
    return broadcast(Keep()(_joined(rows, len(ones))), shape)


def _joined(parts: Sequence[Value], axis: int) -> Value:
    """Parts that are stored in 16 bits stay so, which keeps their product a 16-bit one."""
    if len(stored := set(map(widened_from, parts))) == 1 and None not in stored:
        return widened(concatenate(list(map(unconverted, parts)), axis))
    return concatenate(parts, axis)
