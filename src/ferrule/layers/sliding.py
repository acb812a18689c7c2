"""The settings that convolution and pooling share: kernel size, stride, dilation and padding."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ferrule.core import dims
from ferrule.core.arguments import integer
from ferrule.core.dims import Dim, Shape
from ferrule.core.errors import ArgumentError, ShapeError
from ferrule.graph.setting_types import Count, Length
from ferrule.ir.windows import Slide

PerAxis = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
Counts = Count | tuple[Count, ...]
Sides = Literal["valid", "same"] | Length | tuple[Length | tuple[Length, Length], ...]
"""With `Counts`, what the two above are once they have been checked."""


def per_axis(name: str, setting: Any, *, least: int = 1) -> int | tuple[int, ...]:
    """A checked setting: one integer for all spatial axes, or one for each."""
    if isinstance(setting, tuple | list):
        return tuple(integer(name, item, least=least) for item in setting)
    return integer(name, setting, least=least)


def checked_padding(padding: Any) -> Any:
    if isinstance(padding, str):
        if padding not in ("valid", "same"):
            raise ArgumentError(f"padding must be 'valid', 'same' or sizes, but is {padding!r}.")
        return padding
    if not isinstance(padding, tuple | list):
        return integer("padding", padding, least=0)
    items = tuple(per_axis("padding", item, least=0) for item in padding)
    if any(isinstance(item, tuple) and len(item) != 2 for item in items):
        raise ArgumentError(f"padding takes a size or (before, after) for each axis, but is {padding!r}.")
    return items


def spatial_axes(shape: Shape) -> int:
    if not 3 <= len(shape) <= 5:
        raise ShapeError(f"the input must have shape (batch, channels, ...) with 1 to 3 spatial axes, but has {shape}.")
    return len(shape) - 2


def spread(name: str, setting: Any, shape: Shape) -> tuple[Any, ...]:
    """`setting` for each spatial axis of `shape`."""
    axes = spatial_axes(shape)
    if not isinstance(setting, tuple):
        return (setting,) * axes
    if len(setting) != axes:
        raise ShapeError(
            f"{name} is {setting}, but the input {shape} has {axes} spatial axes. Give one value for each."
        )
    return setting


class AxisSettings(NamedTuple):
    extent: Dim
    size: int
    stride: int
    dilation: int
    padding: str | int | tuple[int, int]

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def sides(self) -> tuple[Dim, Dim]:
        """The padding before and after. For "same", any odd element goes after."""
        if self.padding == "same":
            whole = dims.maximum(
                (dims.ceildiv(self.extent, self.stride) - 1) * self.stride + self.reach - self.extent, 0
            )
            return whole // 2, whole - whole // 2
        if isinstance(self.padding, str):
            return 0, 0
        return self.padding if isinstance(self.padding, tuple) else (self.padding, self.padding)

    def slide(self, *, ceil_mode: bool = False) -> Slide:
        before, after = self.sides()
        room = self.extent + before + after - self.reach
        if self.padding == "same":
            count = dims.ceildiv(self.extent, self.stride)
        elif ceil_mode:  # The last window may be partial, but must not start in the padding.
            count = dims.minimum(dims.ceildiv(room, self.stride) + 1, dims.ceildiv(self.extent + before, self.stride))
        else:
            count = room // self.stride + 1
        slide = Slide(self.size, self.stride, self.dilation, before, self.extent, count)
        if dims.at_most(slide.requirement().slack, -1):
            raise ShapeError(f"{slide.requirement().message} Use a smaller kernel, or padding.")
        return slide


def axis_settings(shape: Shape, kernel_size: Any, stride: Any, dilation: Any, padding: Any) -> list[AxisSettings]:
    settings = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation, "padding": padding}
    columns = [spread(name, setting, shape) for name, setting in settings.items()]
    return [AxisSettings(*row) for row in zip(shape[2:], *columns, strict=True)]
