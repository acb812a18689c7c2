"""A data set as batches: arrays that are cut here, or an iterable whose batches are cut already."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ferrule.core import dims
from ferrule.core.arguments import integer
from ferrule.core.dims import Dim, Shape, Symbol
from ferrule.core.dtypes import HostArray
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError, blaming, listing, one
from ferrule.graph.configured import check_takes_one
from ferrule.graph.running.routine import check_known
from ferrule.graph.tensor import Tensor
from ferrule.runtime.feeding import host_array

BATCH = Symbol("batch").dim
BATCH_SIZE = 256
"""The default for arrays that are only evaluated or predicted."""

DataSet: TypeAlias = Mapping[str, Any] | Iterable[Any] | Callable[[int], Iterable[Any]]
Room = Callable[[str, tuple[int, ...], np.dtype[Any]], HostArray]
"""Gives the memory into which an input's samples are gathered, from its name, shape and type."""


class Batch(NamedTuple):
    """`read` gives the arrays by input name. That may take time, and any thread can do it."""

    samples: int
    read: Callable[[Room | None], Mapping[str, Any]]


class Seat(NamedTuple):
    """One of `size` ranks that share each batch."""

    rank: int = 0
    size: int = 1

    def part(self, samples: int, batch_size: int) -> range:
        """This rank's rows of a batch. A short one goes to fewer ranks, since a batch norm needs two samples."""
        takers = min(self.size, max(samples // 2, 1) if batch_size >= 2 * self.size else samples)
        return range(*(min(rank, takers) * samples // takers for rank in (self.rank, self.rank + 1)))


ALONE = Seat()


def batches_of(
    data: DataSet,
    inputs: Mapping[str, Tensor],
    batch_size: int | None,
    *,
    default: int | None = None,
    seat: Seat = ALONE,
) -> Arrays | Stream:
    """`data` for `inputs`. Arrays are cut to the `default` size if there is no `batch_size`, and each batch
    of them is shared among the ranks."""
    batch_size = None if batch_size is None else integer("batch_size", batch_size, least=1)
    if isinstance(data, Mapping):
        if not (size := batch_size or default):
            raise ArgumentError("batch_size is needed to cut the arrays into batches.")
        return Arrays(data, inputs, size, seat)
    unnamed = isinstance(data, tuple | list) and len(inputs) > 1 and any(map(_is_array, data))
    if unnamed or _is_array(data) or isinstance(data, str | bytes) or not (_is_iterable(data) or callable(data)):
        raise DataTypeError(
            f"data must map input names ({listing(inputs)}) to arrays, or be an iterable of batches, "
            f"but is {one(type(data))}{' of arrays' if unnamed else ''}."
        )
    if callable(data) and not _is_iterable(data):
        check_takes_one("a function that gives batches", data, "the number of the epoch")
    return Stream(data, inputs, batch_size)


class SampleAxis:
    """The axis named "batch", or else the first named axis that an input starts with. If there is none, it is the
    first axis of every input."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        self._shapes = [tensor.shape for tensor in inputs if tensor.ndim]
        leading = (shape[0] for shape in self._shapes if dims.as_symbol(shape[0]))
        self.name: Dim | None = BATCH if any(BATCH in shape for shape in self._shapes) else next(leading, None)

    def positions(self, shape: Shape) -> list[int]:
        """The axes of a tensor of `shape` that run over the samples."""
        if self.name is None:
            return [0] if shape else []
        return [axis for axis, length in enumerate(shape) if length == self.name]

    def in_output(self, output: str, shape: Shape) -> int:
        """The axis along which the batches of an output can be joined."""
        positions = self.positions(shape)
        if len(positions) != 1 or (self.name is None and all(shape[0] != other[0] for other in self._shapes)):
            raise ShapeError(f"output {output!r} has shape {shape}, not one axis that runs over the samples.")
        return positions[0]


class Arrays:
    """`data` by input name, cut along the axis of samples, wherever an input has it. Other inputs are passed whole.

    Nothing is copied or converted but a batch at a time, so a memory-mapped array may be larger than memory.
    """

    repeatable = True

    def __init__(
        self, data: Mapping[str, Any], inputs: Mapping[str, Tensor], batch_size: int, seat: Seat = ALONE
    ) -> None:
        check_known(data, inputs)
        self._seat = seat
        given = {name: tensor for name, tensor in inputs.items() if name in data and tensor.ndim}
        self.batch_size, self.axis = batch_size, SampleAxis(given.values())
        self._whole = dict(data)
        self._cut: dict[str, tuple[HostArray, list[int]]] = {}
        for name, tensor in given.items():
            if positions := self.axis.positions(tensor.shape):
                with blaming(f"input {name!r}"):
                    self._cut[name] = _checked(host_array(self._whole.pop(name)), tensor.shape, positions), positions
        counts = {name: array.shape[positions[0]] for name, (array, positions) in self._cut.items()}
        if len(set(counts.values())) != 1 or 0 in counts.values():
            raise ShapeError(f"the inputs need the same number of samples, at least one, but the data has {counts}.")
        self.samples: int = max(counts.values())
        self.count = math.ceil(self.samples / batch_size)
        for name, tensor in given.items() if self.axis.name is None else ():
            if (
                min(batch_size, self.samples) != tensor.shape[0] * seat.size
                or self.samples % (tensor.shape[0] * seat.size) != 0
            ):
                shared = f" among {seat.size} ranks" * (seat.size > 1)
                raise ShapeError(
                    f"input {name!r} has shape {tensor.shape}, but {self.samples} samples with "
                    f"batch_size={batch_size}{shared} give a batch of another length. "
                    "Declare its first axis as 'batch'."
                )

    def each(self, epoch: int = 0, skip: int = 0, seed: Sequence[int] | None = None) -> Iterator[Batch]:
        """The batches after the first `skip`. The samples come as they lie, or in the order that `seed` draws."""
        order = None if seed is None else np.random.default_rng(seed).permutation(self.samples)
        for start in range(skip * self.batch_size, self.samples, self.batch_size):
            samples = min(self.batch_size, self.samples - start)
            own = self._seat.part(samples, self.batch_size)
            read = own or self._seat._replace(rank=0).part(samples, self.batch_size)  # Idle, it needs any to run on.
            rows = slice(start + read.start, start + read.stop)
            yield Batch(len(own), partial(self._read, rows if order is None else order[rows]))

    def _read(self, rows: slice | HostArray, room: Room | None) -> dict[str, Any]:
        batch = dict(self._whole)
        for name, (array, positions) in self._cut.items():
            if room and positions == [0] and array.flags.c_contiguous and not isinstance(rows, slice):
                out = room(name, (len(rows), *array.shape[1:]), array.dtype)
                array = array.take(rows, 0, out, mode="clip")  # The default mode would gather into a buffer first.
            else:
                for axis in positions:
                    array = array[(*[slice(None)] * axis, rows)]
            batch[name] = array
        return batch


class Stream:
    """The batches of an iterable, or of the one that a function gives for each epoch.

    A batch maps input names to arrays, or lists arrays in the order of `inputs`, or is the first of them alone.
    """

    samples = None

    def __init__(self, source: Any, inputs: Mapping[str, Tensor], batch_size: int | None) -> None:
        self.source, self._inputs, self.batch_size = source, inputs, batch_size
        self.axis, self.repeatable = SampleAxis(inputs.values()), not isinstance(source, Iterator)
        self._axes = {name: self.axis.positions(tensor.shape) for name, tensor in inputs.items()}
        self.count: int | None = None
        with suppress(TypeError):  # A loader has a length only if its data set does.
            self.count = len(source) if isinstance(source, Sized) else None

    def each(self, epoch: int = 0, skip: int = 0, seed: Sequence[int] | None = None) -> Iterator[Batch]:
        """The batches of `epoch` after the first `skip`, in an order that is the iterable's own affair."""
        items = self.source if _is_iterable(self.source) else self.source(epoch)
        if not _is_iterable(items) or isinstance(items, Mapping):
            raise DataTypeError(f"the function must return an iterable of batches, not {one(type(items))}.")
        for owner in (items, getattr(items, "sampler", None)):
            if set_epoch := getattr(owner, "set_epoch", None):  # PyTorch's custom, for an order that follows the epoch.
                set_epoch(epoch)
        self.count, number = self.count or (len(items) if isinstance(items, Sequence) else None), skip
        for number, item in enumerate(islice(items, skip, None), start=skip + 1):
            with blaming(f"batch {number}"):
                batch = self._batch(item)
            yield batch
        if not number:
            again = " An iterator runs only once: pass a function that makes one for each epoch." if epoch else ""
            raise ShapeError(f"the data gave no batch.{again}")

    def _batch(self, item: Any) -> Batch:
        if not isinstance(item, Mapping):
            arrays = item if isinstance(item, tuple | list) else [item]
            if len(arrays) > len(self._inputs):
                raise ArgumentError(f"it has {len(arrays)} arrays, but the inputs are {listing(self._inputs)}.")
            item = dict(zip(self._inputs, arrays, strict=False))
        samples = self._samples_in(item)
        if self.batch_size and samples > self.batch_size:
            raise ShapeError(f"it has {samples} samples, but batch_size is {self.batch_size}. Leave that out.")
        return Batch(samples, lambda room: item)

    def _samples_in(self, batch: Mapping[str, Any]) -> int:
        for name, positions in self._axes.items():
            if positions and name in batch:
                with blaming(f"input {name!r}"):
                    shape = (batch[name] if _is_array(batch[name]) else host_array(batch[name])).shape
                if len(shape) == self._inputs[name].ndim:
                    if not shape[positions[0]]:
                        raise ShapeError("it has no samples.")
                    return int(shape[positions[0]])
                if len(shape) == self._inputs[name].ndim - 1:
                    raise ShapeError(
                        f"input {name!r} must have shape {self._inputs[name].shape}, but has {tuple(shape)}. "
                        "If that is one sample, put the samples into batches, as a DataLoader does."
                    )
        return 1  # No input has an axis of samples; or one has the wrong shape, which the run will say.


def _is_array(data: object) -> bool:
    return hasattr(data, "shape") and hasattr(data, "dtype")


def _is_iterable(data: object) -> bool:
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")


def _checked(array: HostArray, shape: Shape, positions: list[int]) -> HostArray:
    if array.ndim != len(shape) or len({array.shape[axis] for axis in positions}) > 1:
        raise ShapeError(f"expected all the samples in an array of shape {shape}, but got {array.shape}.")
    return array
