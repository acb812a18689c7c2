"""The options of executables, and of their runs."""

from collections.abc import Iterable
from enum import auto

from ferrule.core.arguments import Choice
from ferrule.core.errors import ArgumentError, DataTypeError, listing

Options = str | Iterable[str] | None
"""An option or its name, or several."""


class CompilationOption(Choice):
    """How an `InferenceGraph` or a `TrainingGraph` is compiled. Pass any of these as its `options=`."""

    DEBUG_LAYERS = auto()
    """Fuse nothing, and keep the results and gradients of each layer whose `is_debugging_enabled` is set."""
    DISABLE_LAYER_FUSION = auto()
    """Give each operation a kernel of its own."""
    LINK_GRAPHS = auto()
    """Keep each run's results for graphs that are linked later. A training graph's `compile` covers the parts too."""
    COMPUTE_ALL_GRADIENTS = auto()
    """In training, also compute the gradients of the inputs and of the outputs."""
    DETERMINISTIC = auto()
    """Give the same bits in every run and every process, on one kind of GPU. A CPU always does."""


class ExecutionOption(Choice):
    """How a run is made. Pass any of these as the `options=` of one call, or of an executable for all its calls."""

    SKIP_WRITING_INPUT_DATA_TO_DEVICE = auto()
    """Use the data from `bind_and_write_data`, whatever arrays the call is given."""
    SYNCHRONOUS = auto()
    """`submit` returns only when its run has ended."""
    PROFILING = auto()
    """A completion handler gets the time that the kernels took on the device, rather than that of the whole call."""
    FORWARD_FOR_INFERENCE = auto()
    """A training graph runs only forward, in inference mode."""
    PER_LAYER_PROFILING = auto()
    """Time each layer, for `layer_profile`."""


Option = CompilationOption | ExecutionOption
BY_NAME: dict[str, Option] = {option.value: option for option in (*CompilationOption, *ExecutionOption)}


def chosen(options: Options) -> frozenset[Option]:
    if not isinstance(options, Iterable | None):
        raise DataTypeError(f"options must be a name or a list of names, but is {options!r}.")
    names = [options] if isinstance(options, str) else list(options or ())
    for name in names:
        if not isinstance(name, str) or name not in BY_NAME:
            raise ArgumentError(f"{name!r} is not an option. Choose from {listing(BY_NAME, limit=len(BY_NAME))}.")
    return frozenset(BY_NAME[name] for name in names)
