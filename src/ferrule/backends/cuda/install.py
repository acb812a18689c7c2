"""Telling a user what a GPU needs, before anything that needs it is imported."""

from importlib.util import find_spec

from ferrule.core.errors import DeviceError
from ferrule.core.extras import install_command

PACKAGES = f"It also needs the cuda extra: {install_command('cuda')}"
HARDWARE = "Ferrule needs an NVIDIA GPU of compute capability 8.0 or newer, with a driver of version 580 or newer."


def require_packages() -> None:
    if not (find_spec("cuda") and find_spec("cuda.bindings") and find_spec("cuda.pathfinder")):
        raise DeviceError(f"the packages for a GPU are missing. {HARDWARE} {PACKAGES}")
