"""Products with a quantized matrix."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import add

from ferrule.core.dims import Dim
from ferrule.ir.composite import Composite
from ferrule.ir.elementwise import cast
from ferrule.ir.joining import concatenate, section
from ferrule.ir.layout import Transient
from ferrule.ir.matmul import MatMul, swap
from ferrule.ir.panels import panels
from ferrule.ir.quantized import Dequantize, Packing
from ferrule.ir.value import TensorType, Value


@dataclass(frozen=True)
class QuantizedMatMul(Composite):
    """a @ w, or with `transposed` a @ w.T, in the type of `a`. The other operands are the parts of `w`.

    With `rounds`, a back end may round `a` to 8 bits for integer dot products.
    """

    packing: Packing
    transposed: bool
    rounds: bool

    def infer(self, a: TensorType, codes: TensorType, *others: TensorType) -> TensorType:
        return replace(a, shape=(a.shape[0], codes.shape[0] if self.transposed else self.packing.length))

    def decompose(self, a: Value, *parts: Value) -> Value:
        """Ordinary products with panels of the rows of `w`, each of which is in memory only while it is used."""
        anew = Transient(a.serial)

        def product(start: Dim, rows: Dim) -> Value:
            panel = self.packing.each_by_rows(lambda part: anew(section(part, 0, start, rows)), parts)
            w = cast(Dequantize(self.packing)(*panel), a.dtype)
            return MatMul()(a, swap(w)) if self.transposed else MatMul()(section(a, 1, start, rows), w)

        products = [product(*panel) for panel in panels(parts[0].shape[0], self.packing.length)]
        return concatenate(products, 1) if self.transposed else reduce(add, products)
