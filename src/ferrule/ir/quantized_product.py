"""Products with a quantized matrix."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import add

from ferrule.core import dims
from ferrule.ir.composite import Composite
from ferrule.ir.joining import concatenate, section
from ferrule.ir.layout import Transient
from ferrule.ir.matmul import MatMul, swap
from ferrule.ir.quantized import Dequantize, Packing
from ferrule.ir.value import TensorType, Value

SMALLEST_PANEL, LARGEST_PANEL = 2**18, 2**23  # In elements. Between these, a panel is a quarter of its matrix.
PANEL_ROWS = 64  # A panel's rows are a multiple of this, so that it has whole tiles.


def panel_height(rows: int, length: int) -> int:
    """How many of a matrix's `rows`, each of `length` elements, are dequantized at a time."""
    elements = min(max(rows * length // 4, SMALLEST_PANEL), LARGEST_PANEL)
    return -(-elements // (length * PANEL_ROWS)) * PANEL_ROWS


@dataclass(frozen=True)
class QuantizedMatMul(Composite):
    """a @ w, or with `transposed` a @ w.T, for float32 `a` and the matrix `w` whose parts are the other operands.

    With `rounds`, a back end may round `a` to 8 bits for integer dot products.
    """

    packing: Packing
    transposed: bool
    rounds: bool

    def infer(self, a: TensorType, codes: TensorType, *others: TensorType) -> TensorType:
        return replace(a, shape=(a.shape[0], codes.shape[0] if self.transposed else self.packing.length))

    def decompose(self, a: Value, *operands: Value) -> Value:
        """Ordinary products with panels of the rows of `w`, each of which is in memory only while it is used."""
        parts, count, length = self.packing.parts(operands).present(), operands[0].shape[0], self.packing.length
        height = panel_height(dims.bound(count), length)
        products, anew = [], Transient(a.serial)
        for top in range(0, max(dims.bound(count), 1), height):
            start = dims.minimum(top, count)
            rows = dims.minimum(height, count - start)
            panel = (x if name == "table" else anew(section(x, 0, start, rows)) for name, x in parts.items())
            w = Dequantize(self.packing)(*panel)
            products.append(MatMul()(a, swap(w)) if self.transposed else MatMul()(section(a, 1, start, rows), w))
        return concatenate(products, 1) if self.transposed else reduce(add, products)
