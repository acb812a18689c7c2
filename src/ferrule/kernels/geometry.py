"""Positions and boxes in a batch of images, (N, H, W, C): x runs along W, y along H and z along N."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import partial

from ferrule.core.arguments import number
from ferrule.core.dims import OPEN
from ferrule.kernels.properties import at_least, instance_of, record, settle

_extent, _scale = partial(number, least=0), partial(number, above=0)


@record
@dataclass(frozen=True)
class Offset:
    """The position in the source, in whole pixels, that lines up with the origin of the clip rectangle.

    `x` runs along W, `y` along H and `z` along N of images (N, H, W, C).
    """

    x: int = 0
    y: int = 0
    z: int = 0

    def __post_init__(self) -> None:
        settle(self, **dict.fromkeys("xyz", at_least(-OPEN)))


@record
@dataclass(frozen=True)
class Origin:
    """A position, which may lie between pixels: `x` along W, `y` along H and `z` along N of images (N, H, W, C)."""

    x: float = 0
    y: float = 0
    z: float = 0

    def __post_init__(self) -> None:
        settle(self, x=number, y=number, z=number)


@record
@dataclass(frozen=True)
class Size:
    """A `width`, `height` and `depth`, which may be fractional. The default `depth` is every image of the batch."""

    width: float
    height: float
    depth: float = sys.float_info.max

    def __post_init__(self) -> None:
        settle(self, width=_extent, height=_extent, depth=_extent)


@record
@dataclass(frozen=True)
class Region:
    """A box of a `size`, whose `origin` is its top left corner."""

    origin: Origin
    size: Size

    def __post_init__(self) -> None:
        settle(self, origin=instance_of(Origin), size=instance_of(Size))

    def _ranges(self) -> list[tuple[float, float]]:
        """Its start and length along N, H and W."""
        return [(self.origin.z, self.size.depth), (self.origin.y, self.size.height), (self.origin.x, self.size.width)]


@record
@dataclass(frozen=True)
class ScaleTransform:
    """destination x = source x * `scale_x` + `translate_x`, and likewise by `scale_y` and `translate_y`.

    Coordinates are those of pixels' edges.
    """

    scale_x: float = 1
    scale_y: float = 1
    translate_x: float = 0
    translate_y: float = 0

    def __post_init__(self) -> None:
        settle(self, scale_x=_scale, scale_y=_scale, translate_x=number, translate_y=number)


NO_CLIP = Region(Origin(), Size(sys.float_info.max, sys.float_info.max))
"""The clip rectangle that holds every pixel."""
