"""Loading weights by name."""

from collections.abc import Iterable, Mapping
from typing import Any

from ferrule.core.errors import DataTypeError, UnknownNameError, listing, one
from ferrule.graph.files import container
from ferrule.graph.parameters import Parameter, globs_of, matches

COUNTERS = ["num_batches_tracked", "*.num_batches_tracked"]  # PyTorch's batch norms save these; ours need none.


def load(parameters: Mapping[str, Parameter], source: Any, strict: bool, ignore: str | Iterable[str]) -> None:
    if hasattr(source, "state_dict"):
        raise DataTypeError(f"expected weights by name, but got {one(type(source))}. Pass its state_dict().")
    if not isinstance(source, Mapping):
        description, source = container.read(source)
        if description is not None:
            source = {name: array for name, array in source.items() if not name.startswith(container.PRIVATE)}
    ignored = globs_of(ignore)
    wanted = [name for name in parameters if not matches(name, ignored)]
    missing = [name for name in wanted if name not in source]
    unexpected = [name for name in source if name not in parameters and not matches(str(name), ignored + COUNTERS)]
    if strict and (missing or unexpected):
        raise UnknownNameError(
            f"the weights do not fit the graph. Missing: {listing(missing)}. Not in the graph: {listing(unexpected)}. "
            "Pass ignore= or strict=False to load the rest."
        )
    weights = {name: parameters[name]._weight for name in wanted if name in source}
    for weight, values in [(weight, weight.checked(source[name])) for name, weight in weights.items()]:
        weight.write(values)
