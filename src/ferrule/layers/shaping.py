"""Layers that rearrange, cut and join tensors."""

from collections.abc import Sequence
from typing import Any

from ferrule.core.arguments import dim, integer, text
from ferrule.core.dims import Dim
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError
from ferrule.graph.functions.joining import checked_sections, chunks, concatenate
from ferrule.graph.layer import ALL_TYPES, Layer
from ferrule.graph.tensor import Tensor, lengths, tensor


def _listed(name: str, setting: Any) -> tuple[Any, ...]:
    if not isinstance(setting, tuple | list):
        raise DataTypeError(f"{name} must be a list with an entry for each axis, but is {setting!r}.")
    return tuple(setting)


class Reshape(Layer):
    """The same elements in the same row-major order. `shape` includes the batch; one length may be -1, and a
    string stands for the named axis."""

    _source_types = ALL_TYPES

    def __init__(self, shape: Sequence[Dim | str], *, name: str | None = None) -> None:
        super().__init__(name=name)
        items = (
            text("an axis", n) if isinstance(n, str) else lengths([n], least=-1)[0] for n in _listed("shape", shape)
        )
        self._settings = {"shape": tuple(items)}

    def forward(self, x: Tensor) -> Tensor:
        return tensor(x).reshape(self._settings["shape"])


class Transpose(Layer):
    """Axis `k` of the result is `axes[k]` of the input."""

    _source_types = ALL_TYPES

    def __init__(self, axes: Sequence[int], *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._settings = {"axes": tuple(integer("an axis", axis) for axis in _listed("axes", axes))}

    def forward(self, x: Tensor) -> Tensor:
        return tensor(x).transpose(self._settings["axes"])


class Slice(Layer):
    """x[start[0]:end[0]:stride[0], ...], by Python's rules, with an entry for each axis. None means an end of it."""

    _source_types = ALL_TYPES

    def __init__(
        self,
        start: Sequence[Dim | None],
        end: Sequence[Dim | None],
        stride: Sequence[int] | None = None,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self._settings = {
            key: tuple(None if n is None else dim(key, n) for n in _listed(key, ends))
            for key, ends in {"start": start, "end": end}.items()
        }
        steps = (1,) * len(start) if stride is None else _listed("stride", stride)
        self._settings["stride"] = tuple(integer("stride", step, least=1) for step in steps)
        if not len(start) == len(end) == len(steps):
            raise ArgumentError(f"start {start}, end {end} and stride {steps} must each have an entry for every axis.")

    def forward(self, x: Tensor) -> Tensor:
        start, end, stride = (self._settings[key] for key in ("start", "end", "stride"))
        if len(start) != tensor(x).ndim:
            raise ShapeError(f"start is {start}, but the input has shape {x.shape}. Give an entry for each axis.")
        return x[tuple(map(slice, start, end, stride))]


class Split(Layer):
    """A list of pieces along `axis`, whose lengths are `sections` and must add up to the axis.

    A number of `sections` gives pieces of that share, rounded up, so the last may be shorter. Those that are
    left with nothing are dropped, as by `torch.chunk`, unless the axis is named.
    """

    _source_types = ALL_TYPES

    def __init__(self, sections: int | Sequence[Dim], axis: int = 0, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._settings = {"sections": checked_sections(sections), "axis": integer("axis", axis)}

    def forward(self, x: Tensor) -> list[Tensor]:
        return chunks(x, **self._settings)


class Concatenation(Layer):
    """Its sources, or a list of them, one after another along `axis`."""

    _source_types = ALL_TYPES

    def __init__(self, axis: int = 0, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._settings = {"axis": integer("axis", axis)}

    def forward(self, *sources: Any) -> Tensor:
        listed = len(sources) == 1 and isinstance(sources[0], tuple | list)
        return concatenate(sources[0] if listed else sources, self._settings["axis"])
