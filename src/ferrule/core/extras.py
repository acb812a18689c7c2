"""Packages that only some users need."""

from importlib.util import find_spec

from ferrule.core.errors import MissingPackageError


def require_extra(name: str) -> None:
    """Say how to get the package `name`, which the extra of that name brings, if it is missing."""
    if find_spec(name) is None:
        raise MissingPackageError(
            f"this needs the {name} package. Install it with pip install '.[{name}]' in Ferrule's source folder."
        )
