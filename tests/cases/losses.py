"""The nine losses, with their reductions, weights and smoothing."""

import numpy as np
import torch
import torch.nn.functional as F
from harness import Case, Named, given, integers, normal, uniform

from ferrule.layers import Loss

BATCH = Named("batch", 5)
CLASS_WEIGHTS = [1, 3, 0.5, 2, 0, 1, 4]
SCORES, CHANCES = normal(BATCH, 7, deviation=3), uniform(BATCH, 7, low=0.05, high=0.95)
CLASSES = integers(BATCH, high=7)


def by_terms(name, kind, terms, prediction, labels, **settings):
    """Every reduction and both kinds of weight, against the formula for the `terms`."""

    def function(y, t, weights):
        return [
            Loss(kind, reduction="none", **settings)(y, t),
            Loss(kind, reduction="sum", weight=0.5, **settings)(y, t),
            Loss(kind, **settings)(y, t, weights),
        ]

    def reference(y, t, weights):
        each = terms(y, t)
        return each, 0.5 * each.sum(), (each * (weights if each.ndim == 2 else weights.flatten())).mean()

    per_sample = kind == "cosine_distance" or labels is CLASSES
    weights = uniform(BATCH) if per_sample else uniform(BATCH, 1)
    return Case(name or kind, function, reference, [prediction, labels.constant(), weights.constant()])


def unreduced(function, **settings):
    return lambda y, t: function(y, t, reduction="none", **settings)


def cross_entropy(name, prediction, labels, class_weights=None, axis=-1, **settings):
    weight = class_weights and torch.tensor(class_weights, dtype=torch.float64)
    reductions = ("mean", "sum", "none")
    ours = {"class_weights": class_weights, "axis": axis, **settings}
    return Case(
        f"softmax-{name}",
        lambda y, t: [Loss("softmax_cross_entropy", reduction=r, **ours)(y, t) for r in reductions],
        lambda y, t: [F.cross_entropy(y, t, weight, reduction=r, **settings) for r in reductions],
        [prediction, labels],
    )


CASES = [
    by_terms("", "mean_absolute_error", unreduced(F.l1_loss), SCORES, SCORES),
    by_terms("", "mean_squared_error", unreduced(F.mse_loss), SCORES, SCORES),
    by_terms("", "huber", unreduced(F.huber_loss, delta=2.5), SCORES, SCORES, delta=2.5),
    by_terms("", "hinge", lambda y, t: (1 - (2 * t - 1) * y).relu(), SCORES, integers(BATCH, 7, high=2)),
    by_terms("", "cosine_distance", lambda y, t: 1 - (y * t).sum(-1), SCORES, SCORES),
    by_terms("", "log", unreduced(F.binary_cross_entropy), CHANCES, CHANCES, epsilon=0),
    by_terms(
        "log-epsilon",
        "log",
        lambda y, t: -t * (y + 0.01).log() - (1 - t) * (1.01 - y).log(),
        integers(BATCH, 7, high=2, dtype="float32"),
        CHANCES,
        epsilon=0.01,
    ),
    by_terms(
        "",
        "sigmoid_cross_entropy",
        lambda y, t: F.binary_cross_entropy_with_logits(y, 0.8 * t + 0.1, reduction="none"),
        SCORES,
        CHANCES,
        label_smoothing=0.2,
    ),
    by_terms("", "softmax_cross_entropy", unreduced(F.cross_entropy), SCORES, CLASSES),
    by_terms("", "categorical_cross_entropy", lambda y, t: F.nll_loss(y.log(), t, reduction="none"), CHANCES, CLASSES),
    by_terms(
        "categorical-smoothed",
        "categorical_cross_entropy",
        lambda y, t: -((0.9 * t + 0.1 / 7) * y.log()).sum(-1),
        CHANCES,
        CHANCES,
        label_smoothing=0.1,
    ),
    Case(
        "categorical-impossible-class",
        Loss("categorical_cross_entropy"),
        lambda y, t: -y[0, 1].log(),
        [given([[0, 0.25, 0.75]]), given([[0, 1, 0]]).constant()],
    ),
    cross_entropy("many-classes", normal(3, 1001), integers(3, high=1001)),
    cross_entropy("one-sample", normal(7), integers(high=7)),
    cross_entropy("named-classes", normal(BATCH, Named("classes", 11)), CLASSES, label_smoothing=0.1),
    cross_entropy("ignored", SCORES, given([0, -100, 6, 2, -100], "int64"), ignore_index=-100),
    cross_entropy(
        "every-option", SCORES, given([0, 1, 6, 2, 4], "int64"), CLASS_WEIGHTS, ignore_index=2, label_smoothing=0.2
    ),
    cross_entropy("probabilities", SCORES, CHANCES, CLASS_WEIGHTS, label_smoothing=0.2),
    cross_entropy("images", normal(2, 7, 3, 5), integers(2, 3, 5, high=7), CLASS_WEIGHTS, axis=1),
    cross_entropy("masked-class", given([[1, -np.inf, 2]]), given([2], "int64")),
    cross_entropy("all-ignored", normal(2, 3), given([1, 1], "int64"), ignore_index=1),
    cross_entropy("float16", normal(BATCH, 7, dtype="float16"), CLASSES),
]
