"""A graph's weights and running statistics, and picking some of them by name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, ClassVar

from ferrule.core.arguments import flag, text
from ferrule.core.dtypes import HostArray
from ferrule.core.errors import UnknownNameError, blaming, listing
from ferrule.graph.initializers import checked
from ferrule.graph.named import Named
from ferrule.graph.tensor import Tensor
from ferrule.runtime.storage import Storage


class Weight:
    """What the parameters of several graphs share when one layer is used in all of them.

    A `statistic` is changed by its layer, never by an optimizer.
    """

    freezes: ClassVar[int] = 0
    """Counts every change of `frozen`, anywhere, so that an executable can tell quickly that there was none."""

    def __init__(self, name: str, storage: Storage, *, statistic: bool = False, frozen: bool = False) -> None:
        self.name, self.storage, self.statistic, self.frozen = name, storage, statistic, frozen

    @property
    def trainable(self) -> bool:
        return self.storage.dtype.is_float and not (self.frozen or self.statistic)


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
        self._weight.frozen = not flag("trainable", trainable)
        Weight.freezes += 1

    def numpy(self) -> HostArray:
        """A copy of the newest values."""
        with blaming(self.name):
            return self._weight.storage.read()

    def write(self, array: Any) -> None:
        """Replace the values by a copy of `array`, which must have this parameter's shape."""
        storage = self._weight.storage
        with blaming(self.name):
            storage.write(checked(array, storage.shape, storage.dtype))


class Parameters(Named[Parameter]):
    """Parameters by name: all those of a graph, or a selection."""

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        super().__init__("parameter", parameters)

    def __repr__(self) -> str:
        return f"<Parameters {listing(self)}>"

    def select(self, *globs: str, exclude: str | Iterable[str] = ()) -> Parameters:
        """Those whose names match any of `globs` (all, if there are none) and none of `exclude`.

        A glob that matches nothing is an error, as is an empty result.
        """
        unwanted = globs_of(exclude)
        for glob in globs_of(globs) + unwanted:
            if not any(matches(name, [glob]) for name in self):
                raise UnknownNameError(f"no parameter matches {glob!r}. There are {listing(self)}.")
        chosen = {name: self[name] for name in self if matches(name, globs or ["*"]) and not matches(name, unwanted)}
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
            parameter.trainable = True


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
