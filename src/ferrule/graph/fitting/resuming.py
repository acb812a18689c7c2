"""How far `fit` has come, and the checkpoint that keeps that beside the run."""

from __future__ import annotations

import base64
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ferrule.core.arguments import integer
from ferrule.core.errors import ArgumentError, FileFormatError, blaming
from ferrule.core.files import check_writable
from ferrule.graph.files import checkpoints, container
from ferrule.graph.files.saving import decode, encode

if TYPE_CHECKING:
    from ferrule.graph.graph import Path
    from ferrule.graph.training.training import TrainingGraph


class Means(Mapping[str, float]):
    """The mean of each named result over the batches so far, weighted by their samples."""

    def __init__(self, names: Iterable[str]) -> None:
        self.totals, self.samples = dict.fromkeys(names, 0.0), 0

    def add(self, results: Mapping[str, Any], samples: int) -> None:
        for name in self.totals:
            self.totals[name] += float(results[name]) * samples
        self.samples += samples

    def __getitem__(self, name: str) -> float:
        return self.totals[name] / self.samples

    def __iter__(self) -> Iterator[str]:
        return iter(self.totals)

    def __len__(self) -> int:
        return len(self.totals)


@dataclass
class Position:
    """A place between two steps: after the epochs in `records`, and `batches` of the next."""

    records: list[dict[str, float]]
    means: Means
    first_step: int
    """The step count at the start of the epoch, from which its order of samples is drawn."""
    loader_states: list[bytes] = field(default_factory=list)
    """Those of the generators that a `DataLoader` draws from, at the start of the epoch."""
    batches: int = 0


class Checkpoint:
    """The file at `path`. `recipe` has the settings that must stay as they are within an epoch."""

    def __init__(self, training: TrainingGraph, path: Path, recipe: Mapping[str, Any]) -> None:
        check_writable(path)
        self._training, self.path, self._recipe = training, path, recipe

    def write(self, position: Position) -> None:
        record = {
            "recipe": self._recipe,
            "epochs": [_each(encode, record) for record in position.records],
            "totals": _each(encode, position.means.totals),
            "samples": position.means.samples,
            "batches": position.batches,
            "first_step": position.first_step,
            "loader_states": [base64.b64encode(state).decode() for state in position.loader_states],
        }
        checkpoints.save(self._training, self.path, fit=record)

    def resume(self) -> Position | None:
        """If the file exists, restore the run from it and give its position."""
        if not os.path.exists(self.path):
            return None
        with container.reading(self.path) as (description, _):
            if "fit" not in description:
                raise FileFormatError("the file is not a checkpoint of fit, which would overwrite it. Name another.")
            position, recipe = _position(description["fit"]), dict(description["fit"]["recipe"])
        for name, setting in self._recipe.items() if position.batches else ():
            if recipe.get(name) != setting:
                with blaming(os.fspath(self.path)):
                    raise ArgumentError(
                        f"the run stopped within an epoch, with {name} {recipe.get(name)}, and cannot go on with "
                        f"{setting}. To begin a new epoch from there, restore this file and name another checkpoint."
                    )
        self._training.restore(self.path)
        return position


def _each(convert: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: convert(value) for name, value in values.items()}


def _position(record: Mapping[str, Any]) -> Position:
    def floats(values: Mapping[str, Any]) -> dict[str, float]:
        return _each(lambda value: float(decode(value)), values)

    batches, first_step = (integer(name, record[name], least=0) for name in ("batches", "first_step"))
    means = Means(())
    means.totals = floats({name: record["totals"][name] for name in record["recipe"]["metrics"]})
    means.samples = integer("samples", record["samples"], least=batches)
    states = [base64.b64decode(state, validate=True) for state in record["loader_states"]]
    return Position(list(map(floats, record["epochs"])), means, first_step, states, batches)


def loader_states(sources: Iterable[object]) -> list[bytes]:
    return [generator.get_state().numpy().tobytes() for generator in _generators(sources)]


def set_loader_states(sources: Iterable[object], states: Iterable[bytes]) -> None:
    for generator, state in zip(_generators(sources), states, strict=False):
        try:
            generator.set_state(sys.modules["torch"].ByteTensor(list(state)))
        except RuntimeError as error:
            raise FileFormatError(f"PyTorch refuses the checkpoint's state of its generator: {error}.") from error


def _generators(sources: Iterable[Any]) -> list[Any]:
    """Those of PyTorch from which any `DataLoader` among `sources` draws its order and the seeds of its workers."""
    torch: Any = sys.modules.get("torch")
    loaders = [source for source in sources if torch and isinstance(source, torch.utils.data.DataLoader)]
    if not loaders:
        return []
    owners = (owner for x in loaders for owner in (x, x.sampler, getattr(x.batch_sampler, "sampler", None)))
    own = (getattr(owner, "generator", None) for owner in owners)
    return list(dict.fromkeys([torch.default_generator, *(x for x in own if isinstance(x, torch.Generator))]))
