"""Ferrule compiles a neural network's forward pass, gradients and optimizer into one native program."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

_MODULES = ("distributed", "kernels", "lang", "layers", "onnx", "optimizers")

if TYPE_CHECKING:
    from ferrule import distributed as distributed
    from ferrule import kernels as kernels
    from ferrule import onnx as onnx
    from ferrule._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """The names in `_api` load when the first is used, and each of the `_MODULES` when it is."""
        if name in _MODULES:
            return import_module(f"ferrule.{name}")
        if name == "__all__" or not name.startswith("_"):
            api = import_module("ferrule._api")
            globals().update({key: getattr(api, key) for key in api.__all__}, __all__=[*api.__all__, "kernels"])
        if name not in globals():
            raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *_MODULES, "__version__"})
