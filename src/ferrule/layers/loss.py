"""Losses."""

import math
from collections.abc import Callable, Mapping
from enum import auto
from typing import Any, NamedTuple

from ferrule.core.arguments import Choice, axis_of, integer, number
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError
from ferrule.graph.layer import Layer
from ferrule.graph.operations import Context, operation
from ferrule.graph.tensor import Tensor, apply, tensors
from ferrule.ir import elementwise as each
from ferrule.ir.checks import CheckRange
from ferrule.ir.elementwise import cast, where
from ferrule.ir.leaves import Iota, literal
from ferrule.ir.normalization import ChosenLogSoftmax, LogSoftmax
from ferrule.ir.reductions import total
from ferrule.ir.value import Value
from ferrule.ir.views import assume_shape, broadcast, reshape, squeeze
from ferrule.layers.sources import floats
from ferrule.runtime.feeding import host_array


class LossType(Choice):
    """The terms of `Loss`, for a prediction y and a label t."""

    MEAN_ABSOLUTE_ERROR = auto()
    """abs(y - t)"""
    MEAN_SQUARED_ERROR = auto()
    """(y - t)^2"""
    SOFTMAX_CROSS_ENTROPY = auto()
    """-sum(t * log_softmax(y)), for logits"""
    SIGMOID_CROSS_ENTROPY = auto()
    """ln(1 + e^y) - y * t, for logits"""
    CATEGORICAL_CROSS_ENTROPY = auto()
    """-sum(t * ln(y)), for probabilities"""
    HINGE = auto()
    """max(1 - (2t - 1) * y, 0), for labels 0 and 1"""
    HUBER = auto()
    """d^2 / 2 up to d = delta, then delta * (d - delta / 2), where d = abs(y - t)"""
    COSINE_DISTANCE = auto()
    """1 - sum(y * t); the inputs are not normalized"""
    LOG = auto()
    """-t * ln(y + epsilon) - (1 - t) * ln(1 - y + epsilon), for probabilities"""


class LossReduction(Choice):
    """What `Loss` does with its terms."""

    MEAN = auto()
    SUM = auto()
    NONE = auto()


CLASS_LOSSES = (LossType.SOFTMAX_CROSS_ENTROPY, LossType.CATEGORICAL_CROSS_ENTROPY)
DEFAULTS = {"axis": -1, "class_weights": None, "ignore_index": None, "label_smoothing": 0, "epsilon": 1e-7, "delta": 1}
USERS: Mapping[str, tuple[LossType, ...]] = {
    "axis": (*CLASS_LOSSES, LossType.COSINE_DISTANCE),
    "class_weights": CLASS_LOSSES,
    "ignore_index": CLASS_LOSSES,
    "label_smoothing": (*CLASS_LOSSES, LossType.SIGMOID_CROSS_ENTROPY),
    "epsilon": (LossType.LOG,),
    "delta": (LossType.HUBER,),
}


class Loss(Layer):
    """How far a prediction is from its labels: `loss(prediction, labels, label_weights=None)`.

    `LossType` has the formulas. The result is a scalar, or with `reduction="none"` the terms themselves.
    Labels have the prediction's shape. The two class losses also take class indices, shaped like the prediction
    without `axis`. Each term is multiplied by `weight` and by `label_weights`, which broadcast to the labels.

    `"mean"` divides by the number of terms; with class indices, as in PyTorch, by the sum of the
    `class_weights` of those that are not `ignore_index`. A setting that the `type` does not use is an error.
    """

    def __init__(
        self,
        type: LossType | str,
        *,
        reduction: LossReduction | str = "mean",
        axis: int = -1,
        weight: float = 1,
        class_weights: Any = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0,
        epsilon: float = 1e-7,
        delta: float = 1,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if class_weights is not None:
            if (given := host_array(class_weights)).ndim != 1:
                raise ShapeError(f"class_weights must be a list with one for each class, but have shape {given.shape}.")
            class_weights = tuple(number("a class weight", x, least=0) for x in given.tolist())
        self._settings = {
            "type": LossType(type),
            "reduction": LossReduction(reduction),
            "axis": integer("axis", axis),
            "weight": number("weight", weight),
            "class_weights": class_weights,
            "ignore_index": None if ignore_index is None else integer("ignore_index", ignore_index),
            "label_smoothing": number("label_smoothing", label_smoothing, least=0, most=1),
            "epsilon": number("epsilon", epsilon, least=0),
            "delta": number("delta", delta, above=0),
        }
        for key, users in USERS.items():
            if self._settings[key] != DEFAULTS[key] and type not in users:
                raise ArgumentError(f"{key} has no effect on {type}. It is for {' and '.join(users)}.")

    def forward(self, prediction: Tensor, labels: Tensor, label_weights: Tensor | None = None) -> Tensor:
        settings = dict(self._settings)
        class_weights = settings.pop("class_weights")
        sources = tensors(prediction, labels, 1.0 if label_weights is None else label_weights)
        if class_weights is not None:
            sources += tensors(prediction, class_weights)[1:]
        return apply("loss", *sources, **settings)


class Settings(NamedTuple):
    label_smoothing: float
    epsilon: float
    delta: float


class Targets(NamedTuple):
    shares: Value
    """The weighted share of each class, shaped like the prediction."""
    divisor: Value | None = None
    """Of the mean, unless that counts the terms."""
    only: tuple[Value, Value] | None = None
    """If each term has just one class: where that is, and its share."""


def sigmoid_cross_entropy(y: Value, t: Value) -> Value:
    """ln(1 + e^y) - y * t, arranged so that a small loss is not the difference of two large numbers."""
    positive = y > 0
    return y * where(positive, 1 - t, -t) + each.log1p(each.exp(where(positive, -y, y)))


def huber(difference: Value, delta: float) -> Value:
    return where(abs(difference) <= delta, 0.5 * difference * difference, delta * (abs(difference) - 0.5 * delta))


ELEMENTWISE: Mapping[str, Callable[[Value, Value, Settings], Value]] = {
    "mean_absolute_error": lambda y, t, _: abs(y - t),
    "mean_squared_error": lambda y, t, _: (y - t) ** 2,
    "sigmoid_cross_entropy": lambda y, t, s: sigmoid_cross_entropy(
        y, t * (1 - s.label_smoothing) + s.label_smoothing / 2
    ),
    "hinge": lambda y, t, _: each.relu(1 - (2 * t - 1) * y),
    "huber": lambda y, t, s: huber(y - t, s.delta),
    "log": lambda y, t, s: -t * each.log(y + s.epsilon) - (1 - t) * each.log(1 - y + s.epsilon),
}


@operation("loss")
def _loss(
    context: Context,
    prediction: Value,
    labels: Value,
    label_weights: Value,
    *class_weights: Value,
    type: str,
    reduction: str,
    axis: int,
    weight: float,
    ignore_index: int | None,
    **settings: float,
) -> Value:
    dtype, (y, _) = floats(prediction, labels)
    weights = cast(label_weights, y.dtype) * weight
    divisor: Value | None = None
    if type in CLASS_LOSSES:
        axis = axis_of(axis, y.ndim)
        targets = _targets(y, labels, weights, class_weights, axis, ignore_index, settings["label_smoothing"])
        terms, divisor = -squeeze(_log_likelihood(type, y, targets, axis), [axis]), targets.divisor
    else:
        t = _like(y, labels, "")
        if type == LossType.COSINE_DISTANCE:
            axis = axis_of(axis, y.ndim)
            terms = 1 - squeeze(total(y * t, [axis]), [axis])
        else:
            terms = ELEMENTWISE[type](y, t, Settings(**settings))
        terms = terms * broadcast(weights, terms.shape)
    if LossReduction(reduction) is LossReduction.NONE:
        return cast(terms, dtype)
    summed = reshape(total(terms, range(terms.ndim)), ())
    if reduction == LossReduction.SUM:
        return cast(summed, dtype)
    if divisor is None:
        return cast(summed / terms.size, dtype)
    # If every label is ignored the mean is NaN, as in PyTorch, but its gradient is 0 and spoils no weight.
    nothing = each.equal(divisor, 0)
    return cast(where(nothing, math.nan, summed / where(nothing, 1, divisor)), dtype)


def _log_likelihood(type: str, y: Value, targets: Targets, axis: int) -> Value:
    def weighted(shares: Value, logarithms: Value) -> Value:
        """A class with no share adds 0, even if its logarithm is infinite."""
        return shares * where(each.equal(shares, 0) & (logarithms < -1e38), 0, logarithms)

    if type == LossType.CATEGORICAL_CROSS_ENTROPY:
        logarithms = each.log(where(each.equal(targets.shares, 0) & each.equal(y, 0), 1, y))
    elif targets.only:
        chosen, share = targets.only
        return weighted(share, ChosenLogSoftmax(axis)(y, chosen))
    else:
        logarithms = LogSoftmax(axis)(y)
    return total(weighted(targets.shares, logarithms), [axis])


def _like(y: Value, labels: Value, alternative: str) -> Value:
    message = f"the labels have shape {labels.shape}, but must have the prediction's shape {y.shape}{alternative}."
    return cast(assume_shape(labels, y.shape, message), y.dtype)


def _targets(
    y: Value,
    labels: Value,
    weights: Value,
    class_weights: tuple[Value, ...],
    axis: int,
    ignored: int | None,
    smoothing: float,
) -> Targets:
    classes = y.shape[axis]
    along = tuple(classes if number == axis else 1 for number in range(y.ndim))
    others = y.shape[:axis] + y.shape[axis + 1 :]
    per_class = literal(1, y.dtype)
    for given in class_weights:
        message = f"there are {given.shape[0]} class weights, but the prediction {y.shape} has {classes} classes."
        per_class = reshape(cast(assume_shape(given, (classes,), message), y.dtype), along)

    if labels.ndim == y.ndim:
        if ignored is not None:
            raise ArgumentError("ignore_index needs class indices as labels, not probabilities.")
        shares = _like(y, labels, f", or be class indices of shape {others}")
        return Targets(_smoothed(shares, axis, smoothing) * per_class * broadcast(weights, y.shape))

    message = f"class indices must have shape {others} for a prediction of shape {y.shape}, but have {labels.shape}."
    labels = assume_shape(labels, others, message)
    if not labels.dtype.is_integer:
        raise DataTypeError(
            f"class indices must be integers, but are {labels.type}. Declare the input with dtype='int64'."
        )
    spread = tuple(1 if number == axis else extent for number, extent in enumerate(y.shape))
    labels = cast(reshape(CheckRange("label", 0, classes, ignored)(labels), spread), DataType.INT64)
    # Comparing, rather than indexing, cannot leave memory whatever a label is.
    chosen = each.equal(cast(labels, DataType.INT32), reshape(Iota(classes, DataType.INT32)(), along))
    counted = literal(1, y.dtype) if ignored is None else cast(each.not_equal(labels, ignored), y.dtype)
    counts = total(where(chosen, per_class, 0), [axis]) * counted if class_weights else broadcast(counted, spread)
    weights = reshape(broadcast(weights, others), spread)
    return Targets(
        _smoothed(cast(chosen, y.dtype), axis, smoothing) * per_class * counted * weights,
        reshape(total(counts, range(y.ndim)), ()) if class_weights or ignored is not None else None,
        None if smoothing else (chosen, counts * weights),
    )


def _smoothed(shares: Value, axis: int, smoothing: float) -> Value:
    return shares * (1 - smoothing) + literal(smoothing, shares.dtype) / shares.shape[axis] if smoothing else shares
