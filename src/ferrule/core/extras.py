"""Packages that only some users need."""

import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

from ferrule.core.errors import MissingPackageError


def install_command(extra: str) -> str:
    """The shell command that adds `extra` to this very installation.

    It names the interpreter, as only that one's pip knows that "ferrule" is installed and need not be fetched.
    """
    root = Path(__file__).parents[3]
    from_source = Path(__file__).parents[2].name == "src" and (root / "pyproject.toml").is_file()
    wanted = ["-e", f"{root}[{extra}]"] if from_source else [f"ferrule[{extra}]"]
    return shlex.join([sys.executable, "-m", "pip", "install", *wanted])


def require_extra(extra: str, package: str | None = None) -> None:
    """Say how to get `package`, by default the one that is named as the `extra` that brings it, if it is missing."""
    if find_spec(package or extra) is None:
        raise MissingPackageError(
            f"this needs the {package or extra} package. Install it with: {install_command(extra)}"
        )
