"""The exceptions. Each one that a user can cause is a `FerruleError` and also the fitting built-in."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class FerruleError(Exception):
    """Base of every error that a user can cause. The call that raised it has changed nothing."""

    culprit: str | None = None
    """The layer, input or file at fault, if the message does not already name it."""

    def __str__(self) -> str:
        message = str(self.args[0]) if self.args else ""
        return f"{self.culprit}: {message}" if self.culprit else message


class ArgumentError(FerruleError, ValueError):
    """A setting or argument has a value that cannot work."""


class ShapeError(FerruleError, ValueError):
    """Shapes do not fit together."""


class DataTypeError(FerruleError, TypeError, ValueError):
    """A value has the wrong type, or cannot be converted without changing it."""


class UnknownNameError(FerruleError, KeyError, ValueError):
    """A name of an input, output or parameter is missing or matches nothing."""


class OutOfRangeError(FerruleError, IndexError, ValueError):
    """An index, axis or label is outside its range."""


class OutOfMemoryError(FerruleError, MemoryError):
    """A plan needs more memory than its device has free."""


class CallOrderError(FerruleError, RuntimeError):
    """A call needs another one to come first."""


class NumericsError(FerruleError, FloatingPointError):
    """A run whose numbers are checked has made a NaN."""


class DeviceError(FerruleError, RuntimeError):
    """A device is missing or has failed."""


class DistributedError(FerruleError, RuntimeError):
    """The ranks of a job differ in what they do, or one has failed or ended."""


class FileFormatError(FerruleError, ValueError):
    """A file is damaged, or is not the kind of file that was asked for."""


class FileAccessError(FerruleError, OSError):
    """The operating system refused to read or write a file."""


class MissingFileError(FileAccessError, FileNotFoundError):
    """A file or its folder does not exist."""


class UnsupportedError(FerruleError, NotImplementedError, ValueError):
    """A model uses an operator, a type or a setting that Ferrule does not have."""


class MissingPackageError(FerruleError, ImportError):
    """A feature needs an optional package that is not installed."""


class CompilerError(Exception):
    """A fault in Ferrule itself, never the user's."""


SYMPTOMS = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, StopIteration, TypeError, ValueError),
    CompilerError,
)
"""What code raises when it follows a file that makes no sense."""


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Name `culprit` in any `FerruleError` from the block that has not named a nearer one."""
    try:
        yield
    except FerruleError as error:
        error.culprit = error.culprit or culprit
        raise


def listing(names: Iterable[object], limit: int = 8) -> str:
    """Quote `names` for a message, cut short after `limit` of them."""
    quoted = [repr(name) for name in names]
    if len(quoted) > limit:
        return f"{', '.join(quoted[:limit])} and {len(quoted) - limit} more"
    return ", ".join(quoted) or "none"


def one(kind: type) -> str:
    """The name of a class after its article, for a message: "a list", "an int", "an ndarray"."""
    return f"{'an' if re.match('(?i)[aeio]|nd|lstm|rms', kind.__name__) else 'a'} {kind.__name__}"
