"""Cutting a data set into batches."""

from collections.abc import Iterator, Mapping
from typing import Any

from ferrule.core import dims
from ferrule.core.arguments import integer
from ferrule.core.dims import Dim, Shape, Symbol
from ferrule.core.dtypes import HostArray
from ferrule.core.errors import DataTypeError, ShapeError, blaming
from ferrule.graph.routine import check_known
from ferrule.graph.tensor import Tensor
from ferrule.runtime.feeding import host_array

BATCH = Symbol("batch").dim


class Batches:
    """`data` by input name, cut along the axis of samples, wherever an input has it. Other inputs are passed whole.

    That axis is the one named "batch", or else the first named axis that an input starts with. If there is none,
    it is the first axis of every input.
    """

    def __init__(self, data: Mapping[str, Any], inputs: Mapping[str, Tensor], batch_size: int) -> None:
        if not isinstance(data, Mapping):
            raise DataTypeError(f"data must map input names to arrays, but is a {type(data).__name__}.")
        check_known(data, inputs)
        self.batch_size = integer("batch_size", batch_size, least=1)
        shapes = {name: x.shape for name, x in inputs.items() if name in data and x.ndim}
        self._axis = _axis_of_samples(list(shapes.values()))
        self._whole = dict(data)
        self._cut: dict[str, tuple[HostArray, list[int]]] = {}
        for name, shape in shapes.items():
            if positions := self._positions(shape):
                with blaming(f"input {name!r}"):
                    self._cut[name] = _checked(host_array(self._whole.pop(name)), shape, positions), positions
        counts = {name: array.shape[positions[0]] for name, (array, positions) in self._cut.items()}
        if len(set(counts.values())) != 1 or 0 in counts.values():
            raise ShapeError(
                f"inputs {list(inputs)} need the same number of samples, at least one, but the data has {counts}."
            )
        self.samples: int = max(counts.values())
        for name, shape in shapes.items() if self._axis is None else ():
            if min(self.batch_size, self.samples) != shape[0] or self.samples % shape[0] != 0:
                raise ShapeError(
                    f"input {name!r} has shape {shape}, but {self.samples} samples with batch_size={batch_size} give "
                    f"a batch of another length. Declare its first axis as 'batch'."
                )

    def __len__(self) -> int:
        return -(-self.samples // self.batch_size)

    def axis_in(self, output: str, shape: Shape) -> int:
        """The axis along which the batches of an output can be joined."""
        positions = self._positions(shape)
        if len(positions) != 1 or (self._axis is None and shape[0] != min(self.batch_size, self.samples)):
            raise ShapeError(f"output {output!r} has shape {shape}, not one axis that runs over the samples.")
        return positions[0]

    def each(self, order: HostArray | None = None) -> Iterator[tuple[dict[str, Any], int]]:
        """Each batch and its number of samples. They come as they lie, or as the indices in `order` say."""
        for start in range(0, self.samples, self.batch_size):
            rows = slice(start, start + self.batch_size)
            batch = dict(self._whole)
            for name, (array, positions) in self._cut.items():
                for axis in positions:
                    array = array[(*[slice(None)] * axis, rows if order is None else order[rows])]
                batch[name] = array
            yield batch, min(self.batch_size, self.samples - start)

    def _positions(self, shape: Shape) -> list[int]:
        """The axes of a tensor of `shape` that run over the samples."""
        if self._axis is None:
            return [0] if shape else []
        return [axis for axis, length in enumerate(shape) if length == self._axis]


def _axis_of_samples(shapes: list[Shape]) -> Dim | None:
    if any(BATCH in shape for shape in shapes):
        return BATCH
    return next((shape[0] for shape in shapes if dims.as_symbol(shape[0])), None)


def _checked(array: HostArray, shape: Shape, positions: list[int]) -> HostArray:
    if array.ndim != len(shape) or len({array.shape[axis] for axis in positions}) > 1:
        raise ShapeError(f"expected all the samples in an array of shape {shape}, but got {array.shape}.")
    return array
