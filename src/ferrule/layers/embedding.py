"""Embedding."""

import math
from typing import Any

import numpy as np

from ferrule.core.arguments import flag, integer, number
from ferrule.core.dtypes import HostArray
from ferrule.core.errors import ArgumentError, OutOfRangeError, ShapeError
from ferrule.graph.initializers import Initializer, first_values
from ferrule.graph.layer import INTEGERS, Layer
from ferrule.graph.operations import Context, operation
from ferrule.graph.tensor import Tensor, apply
from ferrule.ir.embedding import Embed
from ferrule.ir.indexing import checked
from ferrule.ir.value import Value
from ferrule.ir.views import reshape


class Embedding(Layer):
    """y = weight[indices], taking integers (...) to (..., features). An index outside the `count` rows is an error.

    The row `padding_index` gets no gradient, and starts as zeros unless `init` gives the values themselves.
    With `max_norm`, each row that is looked up is shrunk to that `p_norm`, in the table too, in either mode.
    With `scale_by_frequency`, a row's gradient is divided by the number of its uses in the batch.
    """

    _source_types = INTEGERS

    def __init__(
        self,
        count: int,
        features: int,
        *,
        padding_index: int | None = None,
        max_norm: float | None = None,
        p_norm: float = 2,
        scale_by_frequency: bool = False,
        init: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self._settings = {
            "count": integer("count", count, least=1),
            "features": integer("features", features, least=1),
            "padding_index": None if padding_index is None else integer("padding_index", padding_index),
            "max_norm": None if max_norm is None else number("max_norm", max_norm, above=0),
            "p_norm": math.inf if p_norm == math.inf else number("p_norm", p_norm, above=0),
            "scale_by_frequency": flag("scale_by_frequency", scale_by_frequency),
            "init": init,
        }
        if padding_index is not None and not -count <= padding_index < count:
            raise OutOfRangeError(f"padding_index is {padding_index}, but the table has only {count} rows.")
        if max_norm is None and p_norm != 2:
            raise ArgumentError("p_norm has no effect without max_norm.")

    def forward(self, indices: Tensor) -> Tensor:
        settings = dict(self._settings)
        shape, init = (settings.pop("count"), settings.pop("features")), settings.pop("init")
        init = Initializer.NORMAL if init is None else init
        if settings["padding_index"] is not None:
            settings["padding_index"] %= shape[0]
            if isinstance(init, str) or callable(init):
                init = self._with_zero_row(init, shape, settings["padding_index"])
        return apply("embedding", indices, self.parameter("weight", shape, init), **settings)

    def _with_zero_row(self, init: Any, shape: tuple[int, ...], row: int) -> Any:
        graph = self._current_graph()
        drawn = first_values(init, self._child_path("weight"), shape, graph._dtype, graph.seed)

        def draw(*_: object) -> HostArray:
            values = np.array(drawn())
            values[row] = 0
            return values

        return draw


@operation("embedding")
def _embedding(
    context: Context,
    indices: Value,
    table: Value,
    *,
    padding_index: int | None,
    max_norm: float | None,
    p_norm: float,
    scale_by_frequency: bool,
) -> Value:
    if table.ndim != 2:
        raise ShapeError(f"the table must have shape (count, features), but has {table.shape}.")
    embed = Embed(padding_index, scale_by_frequency, max_norm, p_norm)
    listed = reshape(checked(indices, table.shape[0]), (indices.size, 1))
    if max_norm is not None:
        context.update(table, lambda old: embed.renormalized(old, listed))
    return reshape(embed(table, listed), (*indices.shape, table.shape[1]))
