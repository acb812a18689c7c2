"""The inputs that an executable holds, so that calls can leave them out."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from ferrule.core.dtypes import DataType, convert_losslessly
from ferrule.core.errors import ArgumentError, CallOrderError, DataTypeError, FerruleError, blaming, listing
from ferrule.graph.graph import Graph
from ferrule.graph.running.routine import Inputs, by_name, check_known
from ferrule.graph.tensor import Tensor
from ferrule.graph.weight import Weight
from ferrule.runtime.executable import sizes_of
from ferrule.runtime.feeding import Feeder, host_array
from ferrule.runtime.storage import Storage
from ferrule.target.backend import Data


@dataclass(frozen=True)
class Feeds:
    """`bound` inputs lie on the device. `fixed` ones are kept as weights are, being constant or being trained."""

    graph: Graph
    feeder: Feeder
    bound: Mapping[str, Data] = field(default_factory=dict)
    fixed: Mapping[str, Weight] = field(default_factory=dict)

    @property
    def trained(self) -> dict[str, Weight]:
        return {name: weight for name, weight in self.fixed.items() if not weight.frozen}

    @property
    def sizes(self) -> dict[str, int]:
        """Those of the named axes that the fixed inputs have."""
        return self._sizes_of({name: weight.storage for name, weight in self.fixed.items()})

    def binding(self, inputs: Inputs) -> Self:
        """These, with copies of `inputs` bound. One that is None is no longer bound."""
        given = self._checked(inputs)
        copies = self._converted({name: x for name, x in given.items() if x is not None}, self.feeder.upload)
        return replace(self, bound={name: data for name, data in self.bound.items() if name not in given} | copies)

    def fixing(self, inputs: Inputs, *, trainable: bool) -> Self:
        """These, with copies of `inputs` fixed."""
        given = by_name(inputs, self.graph.inputs)
        check_known(given, self.graph._inputs)
        arrays = self._converted(given, lambda source, dtype: np.array(convert_losslessly(host_array(source), dtype)))
        fixed = dict(self.fixed)
        for name, array in arrays.items():
            storage = Storage(array.shape, DataType(array.dtype), array.view, self.graph._guard)
            with blaming(f"input {name!r}"):
                if name in self.trained:
                    raise ArgumentError("it is being trained already.")
                if trainable and not storage.dtype.is_float:
                    raise DataTypeError(f"only floats can train, but it is {storage.dtype}.")
                if trainable and name in self.graph.parameters:
                    raise ArgumentError("it cannot train, because a parameter has the same name.")
            fixed[name] = Weight(name, storage, frozen=not trainable)
        return replace(self, fixed=fixed)

    def given(self, inputs: Inputs, needed: Sequence[str], *, only_bound: bool) -> Mapping[str, Any]:
        """What a call that was passed `inputs` takes from them."""
        given = self._checked(inputs) if self.fixed or only_bound else by_name(inputs, needed)
        if only_bound and (unbound := [name for name in given if name in needed and name not in self.bound]):
            raise CallOrderError(f"input {listing(unbound)} is not on the device. Call bind_and_write_data first.")
        return {} if only_bound else given

    def held(self, needed: Sequence[str]) -> dict[str, Data]:
        """Those of the `needed` inputs that are here. All that is needed of a fixed one is its shape."""
        held = {name: self.bound[name] for name in needed if name in self.bound}
        for name, weight in self.fixed.items():
            if name in needed:
                held[name] = np.empty(weight.storage.shape, weight.storage.dtype.numpy)
        return held

    def copied(self, arrays: Inputs, tensors: Mapping[str, Tensor]) -> Inputs:
        """`arrays`, safe from what their owner does next. Whatever is wrong with them is left for the run to find."""
        if not isinstance(arrays, Mapping):
            return arrays
        copies = dict(arrays)
        for name in copies.keys() & tensors.keys():
            with suppress(FerruleError):
                copies[name] = self.feeder.copy(arrays[name], tensors[name].dtype)
        return copies

    def _checked(self, inputs: Inputs) -> Mapping[str, Any]:
        given = by_name(inputs, self.graph.inputs)
        check_known(given, self.graph._inputs)
        if fixed := [name for name in given if name in self.fixed]:
            raise ArgumentError(f"input {listing(fixed)} is constant or is being trained, so it cannot be given.")
        return given

    def _converted(self, inputs: Mapping[str, Any], convert: Callable[[Any, DataType], Data]) -> dict[str, Any]:
        """`inputs` in their declared types, if they have their declared shapes."""
        arrays = {}
        for name, source in inputs.items():
            with blaming(f"input {name!r}"):
                arrays[name] = convert(source, self.graph._inputs[name].dtype)
        self._sizes_of(arrays)
        return arrays

    def _sizes_of(self, inputs: Mapping[str, Data | Storage]) -> dict[str, int]:
        return sizes_of({name: (self.graph._inputs[name].shape, x.shape) for name, x in inputs.items()})
