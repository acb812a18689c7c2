"""Cutting a data set into batches."""

from collections.abc import Iterator, Mapping
from typing import Any

from ferrule.core import dims
from ferrule.core.arguments import integer
from ferrule.core.dtypes import HostArray
from ferrule.core.errors import DataTypeError, ShapeError, blaming
from ferrule.graph.runner import check_known
from ferrule.graph.tensor import Tensor
from ferrule.runtime.feeding import host_array


class Batches:
    """`data` by input name, cut along the first axis.

    If inputs start with a named axis, the first such name is the batch's, and other inputs are passed whole.
    """

    def __init__(self, data: Mapping[str, Any], inputs: Mapping[str, Tensor], batch_size: int) -> None:
        if not isinstance(data, Mapping):
            raise DataTypeError(f"data must map input names to arrays, but is a {type(data).__name__}.")
        check_known(data, inputs)
        self.batch_size = integer("batch_size", batch_size, least=1)
        leading = {name: inputs[name].shape[0] for name in inputs if name in data and inputs[name].ndim}
        axis = next(filter(dims.as_symbol, leading.values()), None)
        self._whole = dict(data)
        self._cut: dict[str, HostArray] = {}
        for name, length in leading.items():
            if axis in (None, length):
                with blaming(f"input {name!r}"):
                    self._cut[name] = host_array(self._whole.pop(name))
        counts = {name: array.shape[0] if array.ndim else 0 for name, array in self._cut.items()}
        if len(set(counts.values())) != 1 or 0 in counts.values():
            raise ShapeError(
                f"inputs {list(inputs)} need the same number of samples, at least one, but the data has {counts}."
            )
        self.samples = max(counts.values())

    def __len__(self) -> int:
        return -(-self.samples // self.batch_size)

    def each(self, order: HostArray | None = None) -> Iterator[tuple[dict[str, Any], int]]:
        """Each batch and its number of samples. They come as they lie, or as the indices in `order` say."""
        for start in range(0, self.samples, self.batch_size):
            rows = slice(start, start + self.batch_size)
            batch = {name: array[rows if order is None else order[rows]] for name, array in self._cut.items()}
            yield self._whole | batch, min(self.batch_size, self.samples - start)
