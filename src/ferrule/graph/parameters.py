"""A graph's weights and running statistics, and picking some of them by name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ferrule.core.arguments import flag, text
from ferrule.core.dtypes import HostArray
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError, UnknownNameError, blaming, listing
from ferrule.graph.initializers import checked
from ferrule.graph.named import Named
from ferrule.graph.tensor import Tensor
from ferrule.quantization.array import QuantizedArray
from ferrule.quantization.schemes import Scheme, checked_scheme, quantize
from ferrule.runtime.guards import Guard
from ferrule.runtime.storage import Storage

if TYPE_CHECKING:
    from ferrule.graph.graph import Graph


class Weight:
    """What the parameters of several graphs share when one layer is used in all of them.

    A `statistic` is changed by its layer, never by an optimizer. While there is a `quantized` array, programs
    read that, and the storage holds no floats unless someone reads it.

    An imported weight has `aliases`, further names to select it by. While it is a `literal`, which ends when it is
    changed or unfrozen, programs hold its one element as a number. If it is `fixed`, shapes or settings of the graph
    were worked out from its values, which therefore cannot change.
    """

    __slots__ = ("__dict__", "__weakref__", "name")  # The name alone is not in the dictionary, which `renamed` shares.

    changes: ClassVar[int] = 0
    """Counts every change of any weight's `frozen`, `quantized` or `literal`. Executables look again when it rises."""

    def __init__(self, name: str, storage: Storage, *, statistic: bool = False, frozen: bool = False) -> None:
        self.name, self.storage, self.statistic, self.frozen = name, storage, statistic, frozen
        self.quantized: QuantizedArray | None = None
        self.aliases: tuple[str, ...] = ()
        self.literal = self.fixed = False
        self.identity = object()

    @property
    def trainable(self) -> bool:
        return self.storage.dtype.is_float and not (self.frozen or self.statistic or self.quantized or self.fixed)

    def renamed(self, name: str) -> Weight:
        """This weight under another name. What is done to one is done to both."""
        alias = Weight(name, self.storage)
        alias.__dict__ = vars(self)
        return alias

    def copied(self, guard: Guard) -> Weight:
        """A weight of its own with the same name, settings and present values."""
        twin = Weight(self.name, Storage(self.storage.shape, self.storage.dtype, self.storage.read, guard))
        vars(twin).update(vars(self), storage=twin.storage, identity=twin.identity)
        twin.write(self.read())
        return twin

    def read(self) -> HostArray | QuantizedArray:
        """The values, which no later step changes."""
        return self.quantized or self.storage.read()

    def checked(self, values: Any) -> HostArray | QuantizedArray:
        """`values`, ready for `write`."""
        storage = self.storage
        with blaming(self.name):
            if self.fixed and not self._holds(checked(values, storage.shape, storage.dtype)):
                raise ArgumentError("the graph's shapes or settings were worked out from it, so it cannot change.")
            if not isinstance(values, QuantizedArray):
                return checked(values, storage.shape, storage.dtype)
            if self.statistic or not storage.dtype.is_float:
                raise DataTypeError("a running statistic or a parameter of integers cannot be quantized.")
            if values.shape != storage.shape:
                raise ShapeError(f"expected values of shape {storage.shape}, but got {values.shape}.")
            return values

    def write(self, values: HostArray | QuantizedArray) -> None:
        """Replace the values. Quantized ones freeze the weight, and stay packed."""
        with self.storage.guard.held:
            if self.literal and not self._holds(values):
                self.literal = False
                Weight.changes += 1
            if isinstance(values, QuantizedArray):
                self.quantized, self.frozen = values._under(self.storage.guard), True
                self.storage.defer(self.quantized.__array__)
                Weight.changes += 1
            else:
                Weight.changes += self.quantized is not None
                self.quantized = None
                self.storage.write(values)

    def _holds(self, values: HostArray | QuantizedArray) -> bool:
        return isinstance(values, np.ndarray) and self.storage.read().tobytes() == values.tobytes()


class Parameter(Tensor):
    """A tensor that keeps its values between runs, and that all executables of its graph share."""

    @property
    def _weight(self) -> Weight:
        weight: Weight = self._node.payload
        return weight

    @property
    def name(self) -> str:
        """Its key in `Graph.parameters` and in `Graph.state_dict()`."""
        return self._weight.name

    @property
    def trainable(self) -> bool:
        """Whether optimizers change it. It can be set, and takes effect at the next step.

        A running statistic is never trainable; setting it to False fixes it, and True lets it move again.
        """
        return self._weight.trainable

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        if flag("trainable", trainable):
            self._check_unpacked()
        with self._weight.storage.guard.held:  # Steps that have been submitted come first.
            self._weight.frozen = not trainable
            self._weight.literal &= not trainable
            Weight.changes += 1

    @property
    def quantized(self) -> QuantizedArray | None:
        """Its codes and scales, if it is quantized."""
        return self._weight.quantized

    @property
    def has_valid_numerics(self) -> bool:
        """Whether none of its newest values is NaN or infinite."""
        return bool(np.isfinite(self.numpy()).all())

    def numpy(self) -> HostArray:
        """A copy of the newest values, dequantized if need be."""
        with blaming(self.name):
            return np.asarray(self._weight.read(), self.dtype.numpy)

    def write(self, array: Any) -> None:
        """Replace the values by a copy of `array`, which must have this parameter's shape.

        A `QuantizedArray` stays packed and freezes the parameter. After floats, it is no longer quantized.
        """
        self._weight.write(self._weight.checked(array))

    def _check_unpacked(self) -> None:
        if self.quantized:
            raise ArgumentError(f"{self.name!r} is quantized, so it cannot train. Write floats to it first.")


class Parameters(Named[Parameter]):
    """Parameters by name: all those of a graph, or a selection."""

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        super().__init__("parameter", parameters)

    def __repr__(self) -> str:
        return f"<Parameters {listing(self)}>"

    def select(self, *globs: str, exclude: str | Iterable[str] = ()) -> Parameters:
        """Those whose names match any of `globs` (all, if there are none) and none of `exclude`.

        A glob that matches nothing is an error, as is an empty result. A weight from an ONNX file also goes by
        the names of the nodes that use it.
        """

        def found(name: str, globs: Sequence[str]) -> bool:
            return any(matches(known, globs) for known in (name, *self[name]._weight.aliases))

        unwanted = globs_of(exclude)
        for glob in globs_of(globs) + unwanted:
            if not any(found(name, [glob]) for name in self):
                raise UnknownNameError(f"no parameter matches {glob!r}. There are {listing(self)}.")
        chosen = {name: self[name] for name in self if found(name, globs or ["*"]) and not found(name, unwanted)}
        if not chosen:
            raise UnknownNameError(f"no parameter is left of {listing(globs or self)} without {listing(unwanted)}.")
        return Parameters(chosen)

    def freeze(self) -> None:
        """Stop training these. A batch norm whose statistics are frozen runs as in inference."""
        for parameter in self.values():
            parameter.trainable = False

    def unfreeze(self) -> None:
        """Train these again."""
        for parameter in self.values():
            parameter._check_unpacked()
        for parameter in self.values():
            parameter.trainable = True

    def blend(self, source: Graph | Mapping[str, Parameter], rate: float) -> None:
        """Make each of these `(1 - rate) * itself + rate * its source`, on the device where the sources are.

        `source` is a graph or a selection. Parameters are paired by name, or else by what is left of their names
        after the path that each side shares, so that `target.fc.weight` goes with `online.fc.weight`.
        """
        from ferrule.graph.tools.blending import blend

        blend(self, source, rate)

    def quantize(self, scheme: Scheme) -> None:
        """Pack the matrices among these, in groups along their last axis, and freeze all of these.

        Biases, the scales of normalizations and all else that is not a matrix of floats stay as they are.
        """
        scheme, packed = checked_scheme(scheme), {}
        for name, parameter in self.items():
            if parameter.ndim == 2 and parameter.size and parameter.dtype.is_float:
                with blaming(name):
                    packed[parameter._weight] = parameter._weight.checked(quantize(parameter.numpy(), scheme))
        if not packed:
            raise ArgumentError(f"only matrices of floats are quantized, and there is none among {listing(self)}.")
        for weight, values in packed.items():
            weight.write(values)
        self.freeze()


Selection = Parameters | Parameter | str | Iterable[Parameters | Parameter | str]


def globs_of(globs: str | Iterable[str]) -> list[str]:
    several = isinstance(globs, Iterable) and not isinstance(globs, str)
    return [text("a glob", glob) for glob in (globs if several else [globs])]


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for glob in globs)


def as_globs(selection: Selection) -> tuple[str, ...]:
    """A selection, a parameter, a glob, or a list of those, as names and globs."""
    if isinstance(selection, Parameter):
        return (selection.name,)
    if isinstance(selection, str) or not isinstance(selection, Iterable) or isinstance(selection, Tensor):
        return (text("a selection of parameters", selection),)
    return tuple(glob for item in selection for glob in as_globs(item))
