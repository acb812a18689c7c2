"""Normalization layers. Each computes weight * (x - mean) / sqrt(variance + epsilon) + bias, or a part of that."""

from collections.abc import Sequence

from ferrule.core.arguments import axis_of, flag, integer, number
from ferrule.core.dims import Shape
from ferrule.core.dtypes import working_type
from ferrule.core.errors import ArgumentError, ShapeError
from ferrule.graph.layer import Layer
from ferrule.graph.operations import Context, operation
from ferrule.graph.setting_types import Axis, Count
from ferrule.graph.tensor import Tensor, apply, tensor
from ferrule.ir.elementwise import cast
from ferrule.ir.normalization import GroupNormalize, Normalize, RMSNormalize, moments, normalized
from ferrule.ir.reductions import count, mean
from ferrule.ir.value import Requirement, Value
from ferrule.ir.views import assume_shape, full, require, reshape
from ferrule.layers.sources import fixed_length, floats

MOMENTUM = 0.1


class BatchNormalization(Layer):
    """y = weight * (x - mean) / sqrt(variance + epsilon) + bias, for each channel of (batch, channels, ...).

    Training mode uses the batch's moments, and moves `running_mean` and `running_var` toward them by the share
    `momentum`, the latter with the unbiased estimate. Inference mode uses the running ones, as does training
    once they are frozen.
    """

    def __init__(
        self, *, epsilon: float = 1e-5, momentum: float = MOMENTUM, affine: bool = True, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self._settings = {
            "epsilon": number("epsilon", epsilon, least=0),
            "momentum": number("momentum", momentum, least=0, most=1),
            "affine": flag("affine", affine),
        }

    def forward(self, x: Tensor) -> Tensor:
        shape = (fixed_length(x, 1, "channels", "(batch, channels, ...)", least_rank=2),)
        return _apply_with_statistics(self, "batch_normalization", x, shape)


class InstanceNormalization(Layer):
    """y = weight * (x - mean) / sqrt(variance + epsilon) + bias, for each sample and channel of (batch, channels, ...).

    `weight` and `bias` exist only with `affine`, and have an element for each channel.
    With `track_statistics`, training mode moves `running_mean` and `running_var` toward the batch's average
    moments, and inference mode uses those, as in `BatchNormalization`.
    """

    def __init__(
        self,
        *,
        epsilon: float = 1e-5,
        momentum: float = MOMENTUM,
        affine: bool = False,
        track_statistics: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self._settings = {
            "epsilon": number("epsilon", epsilon, least=0),
            "momentum": number("momentum", momentum, least=0, most=1),
            "affine": flag("affine", affine),
            "track_statistics": flag("track_statistics", track_statistics),
        }
        if momentum != MOMENTUM and not track_statistics:
            raise ArgumentError("momentum has no effect without track_statistics=True.")

    def forward(self, x: Tensor) -> Tensor:
        shape = (fixed_length(x, 1, "channels", "(batch, channels, length, ...)", least_rank=3),)
        if self._settings["track_statistics"]:
            return _apply_with_statistics(self, "tracked_instance_normalization", x, shape)
        return apply("instance_normalization", x, *_affine(self, shape), epsilon=self._settings["epsilon"])


class GroupNormalization(Layer):
    """y = weight * (x - mean) / sqrt(variance + epsilon) + bias, in the shape (batch, channels, ...) of x.

    The moments are those of each of `groups` runs of channels in each sample. `weight` and `bias` have an element for
    each channel.
    """

    def __init__(self, groups: int, *, epsilon: float = 1e-5, affine: bool = True, name: str | None = None) -> None:
        super().__init__(name=name)
        self._settings = {
            "groups": integer("groups", groups, least=1),
            "epsilon": number("epsilon", epsilon, least=0),
            "affine": flag("affine", affine),
        }

    def forward(self, x: Tensor) -> Tensor:
        groups, epsilon = self._settings["groups"], self._settings["epsilon"]
        channels = fixed_length(x, 1, "channels", "(batch, channels, ...)", least_rank=2)
        if channels % groups:
            raise ShapeError(
                f"input {x.shape} has {channels} channels, which {groups} groups cannot share evenly. "
                f"Set groups to a divisor of {channels}."
            )
        return apply("group_normalization", x, *_affine(self, (channels,)), groups=groups, epsilon=epsilon)


class LayerNormalization(Layer):
    """y = weight * (x - mean) / sqrt(variance + epsilon) + bias, in the shape of x.

    The moments are those of `axis` and all axes after it. `weight` and `bias` have the shape of those axes.
    """

    def __init__(self, *, axis: int = -1, epsilon: float = 1e-5, affine: bool = True, name: str | None = None) -> None:
        super().__init__(name=name)
        self._settings = {
            "axis": integer("axis", axis),
            "epsilon": number("epsilon", epsilon, least=0),
            "affine": flag("affine", affine),
        }

    def forward(self, x: Tensor) -> Tensor:
        axis = axis_of(self._settings["axis"], tensor(x).ndim)
        if self._settings["affine"]:
            for later in range(axis, x.ndim):
                fixed_length(x, later, "features", "(..., features)")
        affine = _affine(self, x.shape[axis:])
        return apply("layer_normalization", x, *affine, axis=axis, epsilon=self._settings["epsilon"])


class RMSNormalization(Layer):
    """y = weight * x / sqrt(mean(x^2) + epsilon), along the last axis of (..., features). `weight` is (features,)."""

    def __init__(self, *, epsilon: float = 1e-6, name: str | None = None) -> None:
        super().__init__(name=name)
        self._settings = {"epsilon": number("epsilon", epsilon, least=0)}

    def forward(self, x: Tensor) -> Tensor:
        weight = self.parameter("weight", (fixed_length(x, -1, "features", "(..., features)"),), 1)
        return apply("rms_normalization", x, weight, **self._settings)


def _affine(layer: Layer, shape: Shape) -> list[Tensor]:
    return (
        [layer.parameter("weight", shape, 1), layer.parameter("bias", shape, 0)] if layer.descriptor["affine"] else []
    )


def _apply_with_statistics(layer: Layer, name: str, x: Tensor, shape: Shape) -> Tensor:
    affine, dtype = _affine(layer, shape), working_type(x.graph._dtype)
    running = [
        layer._weight(statistic, shape, start, dtype, statistic=True)
        for statistic, start in (("running_mean", 0), ("running_var", 1))
    ]
    return apply(name, x, *running, *affine, epsilon=layer.descriptor["epsilon"], momentum=layer.descriptor["momentum"])


def _gain_and_bias(x: Value, affine: Sequence[Value], shape: Shape) -> list[Value]:
    """The two terms of `affine` with `shape`, or terms that change nothing."""
    return [reshape(term, shape) for term in affine] or [full((1,) * len(shape), start, x.dtype) for start in (1, 0)]


def _per_channel(x: Value) -> Shape:
    return (1, x.shape[1], *[1] * (x.ndim - 2))


def _with_several_values(x: Value, axes: Sequence[int]) -> Value:
    message = f"a variance needs more than one value for each channel, but the input has shape {x.shape}."
    return require(x, [Requirement(count(x, axes) - 2, message)])


def _tracked(
    context: Context, sources: Sequence[Value], axes: tuple[int, ...], epsilon: float, momentum: float
) -> Value:
    """Normalize along `axes` and move the running statistics, or else normalize by those."""
    x, running_mean, running_variance, *affine = sources
    dtype, (x, *affine) = floats(x, *affine)
    gain, bias = _gain_and_bias(x, affine, _per_channel(x))
    if not context.training or context.is_frozen(running_mean) or context.is_frozen(running_variance):
        centre, variance = (reshape(cast(term, x.dtype), _per_channel(x)) for term in (running_mean, running_variance))
        return cast(normalized(x, centre, variance, gain, bias, epsilon), dtype)

    x, n = _with_several_values(x, axes), count(x, axes)
    x = require(x, [Requirement(x.shape[0] - 1, f"running statistics need a sample, but the input is {x.shape}.")])
    centre, variance = moments(x, axes)
    for running, measured in ((running_mean, centre), (running_variance, variance * n / (n - 1))):
        target = cast(reshape(mean(measured, [0]), running.shape), running.dtype)
        context.update(running, lambda old: (1 - momentum) * old + momentum * target)  # noqa: B023  (called at once)
    return cast(Normalize(axes, epsilon)(x, gain, bias), dtype)


@operation("batch_normalization")
def _batch_normalization(context: Context, *sources: Value, epsilon: float, momentum: float) -> Value:
    return _tracked(context, sources, (0, *range(2, sources[0].ndim)), epsilon, momentum)


@operation("tracked_instance_normalization")
def _tracked_instance_normalization(context: Context, *sources: Value, epsilon: float, momentum: float) -> Value:
    return _tracked(context, sources, tuple(range(2, sources[0].ndim)), epsilon, momentum)


@operation("instance_normalization")
def _instance_normalization(context: Context, *sources: Value, epsilon: float) -> Value:
    dtype, (x, *affine) = floats(*sources)
    axes = tuple(range(2, x.ndim))
    gain, bias = _gain_and_bias(x, affine, _per_channel(x))
    return cast(Normalize(axes, epsilon)(_with_several_values(x, axes), gain, bias), dtype)


@operation("group_normalization")
def _group_normalization(context: Context, *sources: Value, groups: Count, epsilon: float) -> Value:
    dtype, (x, *affine) = floats(*sources)
    return cast(GroupNormalize(groups, epsilon)(x, *_gain_and_bias(x, affine, _per_channel(x))), dtype)


@operation("layer_normalization")
def _layer_normalization(context: Context, *sources: Value, axis: Axis, epsilon: float) -> Value:
    dtype, (x, *affine) = floats(*sources)
    gain, bias = _gain_and_bias(x, affine, (1,) * axis + x.shape[axis:])
    return cast(Normalize(tuple(range(axis, x.ndim)), epsilon)(x, gain, bias), dtype)


@operation("rms_normalization")
def _rms_normalization(context: Context, *sources: Value, epsilon: float) -> Value:
    dtype, (x, gain) = floats(*sources)
    gain = assume_shape(gain, (x.shape[-1],), f"a gain of shape {gain.shape} does not fit input {x.shape}.")
    return cast(RMSNormalize((x.ndim - 1,), epsilon)(x, reshape(gain, (1,) * (x.ndim - 1) + gain.shape)), dtype)
