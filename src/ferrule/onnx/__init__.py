"""ONNX files: run and fine-tune the model in one, or export a graph. This needs the `onnx` package."""

from importlib.util import find_spec

from ferrule.core.errors import MissingPackageError

if find_spec("onnx") is None:
    raise MissingPackageError("ferrule.onnx needs the onnx package. Install it with: pip install 'ferrule[onnx]'")

from ferrule.onnx.exporting.saving import save
from ferrule.onnx.loading import load

__all__ = ["load", "save"]
