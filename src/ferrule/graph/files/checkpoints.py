"""A training run as JSON and arrays, and back. docs/files.md describes the format."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.core.arguments import flag, text
from ferrule.core.dtypes import HostArray
from ferrule.core.errors import ArgumentError, FileFormatError, UnknownNameError, blaming, listing
from ferrule.graph.files import container
from ferrule.graph.files.container import PRIVATE, Arrays
from ferrule.graph.files.saving import (
    decode,
    describe_graph,
    encode,
    kernel_classes,
    rebuild_graph,
    reference,
    referent,
)
from ferrule.graph.graph import Path
from ferrule.graph.initializers import checked
from ferrule.graph.named import Named
from ferrule.graph.optimizer import Optimizer, Savable, checked_rate
from ferrule.graph.training.accumulating import Accumulator
from ferrule.graph.weight import Weight
from ferrule.runtime.storage import Storage

if TYPE_CHECKING:
    from ferrule.graph.training.training import TrainingGraph

RANDOMNESS = ("seed", "executable", "runs")
PASSES, SUM = f"{PRIVATE}accumulated/passes", f"{PRIVATE}accumulated/sum/"


class _UsersCode(str):
    """Stands in a loaded description for a class or function that only the user has."""


def _describe(setting: Any) -> Any:
    if isinstance(setting, Savable) and type(setting) in Savable._classes.values():
        return {"class": type(setting).__name__, "settings": {k: _describe(x) for k, x in setting.descriptor.items()}}
    if isinstance(setting, Savable) or callable(setting):
        return {"code": getattr(setting, "__name__", type(setting).__name__)}
    return [_describe(item) for item in setting] if isinstance(setting, tuple) else encode(setting)


def _rebuild(data: Any) -> Any:
    """The setting that `_describe` gave `data` for, or the name of the user's code that it needs."""
    if isinstance(data, list):
        items = tuple(map(_rebuild, data))
        return _users_code(items) or items
    if not isinstance(data, dict) or "float" in data:
        return decode(data)
    if "code" in data:
        return _UsersCode(data["code"])
    settings = {name: _rebuild(setting) for name, setting in data["settings"].items()}
    return _users_code(settings.values()) or Savable._classes[data["class"]](**settings)


def _users_code(settings: Iterable[Any]) -> _UsersCode | None:
    return next((setting for setting in settings if isinstance(setting, _UsersCode)), None)


def _private_storages(training: TrainingGraph) -> dict[str, Storage]:
    """What a run has beside its parameters, by its name in a file."""
    graph, updater = training.graph, training._updater
    storages = {"steps": updater.steps}
    storages |= {f"random/{name}": x for name, x in zip(RANDOMNESS, training._randomness, strict=True)}
    storages |= {f"state/{name}": training._own_state(state._node) for name, state in graph._states.items()}
    storages |= {f"slot/{slot}/{name}": storage for (name, slot), storage in updater.slots.items()}
    storages |= {f"input/{name}": weight.storage for name, weight in training._feeds.trained.items()}
    storages |= updater.scaling.storages if updater.scaling else {}
    storages |= {"clipping": updater.clips} if updater.can_clip else {}
    return {PRIVATE + name: storage for name, storage in storages.items()}


def _accumulated(accumulator: Accumulator, weights: Iterable[Weight]) -> dict[str, Storage]:
    """The count of passes that wait for an update, and the sums of `weights`, by their names in a file."""
    return {PASSES: accumulator.count} | {SUM + weight.name: accumulator.sum_of(weight) for weight in weights}


def save(training: TrainingGraph, path: Path, **more: Any) -> None:
    """`more` are further entries of the description."""
    with training._locked():
        with training._team.during("save"):
            training._accumulator.hand_in(training._team)
        if training._team.seat.rank:
            return
        description, arrays = describe_graph(training.graph)
        description["training"] = {
            "outputs": {name: reference(tensor) for name, tensor in training._outputs.items()},
            "parameters": training._globs,
            "recompute": training._recomputation.globs,
            "optimizer": _describe(training.optimizer),
            "learning_rate": _describe(training._updater.learning_rate),
            "slots": training._updater.slot_names,
            "has_loss": training._loss is not None,
            "stopped": [reference(tensor) for tensor in training._stopped],
            "trained_inputs": list(training._feeds.trained),
            "precision": training.precision,
        }
        storages, reached = _private_storages(training), training._accumulator.reached
        storages |= {} if reached is None else _accumulated(training._accumulator, reached.values())
        arrays |= {name: storage.read() for name, storage in storages.items()}
    container.write(path, description | more, arrays)


def _run_in(description: Mapping[str, Any]) -> Mapping[str, Any]:
    if "training" not in description:
        raise FileFormatError("the file holds a graph but no training run. Read it with Graph.load.")
    run: Mapping[str, Any] = description["training"]
    return run


def _names(names: Iterable[Any]) -> list[str]:
    return [text("a name", name) for name in names]


def _rate_of(run: Mapping[str, Any]) -> Any:
    """It is checked here, before anything is written."""
    rate = _rebuild(run["learning_rate"])
    return rate if isinstance(rate, _UsersCode) else checked_rate(rate)


def load(
    kind: type[TrainingGraph],
    path: Path,
    optimizer: Optimizer | None,
    kernels: Any,
    precision: str | None,
    **settings: Any,
) -> TrainingGraph:
    classes = kernel_classes(kernels)
    with container.reading(path) as (description, arrays):
        run = _run_in(description)
        graph = rebuild_graph(description, arrays, classes)
        outputs = {name: referent(graph, place) for name, place in run["outputs"].items()}
        loss = outputs["loss"] if run.get("has_loss", True) else None
        globs, slots = run["parameters"], _names(run["slots"])
        settings["recompute"] = run.get("recompute")
        stopped = [referent(graph, place) for place in run.get("stopped", ())]
        inputs = {name: arrays[f"{PRIVATE}input/{name}"] for name in run.get("trained_inputs", ())}
        precision = run.get("precision") if precision is None else precision
        saved, rate = _rebuild(run["optimizer"]), _rate_of(run)
    with blaming(os.fspath(path)):
        if optimizer is None and (needed := _users_code([saved, rate])):
            raise ArgumentError(f"the run used {needed!r}, which is your own code. Pass optimizer= with it.")
        training = kind(
            graph, loss, optimizer or saved, outputs=outputs, parameters=globs, precision=precision, **settings
        )
        if stopped:
            training.stop_gradient(stopped)
        if inputs:
            training.train_inputs(inputs)
        # A run that had no optimizer can be given any.
        slots = training._updater.slot_names if saved is None else slots
        _take(training, slots, arrays, _private_storages(training))
    if saved is not None and not isinstance(rate, _UsersCode):
        training.learning_rate = rate
    return training


def restore(training: TrainingGraph, path: Path) -> None:
    with container.reading(path) as (description, arrays):
        run = _run_in(description)
        slots, rate = _names(run["slots"]), _rate_of(run)
        inputs, has_rate = set(_names(run.get("trained_inputs", ()))), run["optimizer"] is not None
        saved = (node for node in description["graph"]["nodes"] if node["operation"] == "parameter")
        frozen = {text("name", node["name"]): flag("frozen", node["frozen"]) for node in saved}
    parameters = training.graph.parameters
    with blaming(os.fspath(path)), training._locked():
        weights = {name: parameter._weight for name, parameter in parameters.items()}
        if set(weights) != set(frozen):
            raise UnknownNameError(
                f"the run is of another network. Only one has {listing(sorted(set(weights) ^ set(frozen)))}."
            )
        if strays := inputs.symmetric_difference(training._feeds.trained):
            raise UnknownNameError(f"only one of the two runs trains the input {listing(sorted(strays))}.")
        values = {weight: weight.checked(Named("saved parameter", arrays)[name]) for name, weight in weights.items()}
        _take(training, slots, arrays, _private_storages(training))
        for weight, array in values.items():
            weight.write(array)
        for name, parameter in parameters.items():
            parameter.trainable = not frozen[name]
        if has_rate and training.optimizer and not isinstance(rate, _UsersCode):
            training.learning_rate = rate


def _take(training: TrainingGraph, slots: list[str], arrays: Arrays, storages: dict[str, Storage]) -> None:
    """Write `storages`, the optimizer's slots and the accumulated gradients from `arrays`: all of them, or none."""
    accumulator = training._accumulator
    reached = {name: weight for name, weight in training._weights().items() if SUM + name in arrays}
    waiting = _accumulated(accumulator, reached.values()) if PASSES in arrays else {}
    values = _staged(training, slots, arrays, storages | waiting)
    if waiting and values[accumulator.count] < 1:
        raise FileFormatError(f"{PASSES} must be at least 1, but is {values[accumulator.count]}.")
    training._team.agree({"the file's step count": int(values[training._updater.steps])})
    if training._team.seat.rank:  # The file has the sums of all ranks.
        values = {x: array for x, array in values.items() if x not in map(accumulator.sum_of, reached.values())}
    accumulator.clear()
    for storage, array in values.items():
        storage.write(array)
    if waiting:
        accumulator.note_pass(reached)


def _staged(
    training: TrainingGraph, slots: list[str], arrays: Arrays, storages: dict[str, Storage]
) -> dict[Storage, HostArray]:
    """The checked values for `storages`, and for every slot that the file has."""
    if set(slots) != set(training._updater.slot_names):
        raise ArgumentError(
            f"the run's optimizer kept {listing(slots)} for each parameter, but {type(training.optimizer).__name__} "
            f"keeps {listing(training._updater.slot_names)}."
        )
    for name, weight in training._weights().items():
        for slot in slots:
            if (key := f"{PRIVATE}slot/{slot}/{name}") in arrays:
                storages[key] = training._updater.slot(weight, slot)
    values = {}
    for name, storage in storages.items():
        with blaming(name):
            if name not in arrays and name.startswith((f"{PRIVATE}loss_scale/", f"{PRIVATE}clipping")):
                continue  # The saved run had another precision, or did not clip.
            if name not in arrays and not name.startswith(f"{PRIVATE}slot/"):
                raise UnknownNameError("the file does not have it.")
            # A parameter that never trained in the saved run has no slots there.
            saved = arrays[name] if name in arrays else np.zeros(storage.shape, storage.dtype.numpy)
            values[storage] = checked(saved, storage.shape, storage.dtype, copy=False)
    return values
