"""Writing a slice into a state without copying the rest of it."""

from ferrule.ir.function import Function
from ferrule.ir.layout import Place
from ferrule.ir.leaves import State
from ferrule.ir.updating import UpdateSlice, WriteSlice
from ferrule.ir.value import Value
from ferrule.target.backend import Rule


def writing_slices(function: Function) -> Rule:
    """A rule for the states of `function` whose new value is the old one with a slice replaced."""
    sliced = {
        (new.op, new.operands[0].op)
        for index, new in function.updates.items()
        if isinstance(new.op, UpdateSlice) and new.operands[0].op == State(index, new.type)
    }

    def write_slice(value: Value) -> Value | None:
        if isinstance(value.op, UpdateSlice) and (value.op, value.operands[0].op) in sliced:
            return WriteSlice(value.op.axis)(*map(Place(), value.operands)) if value.operands[1].size != 0 else None
        return None

    return write_slice
