"""Telling a user what a GPU needs, before anything that needs it is imported."""

from importlib.util import find_spec

from ferrule.core.errors import DeviceError

PACKAGES = "Install Ferrule's cuda extra: pip install '.[cuda]' in its source folder."
DRIVER = "It needs an NVIDIA GPU of compute capability 8.0 or newer, and a driver of version 580 or newer."


def require_packages() -> None:
    if not all(find_spec(name) for name in ("cuda",)) or not all(map(find_spec, ("cuda.bindings", "cuda.pathfinder"))):
        raise DeviceError(f"the packages for a GPU are missing. {PACKAGES} {DRIVER}")
    raise DeviceError("the CUDA back end is not built yet.")
