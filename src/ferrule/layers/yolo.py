"""The loss of a YOLO object detector."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule.core.arguments import flag, number
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError, ShapeError
from ferrule.graph.layer import Layer
from ferrule.graph.operations import Context, operation
from ferrule.graph.tensor import Tensor, apply, tensors
from ferrule.ir import elementwise as each
from ferrule.ir.elementwise import cast, where
from ferrule.ir.indexing import positions
from ferrule.ir.joining import sections
from ferrule.ir.leaves import constant, literal
from ferrule.ir.normalization import LogSoftmax
from ferrule.ir.reductions import first_extreme, total
from ferrule.ir.value import Value
from ferrule.ir.views import Detach, assume_shape, reshape
from ferrule.layers.activation import soft_plus
from ferrule.layers.loss import huber, sigmoid_cross_entropy
from ferrule.layers.sources import fixed_length, floats
from ferrule.runtime.feeding import host_array

ANCHOR, FIELD = 1, 2  # Axes of (batch, anchor, field, height, width).
BOX_FIELDS = 5


class YOLOLoss(Layer):
    """YOLOv2's loss, summed over the batch: `loss(prediction, labels)`, both (batch, anchors * (5 + classes), H, W).

    `anchors` are (width, height) in cells. Each has the channels x, y, w, h, confidence and the classes. A label
    holds a box's centre within its cell, its size in cells, 1, and its class distribution; its confidence is 0
    where there is no box. A box may be written to one anchor of its cell, or to all. docs/layers.md has the formula.
    """

    def __init__(
        self,
        anchors: Any,
        *,
        scale_spatial_position_loss: float = 10,
        scale_spatial_size_loss: float = 10,
        scale_object_confidence_loss: float = 100,
        scale_no_object_confidence_loss: float = 5,
        scale_class_loss: float = 2,
        minimum_iou_for_object_presence: float = 0.7,
        maximum_iou_for_object_absence: float = 0.3,
        should_rescore: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        sizes = host_array(anchors)
        if sizes.shape[1:] != (2,) or not sizes.size:
            raise ArgumentError(f"anchors must be a list of (width, height), but have shape {sizes.shape}.")
        scales = {
            "scale_spatial_position_loss": scale_spatial_position_loss,
            "scale_spatial_size_loss": scale_spatial_size_loss,
            "scale_object_confidence_loss": scale_object_confidence_loss,
            "scale_no_object_confidence_loss": scale_no_object_confidence_loss,
            "scale_class_loss": scale_class_loss,
        }
        overlaps = {
            "minimum_iou_for_object_presence": minimum_iou_for_object_presence,
            "maximum_iou_for_object_absence": maximum_iou_for_object_absence,
        }
        self._settings = {
            "anchors": tuple(tuple(number("an anchor's size", n, above=0) for n in pair) for pair in sizes.tolist()),
            **{key: number(key, scale, least=0) for key, scale in scales.items()},
            **{key: number(key, overlap, least=0, most=1) for key, overlap in overlaps.items()},
            "should_rescore": flag("should_rescore", should_rescore),
        }

    def forward(self, prediction: Tensor, labels: Tensor) -> Tensor:
        count, form = len(self._settings["anchors"]), "(batch, anchors * (5 + classes), height, width)"
        channels = fixed_length(prediction, 1, "channels", form, least_rank=4)
        if prediction.ndim != 4 or channels % count or channels < count * BOX_FIELDS:
            raise ShapeError(f"with {count} anchors the prediction must have shape {form}, but has {prediction.shape}.")
        return apply("yolo_loss", *tensors(prediction, labels), **self._settings)


def _overlap(distance: Value, a: Value, b: Value) -> Value:
    """The intersection over union of boxes whose sizes are `a` and `b`, and whose centres are `distance` apart."""

    def area(size: Value) -> Value:
        width, height = sections(size, FIELD, (1, 1))
        return width * height

    shared = area(each.maximum(each.minimum(each.minimum(a, b), (a + b) / 2 - abs(distance)), 0))
    return shared / (area(a) + area(b) - shared)


@operation("yolo_loss")
def _yolo_loss(
    context: Context,
    prediction: Value,
    labels: Value,
    *,
    anchors: Sequence[tuple[float, float]],
    scale_spatial_position_loss: float,
    scale_spatial_size_loss: float,
    scale_object_confidence_loss: float,
    scale_no_object_confidence_loss: float,
    scale_class_loss: float,
    minimum_iou_for_object_presence: float,
    maximum_iou_for_object_absence: float,
    should_rescore: bool,
) -> Value:
    dtype, (y, t) = floats(prediction, labels)
    message = f"the labels have shape {labels.shape}, but must have the prediction's shape {y.shape}."
    t = Detach()(assume_shape(t, y.shape, message))
    fields = y.shape[1] // len(anchors)
    slots, parts = (y.shape[0], len(anchors), fields, *y.shape[2:]), (2, 2, 1, fields - BOX_FIELDS)
    raw_centre, raw_size, confidence, classes = sections(reshape(y, slots), FIELD, parts)
    true_centre, true_size, presence, true_classes = sections(reshape(t, slots), FIELD, parts)

    priors = constant(np.array(anchors, y.dtype.numpy).reshape(1, -1, 2, 1, 1))
    labelled = cast(presence, DataType.BOOL)
    true_size = where(labelled, true_size, priors)  # An empty slot's size of 0 would have no logarithm.
    centre = each.sigmoid(raw_centre)
    overlap = Detach()(where(labelled, _overlap(centre - true_centre, priors * each.exp(raw_size), true_size), 0))
    best = first_extreme(each.maximum, where(labelled, _overlap(literal(0, y.dtype), priors, true_size), -1), [ANCHOR])
    responsible = labelled & ((overlap > minimum_iou_for_object_presence) | each.equal(best, positions(slots, ANCHOR)))
    empty = ~responsible & (overlap < maximum_iou_for_object_absence)

    found = (
        scale_spatial_position_loss * total((centre - true_centre) ** 2, [FIELD])
        + scale_spatial_size_loss * total(huber(raw_size - each.log(true_size / priors), 1), [FIELD])
        + scale_object_confidence_loss
        * sigmoid_cross_entropy(confidence, overlap if should_rescore else cast(labelled, y.dtype))
        - scale_class_loss * total(true_classes * LogSoftmax(FIELD)(classes), [FIELD])
    )
    terms = where(responsible, found, where(empty, scale_no_object_confidence_loss * soft_plus(confidence), 0))
    return cast(reshape(total(terms, range(terms.ndim)), ()), dtype)
