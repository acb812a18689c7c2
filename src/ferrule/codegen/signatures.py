"""Telling which groups become the same kernel, so that the repeated blocks of a network are traced only once."""

from collections.abc import Hashable, Mapping
from dataclasses import fields
from functools import partial

from ferrule.ir.elements import Element, walk
from ferrule.ir.groups import Group
from ferrule.ir.parts import Part
from ferrule.ir.value import Value
from ferrule.target.program import Buffer


def signature(group: Group, buffers: Mapping[Value, Buffer]) -> tuple[Hashable, list[Buffer]]:
    """All that a schedule can know of `group`, which does not include where its buffers lie; and those buffers."""
    places: dict[Buffer, int] = {}
    tensors: dict[Value, int] = {}
    elements = walk([*group.operands, *(store.element for store in group.stores)])
    numbers = {element: number for number, element in enumerate(elements)}

    def described(x: object) -> Hashable:
        match x:
            case Element():
                return numbers[x]
            case Value():
                place = (places.setdefault(buffers[x], len(places)), buffers[x].nbytes) if x in buffers else None
                return tensors.setdefault(x, len(tensors)), x.type, place
            case tuple():
                return tuple(map(described, x))
            case partial():
                return x.func, described(x.args), described(tuple(x.keywords.items()))
        return repr(x) if isinstance(x, float) else x  # As numbers, -0.0 would be 0.0 and NaN not itself.

    def parts(x: object) -> Hashable:
        return type(x), *(described(getattr(x, field.name)) for field in fields(x))  # type: ignore[arg-type]

    y = group.scheduled
    settings = {field.name: getattr(group, field.name) for field in fields(group)}
    settings["stores"] = tuple(map(parts, group.stores))
    results = tuple(store.tensor.op.index for store in group.stores if isinstance(store.tensor.op, Part))
    scheduled = y and (y.op, repr(y.op), tuple(operand.type for operand in y.operands), results)
    return (tuple(map(parts, elements)), described(tuple(settings.values())), scheduled), list(places)
