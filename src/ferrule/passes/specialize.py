"""Narrowing named axes to a bucket of sizes, which gives every tensor a largest size."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

from ferrule.core import dims
from ferrule.core.dims import Dim, Symbol, Symbolic
from ferrule.ir.function import Function
from ferrule.ir.value import Primitive, Value

Bucket = tuple[int, int]


def bucket_of(size: int) -> Bucket:
    """The sizes that share a plan with `size`: from just above a power of two, up to the next."""
    high = 1 << (size - 1).bit_length()
    return (high // 2 + 1, high) if size else (0, 0)


def specialize(function: Function, buckets: Mapping[str, Bucket]) -> Function:
    """Give each named axis the range of its bucket. One with a single size becomes that integer."""
    narrowed: dict[Symbol, Dim] = {
        Symbol(name): low if low == high else Symbol(name, low, high).dim for name, (low, high) in buckets.items()
    }
    narrow = partial(dims.substitute, values=narrowed)
    values: dict[Value, Value] = {}
    for value in function.values:
        operands = tuple(values[operand] for operand in value.operands)
        values[value] = Value(_map_sizes(value.op, narrow), operands, value.origin)
    return replace(function.with_results(values.__getitem__), inputs=_map_sizes(function.inputs, narrow))


def depends_on_sizes(op: Primitive) -> bool:
    """Whether a setting of `op` involves a named axis."""
    return bool(_map_sizes(op, lambda size: 0) != op)


def _map_sizes(setting: Any, change: Callable[[Symbolic], Dim]) -> Any:
    """`setting`, with `change` applied to every symbolic size inside its tuples and dataclasses."""
    if isinstance(setting, Symbolic):
        return change(setting)
    if type(setting) is tuple:
        return tuple(_map_sizes(item, change) for item in setting)
    if is_dataclass(setting) and not isinstance(setting, type):
        return replace(setting, **{f.name: _map_sizes(getattr(setting, f.name), change) for f in fields(setting)})
    return setting
