"""What layers and optimizers have in common: settings that their constructor checks and keeps."""

from collections.abc import Callable, Mapping
from functools import wraps
from types import MappingProxyType
from typing import Any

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
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in self._shown().items())})"

    def _shown(self) -> Mapping[str, Any]:
        return self._settings


def call(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """The result of `function`. Arguments that do not fit its signature are the user's error."""
    try:
        return function(*arguments, **options)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # It came from inside the function.
            raise
        raise DataTypeError(f"{error}.") from None


def blamed(constructor: Callable[..., None]) -> Callable[..., None]:
    """`constructor`, whose errors name what it makes."""

    @wraps(constructor)
    def construct(self: object, /, *arguments: Any, **options: Any) -> None:
        name = options.get("name")
        with blaming(name if isinstance(name, str) and name else type(self).__name__):
            call(constructor, self, *arguments, **options)

    return construct
