"""Which convolutions can go by this method, and the views that turn each into what the schedules take."""

from dataclasses import replace

from ferrule.backends.cpu.targets import Target
from ferrule.backends.cpu.winograd.convolution import convolve_in_patches
from ferrule.backends.cpu.winograd.gradient import gradient_in_patches
from ferrule.backends.cpu.winograd.patches import FLOAT, TAPS
from ferrule.ir.convolution import Convolution, Convolving, WeightGradient
from ferrule.ir.layout import Place
from ferrule.ir.value import Value
from ferrule.ir.views import Slice, move_axis, transpose


def in_patches(target: Target, op: Convolving, first: Value, second: Value) -> Value | None:
    """`op` of the two operands by Winograd's method, if that is possible and a model of the costs says it pays."""
    is_plain = [(slide.size, slide.stride, slide.dilation) for slide in op.slides] == [(TAPS, 1, 1)] * 2
    has_fixed_channels = all(isinstance(x.shape[1], int) for x in (first, second))
    if not (is_plain and has_fixed_channels and op.groups == 1 and first.dtype is FLOAT):
        return None
    if isinstance(op, WeightGradient):
        dw = gradient_in_patches(target, _channels_last(first), _channels_last(second), op.slides)
        return dw and transpose(dw, (3, 2, 0, 1))
    if not isinstance(second.shape[0], int):
        return None
    if isinstance(op, Convolution):
        weights, slides = transpose(second, (2, 3, 1, 0)), op.slides
    else:  # The image's gradient is a convolution with the taps in reverse.
        weights = transpose(second, (2, 3, 0, 1))
        weights = Slice((TAPS - 1, TAPS - 1, 0, 0), (-1, -1, 1, 1), weights.shape)(weights)
        slides = tuple(replace(s, before=TAPS - 1 - s.before, extent=s.count, count=s.extent) for s in op.slides)
    y = convolve_in_patches(target, _channels_last(first), weights, slides)
    return y and move_axis(y, -1, 1)


def _channels_last(x: Value) -> Value:
    return Place()(move_axis(x, 1, -1))
