"""Layers in a row."""

from collections.abc import Callable, Iterator
from typing import Any

from ferrule.core.arguments import integer
from ferrule.core.errors import DataTypeError, OutOfRangeError
from ferrule.graph.layer import Layer


class Sequential(Layer):
    """Passes the result of each layer, or function of a tensor, to the next. Unnamed layers take their position."""

    def __init__(self, *layers: Callable[..., Any], name: str | None = None) -> None:
        super().__init__(name=name)
        for layer in layers:
            if not callable(layer) or isinstance(layer, type):
                raise DataTypeError(f"it takes layers as separate arguments, but got {layer!r}.")
        self._layers = layers

    def forward(self, x: Any) -> Any:
        for layer in self._layers:
            x = layer(x)
        return x

    def __getitem__(self, position: int) -> Callable[..., Any]:
        if not -len(self) <= integer("position", position) < len(self):
            raise OutOfRangeError(f"this Sequential has {len(self)} layers, so none is at position {position}.")
        return self._layers[position]

    def __len__(self) -> int:
        return len(self._layers)

    def _arguments(self) -> list[str]:
        return [*map(repr, self._layers), *super()._arguments()]

    def _children(self) -> Iterator[tuple[str, Layer]]:
        return ((str(position), layer) for position, layer in enumerate(self._layers) if isinstance(layer, Layer))
