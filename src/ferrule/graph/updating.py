"""An optimizer at work: its state for one training graph, and the IR of its update."""

from collections.abc import Mapping

import numpy as np

from ferrule.core.arguments import number
from ferrule.core.dtypes import DataType, working_type
from ferrule.core.errors import ArgumentError, DataTypeError
from ferrule.graph.graph import Graph
from ferrule.graph.lowering import Lowering
from ferrule.graph.optimizer import LearningRate, Optimizer, Step, checked_rate
from ferrule.graph.parameters import Weight
from ferrule.graph.tensor import Tensor
from ferrule.ir.elementwise import where
from ferrule.ir.value import Value, originating
from ferrule.runtime.storage import Storage


class Updater:
    def __init__(self, optimizer: Optimizer, graph: Graph) -> None:
        if not isinstance(optimizer, Optimizer):
            raise DataTypeError(f"expected an optimizer, such as fr.optimizers.Adam(), but got {optimizer!r}.")
        if not hasattr(optimizer, "_settings"):
            raise ArgumentError(f"{type(optimizer).__name__}.__init__ must call super().__init__(learning_rate).")
        self.optimizer, self._graph = optimizer, graph
        self._groups = optimizer._groups_by_name(graph.parameters)
        # Both live on the device: a step that fails, or that Ctrl-C follows, leaves the count right.
        self.steps = self._zeros((), DataType.INT64)
        self._rate = self._zeros((), DataType.FLOAT64)
        self.slots: dict[tuple[str, str], Storage] = {}
        """By the names of the parameter and of the slot."""
        self.set_rate(optimizer.descriptor["learning_rate"])

    def set_rate(self, learning_rate: LearningRate) -> None:
        self.learning_rate = checked_rate(learning_rate)
        self.scheduled = callable(learning_rate)
        self._rate.overwrite(np.array(0.0 if self.scheduled else learning_rate, np.float64))

    def current_rate(self) -> float:
        """The rate of the next update."""
        if not callable(self.learning_rate):
            return self.learning_rate
        step = int(self.steps.read())
        return number(f"the learning rate at step {step}", self.learning_rate(step), least=0)

    def write_rate(self) -> None:
        self._rate.overwrite(np.array(self.current_rate()))

    def slot(self, weight: Weight, name: str) -> Storage:
        stored = weight.storage
        return self.slots.setdefault((weight.name, name), self._zeros(stored.shape, working_type(stored.dtype)))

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
        slots = {w.name: {name: lowering.state(self.slot(w, name)) for name in self.optimizer.slots} for w in gradients}
        results = self.optimizer._update_all(
            {name: tensor(lowering.updates.get(value, value)) for name, value in weights.items()},
            [tensor(gradient) for gradient in gradients.values()],
            {name: {key: tensor(value) for key, value in own.items()} for name, own in slots.items()},
            step,
            self._groups,
        )
        for name, (weight, new_slots) in results.items():
            states = [weights[name], *(slots[name][key] for key in new_slots)]
            lowering.updates.update(zip(states, lowering.lower([weight, *new_slots.values()]), strict=True))
            lowering.companions.update(dict.fromkeys(states[1:], weights[name]))

    def _zeros(self, shape: tuple[int, ...], dtype: DataType) -> Storage:
        return Storage(shape, dtype, lambda: np.zeros((), dtype.numpy), self._graph._guard)
