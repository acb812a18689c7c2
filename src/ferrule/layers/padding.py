"""Padding."""

from collections.abc import Sequence
from enum import auto

from ferrule.core.arguments import Choice
from ferrule.core.dtypes import Number
from ferrule.core.errors import ArgumentError, ShapeError
from ferrule.graph.functions.padding import fill_number
from ferrule.graph.layer import ALL_TYPES, Layer
from ferrule.graph.tensor import Tensor, apply, tensor
from ferrule.layers.sliding import checked_padding, spatial_axes


class PaddingType(Choice):
    """What `Padding` adds. Each member shows 1 2 3, padded by 2."""

    ZERO = auto()
    """0 0 1 2 3 0 0"""
    CONSTANT = auto()
    """v v 1 2 3 v v"""
    REFLECT = auto()
    """3 2 1 2 3 2 1"""
    SYMMETRIC = auto()
    """2 1 1 2 3 3 2"""


class Padding(Layer):
    """Lengthens axes at both ends. `padding` has (before, after), or one size for both, for each of the last axes
    in their own order; a single size pads all spatial axes of (batch, channels, ...). `value` fills a "constant".
    """

    _source_types = ALL_TYPES

    def __init__(
        self,
        type: PaddingType | str,
        padding: int | Sequence[int | Sequence[int]],
        *,
        value: Number = 0,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if isinstance(padding, str):
            raise ArgumentError(f"padding must be sizes, but is {padding!r}.")
        self._settings = {
            "type": PaddingType(type),
            "padding": checked_padding(padding),
            "value": fill_number("value", value),
        }
        if value != 0 and type != PaddingType.CONSTANT:
            raise ArgumentError(f"value has no effect on {type} padding. It is for type 'constant'.")

    def forward(self, x: Tensor) -> Tensor:
        x, kind, padding = tensor(x), self._settings["type"], self._settings["padding"]
        items = padding if isinstance(padding, tuple) else (padding,) * spatial_axes(x.shape)
        if len(items) > x.ndim:
            raise ShapeError(
                f"padding is {padding}, but the input {x.shape} has only {x.ndim} axes. Give (before, after) for each."
            )
        widths = tuple(
            item if isinstance(item, tuple) else (item, item) for item in (0,) * (x.ndim - len(items)) + items
        )
        mode = "constant" if kind is PaddingType.ZERO else kind.value
        return apply("pad", x, widths=widths, mode=mode, value=self._settings["value"])
