"""Errors that a malformed model causes."""

from collections.abc import Iterator
from contextlib import contextmanager

from onnx.shape_inference import InferenceError

from ferrule.core.errors import SYMPTOMS, FerruleError, FileFormatError, OutOfMemoryError


@contextmanager
def validating(subject: str) -> Iterator[None]:
    """Blame `subject` for what goes wrong in the block, such as an attribute of another type or length.

    That costs nothing for a sound model, where ONNX's own checker would take longer than the import.
    """
    try:
        yield
    except FerruleError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(f"the host has no room for {subject}.") from error
    except (*SYMPTOMS, InferenceError, OSError) as error:
        raise FileFormatError(f"{subject} is not valid ({type(error).__name__}: {error}).") from error
