"""ONNX files: run and fine-tune the model in one, or export a graph. This needs the `onnx` package."""

from ferrule.core.extras import require_extra

require_extra("onnx")

from ferrule.onnx.exporting.saving import save  # noqa: E402
from ferrule.onnx.loading import load  # noqa: E402

__all__ = ["load", "save"]
