"""The types of operations' settings, and the check of a node from a file against them.

A layer checks its arguments, and its operation then trusts them. A file bypasses the layer, so the annotations of an
operation must say all that it relies on to keep within its tensors.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from ferrule.core.dims import Symbolic
from ferrule.core.errors import FileFormatError
from ferrule.core.limits import MOST_ELEMENTS
from ferrule.graph.operations import OPERATIONS

# A condition is given the setting, and the rank of the node's first source.
Axis = Annotated[int, lambda axis, rank: 0 <= axis < rank]
Axes = Annotated[tuple[Axis, ...], lambda axes, rank: len(set(axes)) == len(axes)]
Count = Annotated[int, lambda count, rank: 1 <= count <= MOST_ELEMENTS]
Natural = Annotated[int, lambda number, rank: 0 <= number <= MOST_ELEMENTS]
Length = Natural | Symbolic
Rate = Annotated[float, lambda rate, rank: 0 <= rate < 1]

Test = Callable[[Any, int], bool]


def check_settings(operation: str, settings: Mapping[str, Any], rank: int) -> None:
    """Refuse `settings` that `operation` is not annotated to take, if its first source has `rank` axes."""
    named, others = _tests_of(operation)
    for name, setting in settings.items():
        test = named.get(name, others)
        if test is None or not test(setting, rank):
            raise FileFormatError(f"the setting {name}={setting!r:.200} is not valid for the operation {operation!r}.")


@cache
def _tests_of(operation: str) -> tuple[dict[str, Test], Test | None]:
    """Those for each keyword, and for any further ones."""
    hints = get_type_hints(OPERATIONS[operation], include_extras=True)
    parameters = inspect.signature(OPERATIONS[operation]).parameters.values()
    others = next((_test(hints[x.name]) for x in parameters if x.kind is x.VAR_KEYWORD), None)
    return {x.name: _test(hints[x.name]) for x in parameters if x.kind is x.KEYWORD_ONLY}, others


def _test(hint: Any) -> Test:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any:
        return lambda x, rank: True
    if origin is Literal:
        return lambda x, rank: x in arguments
    if origin is Annotated:
        typed, condition = _test(arguments[0]), arguments[1]
        return lambda x, rank: typed(x, rank) and condition(x, rank)
    tests = [_test(argument) for argument in arguments if argument is not ...]
    if origin in (Union, UnionType):
        return lambda x, rank: any(test(x, rank) for test in tests)
    if origin is Sequence or ... in arguments:
        return lambda x, rank: isinstance(x, tuple) and all(tests[0](item, rank) for item in x)
    if origin is tuple:
        return lambda x, rank: (
            isinstance(x, tuple) and len(x) == len(tests) and all(test(x[n], rank) for n, test in enumerate(tests))
        )
    if hint is bool:  # ONNX has integers for flags.
        return lambda x, rank: isinstance(x, int) and x in (0, 1)
    return lambda x, rank: isinstance(x, int | float if hint is float else hint) and not isinstance(x, bool)
