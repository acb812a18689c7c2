"""Products with a matrix that is computed as it is needed, because it is too large to hold."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import add

from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.ir.composite import Composite
from ferrule.ir.elementwise import cast
from ferrule.ir.joining import section
from ferrule.ir.layout import Recompute, Transient
from ferrule.ir.matmul import matmul, swap
from ferrule.ir.reductions import sum_to
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import assume_shape, common_shape

SMALLEST_PANEL, LARGEST_PANEL = 2**18, 2**23  # In elements. Between these, a panel is a quarter of its matrix.
PANEL_ROWS = 64  # A panel's rows are a multiple of this, so that it has whole tiles.


def panels(rows: Dim, length: int) -> list[tuple[Dim, Dim]]:
    """The first row and the height of each panel of a matrix whose rows have `length` elements."""
    elements = min(max(dims.bound(rows) * length // 4, SMALLEST_PANEL), LARGEST_PANEL)
    height = -(-elements // (length * PANEL_ROWS)) * PANEL_ROWS
    starts = (dims.minimum(top, rows) for top in range(0, max(dims.bound(rows), 1), height))
    return [(start, dims.minimum(height, rows - start)) for start in starts]


@dataclass(frozen=True)
class PanelledMatMul(Composite):
    """a @ b, whose batch axes broadcast. A side that is `computed` is in memory one panel of the depth at a time."""

    computed: tuple[bool, bool]

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return replace(a, shape=(*common_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def decompose(self, a: Value, b: Value) -> Value:
        depth, anew = a.shape[-1], Transient(max(a.serial, b.serial))
        largest = max(dims.bound(x.size) for x, computed in zip((a, b), self.computed, strict=True) if computed)
        spans = panels(depth, max(largest // max(dims.bound(depth), 1), 1))

        def panel(x: Value, computed: bool, axis: int, span: tuple[Dim, Dim]) -> Value:
            part = section(Recompute()(x) if computed else x, x.ndim + axis, *span)
            return anew(part) if computed else part

        left, right = self.computed
        return reduce(add, [matmul(panel(a, left, -1, span), panel(b, right, -2, span)) for span in spans])

    def gradient(self, dy: Value, y: Value, a: Value, b: Value) -> tuple[Value | None, ...]:
        left, right = self.computed
        return sum_to(in_panels(dy, swap(b), False, right), a.shape), sum_to(
            in_panels(swap(a), dy, left, False), b.shape
        )


def in_panels(a: Value, b: Value, left: bool, right: bool) -> Value:
    """`matmul` of matrices, of which the `left` or the `right` may be one that must not be held whole."""
    product = matmul(a, b)  # It also checks the shapes.
    if not (left or right):
        return product

    b = assume_shape(b, (*b.shape[:-2], a.shape[-1], b.shape[-1]), f"cannot multiply shapes {a.shape} and {b.shape}.")
    return PanelledMatMul((left, right))(cast(a, product.dtype), cast(b, product.dtype))
