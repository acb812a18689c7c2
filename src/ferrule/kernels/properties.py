"""A kernel's properties: checked when they are set, and saved as JSON."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import partial
from numbers import Complex, Integral, Real
from typing import Any, Generic, TypeVar

from ferrule.core.arguments import integer
from ferrule.core.dims import OPEN
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError
from ferrule.kernels.arrangement import MOST_AXES

T = TypeVar("T")
Check = Callable[[str, Any], Any]
"""Takes a property's name and a user's value, and returns the value to keep."""

RECORDS: dict[str, type] = {}


class Property(Generic[T]):
    """An attribute of a kernel that its constructor takes as a keyword."""

    def __init__(self, default: T, check: Check) -> None:
        self.default, self._check = default, check

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, kernel: object, owner: type | None = None) -> T:
        return self if kernel is None else vars(kernel).get(self.name, self.default)  # type: ignore[return-value]

    def __set__(self, kernel: object, value: Any) -> None:
        vars(kernel)[self.name] = self._check(self.name, value)


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def member_of(choice: Callable[[Any], Any]) -> Check:
    return lambda name, value: choice(value)


def instance_of(*kinds: type) -> Check:
    def check(name: str, value: object) -> object:
        if not isinstance(value, kinds):
            raise DataTypeError(f"{name} must be of type {' or '.join(k.__name__ for k in kinds)}, but is {value!r}.")
        return value

    return check


def per_axis(check: Check) -> Check:
    """For a tuple with an entry for each axis."""

    def check_all(name: str, value: object) -> tuple[Any, ...]:
        if not isinstance(value, tuple | list) or len(value) > MOST_AXES:
            raise ShapeError(f"{name} must be a tuple with an entry for each of up to {MOST_AXES} axes, not {value!r}.")
        return tuple(check(name, item) for item in value)

    return check_all


def at_least(least: int) -> Check:
    """For a whole number that is no larger than an array can be."""
    return partial(integer, least=least, most=OPEN)


def any_number(name: str, value: object) -> int | float | complex:
    """`value` as a Python number, which may be complex, infinite or NaN."""
    if not isinstance(value, Complex):
        raise DataTypeError(f"{name} must be a number, but is {value!r}.")
    if isinstance(value, Integral) and abs(int(value)) >= 2**64:
        raise ArgumentError(f"{name} is a whole number of more than 64 bits. Give it as a float.")
    return int(value) if isinstance(value, Integral) else float(value) if isinstance(value, Real) else complex(value)


def record(kind: type[T]) -> type[T]:
    """Let properties hold values of the dataclass `kind`, which checks its own fields."""
    RECORDS[kind.__name__] = kind
    return kind


def settle(instance: object, **checks: Check) -> None:
    """Check the fields of a frozen dataclass, and keep what the checks return."""
    for name, check in checks.items():
        object.__setattr__(instance, name, check(name, getattr(instance, name)))


def to_json(value: Any, other: Callable[[Any], Any]) -> Any:
    """A property as JSON. `other` is asked for what is no number, text, tuple or record."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, complex):
        return {"complex": repr(value)}
    if isinstance(value, tuple):
        return [to_json(item, other) for item in value]
    if is_dataclass(value) and type(value) in RECORDS.values():
        given = {field.name: to_json(getattr(value, field.name), other) for field in fields(value)}
        return {"record": type(value).__name__, "fields": given}
    return other(value)


def from_json(data: Any, other: Callable[[Any], Any]) -> Any:
    match data:
        case {"float": str(text)}:
            return float(text)
        case {"complex": str(text)}:
            return complex(text)
        case {"record": name, "fields": given}:
            return RECORDS[name](**{field: from_json(value, other) for field, value in given.items()})
        case dict():
            return other(data)
    return tuple(from_json(item, other) for item in data) if isinstance(data, list) else data
