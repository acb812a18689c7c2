"""Random tensors as a hash of a key and each element's row-major position.

Nothing is stored and no order of evaluation matters, so every device and layout draws the same numbers,
and a gradient draws its forward pass's again. Numbers repeat after 2^32 elements of one tensor.
"""

import math
from collections.abc import Sequence
from typing import TypeVar

from ferrule.core import dims
from ferrule.core.dims import Shape
from ferrule.core.dtypes import DataType
from ferrule.ir import elementwise as each
from ferrule.ir.elementwise import cast
from ferrule.ir.leaves import Iota
from ferrule.ir.value import Value
from ferrule.ir.views import reshape
from ferrule.lang import kernel as lang

GOLDEN = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio.
Words = TypeVar("Words", Value, lang.Value)


def derive(key: Value, stream: Value | int) -> Value:
    """A uint64 key that is independent of `key` and of its other streams. The mixer is SplitMix64's."""
    z = key + (stream + 1) * GOLDEN if isinstance(stream, Value) else key + (stream + 1) * GOLDEN % 2**64
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def positions(shape: Shape) -> Value:
    return reshape(Iota(dims.product(shape), DataType.UINT32)(), shape)


def halves(key: Value) -> list[Value]:
    return [cast(half, DataType.UINT32) for half in (key, key >> 32)]


def scramble(z: Words, keys: Sequence[Words]) -> Words:
    """A round of MurmurHash3's finalizer for each of `keys`, on uint32 tensors or on the values of a kernel."""
    for key in keys:
        z = z + key
        z = (z ^ (z >> 16)) * 0x85EBCA6B
        z = (z ^ (z >> 13)) * 0xC2B2AE35
    return z ^ (z >> 16)


def fraction(word: Words) -> Words:
    """The highest bits of a uint32, as a float32 from 0 up to, but not including, 1."""
    z = word >> 8
    for dtype in (DataType.INT32, DataType.FLOAT32):
        z = cast(z, dtype) if isinstance(z, Value) else z.cast(dtype)
    return z * 2.0**-24


def bits(key: Value, shape: Shape) -> Value:
    """Uniform uint32 values."""
    return scramble(positions(shape), halves(key))


def uniform(key: Value, shape: Shape) -> Value:
    """float32 values from 0 up to, but not including, 1."""
    return fraction(bits(key, shape))


def normal(key: Value, shape: Shape) -> Value:
    """Standard normal float32 values, by the Box-Muller transform."""
    radius = each.sqrt(-2 * each.log(1 - uniform(derive(key, 0), shape)))
    return radius * each.cos(2 * math.pi * uniform(derive(key, 1), shape))


def bernoulli(key: Value, shape: Shape, chance: float) -> Value:
    """Booleans that are true with the given `chance`."""
    return uniform(key, shape) < chance
