"""The loops of training and evaluation over a whole data set."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ferrule.core.errors import ArgumentError, FerruleError, ShapeError
from ferrule.core.interrupts import Interrupts
from ferrule.core.progress import Bar, notice
from ferrule.graph.fitting.batches import BATCH_SIZE, Arrays, DataSet, Stream, batches_of
from ferrule.graph.fitting.callbacks import Callback, Progress
from ferrule.graph.fitting.history import VALIDATION, History
from ferrule.graph.fitting.prefetching import Prefetcher
from ferrule.graph.fitting.resuming import Checkpoint, Means, Position, loader_states, set_loader_states
from ferrule.graph.tensor import Tensor
from ferrule.graph.training.drafts import Metrics
from ferrule.graph.training.team import Feed

if TYPE_CHECKING:
    from ferrule.graph.graph import Path
    from ferrule.graph.training.training import TrainingGraph

T = TypeVar("T")


def checked_metrics(training: TrainingGraph, metrics: Mapping[str, Tensor] | None) -> Metrics:
    given = training._named({} if metrics is None else metrics, "metric")
    for name, tensor in given.items():
        if tensor.size != 1:
            raise ShapeError(f"metric {name!r} must be a scalar, but has shape {tensor.shape}. Reduce it with mean().")
        if training._outputs.get(name, tensor) is not tensor:
            raise ArgumentError(f"metric {name!r} has the name of another result. Give it one of its own.")
    return tuple((name, tensor) for name, tensor in given.items() if name not in training._outputs)


class Supply:
    """The `batches` of `data` as this rank runs them."""

    def __init__(
        self, training: TrainingGraph, data: DataSet, batch_size: int | None, default: int | None = None
    ) -> None:
        self._team = team = training._team
        self.batches = batches_of(data, training._open_inputs(), batch_size, default=default, place=team.place)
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


class Fit:
    """One call of `TrainingGraph.fit`. Making it checks the arguments, and changes nothing."""

    def __init__(
        self,
        training: TrainingGraph,
        data: DataSet,
        validation: DataSet | None,
        *,
        epochs: int,
        batch_size: int | None,
        shuffle: bool,
        metrics: Metrics,
        checkpoint: Path | None,
        checkpoint_every: int | None,
        callbacks: list[Callback],
        shown: bool,
    ) -> None:
        self._training, self._sources, self._epochs, self._shuffle = training, (data, validation), epochs, shuffle
        self._team = team = training._team
        self._every, self._callbacks, self._shown = checkpoint_every, callbacks, shown and team.place.rank == 0
        team.agree({"epochs": epochs, "shuffle": shuffle, "checkpoint=": checkpoint is not None})
        self._supply = Supply(training, data, batch_size)
        self._batches = _repeatable(self._supply.batches, epochs)
        self._names = series = [*training._scalars(), *dict(metrics)]
        self._step: Callable[[Mapping[str, Any]], Mapping[str, Any]] = training.execute
        if metrics:
            self._step = partial(training._step, request=training._request(), metrics=metrics)
        self._validate = None
        if validation is not None:
            with _validating():
                size = batch_size if isinstance(validation, Mapping) else None
                self._validate = Evaluation(training, validation, size, metrics)
                _repeatable(self._validate.batches, epochs)
                self._validate.rehearse()
            series = [*series, *(VALIDATION + name for name in series)]
            if twice := [name for name in self._names if series.count(name) > 1]:
                raise ArgumentError(f"metric {twice[0]!r} has the name of a validation series. Give it another.")
        if checkpoint is None and checkpoint_every:
            raise ArgumentError("checkpoint_every needs a file to write. Pass checkpoint=.")
        recipe = {
            "samples": self._batches.samples,
            "batch_size": self._batches.batch_size,
            "shuffle": shuffle,
            "metrics": self._names,
            **({"ranks": team.place.size} if isinstance(self._batches, Stream) and team.place.size > 1 else {}),
        }
        self._checkpoint = None if checkpoint is None else Checkpoint(training, checkpoint, recipe)
        self._progress, self._interrupts = (
            Progress(training, tuple(series), History([])),
            Interrupts(lasting=team.place.size > 1),
        )
        self._position, self._unsaved = self._start_of_epoch([]), False

    def run(self) -> History:
        progress = self._progress
        self._resume()
        for callback in self._callbacks:
            callback.before_fit(progress)
        with self._interrupts.watching():
            try:
                self._consult()
                while len(self._position.records) < self._epochs and not progress.stopped:
                    self._epoch()
            except KeyboardInterrupt:
                if self._checkpoint and self._unsaved and not self._interrupts.held:
                    self._save()
                    self._tell(f"interrupted. {os.fspath(self._checkpoint.path)} has the run {self._place()}.")
                if not self._interrupts.held:
                    self._team.agree()  # The first rank to end would end the others, before the file is written.
                raise
        self._team.agree()  # When any rank returns, the checkpoint is there.
        if len(self._position.records) < self._epochs:
            self._tell(f"stopped {self._place()}.")
        return progress.history

    def _consult(self) -> None:
        """Let a stop or a Ctrl-C on one rank hold for all."""
        if self._interrupts.lasting:
            stops, interrupts = self._team.add_up(np.array([self._progress.stopped, self._interrupts.pending], float))
            self._progress.stopped = bool(stops)
            if interrupts:
                self._interrupts.held = False
                raise KeyboardInterrupt

    def _resume(self) -> None:
        self._team.agree(
            {"whether the checkpoint exists": bool(self._checkpoint and os.path.exists(self._checkpoint.path))}
        )
        if self._checkpoint and (position := self._checkpoint.resume()):
            set_loader_states(self._sources, position.loader_states[self._team.place.rank :: self._team.place.size])
            if not position.batches:  # What an epoch measures may have changed.
                position.means = Means(self._names)
            self._position, self._progress.history = position, History(position.records)
            self._progress.epoch = len(position.records)
            rest = "" if len(position.records) < self._epochs else f" That is all that epochs={self._epochs} asks for."
            self._tell(f"resumed from {os.fspath(self._checkpoint.path)} {self._place()}.{rest}")

    def _epoch(self) -> None:
        position, progress = self._position, self._progress
        progress.epoch = len(position.records)
        title = f"epoch {progress.epoch + 1:{len(str(self._epochs))}}/{self._epochs}"
        with Bar(title, self._batches.count, shown=self._shown, done=position.batches) as bar:
            self._steps(bar)
            if progress.stopped:
                self._save()
                return
            record = dict(position.means)
            if self._validate:
                with _validating():
                    record |= {VALIDATION + name: x for name, x in self._validate(progress.epoch).items()}
            bar.finish(record)
        # A checkpoint must not hold an epoch that a callback has yet to see.
        self._interrupts.hold()
        records = [*position.records, record]
        progress.history = History(records)
        for callback in self._callbacks:
            callback.after_epoch(progress)
        self._position, self._unsaved = self._start_of_epoch(records), True
        self._save()
        self._interrupts.release()
        self._consult()

    def _steps(self, bar: Bar) -> None:
        position, progress, interrupts = self._position, self._progress, self._interrupts
        # The run's own seed, which `restore` replaces, rather than the graph's.
        seed = [int(self._training._randomness[0].read()), position.first_step] if self._shuffle else None
        with self._supply.epoch(self._step, progress.epoch, position.batches, seed) as steps:
            for step, samples in steps:
                interrupts.hold()
                try:
                    progress.results = step()
                except FerruleError as error:
                    error.add_note(f"It came in batch {position.batches + 1} of epoch {progress.epoch + 1}.")
                    raise
                position.means.add(progress.results, samples)
                progress.batch, position.batches, self._unsaved = position.batches, position.batches + 1, True
                interrupts.release()
                bar.advance(position.means)
                for callback in self._callbacks:
                    callback.after_step(progress)
                self._consult()
                if progress.stopped:
                    return
                if self._every and position.batches % self._every == 0:
                    self._save()

    def _start_of_epoch(self, records: list[dict[str, float]]) -> Position:
        states = chain.from_iterable(zip(*self._team.gather(loader_states(self._sources)), strict=False))
        return Position(records, Means(self._names), self._training.step_count, list(states))

    def _save(self) -> None:
        if self._checkpoint and self._unsaved:
            self._checkpoint.write(self._position)
            self._unsaved = False

    def _place(self) -> str:
        epochs, batches = len(self._position.records), self._position.batches
        return f"after batch {batches} of epoch {epochs + 1}" if batches else f"after epoch {epochs}"

    def _tell(self, message: str) -> None:
        if self._shown:
            notice(message)


def _repeatable(batches: Arrays | Stream, epochs: int) -> Arrays | Stream:
    if epochs > 1 and not batches.repeatable:
        raise ArgumentError(
            f"an iterator runs only once, but there are {epochs} epochs. Pass a function of the epoch that makes one."
        )
    return batches


@contextmanager
def _validating() -> Iterator[None]:
    try:
        yield
    except FerruleError as error:
        error.culprit = f"validation: {error.culprit}" if error.culprit else "validation"
        raise
