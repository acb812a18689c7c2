"""A training graph's place among the ranks of a job. Without a communicator it is `Alone`, which does none of this."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ferrule.core.dtypes import DataType, HostArray
from ferrule.core.errors import ArgumentError, DataTypeError
from ferrule.graph.fitting.batches import ALONE, Seat
from ferrule.graph.fitting.prefetching import Ready
from ferrule.graph.lowering import Lowering
from ferrule.graph.running.routine import Draft
from ferrule.graph.training import sums
from ferrule.graph.weight import Weight
from ferrule.ir.value import Value
from ferrule.quantization.array import QuantizedArray, from_description
from ferrule.runtime.communicator import NO_TOPICS, Communicator, Topics
from ferrule.runtime.joint import joint
from ferrule.runtime.plan import Site
from ferrule.runtime.storage import Storage
from ferrule.target.backend import Grid

Feed = Mapping[str, Any]
Gradients = Mapping[Weight, Value]
T = TypeVar("T")


class Alone:
    communicator: Communicator | None = None
    seat = ALONE
    rank: Storage | None = None
    """What gives each rank its own random numbers."""

    def during(self, call: str, topics: Topics = NO_TOPICS) -> AbstractContextManager[object]:
        """A block that all ranks run, with the same `topics`. A failure on one is a failure on all."""
        return nullcontext()

    def agree(self, topics: Topics = NO_TOPICS) -> None:
        """Wait for all ranks, which must have the same `topics`."""

    def gather(self, item: T) -> list[T]:
        """The `item` of each rank."""
        return [item]

    def add_up(self, array: HostArray) -> HostArray:
        """Replace a row-major array of floats by its sum over the ranks, and return it."""
        return array

    def join(self, site: Site) -> None:
        """Let programs at `site` make sums over the ranks."""

    def follow(self, weights: Mapping[str, Weight], storages: Iterable[Storage] = ()) -> None:
        """Give `weights` and `storages` the values that they have on rank 0."""

    def in_step(
        self, run: Callable[[Feed], T], batches: Iterable[Ready], spare: Callable[[], Feed]
    ) -> Iterator[tuple[Callable[[], T], int]]:
        """What will `run` each of this rank's `batches`, and the number of samples that all ranks have for that step.

        Every rank takes part for as long as any has a batch. One without samples runs the arrays that it has, its
        last or a `spare`, and they do not count.
        """
        return ((partial(run, arrays), samples) for arrays, samples in batches)

    def pool_forward(self, draft: Draft) -> None:
        """Make what a forward pass gives and changes that of the whole batch."""

    def pool_backward(self, draft: Draft, gradients: Gradients, grid: Grid) -> Gradients:
        """The whole batch's `gradients`, which are summed while the backward pass goes on."""
        return gradients

    def pool_accumulated(self, gradients: Gradients) -> Gradients:
        """The same for gradients that are complete."""
        return gradients

    def pool_update(self, lowering: Lowering, known: Iterable[Value]) -> None:
        """Make the updates that follow from the `known` values round in the same way on all ranks."""

    def everywhere(self, condition: Value) -> Value:
        return condition


class Team(Alone):
    communicator: Communicator

    def __init__(self, communicator: Communicator) -> None:
        if not isinstance(communicator, Communicator):
            raise DataTypeError(f"communicator must come from fr.distributed.init(), but is {communicator!r}.")
        self.communicator, self._collective = communicator, communicator._collective
        self.seat = Seat(communicator.rank, communicator.size)
        guard = communicator._guard
        self.rank = Storage((), DataType.UINT64, np.array(communicator.rank, np.uint64).view, guard)
        self._counts = Storage((), DataType.BOOL, np.array(True).view, guard)

    def during(self, call: str, topics: Topics = NO_TOPICS) -> AbstractContextManager[object]:
        return self.communicator._during(call, topics)

    def agree(self, topics: Topics = NO_TOPICS) -> None:
        self.communicator._agree(topics)

    def gather(self, item: T) -> list[T]:
        with self.communicator._exchanging({"what they exchange": type(item).__name__}):
            return self._collective.gather(item)

    def add_up(self, array: HostArray) -> HostArray:
        with self.communicator._exchanging({"what they add up": f"{array.dtype}{list(array.shape)}"}):
            self._collective.add_up(array.reshape(-1))
        return array

    def join(self, site: Site) -> None:
        communicator, gpu = self.communicator, site.backend.gpu
        if gpu is not None and communicator._gpu not in (None, gpu):
            raise ArgumentError(f"a rank trains on one GPU, and this one has gpu:{communicator._gpu} already.")
        with communicator._exchanging({"the kind of device": "cpu" if gpu is None else "gpu"}):
            site.backend.join(self._collective)
        communicator._gpu = communicator._gpu if gpu is None else gpu
        site.wrap = partial(joint, self.communicator)

    def follow(self, weights: Mapping[str, Weight], storages: Iterable[Storage] = ()) -> None:
        leads, broadcast = self.seat.rank == 0, self._collective.broadcast
        described = {
            f"the parameter {name!r}": f"{x.storage.dtype}{list(x.storage.shape)}" for name, x in weights.items()
        }
        with self.communicator._exchanging(described):
            for weight in weights.values() if self.seat.size > 1 else ():
                values = broadcast(_plain(weight.read()) if leads else None)
                if values is not None and not leads:
                    weight.write(from_description(*values) if isinstance(values, tuple) else values)
            for storage in storages:
                storage.write(broadcast(storage.read()))

    def in_step(
        self, run: Callable[[Feed], T], batches: Iterable[Ready], spare: Callable[[], Feed]
    ) -> Iterator[tuple[Callable[[], T], int]]:
        batches, arrays = iter(batches), None
        while True:
            arrays, samples = next(batches, (arrays, 0))
            if not (total := int(self.add_up(np.array([samples], float))[0])):
                return
            arrays = spare() if arrays is None else arrays
            yield partial(run, arrays) if samples else partial(self._idle, run, arrays), total

    def _idle(self, run: Callable[[Feed], T], arrays: Feed) -> T:
        self._counts.overwrite(np.array(False))
        try:
            return run(arrays)
        finally:
            self._counts.overwrite(np.array(True))

    def pool_forward(self, draft: Draft) -> None:
        sums.of_forward(draft, draft.lowering.state(self._counts), self.seat.size)

    def pool_backward(self, draft: Draft, gradients: Gradients, grid: Grid) -> Gradients:
        return sums.of_backward(draft, gradients, grid)

    def pool_accumulated(self, gradients: Gradients) -> Gradients:
        return sums.of_gradients(gradients)

    def pool_update(self, lowering: Lowering, known: Iterable[Value]) -> None:
        sums.of_update(lowering, known, self.seat.size)

    def everywhere(self, condition: Value) -> Value:
        return sums.on_all_ranks(condition)


def team_of(communicator: Communicator | None) -> Alone:
    return Alone() if communicator is None else Team(communicator)


def _plain(values: HostArray | QuantizedArray) -> HostArray | tuple[dict[str, Any], dict[str, HostArray]]:
    return values._describe() if isinstance(values, QuantizedArray) else values
