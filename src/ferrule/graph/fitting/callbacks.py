"""Code that `fit` calls on its way."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ferrule.core.arguments import integer, number, text
from ferrule.core.errors import ArgumentError, DataTypeError, UnknownNameError, listing
from ferrule.core.files import check_writable
from ferrule.graph.configured import check_takes_one
from ferrule.graph.fitting.history import History

if TYPE_CHECKING:
    from ferrule.graph.graph import Path
    from ferrule.graph.training.training import TrainingGraph
    from ferrule.runtime.array import Array


@dataclass
class Progress:
    """Where `fit` is, as a callback sees it."""

    training: TrainingGraph
    """What is being trained."""
    series: tuple[str, ...]
    """The names that each epoch adds to the history."""
    history: History
    """The epochs that have ended."""
    epoch: int = 0
    """The number of this epoch, from 0."""
    batch: int = 0
    """The number of the latest batch in it, from 0."""
    results: Mapping[str, Array] = field(default_factory=dict)
    """What the latest step gave: the loss, the outputs and the metrics."""
    stopped: bool = False
    """Whether `stop` has been called."""

    def stop(self) -> None:
        """Make `fit` write its checkpoint and return, without another step."""
        self.stopped = True


class Callback:
    """The base of what `fit` takes in `callbacks=`. Override the methods that you need.

    A plain function of a `Progress` counts as an `after_epoch`.
    """

    def before_fit(self, progress: Progress) -> None:
        """Called once before any step, and after resuming if there is a checkpoint."""

    def after_step(self, progress: Progress) -> None:
        """Called after each step."""

    def after_epoch(self, progress: Progress) -> None:
        """Called after each epoch and its validation, which are in `progress.history` by then."""


class _Function(Callback):
    def __init__(self, function: Callable[[Progress], object]) -> None:
        check_takes_one("a callback", function, "the fr.Progress")
        self._function = function

    def after_epoch(self, progress: Progress) -> None:
        self._function(progress)


def as_callbacks(given: Any) -> list[Callback]:
    callbacks = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for callback in callbacks:
        if isinstance(callback, type) or not (isinstance(callback, Callback) or callable(callback)):
            raise DataTypeError(f"callbacks must be functions or instances of fr.Callback, but one is {callback!r}.")
    return [callback if isinstance(callback, Callback) else _Function(callback) for callback in callbacks]


class _Monitor(Callback):
    """Judges epochs by one series. It reads only the history, so a resumed run needs no state of it."""

    def __init__(self, monitor: str, mode: str, min_delta: float = 0) -> None:
        if mode not in ("min", "max"):
            raise ArgumentError(f"mode must be 'min' or 'max', but is {mode!r}.")
        self._monitor, self._sign = text("monitor", monitor), 1 if mode == "min" else -1
        self._min_delta = number("min_delta", min_delta, least=0)

    def before_fit(self, progress: Progress) -> None:
        if self._monitor not in progress.series:
            raise UnknownNameError(
                f"{type(self).__name__} monitors {self._monitor!r}, but fit measures {listing(progress.series)}. "
                "Pass validation= or metrics=, or monitor one of those."
            )

    def _epochs_since_best(self, history: History) -> int:
        best, since = math.inf, 0
        for value in history.get(self._monitor, ()):
            best, since = (self._sign * value, 0) if self._sign * value < best - self._min_delta else (best, since + 1)
        return since


class EarlyStopping(_Monitor):
    """Stops `fit` after `patience` epochs in a row that do not beat the best value of the series `monitor`.

    The best is the lowest, or with `mode="max"` the highest, and beating it takes more than `min_delta`.
    """

    def __init__(
        self, monitor: str = "val_loss", *, patience: int = 3, min_delta: float = 0, mode: str = "min"
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self._patience = integer("patience", patience, least=1)

    def before_fit(self, progress: Progress) -> None:
        """Checks that the series is measured. A run that had stopped early stays stopped when it is resumed."""
        super().before_fit(progress)
        self.after_epoch(progress)

    def after_epoch(self, progress: Progress) -> None:
        """Stops if its patience is spent."""
        if self._epochs_since_best(progress.history) >= self._patience:
            progress.stop()


class SaveBest(_Monitor):
    """Saves the run to `path` after each epoch with the best value so far of the series `monitor`.

    The best is the lowest, or with `mode="max"` the highest. `training.restore(path)` goes back to it.
    """

    def __init__(self, path: Path, monitor: str = "val_loss", *, mode: str = "min") -> None:
        super().__init__(monitor, mode)
        self._path = path

    def before_fit(self, progress: Progress) -> None:
        """Checks that the series is measured, and that the file can be written."""
        super().before_fit(progress)
        check_writable(self._path)

    def after_epoch(self, progress: Progress) -> None:
        """Saves if this epoch is the best."""
        if not self._epochs_since_best(progress.history):
            progress.training.save(self._path)
