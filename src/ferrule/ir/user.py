"""A user's kernel as a primitive, into which no pass can look."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType, Number
from ferrule.ir.elementwise import Elementwise
from ferrule.ir.layout import Place
from ferrule.ir.parts import Bundle, parts
from ferrule.ir.value import OPERATORS, Requirement, TensorType, Value
from ferrule.ir.views import Broadcast
from ferrule.lang.user.script import FARTHEST, Script
from ferrule.lang.user.tracer import record

MOST_TASKS = 2**31 - 1

Signature = tuple[Shape, DataType]
Backward = Callable[[Mapping[int, Value], Sequence[Value], Sequence[Value]], tuple[Value | None, ...]]
"""The gradient of each operand, given those of the results that have one, the results, and the operands."""


@dataclass(frozen=True)
class UserKernel(Bundle):
    """Runs `script` to fill the `results`. Two with the same script are equal, whatever they are called."""

    script: Script
    results: tuple[TensorType, ...]
    backward: Backward = field(compare=False, repr=False)

    def result_types(self, *operands: TensorType) -> list[TensorType]:
        return list(self.results)

    def requirements(self, *operands: TensorType) -> Iterable[Requirement]:
        tasks = dims.product(self.script.tasks)
        yield Requirement(MOST_TASKS - tasks, f"a kernel can have {MOST_TASKS:,} tasks, but this one has {tasks}.")
        for reach in self.script.reaches:
            yield Requirement(FARTHEST - reach, f"an index or a loop may reach {reach}, and the limit is 2**50.")

    def work(self, y: Value) -> Dim:
        return dims.product(self.script.tasks) * self.script.task_work

    def gradient(self, dys: Mapping[int, Value], y: Value, *operands: Value) -> tuple[Value | None, ...]:
        return self.backward(dys, parts(y), operands)


def trace(code: Callable[..., object], sources: Sequence[Signature], results: Sequence[Signature]) -> Script:
    """The script of `code(k, *sources, *results)`, in which types promote by the rules of tensors."""
    return record(code, sources, results, _operand_type)


def function_named(name: str) -> Elementwise:
    function = OPERATORS[name]
    assert isinstance(function, Elementwise)
    return function


def _operand_type(name: str, operands: Sequence[DataType | Number]) -> DataType:
    return function_named(name).operand_type(operands)


def in_memory(x: Value) -> Value:
    """`x` as a kernel reads it: in row-major order, except that broadcasting copies nothing."""
    if isinstance(x.op, Broadcast) and x.size != 0:
        placed = in_memory(x.operands[0])
        return x if placed is x.operands[0] else x.op(placed)
    return x if x.op == Place() else Place()(x)
