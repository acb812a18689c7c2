"""Measuring the loss and the metrics over a whole data set."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from ferrule.core.errors import ArgumentError, ShapeError
from ferrule.graph.fitting.batches import BATCH_SIZE, DataSet
from ferrule.graph.fitting.resuming import Means
from ferrule.graph.fitting.supply import Supply
from ferrule.graph.tensor import Tensor
from ferrule.graph.training.drafts import Metrics

if TYPE_CHECKING:
    from ferrule.graph.training.training import TrainingGraph


def checked_metrics(training: TrainingGraph, metrics: Mapping[str, Tensor] | None) -> Metrics:
    given = training._named({} if metrics is None else metrics, "metric")
    for name, tensor in given.items():
        if tensor.size != 1:
            raise ShapeError(f"metric {name!r} must be a scalar, but has shape {tensor.shape}. Reduce it with mean().")
        if training._outputs.get(name, tensor) is not tensor:
            raise ArgumentError(f"metric {name!r} has the name of another result. Give it one of its own.")
    return tuple((name, tensor) for name, tensor in given.items() if name not in training._outputs)


class Evaluation:
    """Averages the scalar results over `data`, in inference mode."""

    def __init__(self, training: TrainingGraph, data: DataSet, batch_size: int | None, metrics: Metrics) -> None:
        self._supply = Supply(training, data, batch_size, BATCH_SIZE)
        self.batches = self._supply.batches
        self._run = partial(training._evaluate, metrics=metrics)
        self._names = [*training._scalars(), *dict(metrics)]

    def __call__(self, epoch: int = 0) -> dict[str, float]:
        means = Means(self._names)
        with self._supply.epoch(self._run, epoch) as runs:
            for run, samples in runs:
                means.add(run(), samples)
        return dict(means)

    def rehearse(self) -> None:
        """Show the faults of the data now, not after an epoch."""
        if self.batches.repeatable:
            self._run(self._supply.first())
