"""Dynamic loss scaling, which keeps gradients within float16's range. All of it runs on the device."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce

import numpy as np

from ferrule.core.arguments import number
from ferrule.core.dtypes import DataType, working_type
from ferrule.graph.graph import Graph
from ferrule.graph.lowering import Lowering
from ferrule.graph.running.routine import Outcome
from ferrule.ir import elementwise as each
from ferrule.ir.autodiff import backpropagate
from ferrule.ir.elementwise import cast, where
from ferrule.ir.leaves import literal
from ferrule.ir.recomputing import Twins
from ferrule.ir.reductions import total
from ferrule.ir.value import Value, originating
from ferrule.ir.views import reshape
from ferrule.runtime.storage import Storage, zeros

FIRST_SCALE = 2.0**16
PATIENCE = 2000  # Steps without an overflow after which the scale doubles.
# A scale of 0 or infinity could never recover. It would come from a run of bad batches, or of gradients that are 0.
LOWEST_SCALE, HIGHEST_SCALE = 2.0**-16, 2.0**32
RETREAT = 16  # What `until_finite` divides its limit by.


def all_finite(gradients: Iterable[Value]) -> Value:
    with originating("loss scale"):
        # Zero times a number is zero, whatever its size, and times an infinity or a NaN it is NaN.
        probes = (reshape(total(x * 0, range(x.ndim)), ()) for x in gradients)
        return each.equal(reduce(each.add, probes, literal(0, DataType.FLOAT32)), 0)


def guard_statistics(lowering: Lowering) -> None:
    """Keep an overflow out of running statistics that move before it is known whether the update is skipped."""
    for state, weight in lowering.weights.items():
        if weight.statistic and (new := lowering.updates.get(state)) is not None:
            with originating(new.origin):
                lowering.updates[state] = where(each.equal(new * 0, 0), new, state)


class LossScale:
    """The factor on gradients during the backward pass, and the count of steps since it last changed."""

    def __init__(self, graph: Graph) -> None:
        self.scale = Storage((), DataType.FLOAT32, lambda: np.array(FIRST_SCALE, np.float32), graph._guard)
        self._streak = zeros((), DataType.INT32, graph._guard)
        self.limit = zeros((), DataType.FLOAT32, graph._guard)
        """The most to scale by in a pass that cannot change the scale itself."""

    @property
    def storages(self) -> dict[str, Storage]:
        """Its state, by the names that a checkpoint uses."""
        return {"loss_scale/scale": self.scale, "loss_scale/streak": self._streak}

    def set(self, scale: float) -> None:
        self.scale.write(np.array(number("loss_scale", scale, least=LOWEST_SCALE, most=HIGHEST_SCALE), np.float32))
        self._streak.write(np.zeros((), np.int32))

    def until_finite(self, run: Callable[[], Outcome]) -> Outcome:
        """Repeat `run`, which obeys the `limit` and gives `all_finite`, with ever lower limits while it overflows."""
        limit = float(self.scale.read())
        while True:
            self.limit.overwrite(np.array(limit, np.float32))
            outcome = run()
            if outcome[all_finite] or limit == LOWEST_SCALE:
                return outcome
            limit = max(limit / RETREAT, LOWEST_SCALE)

    def backpropagate(
        self,
        lowering: Lowering,
        seeds: Mapping[Value, Value],
        sources: Sequence[Value],
        twins: Twins,
        most: Value | float | None,
    ) -> list[Value | None]:
        """The gradients of `sources` at their true size and in their working type, computed from `seeds` that are
        scaled, though by no more than `most`."""
        with originating("loss scale"):
            scale = lowering.state(self.scale) if most is None else each.minimum(lowering.state(self.scale), most)
            scaled, inverse = {y: cast(dy * scale, y.dtype) for y, dy in seeds.items()}, 1 / scale
        gradients = backpropagate(scaled, sources, twins)
        for position, gradient in enumerate(gradients):
            if gradient is not None:
                with originating(gradient.origin):
                    gradients[position] = cast(gradient, working_type(gradient.dtype)) * inverse
        return gradients

    def guard(self, lowering: Lowering, gradients: Iterable[Value], optimizer_states: Iterable[Value]) -> None:
        """Make the updates of parameters and of `optimizer_states` depend on all `gradients` being finite, and
        adjust the scale."""
        updates, finite = lowering.updates, all_finite(gradients)
        with originating("loss scale"):
            scale, streak = lowering.state(self.scale), lowering.state(self._streak)
            grows = streak + 1 >= PATIENCE
            new_scale = where(finite, where(grows, scale * 2, scale), scale * 0.5)
            updates[scale] = each.minimum(each.maximum(new_scale, LOWEST_SCALE), HIGHEST_SCALE)
            updates[streak] = where(finite & ~grows, streak + 1, 0)
        for state in dict.fromkeys([*lowering.weights, *optimizer_states]):
            if state in updates:
                with originating(updates[state].origin):
                    updates[state] = where(finite, updates[state], state)
