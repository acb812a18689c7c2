"""Batch normalization in both modes, with its running statistics."""

from harness import Case, Looser, Named, normal
from torch import nn

from ferrule.layers import BatchNormalization

CASES = [
    Case("features", BatchNormalization(), nn.BatchNorm1d(17), [normal(Named("batch", 7), 17)], training=True),
    Case("small-images", BatchNormalization(), nn.BatchNorm2d(5), [normal(3, 5, 3, 7)], training=True),
    Case(
        "sample-by-sample",
        BatchNormalization(epsilon=0.1, momentum=0.3),
        nn.BatchNorm2d(9, eps=0.1, momentum=0.3),
        [normal(Named("batch", 3), 9, 9, 11, mean=2)],
        training=True,
    ),
    Case(
        "not-affine",
        BatchNormalization(affine=False),
        nn.BatchNorm1d(3, affine=False),
        [normal(1, 3, Named("length", 19))],
        training=True,
    ),
    Case("inference", BatchNormalization(), nn.BatchNorm3d(9), [normal(Named("batch", 3), 9, 2, 3, 3)]),
    Case("float16", BatchNormalization(), nn.BatchNorm1d(9), [normal(33, 9, dtype="float16")], training=True),
    Case(
        "far-from-zero",
        BatchNormalization(),
        nn.BatchNorm1d(3),
        [normal(5, 3, 67, mean=3000)],
        training=True,
        tolerance=Looser(1e-3, "a float32 mean near 3000 is only exact to 1e-4; a one-pass variance would be off by 1"),
    ),
]
