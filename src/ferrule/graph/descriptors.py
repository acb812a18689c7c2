"""A tensor's shape, type and sequence lengths as one value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.core import dims
from ferrule.core.arguments import integer
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError, FerruleError, ShapeError
from ferrule.graph.node import nodes_behind
from ferrule.graph.tensor import Tensor, lengths
from ferrule.ir.value import TensorType
from ferrule.runtime.feeding import host_array


@dataclass(frozen=True, init=False)
class TensorDescriptor:
    """What `Tensor.descriptor` gives, and what `Graph.input` takes in place of a shape and a type.

    A string in `shape` names an axis. With `sequence_lengths`, the shape starts with (batch, steps), and each sample
    is padded at the end. An `LSTM` that is called on such an input uses those lengths.
    """

    shape: Shape
    dtype: DataType
    """The type of the elements."""
    sequence_lengths: tuple[int, ...] | None

    def __init__(
        self, shape: Sequence[Dim | str], dtype: DataType | str = "float32", *, sequence_lengths: Any = None
    ) -> None:
        try:
            sizes = lengths(shape)
        except FerruleError as error:  # Other libraries write None or -1.
            error.add_note("An axis that varies is given by a name, such as 'batch'.")
            raise
        steps = None if sequence_lengths is None else _checked(sequence_lengths, sizes)
        vars(self).update(vars(TensorType(sizes, DataType(dtype))), sequence_lengths=steps)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def strides(self) -> Shape:
        """The bytes from one element to the next along each axis, in row-major order."""
        return tuple(dims.product(self.shape[axis + 1 :]) * self.dtype.itemsize for axis in range(self.ndim))

    @property
    def nbytes(self) -> Dim:
        """The bytes of all elements."""
        return dims.product(self.shape) * self.dtype.itemsize

    @property
    def sorted_sequences(self) -> bool:
        """Whether there are sequence lengths, and the longest come first."""
        steps = self.sequence_lengths
        return steps is not None and list(steps) == sorted(steps, reverse=True)

    @property
    def batch_size_per_sequence_step(self) -> tuple[int, ...] | None:
        """For each step of the longest sequence, how many sequences have it. None without sequence lengths."""
        if (steps := self.sequence_lengths) is None:
            return None
        return tuple(sum(length > step for length in steps) for step in range(max(steps, default=0)))


def declared_lengths(x: Tensor) -> tuple[int, ...] | None:
    """The sequence lengths of `x`, if it is an input that has some.

    What was computed from such an input may or may not have its padding in the same places, so that is not guessed.
    """
    for name, origin in x.graph.inputs.items():
        is_alike = origin.descriptor.sequence_lengths is not None and set(origin.shape[:2]) == set(x.shape[:2])
        if is_alike and origin is not x and origin._node in nodes_behind([x], {}):
            raise ArgumentError(
                f"its source comes from the input {name!r}, whose sequence lengths do not pass on to other tensors. "
                f"Pass lengths=graph.inputs[{name!r}].descriptor.sequence_lengths, or other lengths."
            )
    return x.descriptor.sequence_lengths


def _checked(sequence_lengths: Any, shape: Shape) -> tuple[int, ...]:
    given = host_array(sequence_lengths)
    if len(shape) < 2 or given.shape != shape[:1] or not isinstance(shape[1], int):
        raise ShapeError(
            f"sequence_lengths needs one length for each sample of a fixed shape (batch, steps, ...), but has shape "
            f"{given.shape} for {shape}. Lengths that change from call to call are an input of their own."
        )
    steps = tuple(integer("a sequence length", length, least=0) for length in given.tolist())
    if max(steps, default=0) > shape[1]:
        raise ShapeError(f"a sequence has length {max(steps)}, but the shape {shape} has only {shape[1]} steps.")
    return steps
