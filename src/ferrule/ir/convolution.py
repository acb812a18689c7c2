"""Convolution and its two gradients. The gradient of each of the three is made of the other two.

An image is (batch, channels, *extents), a result is (batch, filters, *counts), and weights are
(filters, channels / groups, *sizes).
"""

from collections.abc import Iterable
from dataclasses import dataclass

from ferrule.core.dims import Shape
from ferrule.ir.products import Product
from ferrule.ir.reductions import total
from ferrule.ir.value import Requirement, TensorType, Value
from ferrule.ir.views import reshape
from ferrule.ir.windows import Slides, counts, extents, fold, sizes, tap_axes, windows


@dataclass(frozen=True)
class Convolving(Product):
    """The settings of all three. Their decompositions multiply and sum over one set of axes:

    (batch, groups, filters / groups, channels / groups, *counts, *sizes)
    """

    slides: Slides
    groups: int

    def requirements(self, *operands: TensorType) -> Iterable[Requirement]:
        return [slide.requirement() for slide in self.slides]

    def is_depthwise(self, y: Value) -> bool:
        """Whether each of several groups has one channel. That leaves no product worth a tile, and the
        decomposition, which runs along the channels, is the better schedule."""
        image = y if isinstance(self, ImageGradient) else y.operands[0]
        return self.groups > 1 and image.shape[1] == self.groups

    @property
    def _ones(self) -> Shape:
        return (1,) * len(self.slides)

    def _image_terms(self, x: Value) -> Value:
        grouped = reshape(x, (x.shape[0], self.groups, 1, x.shape[1] // self.groups, *x.shape[2:]))
        return windows(grouped, self.slides)

    def _weight_terms(self, w: Value) -> Value:
        return reshape(w, (1, self.groups, w.shape[0] // self.groups, w.shape[1], *self._ones, *w.shape[2:]))

    def _result_terms(self, y: Value) -> Value:
        return reshape(y, (y.shape[0], self.groups, y.shape[1] // self.groups, 1, *y.shape[2:], *self._ones))


@dataclass(frozen=True)
class Convolution(Convolving):
    """y[n, f, o] = sum over c and t of x[n, c, tap t of window o] * w[f, c, t]."""

    def result_shape(self, x: Shape, w: Shape) -> Shape:
        return (x[0], w[0], *counts(self.slides))

    def multiply(self, x: Value, w: Value) -> Value:
        terms = self._image_terms(x) * self._weight_terms(w)
        summed = total(terms, (3, *tap_axes(terms, self.slides)), window=True)
        return reshape(summed, self.result_shape(x.shape, w.shape))

    def gradient(self, dy: Value, y: Value, x: Value, w: Value) -> tuple[Value | None, ...]:
        settings = self.slides, self.groups
        return ImageGradient(*settings)(dy, w), WeightGradient(*settings)(x, dy)


@dataclass(frozen=True)
class ImageGradient(Convolving):
    """The gradient of a convolution's image, from that of its result: a transposed convolution."""

    def result_shape(self, dy: Shape, w: Shape) -> Shape:
        return (dy[0], w[1] * self.groups, *extents(self.slides))

    def multiply(self, dy: Value, w: Value) -> Value:
        taps = total(self._result_terms(dy) * self._weight_terms(w), [2])
        return reshape(fold(taps, self.slides), self.result_shape(dy.shape, w.shape))

    def gradient(self, ddx: Value, dx: Value, dy: Value, w: Value) -> tuple[Value | None, ...]:
        settings = self.slides, self.groups
        return Convolution(*settings)(ddx, w), WeightGradient(*settings)(ddx, dy)


@dataclass(frozen=True)
class WeightGradient(Convolving):
    """The gradient of a convolution's weights, from its image and the gradient of its result."""

    def result_shape(self, x: Shape, dy: Shape) -> Shape:
        return (dy[1], x[1] // self.groups, *sizes(self.slides))

    def multiply(self, x: Value, dy: Value) -> Value:
        summed = total(self._image_terms(x) * self._result_terms(dy), (0, *range(4, 4 + len(self.slides))))
        return reshape(summed, self.result_shape(x.shape, dy.shape))

    def gradient(self, ddw: Value, dw: Value, x: Value, dy: Value) -> tuple[Value | None, ...]:
        settings = self.slides, self.groups
        return ImageGradient(*settings)(dy, ddw), Convolution(*settings)(x, ddw)
