"""Strided convolutions of very few channels, such as a network's first, as plain ones of more.

Tensor cores take 8 channels at a time, and cuDNN is three times slower without them. So each block of pixels that one
stride covers becomes the channels of a single pixel, in the image and in the weights alike.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ferrule.backends.cuda.libraries.primitives import ALIGNED
from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.ir.convolution import Convolution, Convolving, WeightGradient
from ferrule.ir.value import Value
from ferrule.ir.views import Slice, inverse, pad, reshape, transpose
from ferrule.ir.windows import Slide, sizes

MOST_CHANNELS = 32  # After folding.
SMALLEST = 2**20  # Results from which the gain outweighs the kernels that rearrange.


def fold_strides(op: Convolving, y: Value) -> Value | None:
    x, other = y.operands
    strides, channels = [slide.stride for slide in op.slides], x.shape[1]
    if not isinstance(op, Convolution | WeightGradient) or x.dtype.itemsize != 2 or not isinstance(channels, int):
        return None
    folded = channels * math.prod(strides)
    plain = op.groups == 1 and all(slide.dilation == 1 and slide.size >= slide.stride for slide in op.slides)
    large = dims.bound((y if isinstance(op, Convolution) else other).size) >= SMALLEST
    if not (plain and large and channels < ALIGNED and channels < folded <= MOST_CHANNELS):
        return None

    taps = [math.ceil(slide.size / slide.stride) for slide in op.slides]
    slides = tuple(
        Slide(n, 1, 1, 0, slide.count + n - 1, slide.count) for n, slide in zip(taps, op.slides, strict=True)
    )
    image = _folded(x, [slide.before for slide in op.slides], [slide.extent for slide in slides], strides)
    if isinstance(op, Convolution):
        return replace(op, slides=slides)(image, _folded(other, [0] * len(taps), taps, strides))
    gradient = _start_of(replace(op, slides=slides)(image, other), (y.shape[0], folded, *taps))
    blocks = transpose(reshape(gradient, (y.shape[0], *strides, channels, *taps)), inverse(_blocks_first(len(taps))))
    whole = reshape(blocks, (*y.shape[:2], *(n * stride for n, stride in zip(taps, strides, strict=True))))
    return _start_of(whole, (*y.shape[:2], *sizes(op.slides)))


def _folded(x: Value, before: Sequence[Dim], extents: Sequence[Dim], strides: Sequence[int]) -> Value:
    """`x`, padded or cut to `extents` blocks along each axis, with the pixels of a block as channels."""
    pairs = list(zip(extents, strides, strict=True))
    whole = pad(x, (0, 0, *before), (*x.shape[:2], *(extent * stride for extent, stride in pairs)))
    blocks = transpose(reshape(whole, (*x.shape[:2], *(n for pair in pairs for n in pair))), _blocks_first(len(pairs)))
    channels = x.shape[1] * math.prod(strides)
    joined = reshape(blocks, (x.shape[0], channels, *extents))
    return pad(joined, (0,) * x.ndim, (x.shape[0], dims.ceildiv(channels, ALIGNED) * ALIGNED, *extents))


def _blocks_first(rank: int) -> tuple[int, ...]:
    """Takes (n, channels, blocks, pixels, blocks, pixels, ...) to (n, *pixels, channels, *blocks)."""
    return 0, *range(3, 2 * rank + 2, 2), 1, *range(2, 2 * rank + 2, 2)


def _start_of(x: Value, shape: Shape) -> Value:
    return Slice((0,) * x.ndim, (1,) * x.ndim, shape)(x)
