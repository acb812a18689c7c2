"""The options of executables, and of their runs."""

from collections.abc import Iterable
from enum import auto
from typing import TypeVar

from ferrule.core.arguments import Choice
from ferrule.core.errors import DataTypeError

Options = str | Iterable[str]
"""An option or its name, or several."""

C = TypeVar("C", bound=Choice)


class CompilationOption(Choice):
    """What the `options=` of an `InferenceGraph` or a `TrainingGraph` may hold."""

    DISABLE_LAYER_FUSION = auto()
    """Give each operation a kernel of its own."""


def chosen(kind: type[C], options: Options) -> frozenset[C]:
    if not isinstance(options, Iterable):
        raise DataTypeError(f"options must be a name or a list of names, but is {options!r}.")
    return frozenset(map(kind, [options] if isinstance(options, str) else options))
