"""Turning pairs of features, as a rotary embedding of positions does."""

from dataclasses import dataclass

import numpy as np

from ferrule.core.dims import Dim, Shape
from ferrule.ir import elementwise as each
from ferrule.ir.composite import Composite
from ferrule.ir.joining import section
from ferrule.ir.leaves import constant
from ferrule.ir.value import TensorType, Value


def paired(pairs: Dim, members: Dim, interleaved: bool) -> Shape:
    """The two axes that features are split into. Feature 2i pairs with 2i + 1, or else i with i + `pairs`."""
    return (pairs, members) if interleaved else (members, pairs)


@dataclass(frozen=True)
class Rotate(Composite):
    """Each pair (a, b) as (a * cos - b * sin, b * cos + a * sin).

    The last two axes of `pairs` are as `paired` gives them. `cos` and `sin` broadcast to it.
    """

    interleaved: bool

    def infer(self, pairs: TensorType, cos: TensorType, sin: TensorType) -> TensorType:
        return pairs

    def decompose(self, pairs: Value, cos: Value, sin: Value) -> Value:
        members = pairs.ndim - (1 if self.interleaved else 2)
        signs = np.array([-1, 1], pairs.dtype.numpy).reshape((2,) if self.interleaved else (2, 1))
        return each.fma(section(pairs, members, 1, 2, -1), sin * constant(signs), pairs * cos)
