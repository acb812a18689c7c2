"""Looking up the rows of a table."""

import math
from dataclasses import dataclass, replace

from ferrule.core.dtypes import DataType
from ferrule.ir import elementwise as each
from ferrule.ir.composite import Composite
from ferrule.ir.elementwise import as_float, cast, where
from ferrule.ir.indexing import Gather, positions, scatter_add, scatter_into
from ferrule.ir.reductions import reduce, total
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import full


@dataclass(frozen=True)
class Embed(Composite):
    """The rows of a table (count, features) at indices (length, 1), shrunk to a `p`-norm of `max_norm` if given.

    The gradient takes no notice of the shrinking, and gives none to the row `padding`. With `by_frequency`,
    a row's gradient is the average of those of its uses, not their sum.
    """

    padding: int | None
    by_frequency: bool
    max_norm: float | None
    p: float

    def infer(self, table: TensorType, indices: TensorType) -> TensorType:
        return replace(table, shape=(indices.shape[0], table.shape[1]))

    def decompose(self, table: Value, indices: Value) -> Value:
        rows = Gather(0)(table, indices)
        return rows if self.max_norm is None else cast(rows * self._factors(rows), rows.dtype)

    def gradient(self, dy: Value, y: Value, table: Value, indices: Value) -> tuple[Value | None, ...]:
        count = table.shape[0]
        sums = scatter_add(indices, as_float(dy), 0, count)
        if self.by_frequency:
            sums /= each.maximum(scatter_add(indices, full(indices.shape, 1, DataType.INT32), 0, count), 1)
        if self.padding is not None:
            sums = where(each.equal(positions(table.shape, 0), self.padding), 0, sums)
        return cast(sums, table.dtype), None

    def renormalized(self, table: Value, indices: Value) -> Value:
        """`table` with the rows at `indices` shrunk."""
        factors = self._factors(Gather(0)(table, indices))
        untouched = full((table.shape[0], 1), 1, factors.dtype)
        return cast(table * scatter_into(untouched, indices, factors, 0, overwrite=True), table.dtype)

    def _factors(self, rows: Value) -> Value:
        sizes = abs(as_float(rows))
        norms = reduce(each.maximum, sizes, [1]) if self.p == math.inf else total(sizes**self.p, [1]) ** (1 / self.p)
        return where(norms > self.max_norm, self.max_norm / (norms + 1e-7), 1)
