"""What every kernel has: a device, options, a label and properties, which can be copied and saved."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, ClassVar, Protocol, Self, TypeVar, runtime_checkable

import numpy as np

from ferrule.backends.cpu.host import usable_cores
from ferrule.core.arguments import integer, text
from ferrule.core.errors import (
    SYMPTOMS,
    ArgumentError,
    DataTypeError,
    FerruleError,
    FileFormatError,
    blaming,
    listing,
    one,
)
from ferrule.core.limits import check_nesting
from ferrule.core.recent import remember
from ferrule.core.settings import Optimization, Settings
from ferrule.graph.configured import blamed
from ferrule.kernels.binding import MOST_BINDINGS, Environment
from ferrule.kernels.choices import KernelOptions, flags
from ferrule.kernels.commands import default_device
from ferrule.kernels.properties import Property, from_json, to_json
from ferrule.kernels.temporary import Allocator, ordinary_allocator
from ferrule.runtime.device import Device, Share, as_device, backend_of

FORMAT, VERSION = "ferrule.kernel", 1
CLASSES: dict[str, type[Kernel]] = {}
K = TypeVar("K", bound="Kernel")


@runtime_checkable
class DeviceProvider(Protocol):
    """Anything that has a `device`, such as a kernel, an array or a command buffer."""

    @property
    def device(self) -> Device:
        """The device for a kernel that is being deserialized."""


class Kernel:
    """The base of all kernels. Each property is a keyword of the constructor, and can be set later.

    `device` is a GPU by default if one works. On a CPU, `threads` defaults to the cores that the process may use.
    A subclass's own attributes are properties too: they must be hashable, and to be saved they must suit JSON.
    """

    __slots__ = ("__dict__", "_allocator", "_device", "_label", "_memo", "_options", "_threads")
    _sealed: ClassVar[bool] = False
    """Whether the class has no other properties than those that it declares. Subclasses do not inherit this."""
    _saved_as: ClassVar[str] = "Kernel"
    _defaults: ClassVar[dict[str, Any]] = {}
    _allocator: Allocator
    _device: Device | None
    _label: str | None
    _memo: dict[Hashable, Any]
    """What has been worked out from the properties. Setting one replaces it."""
    _options: KernelOptions
    _threads: int | None

    def __init_subclass__(cls, *, sealed: bool = False) -> None:
        taken = cls.__qualname__ in CLASSES and CLASSES[cls.__qualname__]._sealed
        cls._sealed, cls._saved_as = sealed, f"{cls.__module__}.{cls.__qualname__}" if taken else cls.__qualname__
        cls._defaults = {x: found.default for x in dir(cls) if isinstance(found := getattr(cls, x, None), Property)}
        CLASSES[cls._saved_as] = cls
        if "__init__" in vars(cls):
            cls.__init__ = blamed(cls.__init__)  # type: ignore[method-assign]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        self = super().__new__(cls)
        self._allocator, self._options = ordinary_allocator, KernelOptions.NONE
        self._device = self._label = self._threads = None
        self._memo = {}
        return self

    @blamed
    def __init__(
        self,
        *,
        device: Device | str | None = None,
        threads: int | None = None,
        options: Any = None,
        label: str | None = None,
        **properties: Any,
    ) -> None:
        self._device = None if device is None else as_device(device)
        self._threads = None if threads is None else integer("threads", threads, least=1)
        self.label = label
        self.options = KernelOptions.VERBOSE * bool(Settings.read().debug) if options is None else options
        for name, value in properties.items():
            self._check_declared(name)
            setattr(self, name, value)

    @property
    def device(self) -> Device:
        """Where the kernel runs."""
        return self._device or default_device()

    @property
    def options(self) -> KernelOptions:
        """How it does its work."""
        return self._options

    @options.setter
    def options(self, options: Any) -> None:
        self._options = flags(KernelOptions, options)

    @property
    def label(self) -> str | None:
        """What messages and debug groups call the kernel, in place of its class's name."""
        return self._label

    @label.setter
    def label(self, label: str | None) -> None:
        self._label = None if label is None else text("label", label)

    @property
    def destination_allocator(self) -> Allocator:
        """`allocator(cmd, descriptor, kernel)` makes the destination of an encode that is given none."""
        return self._allocator

    @destination_allocator.setter
    def destination_allocator(self, allocator: Allocator) -> None:
        if not callable(allocator):
            raise DataTypeError(f"destination_allocator must be a function, but is {allocator!r}.")
        self._allocator = allocator

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Kernel.__slots__:
            object.__setattr__(self, name, value)
            return
        if self._sealed or isinstance(getattr(type(self), name, None), property):  # A slip must not go unnoticed.
            self._check_declared(name)
        with blaming(self._name):
            object.__setattr__(self, name, _frozen(value))
        self._memo = {}

    def _check_declared(self, name: str) -> None:
        if not _is_settable(getattr(type(self), name, None)):
            settable = [key for key in dir(type(self)) if _is_settable(getattr(type(self), key)) and key[0] != "_"]
            with blaming(self._name):
                raise DataTypeError(f"{name!r} cannot be set. The properties are {listing(settable, len(settable))}.")

    def copy(self, device: Device | str | None = None) -> Self:
        """An independent kernel with equal properties, on the same device or on another."""
        twin = self._with()
        if device is None:
            twin._memo = self._memo
        else:
            twin._device = as_device(device)
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    def __getstate__(self) -> object:
        """A pickle leaves out the compiled code."""
        return vars(self), {name: getattr(self, name) for name in Kernel.__slots__[1:] if name != "_memo"}

    def serialize(self) -> bytes:
        """The class's name, the label, the options and the properties as JSON. The device, the threads and the
        allocator are not saved."""
        with blaming(self._name):
            return json.dumps({"format": FORMAT, "version": VERSION} | _describe(self)).encode()

    @classmethod
    def deserialize(cls, data: bytes | str, device: Device | str | DeviceProvider | None = None) -> Self:
        """The kernel that `serialize` saved, whose class must be defined. It runs no code from `data`."""
        device = device.device if isinstance(device, DeviceProvider) else device
        kernel = restore(data, _defined)
        if not isinstance(kernel, cls):
            raise FileFormatError(f"the data holds {one(type(kernel))}, which is not {one(cls)}.")
        return kernel.copy(device)

    def __repr__(self) -> str:
        shown = {"device": str(self.device), "options": str(self.options.name).lower(), "label": self.label}
        shown |= {name: value for name, value in self._properties().items() if not name.startswith("_")}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    @property
    def _name(self) -> str:
        return self._label or type(self).__name__

    def _properties(self) -> dict[str, Any]:
        return self._defaults | vars(self)

    def _with(self, **properties: Any) -> Self:
        """A copy with other `properties`, which are not checked."""
        return self._sibling(type(self), vars(self) | properties)

    def _variant(self, **properties: Any) -> Self:
        """`_with` for a kernel that each call asks for again, and that keeps what it has worked out."""
        key = tuple(properties.items())
        if (variant := self._memo.get(key)) is None:
            variant = self._with(**properties)
            remember(self._memo, key, variant, MOST_BINDINGS)
        return variant

    def _sibling(self, kind: type[K], properties: dict[str, Any]) -> K:
        """A kernel of any `kind` that has this one's device, options, label and allocator."""
        sibling = object.__new__(kind)
        for name in Kernel.__slots__[1:]:
            object.__setattr__(sibling, name, {} if name == "_memo" else getattr(self, name))
        vars(sibling).update(properties)
        return sibling

    def _key(self) -> Hashable:
        """All that the kernel's code depends on. A number's text tells 0.0 from -0.0, and 1 from True."""
        if "key" not in self._memo:
            values = tuple((name, _key_of(value)) for name, value in sorted(self._properties().items()))
            try:
                hash(values)
            except TypeError as error:
                raise DataTypeError(f"a kernel's attributes must be hashable, but one is of an {error}.") from None
            self._memo["key"] = type(self), self._options & KernelOptions.ALLOW_REDUCED_PRECISION, values
        key: Hashable = self._memo["key"]
        return key

    def _environment(self) -> Environment:
        settings = Settings.read()
        if KernelOptions.DISABLE_INTERNAL_TILING in self._options:
            settings = replace(settings, disabled=settings.disabled | {Optimization.SPLIT})
        return Environment(
            self.device, backend_of(self.device), self._threads or min(_cores(), Share.threads), settings
        )

    def _note(self, message: str) -> None:
        if KernelOptions.VERBOSE in self._options:
            print(f"ferrule: {self._name} {message}", file=sys.stderr)


_cores = lru_cache(usable_cores)


def _is_settable(attribute: object) -> bool:
    return isinstance(attribute, Property) or (isinstance(attribute, property) and attribute.fset is not None)


def _frozen(value: Any) -> Any:
    """`value` in a form that cannot change behind the kernel's back."""
    if type(value) in (list, tuple):
        return tuple(map(_frozen, value))
    return value.item() if isinstance(value, np.generic) else value


def _key_of(value: Any) -> object:
    if isinstance(value, Kernel):
        return value._key()
    if isinstance(value, tuple):
        return tuple(map(_key_of, value))
    return (type(value), repr(value)) if isinstance(value, int | float | complex) else value


def _describe(kernel: object) -> dict[str, Any]:
    if not isinstance(kernel, Kernel):
        raise ArgumentError(f"a property that is {one(type(kernel))} cannot be saved as JSON.")
    properties = {name: to_json(value, _describe) for name, value in kernel._properties().items()}
    return {"class": kernel._saved_as, "label": kernel.label, "options": kernel.options, "properties": properties}


def restore(data: bytes | str, find: Callable[[str], type[Kernel]]) -> Kernel:
    """The kernel that `serialize` saved. `find` gives the class of a name."""
    try:
        description = json.loads(data)
        check_nesting(description)
        if description["format"] != FORMAT:
            raise ValueError(f"its format is {description['format']!r}")
        if integer("version", description["version"], least=1) > VERSION:
            raise FileFormatError(f"the kernel has format version {description['version']}. Upgrade Ferrule.")
        return _restore(description, find)
    except FileFormatError:
        raise
    except (FerruleError, *SYMPTOMS) as error:
        reason = f"the key or name {error} is missing or unknown." if type(error) is KeyError else error
        raise FileFormatError(f"the data is not a serialized kernel: {reason}") from error


def _defined(name: str) -> type[Kernel]:
    if name not in CLASSES:
        raise FileFormatError(f"there is no kernel class {name!r}. Define it first, or upgrade Ferrule.")
    return CLASSES[name]


def _is_users(kind: type[Kernel], name: str) -> bool:
    """Whether a user's class gives `name` a default as a plain attribute."""
    owner = next(base for base in kind.__mro__ if name in vars(base))
    return not (owner.__module__.startswith(("ferrule.", "builtins")) or callable(getattr(kind, name)))


def _restore(description: Any, find: Callable[[str], type[Kernel]]) -> Kernel:
    kind = find(description["class"])
    kernel = kind.__new__(kind)
    kernel.label, kernel.options = description["label"], description["options"]
    for name, value in description["properties"].items():
        if hasattr(kind, name) and not isinstance(getattr(kind, name), Property) and not _is_users(kind, name):
            raise ValueError(f"{name!r} is not a property")
        setattr(kernel, name, from_json(value, partial(_restore, find=find)))
    return kernel
