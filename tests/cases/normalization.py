"""Layer, RMS, group and instance normalization."""

from harness import Case, Named, normal
from torch import nn

from ferrule.layers import (
    Convolution,
    GroupNormalization,
    InstanceNormalization,
    LayerNormalization,
    RMSNormalization,
    Sequential,
)

BATCH = Named("batch", 3)
TRACKED = InstanceNormalization(momentum=0.3, affine=True, track_statistics=True)
THEIRS_TRACKED = nn.InstanceNorm2d(5, momentum=0.3, affine=True, track_running_stats=True)

CASES = [
    Case("layer", LayerNormalization(), nn.LayerNorm(67), [normal(BATCH, Named("length", 5), 67, mean=2)]),
    Case("layer-two-axes", LayerNormalization(axis=1, epsilon=0.1), nn.LayerNorm((5, 7), 0.1), [normal(BATCH, 5, 7)]),
    Case(
        "layer-named-features",
        LayerNormalization(affine=False),
        nn.LayerNorm(19, elementwise_affine=False),
        [normal(3, Named("features", 19))],
    ),
    Case("layer-bfloat16", LayerNormalization(), nn.LayerNorm(33), [normal(5, 33, dtype="bfloat16")]),
    Case("rms", RMSNormalization(), nn.RMSNorm(67, 1e-6), [normal(BATCH, 5, 67)]),
    Case("rms-vector", RMSNormalization(epsilon=0.5), nn.RMSNorm(9, 0.5), [normal(9, dtype="float64")]),
    Case("group", GroupNormalization(3), nn.GroupNorm(3, 9), [normal(BATCH, 9, Named("height", 5), 7)]),
    Case("group-features", GroupNormalization(2, epsilon=0.1), nn.GroupNorm(2, 18, 0.1), [normal(BATCH, 18)]),
    Case("group-each-channel", GroupNormalization(5), nn.GroupNorm(5, 5), [normal(2, 5, 19)]),
    Case("group-not-affine", GroupNormalization(1, affine=False), nn.GroupNorm(1, 3, affine=False), [normal(2, 3, 9)]),
    Case(
        "group-channels-last",
        Sequential(Convolution(18, 1, bias=False), GroupNormalization(9)),
        nn.Sequential(nn.Conv2d(3, 18, 1, bias=False), nn.GroupNorm(9, 18)),
        [normal(BATCH, 3, 5, 7)],
    ),
    Case("instance", InstanceNormalization(), nn.InstanceNorm1d(5), [normal(BATCH, 5, Named("length", 19))]),
    Case(
        "instance-affine",
        InstanceNormalization(affine=True),
        nn.InstanceNorm3d(2, affine=True),
        [normal(3, 2, 3, 3, 5)],
    ),
    Case("instance-tracking", TRACKED, THEIRS_TRACKED, [normal(BATCH, 5, 3, 7, mean=1)], training=True),
    Case("instance-tracked", TRACKED, THEIRS_TRACKED, [normal(BATCH, 5, 3, 7)]),
]
