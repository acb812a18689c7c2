"""Normalization layers."""

from ferrule.core.arguments import flag, number
from ferrule.core.dtypes import working_type
from ferrule.graph.layer import Layer
from ferrule.graph.operations import Context, operation
from ferrule.graph.tensor import Tensor, apply
from ferrule.ir.elementwise import cast
from ferrule.ir.normalization import Normalize, moments, normalized
from ferrule.ir.reductions import count
from ferrule.ir.value import Requirement, Value
from ferrule.ir.views import full, require, reshape
from ferrule.layers.sources import fixed_length, floats


class BatchNormalization(Layer):
    """y = weight * (x - mean) / sqrt(variance + epsilon) + bias, for each channel of (batch, channels, ...).

    Training mode uses the batch's moments, and moves `running_mean` and `running_var` toward them by the share
    `momentum`, the latter with the unbiased estimate. Inference mode uses the running ones, as does training
    once they are frozen.
    """

    def __init__(
        self, *, epsilon: float = 1e-5, momentum: float = 0.1, affine: bool = True, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self._settings = {
            "epsilon": number("epsilon", epsilon, least=0),
            "momentum": number("momentum", momentum, least=0, most=1),
            "affine": flag("affine", affine),
        }

    def forward(self, x: Tensor) -> Tensor:
        shape = (fixed_length(x, 1, "channels", "(batch, channels, ...)", least_rank=2),)
        affine = (
            [self.parameter("weight", shape, 1), self.parameter("bias", shape, 0)] if self._settings["affine"] else []
        )
        dtype = working_type(x.graph._dtype)
        running = [
            self._weight(name, shape, start, dtype, statistic=True)
            for name, start in (("running_mean", 0), ("running_var", 1))
        ]
        return apply(
            "batch_normalization",
            x,
            *running,
            *affine,
            epsilon=self._settings["epsilon"],
            momentum=self._settings["momentum"],
        )


@operation("batch_normalization")
def _batch_normalization(
    context: Context,
    x: Value,
    running_mean: Value,
    running_variance: Value,
    *affine: Value,
    epsilon: float,
    momentum: float,
) -> Value:
    dtype, (x, *terms) = floats(x, *affine)
    per_channel = (1, x.shape[1], *[1] * (x.ndim - 2))
    gain, bias = [reshape(term, per_channel) for term in terms] or [
        full(per_channel, start, x.dtype) for start in (1, 0)
    ]
    if not context.training or context.is_frozen(running_mean) or context.is_frozen(running_variance):
        centre, variance = (reshape(cast(term, x.dtype), per_channel) for term in (running_mean, running_variance))
        return cast(normalized(x, centre, variance, gain, bias, epsilon), dtype)

    axes = (0, *range(2, x.ndim))
    n = count(x, axes)
    x = require(
        x,
        [
            Requirement(
                n - 2, f"training needs more than one value for each channel, but the input has shape {x.shape}."
            )
        ],
    )
    centre, variance = moments(x, axes)
    for running, measured in ((running_mean, centre), (running_variance, variance * n / (n - 1))):
        target = cast(reshape(measured, running.shape), running.dtype)
        context.update(running, lambda old: (1 - momentum) * old + momentum * target)  # noqa: B023  (called at once)
    return cast(Normalize(axes, epsilon)(x, gain, bias), dtype)
