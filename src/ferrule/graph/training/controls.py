"""Reading and setting the optimizer of a training graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ferrule.core.arguments import flag
from ferrule.core.dtypes import HostArray
from ferrule.core.errors import (
    ArgumentError,
    DataTypeError,
)
from ferrule.graph.optimizer import LearningRate, Optimizer
from ferrule.graph.parameters import Parameter
from ferrule.graph.training.stepping import Stepper
from ferrule.graph.training.updating import OptimizerDeviceData, Updater


class OptimizerControls(Stepper):
    """The calls of a `TrainingGraph` that concern its optimizer."""

    @property
    def learning_rate(self) -> float:
        """The rate of the next step. It can be set, to a number or a schedule, without compiling again."""
        return self._updater.current_rate()

    @learning_rate.setter
    def learning_rate(self, learning_rate: LearningRate) -> None:
        with self._locked():
            if self._updater.scheduled != callable(learning_rate):
                self._plain = None
            self._updater.set_rate(learning_rate)

    @property
    def applies_gradient_clipping(self) -> bool:
        """Whether the next update uses the optimizer's `clipping`. It can be set, without compiling again."""
        return bool(self._updater.clips.read())

    @applies_gradient_clipping.setter
    def applies_gradient_clipping(self, clips: bool) -> None:
        self._updater.set_clipping(flag("applies_gradient_clipping", clips))

    @property
    def step_count(self) -> int:
        """The number of updates so far. Setting it moves schedules and Adam's correction to that step."""
        return int(self._updater.steps.read())

    @step_count.setter
    def step_count(self, count: int) -> None:
        self._updater.set_count(count)

    @property
    def loss_scale(self) -> float:
        """The factor on gradients in the next backward pass. It is 1, and fixed, unless the precision is float16."""
        return float(self._updater.scaling.scale.read()) if self._updater.scaling else 1.0

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        if not self._updater.scaling:
            raise ArgumentError(f"only precision='float16' scales the loss, but the precision is '{self.precision}'.")
        self._updater.scaling.set(scale)

    def compile_optimizer(self, optimizer: Optimizer) -> None:
        """Use `optimizer` from now on, with fresh state and from step 0."""
        if optimizer is None:
            raise DataTypeError("expected an optimizer, such as fr.optimizers.Adam(), but got None.")
        with self._changing():
            self._updater = Updater(optimizer, self._graph, self.precision)

    def optimizer_data(self, parameter: Parameter | str) -> dict[str, HostArray]:
        """A copy of what the optimizer keeps for a parameter, by the name of the slot."""
        with self._locked():
            return {slot: data.numpy() for slot, data in self.optimizer_device_data(parameter).items()}

    def optimizer_device_data(self, parameter: Parameter | str) -> dict[str, OptimizerDeviceData]:
        """The same as handles, which copy nothing."""
        with self._locked():
            return self._updater.handles(self._weight_of(parameter))

    def bind_optimizer_data(self, parameter: Parameter | str, data: Mapping[str, Any] | Sequence[Any]) -> None:
        """Set what the optimizer keeps for a parameter: by the name of the slot, or for all slots in their order.

        An array is copied. A handle from `optimizer_device_data` is shared, so that both executables update it.
        """
        with self._locked():
            if self._updater.bind(self._weight_of(parameter), data):
                self._forget()
