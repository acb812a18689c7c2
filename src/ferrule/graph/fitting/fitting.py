"""The loop of training over a whole data set."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.core.errors import ArgumentError, FerruleError
from ferrule.core.interrupts import Interrupts
from ferrule.core.progress import Bar, notice
from ferrule.graph.fitting.batches import Arrays, DataSet, Stream
from ferrule.graph.fitting.callbacks import Callback, Progress
from ferrule.graph.fitting.evaluating import Evaluation
from ferrule.graph.fitting.history import VALIDATION, History
from ferrule.graph.fitting.resuming import Checkpoint, Means, Position, loader_states, set_loader_states
from ferrule.graph.fitting.supply import Supply
from ferrule.graph.training.drafts import Metrics

if TYPE_CHECKING:
    from ferrule.graph.graph import Path
    from ferrule.graph.training.training import TrainingGraph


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
        self._every, self._callbacks, self._shown = checkpoint_every, callbacks, shown and team.seat.rank == 0
        team.agree({"epochs": epochs, "shuffle": shuffle, "checkpoint=": checkpoint is not None})
        self._supply = Supply(training, data, batch_size)
        self._batches = _repeatable(self._supply.batches, epochs)
        self._names = [*training._scalars(), *dict(metrics)]
        self._step: Callable[[Mapping[str, Any]], Mapping[str, Any]] = training.execute
        if metrics:
            self._step = partial(training._step, request=training._request(), metrics=metrics)
        self._validate = None if validation is None else self._validation(validation, batch_size, metrics)
        if checkpoint is None and checkpoint_every:
            raise ArgumentError("checkpoint_every needs a file to write. Pass checkpoint=.")
        self._checkpoint = None if checkpoint is None else Checkpoint(training, checkpoint, self._recipe())
        self._progress = Progress(training, self._series(), History([]))
        self._interrupts = Interrupts(lasting=team.seat.size > 1)
        self._position, self._unsaved = self._start_of_epoch([]), False

    def _validation(self, data: DataSet, batch_size: int | None, metrics: Metrics) -> Evaluation:
        with _validating():
            evaluation = Evaluation(self._training, data, batch_size if isinstance(data, Mapping) else None, metrics)
            _repeatable(evaluation.batches, self._epochs)
            evaluation.rehearse()
        return evaluation

    def _series(self) -> tuple[str, ...]:
        """The names that each epoch adds to the history."""
        validated = [VALIDATION + name for name in self._names] if self._validate else []
        if twice := [name for name in self._names if name in validated]:
            raise ArgumentError(f"metric {twice[0]!r} has the name of a validation series. Give it another.")
        return (*self._names, *validated)

    def _recipe(self) -> dict[str, Any]:
        """The settings that must stay as they are if an epoch is to go on from a checkpoint."""
        batches, ranks = self._batches, self._team.seat.size
        recipe = {"samples": batches.samples, "batch_size": batches.batch_size, "shuffle": self._shuffle}
        own_batches = {"ranks": ranks} if isinstance(batches, Stream) and ranks > 1 else {}
        return {**recipe, "metrics": self._names, **own_batches}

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
            set_loader_states(self._sources, position.loader_states[self._team.seat.rank :: self._team.seat.size])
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
