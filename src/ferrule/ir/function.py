"""A whole computation: from inputs and state to outputs and new state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from ferrule.core import dims
from ferrule.core.cached import cached_property
from ferrule.core.precision import Precision
from ferrule.ir.checks import CheckRange
from ferrule.ir.layout import Layout
from ferrule.ir.leaves import Input
from ferrule.ir.value import Requirement, TensorType, Value, ancestry


@dataclass(frozen=True)
class Pause:
    """Divides a function into halves that are run one after the other. The first takes the first `inputs` inputs,
    makes every check, and gives the first `outputs` outputs and all new states but `states`."""

    inputs: int
    outputs: int
    states: frozenset[int]


@dataclass(frozen=True)
class Function:
    """`updates` gives new values to states by number. `companions` maps a state to one of the same shape
    that it is always used with, as an optimizer's slot is with its parameter, and whose layout it shares.
    The `steady` inputs of a loop's body are the same in every step. `precision` is that of its products, those in
    loops included. `parameters` are the numbers of the states that are a network's weights.
    `layouts` are those that some states have to keep. If it `flushes`, subnormal numbers may count as zero.
    The `trained` states soon change even if it leaves them alone, so nothing is prepared from them.

    Passes add `status`: the number of the first check that failed, from 1, and the value that failed it.
    """

    inputs: tuple[TensorType, ...]
    states: tuple[TensorType, ...]
    outputs: tuple[Value, ...]
    updates: Mapping[int, Value] = field(default_factory=dict)
    companions: Mapping[int, int] = field(default_factory=dict)
    steady: frozenset[int] = frozenset()
    status: tuple[Value, ...] = ()
    precision: Precision = Precision.FLOAT32
    parameters: frozenset[int] = frozenset()
    layouts: Mapping[int, Layout] = field(default_factory=dict)
    pause: Pause | None = None
    flushes: bool = False
    trained: frozenset[int] = frozenset()

    def is_lasting(self, state: int) -> bool:
        """Whether the state of that number is likely to be the same in the next run, so that it pays to prepare it."""
        return state not in self.updates and state not in self.trained

    @cached_property
    def values(self) -> list[Value]:
        """Every value that a result needs, each after its operands."""
        return ancestry([*self.status, *self.outputs, *self.updates.values()])

    @property
    def early_inputs(self) -> tuple[TensorType, ...]:
        """The inputs that a run starts with."""
        return self.inputs[: self.pause.inputs] if self.pause else self.inputs

    @property
    def early_outputs(self) -> tuple[Value, ...]:
        """The outputs that do not wait for the second half."""
        return self.outputs[: self.pause.outputs] if self.pause else self.outputs

    @property
    def late_results(self) -> list[Value]:
        """The outputs and new states of the second half."""
        if self.pause is None:
            return []
        return [*self.outputs[self.pause.outputs :], *(self.updates[index] for index in self.pause.states)]

    @property
    def checks(self) -> list[Value]:
        return [value for value in self.values if isinstance(value.op, CheckRange)]

    @staticmethod
    def inputs_behind(value: Value) -> list[int]:
        """The numbers of the inputs that `value` depends on."""
        return [source.op.index for source in ancestry([value]) if isinstance(source.op, Input)]

    def requirements(self) -> dict[Requirement, str]:
        """What the named axes must satisfy at each call, with the layer that asks for it."""
        found: dict[Requirement, str] = {}
        for value in self.values:
            lengths = (
                Requirement(extent, f"shape {value.shape} has a negative length.")
                for extent in value.shape
                if not dims.at_most(0, extent)
            )
            for requirement in (*value.requirements(), *lengths):
                if not dims.at_most(0, requirement.slack):
                    found.setdefault(requirement, value.origin)
        return found

    def with_results(self, new: Callable[[Value], Value]) -> Function:
        """This function with each result replaced by `new(result)`."""
        return replace(
            self,
            outputs=tuple(map(new, self.outputs)),
            updates={index: new(value) for index, value in self.updates.items()},
            status=tuple(map(new, self.status)),
        )

    @cached_property
    def names(self) -> dict[Value, str]:
        return {value: f"%{number}" for number, value in enumerate(self.values)}

    def __str__(self) -> str:
        """A listing that determines the function, and so serves as a key to its compiled code."""
        names = self.names
        lines = [f"function of {list(self.inputs)}, state {list(self.states)}, sharing {self.companions}"]
        lines += [f"  precision {self.precision}, parameters {sorted(self.parameters)}, flushes {self.flushes}"]
        lines += [f"  trained {sorted(self.trained)}"]
        lines += [f"  state {index} lies as {layout}" for index, layout in self.layouts.items()]
        if pause := self.pause:
            lines += [f"  pause after {pause.inputs} inputs, {pause.outputs} outputs, before {sorted(pause.states)}"]
        for value in self.values:
            operands = " ".join(names[operand] for operand in value.operands)
            lines.append(f"  {names[value]} = {value.op} {operands} : {value.type}  # {value.origin!r}")
        lines += [f"  status {names[value]}" for value in self.status]
        lines += [f"  output {names[value]}" for value in self.outputs]
        lines += [f"  update {index} {names[value]}" for index, value in self.updates.items()]
        return "\n".join(lines)
