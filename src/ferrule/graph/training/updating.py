"""An optimizer at work: its state for one training graph, and the IR of its update."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ferrule.core.arguments import integer, number
from ferrule.core.dtypes import DataType, HostArray, working_type
from ferrule.core.errors import ArgumentError, CallOrderError, DataTypeError, ShapeError, blaming, listing
from ferrule.core.precision import Precision
from ferrule.graph.graph import Graph
from ferrule.graph.initializers import checked
from ferrule.graph.lowering import Lowering
from ferrule.graph.named import Named
from ferrule.graph.optimizer import LearningRate, Optimizer, Step, checked_rate
from ferrule.graph.running.routine import Inputs, Outcome, Routine
from ferrule.graph.tensor import Tensor
from ferrule.graph.training.scaling import LossScale
from ferrule.graph.weight import Weight
from ferrule.ir.elementwise import where
from ferrule.ir.value import Value, originating
from ferrule.runtime.storage import Storage, zeros


class OptimizerDeviceData:
    """A handle to one slot of an optimizer's state, wherever that is. See `TrainingGraph.optimizer_device_data`."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def numpy(self) -> HostArray:
        """A copy of the newest values."""
        return self._storage.read()

    def __repr__(self) -> str:
        return f"<OptimizerDeviceData {self._storage.dtype}{list(self._storage.shape)}>"


class Updater:
    def __init__(self, optimizer: Optimizer | None, graph: Graph, precision: Precision) -> None:
        if not isinstance(optimizer, Optimizer | None):
            raise DataTypeError(f"expected an optimizer, such as fr.optimizers.Adam(), but got {optimizer!r}.")
        if optimizer and not hasattr(optimizer, "_settings"):
            raise ArgumentError(f"{type(optimizer).__name__}.__init__ must call super().__init__(learning_rate).")
        self.optimizer, self._graph = optimizer, graph
        self.slot_names = list(optimizer.slots) if optimizer else []
        self._groups = optimizer._groups_by_name(graph.parameters) if optimizer else {}
        # Both live on the device: a step that fails, or that Ctrl-C follows, leaves the count right.
        self.steps = zeros((), DataType.INT64, graph._guard)
        self._rate = zeros((), DataType.FLOAT64, graph._guard)
        self.slots: dict[tuple[str, str], Storage] = {}
        """By the names of the parameter and of the slot."""
        self.scaling = LossScale(graph) if precision is Precision.FLOAT16 else None
        self.learning_rate: LearningRate = 0.0
        self.scheduled = False
        self.can_clip = optimizer is not None and optimizer.descriptor["clipping"] is not None
        self.clips = Storage((), DataType.BOOL, np.array(self.can_clip).view, graph._guard)
        if optimizer:
            self.set_rate(optimizer.descriptor["learning_rate"])

    def needed(self) -> Optimizer:
        """The optimizer, for what cannot be done without one."""
        if self.optimizer is None:
            raise CallOrderError("there is no optimizer. Pass one to TrainingGraph, or to compile_optimizer.")
        return self.optimizer

    def set_rate(self, learning_rate: LearningRate) -> None:
        self.needed()
        self.learning_rate = checked_rate(learning_rate)
        self.scheduled = callable(learning_rate)
        self._rate.overwrite(np.array(0.0 if self.scheduled else learning_rate, np.float64))

    def set_clipping(self, clips: bool) -> None:
        if clips and not self.can_clip:
            raise ArgumentError("there is no clipping to apply. Give the optimizer one with clipping=.")
        self.clips.overwrite(np.array(clips))

    def set_count(self, count: int) -> None:
        self.steps.write(checked(integer("step_count", count, least=0), (), DataType.INT64))

    def current_rate(self) -> float:
        """The rate of the next update."""
        self.needed()
        if not callable(self.learning_rate):
            return self.learning_rate
        step = int(self.steps.read())
        return number(f"the learning rate at step {step}", self.learning_rate(step), least=0)

    def rule(self) -> dict[str, object]:
        """What decides an update, as far as it is plain data."""
        settings = self.optimizer.descriptor.items() if self.optimizer else ()
        return {
            "the optimizer": type(self.optimizer).__name__,
            **{
                f"the optimizer's {name}": x
                for name, x in settings
                if isinstance(x, int | float) and name != "learning_rate"
            },
            "the learning rate": "a schedule" if self.scheduled else self.learning_rate,
        }

    def write_rate(self) -> None:
        self._rate.overwrite(np.array(self.current_rate()))

    def scheduled_step(self, step: Routine, inputs: Inputs) -> Outcome:
        with self._graph._locked():
            self.write_rate()
            return step(inputs)

    def slot(self, weight: Weight, name: str) -> Storage:
        stored = weight.storage
        return self.slots.setdefault(
            (weight.name, name), zeros(stored.shape, working_type(stored.dtype), self._graph._guard)
        )

    def handles(self, weight: Weight) -> dict[str, OptimizerDeviceData]:
        self.needed()
        if weight.statistic or not weight.storage.dtype.is_float:
            raise ArgumentError(f"{weight.name!r} never trains, so the optimizer keeps nothing for it.")
        return {name: OptimizerDeviceData(self.slot(weight, name)) for name in self.slot_names}

    def bind(self, weight: Weight, data: Mapping[str, Any] | Sequence[Any]) -> bool:
        """Set some slots of `weight`: all of those in `data`, or none. Returns whether any has a new storage."""
        own = Named("slot", self.handles(weight))
        with blaming(weight.name):
            if not isinstance(data, Mapping):
                if not isinstance(data, list | tuple) or len(data) != len(own):
                    raise ArgumentError(f"data must be a dict of slots, or a list of the {len(own)} {listing(own)}.")
                data = dict(zip(own, data, strict=True))
            staged = {name: self._fitted(name, own[name]._storage, source) for name, source in data.items()}
            shared = {(weight.name, name): x for name, x in staged.items() if isinstance(x, Storage)}
            if len(set((self.slots | shared).values())) < len(self.slots):
                raise ArgumentError("a handle cannot serve two slots of one optimizer.")
        for name, values in staged.items():
            if not isinstance(values, Storage):
                own[name]._storage.write(values)
        self.slots |= shared
        return bool(shared)

    def _fitted(self, name: str, slot: Storage, source: Any) -> Storage | HostArray:
        with blaming(f"slot {name!r}"):
            if not isinstance(source, OptimizerDeviceData):
                return checked(source, slot.shape, slot.dtype)
            storage = source._storage
            if (storage.shape, storage.dtype) != (slot.shape, slot.dtype):
                raise ShapeError(f"expected {slot.dtype} of shape {slot.shape}, but got {source}.")
            if storage.guard not in self._graph._all_guards:
                raise ArgumentError("the handle is from a graph that shares no weights with this. Bind its numpy().")
            return storage

    def lower(self, lowering: Lowering, gradients: Mapping[Weight, Value]) -> None:
        """Add the update to `lowering`. The optimizer writes it with tensors, in a graph of its own."""
        scratch = Graph(seed=0)

        def tensor(value: Value) -> Tensor:
            stand_in = scratch.input(str(len(scratch.inputs)), value.shape, value.dtype)
            lowering.values[stand_in] = value
            return stand_in

        steps = lowering.state(self.steps)
        with originating("update"):
            lowering.updates[steps] = steps + 1
            # Tied to the count, the rate stays out of the prepared values. A schedule would otherwise have all
            # of those, such as frozen weights' packed copies, made again at every step.
            rate = where(lowering.updates[steps] > 0, lowering.state(self._rate), 0)
        step = Step(tensor(lowering.updates[steps]).astype("float64"), tensor(rate))
        weights = {weight.name: lowering.state(weight.storage) for weight in gradients}
        lowering.weights |= {weights[weight.name]: weight for weight in gradients}
        slots = {w.name: {name: lowering.state(self.slot(w, name)) for name in self.slot_names} for w in gradients}
        results = self.needed()._update_all(
            {name: tensor(lowering.updates.get(value, value)) for name, value in weights.items()},
            [tensor(gradient) for gradient in gradients.values()],
            {name: {key: tensor(value) for key, value in own.items()} for name, own in slots.items()},
            step,
            self._groups,
            tensor(lowering.state(self.clips)) if self.can_clip else None,
        )
        for name, (weight, new_slots) in results.items():
            states = [weights[name], *(slots[name][key] for key in new_slots)]
            lowering.updates.update(zip(states, lowering.lower([weight, *new_slots.values()]), strict=True))
            lowering.companions.update(dict.fromkeys(states[1:], weights[name]))
        if self.scaling:
            kept = (state for own in slots.values() for state in own.values())
            self.scaling.guard(lowering, gradients.values(), [steps, *kept])
