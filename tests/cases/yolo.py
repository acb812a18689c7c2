"""The YOLO loss, against its definition written out slot by slot."""

from itertools import product

import numpy as np
import torch
from harness import Case, Input, Named, normal
from torch.nn import functional

from ferrule.layers import YOLOLoss

ANCHORS = [(1.0, 1.5), (2.0, 1.0), (1.25, 1.25)]


def draw_labels(generator, shape):
    """Boxes in half of the cells: written to all anchors, or to some."""
    batch, channels, *cells = shape
    labels = generator.uniform(0, 1, (batch, 1, channels // len(ANCHORS), *cells))
    labels[:, :, 2:4] += 1
    labels[:, :, 4] = generator.random((batch, 1, *cells)) < 0.5
    return (labels * labels[:, :, 4:5] * (generator.random((batch, len(ANCHORS), 1, *cells)) < 0.7)).reshape(shape)


def overlap(centre, size, other_centre, other_size):
    low = np.maximum(centre - size / 2, other_centre - other_size / 2)
    high = np.minimum(centre + size / 2, other_centre + other_size / 2)
    shared = (high - low).clip(0).prod()
    return shared / (size.prod() + other_size.prod() - shared)


def slot_by_slot(position=10, size=10, present=100, absent=5, kind=2, high=0.7, low=0.3, rescore=True):
    def loss(prediction, labels):
        y, t = (x.unflatten(1, (len(ANCHORS), -1)).movedim((1, 2), (3, 4)) for x in (prediction, labels))
        total = 0
        for *cell, number in product(*map(range, y.shape[:4])):
            raw, label, anchor = y[*cell, number], t[*cell, number], np.array(ANCHORS[number])
            fits = [
                overlap(0, np.array(a), 0, box[2:4]) if box[4] else -1
                for a, box in zip(ANCHORS, t[*cell].numpy(), strict=True)
            ]
            box = raw[:2].sigmoid().detach().numpy(), anchor * raw[2:4].exp().detach().numpy()
            u = overlap(*box, label[:2].numpy(), label[2:4].numpy()) if label[4] else 0
            if label[4] and (u > high or number == np.argmax(fits)):
                total += position * (raw[:2].sigmoid() - label[:2]).square().sum()
                total += size * functional.huber_loss(raw[2:4], (label[2:4] / torch.tensor(anchor)).log(), "sum")
                total += present * functional.binary_cross_entropy_with_logits(
                    raw[4], raw.new_tensor(u if rescore else 1)
                )
                total -= kind * (label[5:] * raw[5:].log_softmax(0)).sum()
            elif u < low:
                total += absent * functional.softplus(raw[4])
        return total

    return loss


def inputs(*shape):
    return [normal(*shape, deviation=0.7), Input(shape, "float32", draw_labels).constant()]


TUNED = YOLOLoss(
    ANCHORS,
    scale_spatial_position_loss=1,
    scale_spatial_size_loss=2,
    scale_object_confidence_loss=3,
    scale_no_object_confidence_loss=4,
    scale_class_loss=5,
    minimum_iou_for_object_presence=0.4,
    maximum_iou_for_object_absence=0.2,
    should_rescore=False,
)

CASES = [
    Case("defaults", YOLOLoss(ANCHORS), slot_by_slot(), inputs(Named("batch", 3), 3 * 8, 3, Named("width", 5))),
    Case("tuned", TUNED, slot_by_slot(1, 2, 3, 4, 5, 0.4, 0.2, rescore=False), inputs(2, 3 * 7, 3, 9)),
    Case("no-classes", YOLOLoss(ANCHORS), slot_by_slot(), inputs(1, 3 * 5, 3, 3)),
]
