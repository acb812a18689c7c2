"""A graph's weights and running statistics, and picking some of them by name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.core.arguments import flag, text
from ferrule.core.dtypes import HostArray
from ferrule.core.errors import ArgumentError, UnknownNameError, blaming, listing
from ferrule.graph.named import Named
from ferrule.graph.tensor import Tensor
from ferrule.graph.weight import Weight
from ferrule.quantization.array import QuantizedArray
from ferrule.quantization.schemes import Scheme, checked_scheme, quantize

if TYPE_CHECKING:
    from ferrule.graph.graph import Graph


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
