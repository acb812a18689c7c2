"""Cutting a function at its pause. The halves share one arena, so the second finds what the first has left there."""

from dataclasses import dataclass, replace

from ferrule.ir.elements import Inline
from ferrule.ir.function import Function, Pause
from ferrule.ir.layout import Keep
from ferrule.ir.leaves import Input, State
from ferrule.ir.parts import Part
from ferrule.ir.recomputing import Again
from ferrule.ir.value import Value, ancestry
from ferrule.passes.rewrite import rewrite
from ferrule.target.program import Buffer, Slot, Space


@dataclass(frozen=True)
class Saved(Keep):
    """A copy that is made before the pause."""


def save_arguments(function: Function) -> Function:
    """Copy what the second half needs but would not find: the caller's arrays, and state that the first changes."""
    pause = function.pause
    if pause is None:
        return function
    needed = {value.op for value in ancestry(function.late_results) if not value.operands}

    def save(value: Value) -> Value | None:
        match value.op:
            case Input(index) if index < pause.inputs and value.op in needed:
                return Saved()(value)
            case State(index) if index in function.updates and index not in pause.states and value.op in needed:
                return Saved()(value)
        return None

    return rewrite(function, [save])


def late_values(function: Function) -> set[Value]:
    """The values that are computed after the pause: nearly all that can wait. Results must have been marked."""
    if function.pause is None:
        return set()
    late = set(function.late_results)
    results = (*function.status, *function.outputs, *function.updates.values())
    saved = [value for value in function.values if isinstance(value.op, Saved)]
    early = set(ancestry([*saved, *(result for result in results if result not in late)]))
    early.update(ancestry(_kept_formulas(function, early), early))
    return {x for x in function.values if (x.operands[0] if isinstance(x.op, Part) else x) not in early}


def _kept_formulas(function: Function, early: set[Value]) -> list[Value]:
    """What is kept for a gradient and is a mere formula of `early` values, such as an activation's slope. If that
    waited, all that it shares with them would have to be kept in its place."""
    known = set(early)
    for value in function.values:
        if isinstance(value.op, Inline) and not isinstance(value.op, Again) and known.issuperset(value.operands):
            known.add(value)
    return [value for value in known - early if isinstance(value.op, Keep)]


def after_pause(buffer: Buffer, pause: Pause) -> Buffer:
    """`buffer` as the second half's program knows it, which counts its own inputs and outputs from 0."""
    skipped = {Space.INPUT: pause.inputs, Space.OUTPUT: pause.outputs}.get(buffer.slot.space, 0)
    return replace(buffer, slot=Slot(buffer.slot.space, buffer.slot.number - skipped))
