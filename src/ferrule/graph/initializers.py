"""The first values of parameters."""

import hashlib
import math
from collections.abc import Callable
from contextlib import suppress
from enum import auto
from typing import Any

import numpy as np

from ferrule.core.arguments import Choice
from ferrule.core.dtypes import DataType, HostArray, convert_losslessly
from ferrule.core.errors import DataTypeError, ShapeError, blaming
from ferrule.runtime.feeding import host_array

Draw = Callable[["np.random.Generator", tuple[int, ...]], Any]


class Initializer(Choice):
    """A distribution of first values. With R the product of all but the first two lengths,
    fan_in is shape[1] * R and fan_out is shape[0] * R; for a vector both are its length."""

    UNIFORM = auto()
    """From 0 up to 1."""
    NORMAL = auto()
    """With mean 0 and deviation 1."""
    GLOROT_UNIFORM = auto()
    """From -r to r, where r = sqrt(6 / (fan_in + fan_out))."""
    XAVIER = auto()
    """Normal, with deviation sqrt(2 / (fan_in + fan_out))."""


def symmetric_uniform(limit: float) -> Draw:
    def draw(generator: "np.random.Generator", shape: tuple[int, ...]) -> HostArray:
        values = np.asarray(generator.random(shape, np.float32))
        values *= 2 * limit
        values -= limit
        return values

    return draw


def by_fan_in(fan_in: int) -> Draw:
    """PyTorch's default for the weights and biases of linear layers and convolutions."""
    return symmetric_uniform(1 / math.sqrt(fan_in) if fan_in else 0)


def _named(kind: Initializer, generator: "np.random.Generator", shape: tuple[int, ...]) -> Any:
    fans = max((shape[0] + shape[1]) * math.prod(shape[2:]) if len(shape) > 1 else 2 * math.prod(shape), 1)
    if kind is Initializer.UNIFORM:
        return generator.random(shape, np.float32)
    if kind is Initializer.GLOROT_UNIFORM:
        return symmetric_uniform(math.sqrt(6 / fans))(generator, shape)
    return generator.standard_normal(shape, np.float32) * (math.sqrt(2 / fans) if kind is Initializer.XAVIER else 1)


def checked(values: Any, shape: tuple[int, ...], dtype: DataType, *, copy: bool = True) -> HostArray:
    """`values` as an array of `dtype`, if they have exactly `shape`."""
    array = host_array(values)
    if array.shape != shape:
        raise ShapeError(f"expected values of shape {shape}, but got {array.shape}.")
    converted = convert_losslessly(array, dtype)
    return converted.copy() if copy and np.may_share_memory(converted, array) else converted


def _fitted(init: Any, dtype: DataType) -> HostArray:
    """The number `init` in `dtype`. It may be rounded to a float, but not to an integer or to infinity."""
    with suppress(OverflowError), np.errstate(invalid="ignore", over="ignore"):
        number = np.array(init).astype(dtype.numpy)
        if math.isfinite(number) == math.isfinite(init) if dtype.is_float else number == init:
            return number
    raise DataTypeError(f"init is {init}, which does not fit in {dtype}.")


def first_values(init: Any, name: str, shape: tuple[int, ...], dtype: DataType, seed: int) -> Callable[[], HostArray]:
    """Check `init` now, and return what gives its values later. They depend on `seed` and `name` alone, so
    adding a layer to a network does not change the others."""
    if isinstance(init, int | float | np.generic) and not isinstance(init, str):
        number = _fitted(init, dtype)
        return lambda: number
    if not (isinstance(init, str) or callable(init)):
        values = checked(init, shape, dtype)
        return lambda: values
    kind = Initializer(init) if isinstance(init, str) else None
    if kind and not dtype.is_float:
        raise DataTypeError(
            f"init is {kind.value!r}, which draws floats, but dtype is {dtype}. Give a number or an array."
        )

    def draw() -> HostArray:
        generator = np.random.default_rng([seed, *hashlib.sha256(name.encode(errors="replace")).digest()[:16]])
        with blaming(name):
            return checked(_named(kind, generator, shape) if kind else init(generator, shape), shape, dtype, copy=False)

    return draw
