"""A data set's batches on their way to a training graph: shared among the ranks, and read ahead."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, TypeVar

from ferrule.graph.fitting.batches import Arrays, DataSet, batches_of
from ferrule.graph.fitting.prefetching import Prefetcher
from ferrule.graph.training.team import Feed

if TYPE_CHECKING:
    from ferrule.graph.training.training import TrainingGraph

T = TypeVar("T")


class Supply:
    """The `batches` of `data` as this rank runs them."""

    def __init__(
        self, training: TrainingGraph, data: DataSet, batch_size: int | None, default: int | None = None
    ) -> None:
        self._team = team = training._team
        self.batches = batches_of(data, training._open_inputs(), batch_size, default=default, seat=team.seat)
        self._prefetcher = Prefetcher(training._site.backend, training.graph.inputs)
        arrays = self.batches if isinstance(self.batches, Arrays) else None
        team.agree({"the number of samples": arrays.samples, "batch_size": arrays.batch_size} if arrays else {})

    @contextmanager
    def epoch(
        self, run: Callable[[Feed], T], number: int, skip: int = 0, seed: Sequence[int] | None = None
    ) -> Iterator[Iterator[tuple[Callable[[], T], int]]]:
        """For each batch, what will `run` it, and its number of samples on all ranks."""
        with closing(self._prefetcher.each(self.batches.each(number, skip, seed))) as batches:
            yield self._team.in_step(run, batches, self.first)

    def first(self) -> Feed:
        return next(self.batches.each()).read(None)
