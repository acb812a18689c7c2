"""What stands for a layer in a graph that was loaded or copied."""

from typing import Any

from ferrule.core.errors import ArgumentError
from ferrule.graph.layer import Layer


class RecordedLayer(Layer):
    """Remembers a layer of the class called `kind`. The graph has its nodes and weights, but not its code."""

    def __init__(self, kind: str, name: str, label: str | None, debugged: bool) -> None:
        super().__init__()
        self._settings = {"kind": kind}
        self._path, self.label, self.is_debugging_enabled = name, label, debugged

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise ArgumentError(
            "a layer of a loaded or copied graph cannot be called again. Extract its part of the graph, and call that."
        )


def kind_of(layer: Layer) -> str:
    return str(layer.descriptor["kind"]) if isinstance(layer, RecordedLayer) else type(layer).__name__


def label_of(layer: Layer) -> str | None:
    """A block may have an attribute `label` of its own, such as a child."""
    return layer.label if isinstance(layer.label, str) else None
