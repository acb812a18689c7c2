"""Sums of products in Einstein's notation."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from itertools import combinations
from typing import Any, NamedTuple

from ferrule.core import dims
from ferrule.core.arguments import text
from ferrule.core.dims import Dim
from ferrule.core.dtypes import promote, working_type
from ferrule.core.errors import ArgumentError, ShapeError
from ferrule.graph.operations import Context, operation
from ferrule.graph.tensor import Tensor, apply, tensors
from ferrule.ir.elementwise import cast
from ferrule.ir.indexing import Gather, positions
from ferrule.ir.matmul import matmul
from ferrule.ir.reductions import total
from ferrule.ir.value import Value
from ferrule.ir.views import assume_shape, reshape, squeeze, transpose

TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
USUAL_LENGTH = 64  # What a named axis counts as when the order of the products is chosen.

Labels = tuple[str, ...]


def einsum(subscripts: str, *operands: Any) -> Tensor:
    """NumPy's `einsum`, such as `einsum("bqd,bkd->bqk", q, k)`.

    `...` stands for axes that broadcast, and a label that an operand repeats takes its diagonal. Without `->`
    the result has the labels that occur once, in alphabetical order. Operands are multiplied two at a time,
    those with the smallest product first.
    """
    return apply("einsum", *tensors(*operands), subscripts=text("subscripts", subscripts).replace(" ", ""))


class Labelled(NamedTuple):
    value: Value
    labels: Labels

    def only(self, wanted: Collection[str]) -> "Labelled":
        """Summed over the labels that are not `wanted`."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        return Labelled(squeeze(total(self.value, axes), axes), tuple(x for x in self.labels if x in wanted))

    def arranged(self, *groups: Sequence[str]) -> Value:
        """With an axis for each of `groups`, into which those of its labels are merged."""
        axes = [[self.labels.index(label) for label in group if label in self.labels] for group in groups]
        ordered = transpose(self.value, (axis for group in axes for axis in group))
        return reshape(ordered, (dims.product(self.value.shape[axis] for axis in group) for group in axes))


@operation("einsum")
def _einsum(context: Context, *sources: Value, subscripts: str) -> Value:
    inputs, output = _parse(subscripts, sources)
    lengths: dict[str, Dim] = {}
    for x, labels in zip(sources, inputs, strict=True):
        for label, length in zip(labels, x.shape, strict=True):
            if lengths.get(label, 1) == 1:
                lengths[label] = length
    dtype = reduce(promote, (x.dtype for x in sources))
    shapes = " and ".join(str(x.shape) for x in sources)
    message = f"in {subscripts!r}, axes with one label must have one length, but the shapes are {shapes}."
    terms = [
        _term(cast(x, working_type(dtype)), labels, lengths, message) for x, labels in zip(sources, inputs, strict=True)
    ]

    def kept(pair: tuple[int, int]) -> set[str]:
        """The labels of a pair of terms that the result or another term needs."""
        others = {label for number, term in enumerate(terms) if number not in pair for label in term.labels}
        return {label for number in pair for label in terms[number].labels} & {*others, *output}

    def size(pair: tuple[int, int]) -> Dim:
        return dims.product(n if isinstance(n := lengths[label], int) else USUAL_LENGTH for label in kept(pair))

    while len(terms) > 1:
        first, second = min(combinations(range(len(terms)), 2), key=lambda pair: dims.bound(size(pair)))
        terms[first] = _multiply(terms[first], terms[second], kept((first, second)), lengths)
        del terms[second]
    return cast(terms[0].only(output).arranged(*([label] for label in output)), dtype)


def _parse(subscripts: str, sources: Sequence[Value]) -> tuple[list[Labels], Labels]:
    """The labels of each operand and of the result. The axes of an ellipsis are numbered from the last."""
    left, arrow, right = subscripts.partition("->")
    matches = [TERM.fullmatch(term) for term in (*left.split(","), right)]
    terms = [match.groups("") for match in matches if match]
    if len(terms) != len(matches):
        raise ArgumentError(f"each term of {subscripts!r} must consist of letters and at most one '...'.")
    if len(terms) - 1 != len(sources):
        raise ArgumentError(f"{subscripts!r} names {len(terms) - 1} operands, but {len(sources)} were given.")

    def dotted(count: int) -> Labels:
        return tuple(str(number) for number in reversed(range(count)))

    inputs, widest = [], 0
    for (before, dots, after), x in zip(terms, sources, strict=False):
        spare = x.ndim - len(before + after)
        if spare < 0 or (spare and not dots):
            raise ShapeError(f"the term {before + dots + after!r} does not have a label for each axis of {x.shape}.")
        inputs.append((*before, *dotted(spare), *after))
        widest = max(widest, spare)
    uses = Counter(label for labels in inputs for label in labels if label.isalpha())
    if not arrow:
        return inputs, (*dotted(widest), *sorted(label for label in uses if uses[label] == 1))
    before, dots, after = terms[-1]
    if len(set(before + after)) < len(before + after) or not set(before + after) <= set(uses):
        raise ArgumentError(f"each label of the result of {subscripts!r} must occur there once, and in an operand.")
    return inputs, (*before, *dotted(widest if dots else 0), *after)


def _term(x: Value, labels: Labels, lengths: Mapping[str, Dim], message: str) -> Labelled:
    """`x` without the axes along which it broadcasts, and with each label once."""
    for label in labels:
        if len({x.shape[axis] == 1 for axis, other in enumerate(labels) if other == label}) > 1:
            raise ShapeError(message)
    idle = [axis for axis, label in enumerate(labels) if x.shape[axis] == 1 != lengths[label]]
    names = [label for axis, label in enumerate(labels) if axis not in idle]
    x = assume_shape(squeeze(x, idle), tuple(lengths[label] for label in names), message)
    for axis in reversed(range(len(names))):
        if (first := names.index(names[axis])) != axis:
            x = squeeze(Gather(axis)(x, positions(x.shape, first)), [axis])
            del names[axis]
    return Labelled(x, tuple(names))


def _multiply(a: Labelled, b: Labelled, kept: set[str], lengths: Mapping[str, Dim]) -> Labelled:
    """The product of two terms, summed over the labels that are not `kept`."""
    a, b = a.only({*kept, *b.labels}), b.only({*kept, *a.labels})
    rows, columns = [x for x in a.labels if x not in b.labels], [x for x in b.labels if x not in a.labels]
    summed = [label for label in a.labels if label not in kept]
    if not (summed and rows + columns):
        apart = [[label] for label in (*a.labels, *columns)]
        return Labelled(a.arranged(*apart) * b.arranged(*apart), (*a.labels, *columns)).only(kept)
    batch = [label for label in a.labels if label in b.labels and label in kept]
    leading = [[label] for label in batch]
    product = matmul(a.arranged(*leading, rows, summed), b.arranged(*leading, summed, columns))
    labels = (*batch, *rows, *columns)
    return Labelled(reshape(product, (lengths[label] for label in labels)), labels)
