"""A lowered function that is called with inputs by name."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ferrule.core import dims
from ferrule.core.arguments import integer
from ferrule.core.errors import DataTypeError, FerruleError, UnknownNameError, blaming, listing, one
from ferrule.graph.lowering import Lowering
from ferrule.graph.tensor import Tensor
from ferrule.graph.weight import Weight
from ferrule.ir.function import Function, Pause
from ferrule.ir.numerics import check_numbers
from ferrule.ir.value import Value
from ferrule.runtime.array import Array
from ferrule.runtime.executable import Executable, Timings
from ferrule.runtime.feeding import Feeder
from ferrule.runtime.pausing import PausingExecutable
from ferrule.runtime.plan import Site
from ferrule.runtime.storage import Storage
from ferrule.target.backend import Data, Signature

Inputs = Mapping[str, Any] | None
Outcome = dict[Any, Array]
"""All that a routine gives. The results that a caller sees are those under a name."""


class Observed(NamedTuple):
    """Stands in an outcome for the values of `tensor`, or for its gradient."""

    tensor: Tensor
    is_gradient: bool


@dataclass
class SecondHalf:
    """The inputs that a paused function waits for, and the outputs and new states that it gives after that."""

    inputs: list[Value]
    outputs: dict[Hashable, Value]
    states: set[Value]


@dataclass
class Draft:
    """A routine in the making. Unless `changing`, it leaves every state as it is."""

    lowering: Lowering
    outputs: dict[Hashable, Value]
    changing: bool = True
    second_half: SecondHalf | None = None
    backward: range = range(0)
    """The serial numbers of the backward pass's values."""
    reached: list[Weight] = field(default_factory=list)
    """The weights whose gradients it accumulates."""
    adopted: set[Storage] = field(default_factory=set)
    """The storages that keep the layout that they have."""
    pooled: Mapping[Value, Value] = field(default_factory=dict)
    """For a rank's own scalars, those of the whole batch that have taken their place."""

    def trial(self) -> "Draft":
        """The draft that computes the same but gives and changes nothing, and fails if it meets a NaN."""
        check = check_numbers([*self.outputs.values(), *self.lowering.updates.values()], self.backward)
        return Draft(self.lowering, {check_numbers: check}, changing=False)

    def function(self) -> Function:
        half = self.second_half
        function = self.lowering.function(self.outputs.values(), changing=self.changing)
        if half is None:
            return function
        late = frozenset(number for number, state in enumerate(self.lowering.states.values()) if state in half.states)
        return replace(
            function,
            inputs=(*function.inputs, *(value.type for value in half.inputs)),
            outputs=(*function.outputs, *half.outputs.values()),
            pause=Pause(len(function.inputs), len(function.outputs), late),
        )


def check_known(names: Iterable[str], inputs: Mapping[str, Tensor]) -> None:
    if unknown := [name for name in names if name not in inputs]:
        raise UnknownNameError(f"the graph has no input {listing(unknown)}. Its inputs are {listing(inputs)}.")


def by_name(inputs: object, names: Iterable[str], what: str = "inputs") -> Mapping[str, Any]:
    """`inputs`, if it is a mapping. None stands for an empty one."""
    if inputs is not None and not isinstance(inputs, Mapping):
        raise DataTypeError(f"{what} must map the names {listing(names)} to arrays, but is {one(type(inputs))}.")
    return inputs or {}


def named(outcome: Outcome) -> dict[str, Array]:
    return {name: array for name, array in outcome.items() if isinstance(name, str)}


class Routine:
    def __init__(self, draft: Draft, site: Site, feeder: Feeder) -> None:
        function, lowering = draft.function(), draft.lowering
        storages, kind = list(lowering.states), PausingExecutable if draft.second_half else Executable
        adopted = [number for number, storage in enumerate(storages) if storage in draft.adopted]
        self.executable = kind(function, list(lowering.inputs), storages, site, adopted)
        self.reached = {weight.name: weight for weight in draft.reached}
        self.late_outputs = list(draft.second_half.outputs) if draft.second_half else []
        self._graph, self._accept = lowering.graph, feeder.accept
        self._inputs = [(name, value.dtype) for name, value in lowering.inputs.items()]
        self._outputs = list(draft.outputs)
        self._numbered = [(key, number) for number, key in enumerate(draft.outputs)]

    def __call__(self, inputs: Inputs, timings: Timings | None = None) -> Outcome:
        arrays, outcome = self.executable.run(self.accept(inputs), timings), {}
        for key, number in self._numbered:  # `dict(zip(...))` would take a twentieth of a small step.
            outcome[key] = Array(arrays[number])
        return outcome

    def accept(self, inputs: Any) -> list[Data]:
        """The arrays that the executable takes."""
        if type(inputs) is not dict or len(inputs) != len(self._inputs):
            self._check_names(inputs)
        accept, arrays = self._accept, []
        try:
            for name, dtype in self._inputs:
                arrays.append(accept(inputs[name], dtype))
        except (FerruleError, KeyError):
            self._check_names(inputs)
            with blaming(f"input {name!r}"):
                raise
        return arrays

    def signatures(self, arrays: Sequence[Data]) -> dict[Any, Signature]:
        """The shape and type of each part of the outcome for `arrays`."""
        sized = self.executable.sized(tuple(array.shape for array in arrays))
        return dict(zip(self._outputs, sized.outputs, strict=False))

    def checked_sizes(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """The `sizes` that a user has given to `compile`."""
        shapes = (tensor.shape for tensor in self.executable.function.early_inputs)
        needed = {symbol.name for shape in shapes for extent in shape for symbol in dims.symbols_of(extent)}
        if not isinstance(sizes, Mapping) or not needed <= set(sizes) <= self._graph._axes():
            raise UnknownNameError(
                f"compile needs a size for each of the axes {listing(sorted(needed))}, but got {sizes!r}."
            )
        return {name: integer(f"axis {name!r}", size, least=0) for name, size in sizes.items()}

    def _check_names(self, inputs: object) -> None:
        needed = self.executable.names
        given = by_name(inputs, needed)
        check_known(given, self._graph._inputs)
        if missing := [name for name in needed if name not in given]:
            raise UnknownNameError(f"input {listing(missing)} is missing. This call needs {listing(needed)}.")
