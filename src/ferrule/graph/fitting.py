"""The loops of training over a whole data set."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.core.errors import FerruleError
from ferrule.graph.batches import Batches
from ferrule.graph.history import History
from ferrule.runtime.array import Array

if TYPE_CHECKING:
    from ferrule.graph.training import TrainingGraph


def evaluate(training: TrainingGraph, data: Mapping[str, Any], batch_size: int) -> dict[str, float]:
    batches = Batches(data, training.graph.inputs, batch_size)
    return _average(training._evaluate, batches.each(), training._scalars())


def fit(
    training: TrainingGraph,
    data: Mapping[str, Any],
    epochs: int,
    batch_size: int,
    validation: Mapping[str, Any] | None,
    *,
    shuffle: bool,
    progress: bool,
) -> History:
    from tqdm.auto import tqdm  # It is slow to import.

    batches = Batches(data, training.graph.inputs, batch_size)
    if validation is not None:  # Its faults should show now, not after an epoch.
        try:
            first, _ = next(Batches(validation, training.graph.inputs, batch_size).each())
            training._evaluate(first)
        except FerruleError as error:
            error.culprit = f"validation: {error.culprit}" if error.culprit else "validation"
            raise
    records = []
    for epoch in range(epochs):
        # The run's own seed, which `restore` replaces, rather than the graph's.
        generator = np.random.default_rng([int(training._randomness[0].read()), training.step_count])
        order = generator.permutation(batches.samples) if shuffle else None
        title = f"epoch {epoch + 1}/{epochs}"
        with tqdm(desc=title, total=len(batches), unit="batch", file=sys.stderr, disable=not progress) as bar:

            def advance(means: Mapping[str, float]) -> None:
                bar.set_postfix(means, refresh=False)
                bar.update()

            record = _average(training.execute, batches.each(order), training._scalars(), advance if progress else None)
            if validation is not None:
                record |= {f"val_{name}": x for name, x in evaluate(training, validation, batch_size).items()}
            bar.set_postfix(record, refresh=False)
        records.append(record)
    return History(records)


def _average(
    run: Callable[[Mapping[str, Any]], Mapping[str, Array]],
    batches: Iterable[tuple[Mapping[str, Any], int]],
    names: list[str],
    observe: Callable[[Mapping[str, float]], None] | None = None,
) -> dict[str, float]:
    """The mean of each named result over `batches`, weighted by their samples. `observe` sees it grow."""
    means, seen = dict.fromkeys(names, 0.0), 0
    totals = dict(means)
    for batch, samples in batches:
        results, seen = run(batch), seen + samples
        for name in names:
            totals[name] += float(results[name]) * samples
            means[name] = totals[name] / seen
        if observe:
            observe(means)
    return means
