"""ONNX files: run and fine-tune the model in one, or export a graph. This needs the `onnx` package."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ferrule.core.extras import require_extra

require_extra("onnx")

import ferrule._api  # noqa: E402, F401  (operators apply the operations that it registers)
from ferrule.onnx.loading import load  # noqa: E402

if TYPE_CHECKING:
    from ferrule.onnx.exporting.saving import save

__all__ = ["load", "save"]


def __getattr__(name: str) -> Callable[..., None]:
    """The exporter loads when it is first used, so that a model gives its first result sooner."""
    if name == "save":
        from ferrule.onnx.exporting.saving import save

        return save
    raise AttributeError(f"module 'ferrule.onnx' has no attribute {name!r}")
