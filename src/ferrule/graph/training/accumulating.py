"""Gradients that wait on the device for an update."""

from collections.abc import Mapping, Sequence

import numpy as np

from ferrule.core.dtypes import DataType, HostArray, working_type
from ferrule.graph.lowering import Lowering
from ferrule.graph.running.routine import Draft
from ferrule.graph.training.team import Alone
from ferrule.graph.weight import Weight
from ferrule.ir.autodiff import or_zeros
from ferrule.ir.elementwise import cast, maximum
from ferrule.ir.value import Value, originating
from ferrule.runtime.guards import Guard
from ferrule.runtime.storage import Storage, zeros


class Accumulator:
    """A sum for each weight, and the `count` of passes. The sums of weights that are not `reached` are zero.

    Each rank keeps the sums of its own samples, so that ranks exchange gradients once for each update.
    """

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._sums: dict[str, Storage] = {}
        self.count = zeros((), DataType.INT64, guard)
        self.reached: dict[str, Weight] | None = None
        """By name, the weights that have had a gradient since the last update. None if there has been no pass."""

    def sum_of(self, weight: Weight) -> Storage:
        stored = weight.storage
        return self._sums.setdefault(weight.name, zeros(stored.shape, working_type(stored.dtype), self._guard))

    def note_pass(self, reached: Mapping[str, Weight]) -> None:
        self.reached = {**(self.reached or {}), **reached}

    def mean(self, weight: Weight, team: Alone) -> HostArray | None:
        if weight.name not in (self.reached or ()):
            return None
        total = team.add_up(self.sum_of(weight).read())
        return np.divide(total, int(self.count.read()), out=total)

    def hand_in(self, team: Alone) -> None:
        """Move the sums of all ranks to rank 0, whose state then stands for them all."""
        for storage in map(self.sum_of, (self.reached or {}).values()) if team.seat.size > 1 else ():
            total = team.add_up(storage.read())
            storage.write(np.zeros((), total.dtype) if team.seat.rank else total)

    def clear(self) -> None:
        for storage in (self.count, *self._sums.values()):
            storage.write(np.zeros((), storage.dtype.numpy))
        self.reached = None

    def lower_addition(self, draft: Draft, gradients: Mapping[Weight, Value]) -> set[Value]:
        """Add `gradients` to the sums, which lie as their weights do. Returns the states that this changes."""
        lowering, draft.reached = draft.lowering, list(gradients)
        count = lowering.state(self.count)
        with originating("update"):
            updates = {count: count + 1}
        for weight, gradient in gradients.items():
            total = lowering.state(self.sum_of(weight))
            lowering.companions[total] = lowering.state(weight.storage)
            with originating(gradient.origin):
                updates[total] = total + cast(gradient, total.dtype)
        lowering.updates |= updates
        return set(updates)

    def lower_means(self, lowering: Lowering, weights: Sequence[Weight]) -> dict[Weight, Value]:
        """The mean gradient of each of `weights`, all that have been reached. The sums start again from zero."""
        count, means = lowering.state(self.count), {}
        for weight in weights:
            with originating(f"update of {weight.name}"):
                total = lowering.state(self.sum_of(weight))
                # The count is 0 if Ctrl-C came just after an update, before `reached` was cleared.
                means[weight] = total * (1 / cast(maximum(count, 1), total.dtype))
                lowering.updates[total] = or_zeros(None, total)
        with originating("update"):
            lowering.updates[count] = or_zeros(None, count)
        return means

    def share_layouts(self, draft: Draft, weights: Sequence[Weight]) -> None:
        """An update has no products to choose layouts by. So each sum keeps its own, and gives it to its weight and
        that weight's slots."""
        lowering = draft.lowering
        sums = {lowering.state(weight.storage): lowering.state(self.sum_of(weight)) for weight in weights}
        lowering.companions = sums | {slot: sums[weight] for slot, weight in lowering.companions.items()}
        draft.adopted = set(map(self.sum_of, weights))
