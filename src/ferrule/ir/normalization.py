"""Softmax and the normalizations: composites whose gradients are shorter than their decompositions'."""

from dataclasses import dataclass, replace

from ferrule.core import dims
from ferrule.ir import elementwise as each
from ferrule.ir.composite import Composite
from ferrule.ir.layout import Keep
from ferrule.ir.reductions import count, mean, reduce, sum_to, total
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import broadcast, reshape

SAMPLE_WORTH_A_PASS = 64  # Elements per sample and channel from which moments are taken sample by sample.


def _shifted(y: Value, x: Value, axis: int) -> Value:
    """`y` less the maximum of `x`. Without the shift, float32's `exp` overflows from about 88.7."""
    return y if x.shape[axis] == 0 else y - reduce(each.maximum, x, [axis])


@dataclass(frozen=True)
class Softmax(Composite):
    """e^x / sum(e^x) along `axis`."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return x

    def decompose(self, x: Value) -> Value:
        powers = each.exp(_shifted(x, x, self.axis))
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
        return _normalized_logarithm(x, x, self.axis)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        return (dy - each.exp(y) * total(dy, [self.axis]),)


@dataclass(frozen=True)
class ChosenLogSoftmax(Composite):
    """`LogSoftmax` at the one place along `axis` where `chosen` holds. Picking from all would take another pass."""

    axis: int

    def infer(self, x: TensorType, chosen: TensorType) -> TensorType:
        return replace(x, shape=(*x.shape[: self.axis], 1, *x.shape[self.axis + 1 :]))

    def decompose(self, x: Value, chosen: Value) -> Value:
        return _normalized_logarithm(total(each.where(chosen, x, 0), [self.axis]), x, self.axis)

    def gradient(self, dy: Value, y: Value, x: Value, chosen: Value) -> tuple[Value | None, ...]:
        return each.where(chosen, dy, 0) - each.exp(LogSoftmax(self.axis)(x)) * dy, None


def _normalized_logarithm(y: Value, x: Value, axis: int) -> Value:
    """y - ln sum(e^x) along `axis`."""
    shifted = _shifted(x, x, axis)
    # The peak's term of 1 stays out of the sum, where it would drown the terms that give a small loss its digits.
    peak = each.equal(shifted, 0)
    others = total(each.where(peak, 0, each.exp(shifted)), [axis])
    return _shifted(y, x, axis) - each.log1p(others + (total(each.cast(peak, x.dtype), [axis]) - 1))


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
        # A gain that is the same along `axes` moves outside the sums, which then give its gradient too.
        uniform = all(gain.shape[axis] == bias.shape[axis] == 1 for axis in self.axes)
        incoming, scale = (dy, gain * inverse) if uniform else (dy * gain, inverse)
        plain, weighted = total(incoming, self.axes), total(incoming * centred, self.axes)
        n = count(x, self.axes)
        dx = scale * each.fma(centred, -(weighted * inverse * inverse / n), incoming - plain / n)
        dgain, dbias = (weighted * inverse, plain) if uniform else (dy * centred * inverse, dy)
        return dx, sum_to(dgain, gain.shape), sum_to(dbias, bias.shape)


@dataclass(frozen=True)
class GroupNormalize(Composite):
    """`Normalize` over each of `groups` runs of channels of (batch, channels, ...), and the axes after those.

    Each channel is summed by itself, and only those few sums are grouped. So no pass over `x` divides its channels,
    which would leave most lanes idle where they come last in memory. `gain` and `bias` vary by channel alone.
    """

    groups: int
    epsilon: float

    def infer(self, x: TensorType, gain: TensorType, bias: TensorType) -> TensorType:
        return x

    def decompose(self, x: Value, gain: Value, bias: Value) -> Value:
        return normalized(x, *self._moments(x), gain, bias, self.epsilon)

    def gradient(self, dy: Value, y: Value, x: Value, gain: Value, bias: Value) -> tuple[Value | None, ...]:
        centre, variance = self._moments(x)
        centred, inverse, spatial = x - centre, _inverse_deviation(variance, self.epsilon), range(2, x.ndim)
        dbias, dgain = total(dy, spatial), total(dy * centred, spatial) * inverse
        plain, weighted = (self._group_mean(sums * gain) * -inverse / count(x, spatial) for sums in (dbias, dgain))
        dx = each.fma(dy, gain * inverse, each.fma(centred, weighted * inverse, plain))
        return dx, sum_to(dgain, gain.shape), sum_to(dbias, bias.shape)

    def _moments(self, x: Value) -> tuple[Value, Value]:
        means, variances = moments(x, tuple(range(2, x.ndim)))
        centre = self._group_mean(means)
        return centre, self._group_mean(variances + (means - centre) * (means - centre))

    def _group_mean(self, per_channel: Value) -> Value:
        """For each channel, the mean of its group."""
        batch, channels = per_channel.shape[:2]
        grouped = reshape(per_channel, (batch, self.groups, channels // self.groups))
        return Keep()(reshape(broadcast(mean(grouped, [2]), grouped.shape), per_channel.shape))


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
