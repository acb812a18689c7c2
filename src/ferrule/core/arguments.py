"""Checks that turn a user's arguments into plain values, or say what is wrong with them."""

import math
from enum import StrEnum
from numbers import Integral, Real
from typing import Self

import numpy as np

from ferrule.core.dims import Dim, Symbolic
from ferrule.core.errors import ArgumentError, DataTypeError, OutOfRangeError, listing, one


class Choice(StrEnum):
    """An enumeration whose members may also be given as their lower-case names."""

    @property
    def debug_description(self) -> str:
        """The member as it is written in code, such as `DeviceType.CPU`."""
        return f"{type(self).__name__}.{self.name}"

    @classmethod
    def _missing_(cls, value: object) -> Self:
        members = listing((member.value for member in cls), limit=len(cls))
        raise ArgumentError(f"{value!r} is not {one(cls)}. Choose one of {members}.")


def integer(name: str, value: object, *, least: int | None = None, most: int | None = None) -> int:
    """`value` as an `int` within the given limits."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise DataTypeError(f"{name} must be an integer, but is {value!r}.")
    if least is not None and int(value) < least:
        raise ArgumentError(f"{name} must be at least {least}, but is {value}.")
    if most is not None and int(value) > most:
        raise ArgumentError(f"{name} must be at most {most:,}, but is {value}.")
    return int(value)


def dim(name: str, value: object, *, least: int | None = None) -> Dim:
    """A size that depends on named axes as it is, and any other `value` as by `integer`."""
    return value if isinstance(value, Symbolic) else integer(name, value, least=least)


def number(
    name: str,
    value: object,
    *,
    least: float = -math.inf,
    above: float = -math.inf,
    most: float = math.inf,
    below: float = math.inf,
) -> float:
    """`value` as a finite `float` within the given limits."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise DataTypeError(f"{name} must be a number, but is {value!r}.")
    try:
        result = float(value)
    except OverflowError:
        result = math.inf
    if not (math.isfinite(result) and least <= result <= most and above < result < below):
        limits = {"at least": least, "above": above, "at most": most, "below": below}
        wanted = [f"{words} {limit}" for words, limit in limits.items() if math.isfinite(limit)]
        raise ArgumentError(f"{name} must be {' and '.join(wanted) or 'finite'}, but is {value}.")
    return result


def flag(name: str, value: object) -> bool:
    """`value` as a `bool`."""
    if not isinstance(value, bool | np.bool_):
        raise DataTypeError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def text(name: str, value: object) -> str:
    """`value` as a string that is not empty."""
    if not isinstance(value, str) or not value:
        raise DataTypeError(f"{name} must be a string that is not empty, but is {value!r}.")
    return value


def axis_of(axis: object, rank: int) -> int:
    """The position of `axis`, which counts from the end if negative."""
    position = integer("axis", axis)
    if not -rank <= position < rank:
        raise OutOfRangeError(f"axis {position} does not exist in a tensor with {rank} axes.")
    return position % rank


def axes_of(axes: object, rank: int) -> tuple[int, ...]:
    """The positions of one axis or several, in the order given; `None` means all."""
    if axes is None:
        return tuple(range(rank))
    positions = tuple(axis_of(axis, rank) for axis in (axes if isinstance(axes, tuple | list) else [axes]))
    if len(set(positions)) < len(positions):
        raise ArgumentError(f"axes {axes} name an axis twice.")
    return positions
