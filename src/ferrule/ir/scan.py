"""`Scan`, the IR's only control flow: one function, run for each step of some sequences."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ferrule.core.dims import Dim
from ferrule.core.dtypes import HostArray
from ferrule.core.errors import CompilerError
from ferrule.ir.autodiff import backpropagate, or_zeros
from ferrule.ir.elements import Inline
from ferrule.ir.elementwise import add
from ferrule.ir.function import Function
from ferrule.ir.interpreter import interpret
from ferrule.ir.joining import concatenate, section
from ferrule.ir.leaves import Input, literal
from ferrule.ir.matmul import MatMul, swap
from ferrule.ir.parts import Bundle, parts
from ferrule.ir.products import source_of
from ferrule.ir.value import Primitive, Requirement, TensorType, Value, ancestry, rebuild
from ferrule.ir.views import Broadcast, Identity, Transpose, reshape

Step = Callable[[list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]]


class Body(str):
    """A function as the setting of a primitive, which is compared and printed as its listing."""

    function: Function

    def __new__(cls, function: Function) -> Body:
        self = super().__new__(cls, f"{{{function}}}".replace("\n", "\n    "))
        self.function = function
        return self

    __repr__ = str.__str__

    def arguments(self) -> dict[int, Value]:
        """The inputs that the function uses, by number."""
        return {value.op.index: value for value in self.function.values if isinstance(value.op, Input)}


@dataclass(frozen=True)
class Scan(Bundle):
    """Runs `body` for each position along the first axis of the sequences; with `reverse`, from the last.

    The operands are the first values of the `carries`, the `sequences`, and tensors that all steps share. The
    body takes the carries, one element of each sequence, and the shared tensors. It gives the new carries and
    further outputs. The results are the last carries, and each further output stacked along a new first axis.
    The first of those are the new carries again, for the gradient. Unused results cost nothing.
    """

    body: Body
    carries: int
    sequences: int
    reverse: bool

    def length(self, operands: Sequence[TensorType | Value]) -> Dim:
        return operands[self.carries].shape[0]

    def requirements(self, *operands: TensorType) -> Iterable[Requirement]:
        return [Requirement(self.length(operands) - 1, "a sequence must have at least one step.")]

    def result_types(self, *operands: TensorType) -> list[TensorType]:
        stacked = self.body.function.outputs[self.carries :]
        return [*operands[: self.carries], *(replace(y.type, shape=(self.length(operands), *y.shape)) for y in stacked)]

    def _divide(self, items: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """`items`, one for each operand, as those of the carries, the sequences and the shared tensors."""
        end = self.carries + self.sequences
        return list(items[: self.carries]), list(items[self.carries : end]), list(items[end:])

    def reference(self, *operands: HostArray) -> Any:
        carries, sequences, shared = self._divide(operands)
        rows = []
        for step in list(zip(*sequences, strict=True))[:: -1 if self.reverse else 1]:
            arrays = [*carries, *map(np.asarray, step), *shared]
            known = {value: arrays[index] for index, value in self.body.arguments().items()}
            outputs = interpret(self.body.function.outputs, known)
            carries = outputs[: self.carries]
            rows.append(outputs[self.carries :])
        return [*carries, *map(np.stack, zip(*rows[:: -1 if self.reverse else 1], strict=True))]

    def gradient(self, dys: Mapping[int, Value], y: Value, *operands: Value) -> tuple[Value | None, ...]:
        return _Backward(self, dys, y).gradients()


class _Backward:
    """The gradient of a scan: a scan in the other direction, each step of which differentiates the body.

    A step computes the body again, except for the values that the forward scan has stacked as outputs.
    """

    def __init__(self, op: Scan, dys: Mapping[int, Value], y: Value) -> None:
        self.op, self.y = op, y
        results = parts(y)
        first_carries, sequences, shared = op._divide(y.operands)
        stacked = results[op.carries :]
        found = [_one_step_earlier(x, first, op.reverse) for x, first in zip(stacked, first_carries, strict=False)]
        self.sequences = [*stacked, *found, *sequences]
        self.elements = [_placeholder(x, 1) for x in self.sequences]
        self.arguments = [Identity()(x) for x in (*self.elements[len(stacked) :], *shared)]
        known = {value: self.arguments[index] for index, value in op.body.arguments().items()}
        outputs = rebuild(op.body.function.outputs, known)
        self.kept = dict(zip(outputs[op.carries :], self.elements, strict=False))

        self.first = [or_zeros(dys.get(number), x) for number, x in enumerate(first_carries)]
        self.carried = [_placeholder(x, 0) for x in first_carries]
        incoming = dict(enumerate(self.carried))
        for number in sorted(dys.keys() - incoming.keys()):
            self.sequences.append(dys[number])
            self.elements.append(incoming.setdefault(number, _placeholder(dys[number], 1)))
        seeds = {Identity()(outputs[n]): dy for n, dy in incoming.items() if dy.dtype.is_float}
        self.of_arguments = backpropagate(seeds, self.arguments)

    def gradients(self) -> tuple[Value | None, ...]:
        of_carries, of_elements, of_shared = self.op._divide(self.of_arguments)
        carries = [or_zeros(gradient, x) for gradient, x in zip(of_carries, self.carried, strict=True)]
        stacked = dict.fromkeys(gradient for gradient in of_elements if gradient is not None)
        totals: dict[Value, int] = {}
        for gradient in filter(None, of_shared):
            if factors := _factors(gradient):
                stacked.update(dict.fromkeys(x for x in factors if x not in self.elements))
            elif totals.setdefault(gradient, len(carries)) == len(carries):
                self.first.append(or_zeros(None, gradient))
                self.carried.append(_placeholder(gradient, 0))
                carries.append(self.carried[-1] + gradient)
        last, rows = self._run(carries, list(stacked))
        stacks = dict(zip([*self.elements, *stacked], [*self.sequences, *rows], strict=True))

        def of_all_steps(gradient: Value) -> Value:
            if factors := _factors(gradient):
                a, b = (reshape(stacks[x], (stacks[x].shape[0] * x.shape[0], x.shape[1])) for x in factors)
                return MatMul()(swap(a), b)
            return last[totals[gradient]]

        return (
            *last[: self.op.carries],
            *(gradient and stacks[gradient] for gradient in of_elements),
            *(gradient and of_all_steps(gradient) for gradient in of_shared),
        )

    def _run(self, carries: list[Value], stacked: list[Value]) -> tuple[list[Value], list[Value]]:
        """The last `carries`, and the stack of each of `stacked`.

        A step would end in the product that gives a carry its gradient. The next step begins with it instead, and so
        has all its element-wise work in that product's epilogue.
        """
        moving = {*self.carried, *self.elements}
        forms = [_Carry.of(*three, moving) for three in zip(self.first, self.carried, carries, strict=True)]
        first, carried, new = ([part[n] for form in forms for part in form.parts] for n in range(3))
        found = {old: form.join(part[1] for part in form.parts) for old, form in zip(self.carried, forms, strict=True)}
        outputs = rebuild([*new, *stacked], self.kept | found)
        last, rows = _close(first, carried, self.sequences, self.elements, outputs, not self.op.reverse)
        remaining = iter(last)
        return [form.join(islice(remaining, len(form.parts))) for form in forms], rows


class _Carry(NamedTuple):
    """A carry in `parts`, each with its first value, its placeholder and its new value. It is their sum, after the
    first has been multiplied by `weights` if there are any."""

    parts: list[tuple[Value, Value, Value]]
    weights: Value | None = None

    @staticmethod
    def of(first: Value, carried: Value, new: Value, moving: set[Value]) -> _Carry:
        terms = _terms(new)
        product = next((x for x in terms if x.op == MatMul() and moving.isdisjoint(ancestry(x.operands[1:]))), None)
        if product is None:
            return _Carry([(first, carried, new)])
        terms.remove(product)
        x, weights = product.operands
        rest = (first, _placeholder(first, 0), reduce(add, terms) if terms else or_zeros(None, first))
        has_rest = bool(terms) or source_of(first).op != literal(0, first.dtype).op
        return _Carry([(or_zeros(None, x), _placeholder(x, 0), x), *[rest] * has_rest], weights)

    def join(self, parts: Iterable[Value]) -> Value:
        x, *rest = parts
        return reduce(add, rest, MatMul()(x, self.weights) if self.weights else x)


def _terms(x: Value) -> list[Value]:
    """What `x` is the sum of, as far as its older operands go."""
    terms = []
    while x.op is add:
        x, term = x.operands
        terms.append(term)
    return [x, *reversed(terms)]


def _one_step_earlier(stacked: Value, first: Value, reverse: bool) -> Value:
    """A carry as each step found it, from what each step left."""
    others = section(stacked, 0, int(reverse), stacked.shape[0] - 1)
    return concatenate([reshape(first, (1, *first.shape)), others][:: -1 if reverse else 1], 0)


def _factors(gradient: Value) -> tuple[Value, Value] | None:
    """`a` and `b`, if `gradient` is a.T @ b. The sum of that over all steps is one deep product, after the loop."""
    if not (isinstance(gradient.op, MatMul) and gradient.ndim == 2 and isinstance(gradient.operands[0].op, Transpose)):
        return None
    turned, b = gradient.operands
    (a,) = turned.operands
    return a.operands[0] if a.op == Identity() else a, b


@dataclass(frozen=True, eq=False)
class _Placeholder(Primitive):
    type: TensorType

    def infer(self) -> TensorType:
        return self.type


def _placeholder(like: Value, dropped_axes: int) -> Value:
    return _Placeholder(replace(like.type, shape=like.shape[dropped_axes:]))()


def scan(
    step: Step, first: Sequence[Value], sequences: Sequence[Value], *, reverse: bool = False
) -> tuple[list[Value], list[Value]]:
    """Call `step(carries, elements)`, which gives new carries and outputs, along `sequences`. Returns the last
    carries and the stacked outputs. `step` may use any value from outside.

    Checks and requirements are collected from outside only, so a step must not add any that safety depends on.
    """
    carried, elements = [_placeholder(x, 0) for x in first], [_placeholder(x, 1) for x in sequences]
    carries, outputs = step(carried, elements)
    return _close(first, carried, sequences, elements, [*carries, *outputs], reverse)


def _close(
    first: Sequence[Value],
    carried: Sequence[Value],
    sequences: Sequence[Value],
    elements: Sequence[Value],
    outputs: Sequence[Value],
    reverse: bool,
) -> tuple[list[Value], list[Value]]:
    """Make a scan of `outputs`, which depend on placeholders. What does not is computed once, outside it."""
    carries, wanted = outputs[: len(first)], outputs[len(first) :]
    outputs = [*carries, *carries, *(x for x in dict.fromkeys(wanted) if x not in carries)]
    values = ancestry(outputs)
    inside = {*carried, *elements}
    free: set[Value] = set()  # Values that cost nothing, and would only take memory if they were outside.
    for value in values:
        if not inside.isdisjoint(value.operands):
            inside.add(value)
        elif isinstance(value.op, Broadcast) or (
            isinstance(value.op, Inline) and value.op.cost == 0 and free.issuperset(value.operands)
        ):
            free.add(value)
    needed = {*outputs}
    for value in reversed(values):
        if value in needed and (value in inside or value in free):
            needed.update(value.operands)
    shared = [value for value in values if value in needed and value not in inside and value not in free]
    # One sequence is kept even if the body does not read it, because it gives the number of steps.
    read = [pair for pair in zip(elements, sequences, strict=True) if pair[0] in needed] or [
        (elements[0], sequences[0])
    ]

    arguments = [*carried, *(element for element, _ in read), *shared]
    inputs = {value: Input(index, value.type)() for index, value in enumerate(arguments)}
    body = Function(
        tuple(value.type for value in arguments),
        (),
        tuple(rebuild(outputs, inputs)),
        steady=frozenset(range(len(arguments) - len(shared), len(arguments))),
    )
    if body.checks:
        raise CompilerError("a scan cannot report a check in its body. Check the whole sequence before it.")
    results = parts(Scan(Body(body), len(first), len(read), reverse)(*first, *(x for _, x in read), *shared))
    return results[: len(first)], [results[outputs.index(x, len(first))] for x in wanted]
