"""What layers and optimizers have in common: settings that their constructor checks and keeps."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from types import MappingProxyType
from typing import Any

from ferrule.core.arguments import Choice
from ferrule.core.errors import DataTypeError, blaming


class Configured:
    """Something that keyword arguments of its constructor describe. Errors in that constructor name it."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            cls.__init__ = blamed(cls.__init__)  # type: ignore[method-assign]

    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    @property
    def descriptor(self) -> Mapping[str, Any]:
        """The settings of a built-in class, from which `type(x)(**x.descriptor)` makes a twin."""
        return MappingProxyType(self._settings)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._arguments())})"

    def _arguments(self) -> list[str]:
        """Those of a call that makes its like, as they are written."""
        return [f"{key}={_plain(value)!r}" for key, value in self._settings.items()]


def _plain(setting: object) -> object:
    if isinstance(setting, tuple):
        return tuple(map(_plain, setting))
    return setting.value if isinstance(setting, Choice) else setting


def call(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """The result of `function`. Arguments that do not fit its signature are the user's error."""
    try:
        return function(*arguments, **options)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # It came from inside the function.
            raise
        raise DataTypeError(f"{error}.") from None


def check_takes_one(role: str, function: Callable[..., Any], argument: str) -> None:
    """Refuse now a user's `function` that would fail later, when it is called with one `argument`."""
    try:
        with suppress(ValueError):  # A function in C may have no signature.
            inspect.signature(function, follow_wrapped=False).bind(None)
    except TypeError:
        name = getattr(function, "__name__", function)
        raise DataTypeError(f"{role} must take one argument, {argument}, but {name} does not.") from None


def blamed(constructor: Callable[..., None]) -> Callable[..., None]:
    """`constructor`, whose errors name what it makes."""

    @wraps(constructor)
    def construct(self: object, /, *arguments: Any, **options: Any) -> None:
        name = options.get("name")
        with blaming(name if isinstance(name, str) and name else type(self).__name__):
            call(constructor, self, *arguments, **options)

    return construct
