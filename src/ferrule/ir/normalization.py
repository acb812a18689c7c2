"""Softmax and the normalizations: composites whose gradients are shorter than their decompositions'."""

from dataclasses import dataclass

from ferrule.core import dims
from ferrule.ir import elementwise as each
from ferrule.ir.composite import Composite
from ferrule.ir.reductions import count, mean, reduce, sum_to, total
from ferrule.ir.value import TensorType, Value

SAMPLE_WORTH_A_PASS = 64  # Elements per sample and channel from which moments are taken sample by sample.


def _shifted(x: Value, axis: int) -> Value:
    """`x` less its maximum. Without the shift, float32's `exp` overflows from about 88.7."""
    return x if x.shape[axis] == 0 else x - reduce(each.maximum, x, [axis])


@dataclass(frozen=True)
class Softmax(Composite):
    """e^x / sum(e^x) along `axis`."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return x

    def decompose(self, x: Value) -> Value:
        powers = each.exp(_shifted(x, self.axis))
        return powers * (1 / total(powers, [self.axis]))

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        return (y * (dy - total(dy * y, [self.axis])),)


@dataclass(frozen=True)
class LogSoftmax(Composite):
    """x - ln sum(e^x) along `axis`."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return x

    def decompose(self, x: Value) -> Value:
        shifted = _shifted(x, self.axis)
        return shifted - each.log(total(each.exp(shifted), [self.axis]))

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        return (dy - each.exp(y) * total(dy, [self.axis]),)


def moments(x: Value, axes: tuple[int, ...]) -> tuple[Value, Value]:
    """The mean and the biased variance, the second from centred values so that nothing cancels."""
    within = axes[1:]
    if axes[:1] == (0,) and dims.at_most(SAMPLE_WORTH_A_PASS, count(x, within)):
        # A sample is still in cache for its second pass, where the whole batch would not be.
        means, variances = moments(x, within)
        centre, spread = moments(means, (0,))
        return centre, mean(variances, (0,)) + spread
    centre = mean(x, axes)
    centred = x - centre
    return centre, mean(centred * centred, axes)


def normalized(x: Value, centre: Value, variance: Value, gain: Value, bias: Value, epsilon: float) -> Value:
    return each.fma(x - centre, gain * _inverse_deviation(variance, epsilon), bias)


def _inverse_deviation(variance: Value, epsilon: float) -> Value:
    return 1 / each.sqrt(variance + epsilon)


@dataclass(frozen=True)
class Normalize(Composite):
    """gain * (x - mean) / sqrt(variance + epsilon) + bias, with the moments of `x` itself along `axes`.

    `gain` and `bias` have the rank of `x` and broadcast to it.
    """

    axes: tuple[int, ...]
    epsilon: float

    def infer(self, x: TensorType, gain: TensorType, bias: TensorType) -> TensorType:
        return x

    def decompose(self, x: Value, gain: Value, bias: Value) -> Value:
        return normalized(x, *moments(x, self.axes), gain, bias, self.epsilon)

    def gradient(self, dy: Value, y: Value, x: Value, gain: Value, bias: Value) -> tuple[Value | None, ...]:
        centre, variance = moments(x, self.axes)
        centred, inverse = x - centre, _inverse_deviation(variance, self.epsilon)
        # The gain moves outside the sums along which it is the same, and those then give its gradient too.
        uniform = [axis for axis in self.axes if gain.shape[axis] == bias.shape[axis] == 1]
        dbias, products = total(dy, uniform), total(dy * centred, uniform)
        n = count(x, self.axes)
        if len(uniform) == len(self.axes):
            incoming, scale, plain, weighted = dy, gain * inverse, dbias, products
        else:
            incoming, scale = dy * gain, inverse
            plain, weighted = total(dbias * gain, self.axes), total(products * gain, self.axes)
        dx = scale * each.fma(centred, -(weighted * inverse * inverse / n), incoming - plain / n)
        return dx, sum_to(products * inverse, gain.shape), sum_to(dbias, bias.shape)


@dataclass(frozen=True)
class RMSNormalize(Composite):
    """gain * x / sqrt(mean(x^2) + epsilon) along `axes`. `gain` has the rank of `x` and broadcasts to it."""

    axes: tuple[int, ...]
    epsilon: float

    def infer(self, x: TensorType, gain: TensorType) -> TensorType:
        return x

    def decompose(self, x: Value, gain: Value) -> Value:
        return x * self._inverse(x) * gain

    def gradient(self, dy: Value, y: Value, x: Value, gain: Value) -> tuple[Value | None, ...]:
        inverse, incoming = self._inverse(x), dy * gain
        dx = inverse * each.fma(x, -(mean(incoming * x, self.axes) * inverse * inverse), incoming)
        return dx, sum_to(dy * x * inverse, gain.shape)

    def _inverse(self, x: Value) -> Value:
        return _inverse_deviation(mean(x * x, self.axes), self.epsilon)
