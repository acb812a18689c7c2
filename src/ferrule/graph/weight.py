"""The values behind a parameter, which the graphs that use it share."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from ferrule.core.dtypes import HostArray
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError, blaming
from ferrule.graph.initializers import checked
from ferrule.quantization.array import QuantizedArray
from ferrule.runtime.guards import Guard
from ferrule.runtime.storage import Storage


class Weight:
    """What the parameters of several graphs share when one layer is used in all of them.

    A `statistic` is changed by its layer, never by an optimizer. While there is a `quantized` array, programs
    read that, and the storage holds no floats unless someone reads it.

    An imported weight has `aliases`, further names to select it by. While it is a `literal`, which ends when it is
    changed or unfrozen, programs hold its one element as a number. If it is `fixed`, shapes or settings of the graph
    were worked out from its values, which therefore cannot change.
    """

    __slots__ = ("__dict__", "__weakref__", "name")  # The name alone is not in the dictionary, which `renamed` shares.

    changes: ClassVar[int] = 0
    """Counts every change of any weight's `frozen`, `quantized` or `literal`. Executables look again when it rises."""

    def __init__(self, name: str, storage: Storage, *, statistic: bool = False, frozen: bool = False) -> None:
        self.name, self.storage, self.statistic, self.frozen = name, storage, statistic, frozen
        self.quantized: QuantizedArray | None = None
        self.aliases: tuple[str, ...] = ()
        self.literal = self.fixed = False
        self.identity = object()

    @property
    def trainable(self) -> bool:
        return self.storage.dtype.is_float and not (self.frozen or self.statistic or self.quantized or self.fixed)

    def renamed(self, name: str) -> Weight:
        """This weight under another name. What is done to one is done to both."""
        alias = Weight(name, self.storage)
        alias.__dict__ = vars(self)
        return alias

    def copied(self, guard: Guard) -> Weight:
        """A weight of its own with the same name, settings and present values."""
        twin = Weight(self.name, Storage(self.storage.shape, self.storage.dtype, self.storage.read, guard))
        vars(twin).update(vars(self), storage=twin.storage, identity=twin.identity)
        twin.write(self.read())
        return twin

    def read(self) -> HostArray | QuantizedArray:
        """The values, which no later step changes."""
        return self.quantized or self.storage.read()

    def checked(self, values: Any) -> HostArray | QuantizedArray:
        """`values`, ready for `write`."""
        storage = self.storage
        with blaming(self.name):
            if self.fixed and not self._holds(checked(values, storage.shape, storage.dtype)):
                raise ArgumentError("the graph's shapes or settings were worked out from it, so it cannot change.")
            if not isinstance(values, QuantizedArray):
                return checked(values, storage.shape, storage.dtype)
            if self.statistic or not storage.dtype.is_float:
                raise DataTypeError("a running statistic or a parameter of integers cannot be quantized.")
            if values.shape != storage.shape:
                raise ShapeError(f"expected values of shape {storage.shape}, but got {values.shape}.")
            return values

    def write(self, values: HostArray | QuantizedArray) -> None:
        """Replace the values. Quantized ones freeze the weight, and stay packed."""
        with self.storage.guard.held:
            if self.literal and not self._holds(values):
                self.literal = False
                Weight.changes += 1
            if isinstance(values, QuantizedArray):
                self.quantized, self.frozen = values._under(self.storage.guard), True
                self.storage.defer(self.quantized.__array__)
                Weight.changes += 1
            else:
                Weight.changes += self.quantized is not None
                self.quantized = None
                self.storage.write(values)

    def _holds(self, values: HostArray | QuantizedArray) -> bool:
        return isinstance(values, np.ndarray) and self.storage.read().tobytes() == values.tobytes()
