"""Max, average and L2 pooling."""

import numpy as np
import torch.nn.functional as F
from harness import Case, Named, given, integers, normal

from ferrule.layers import Pooling


def maximum(name, x, size, **settings):
    pool = getattr(F, f"max_pool{len(x.shape) - 2}d")
    return Case(f"max-{name}", Pooling("max", size, **settings), lambda x: pool(x, size, **settings), [x])


def average(name, x, size, counted=True, **settings):
    pool = getattr(F, f"avg_pool{len(x.shape) - 2}d")
    layer = Pooling("average", size, count_includes_padding=counted, **settings)
    return Case(f"average-{name}", layer, lambda x: pool(x, size, count_include_pad=counted, **settings), [x])


CASES = [
    maximum("halving", normal(Named("batch", 3), 17, 6, 7), 2),
    maximum("overlapping", normal(2, 3, 9, 10, mean=-5), 3, stride=2, padding=1),
    maximum("ties", integers(2, 3, 7, 7, high=2, dtype="float32"), 3, stride=1),
    maximum("dilated", normal(2, 3, 19), 3, stride=2, dilation=2, padding=1),
    maximum("ceil", normal(2, 3, 5, 8), (2, 3), stride=2, padding=(1, 0), ceil_mode=True),
    maximum("3d", normal(1, 2, 4, 5, 6), 2, stride=(2, 1, 3)),
    maximum("large-window", normal(2, 3, 13, 12), 6),
    maximum("named-space", normal(2, 3, Named("height", 7), Named("width", 10)), 2, ceil_mode=True),
    maximum("minus-infinity", given(np.full((1, 1, 4), -np.inf)), 2, padding=1),
    maximum("float16", normal(2, 3, 19, dtype="float16"), 2),
    average("halving", normal(2, 17, 6, 7), 2),
    average("padding-counted", normal(2, 3, 7, 8), 3, stride=2, padding=1, ceil_mode=True),
    average("padding-not-counted", normal(2, 3, 7, 8), 3, stride=2, padding=1, ceil_mode=True, counted=False),
    average("3d", normal(1, 2, 5, 4, 9), (4, 2, 4), stride=(1, 2, 3)),
    average("named-space", normal(2, 3, Named("length", 11)), 4, stride=3, padding=1, ceil_mode=True),
    Case(
        "average-dilated-same",
        Pooling("average", 2, stride=1, dilation=3, padding="same"),
        lambda x: (F.pad(x, (1, 2))[..., :-3] + F.pad(x, (1, 2))[..., 3:]) / 2,
        [normal(2, 3, 9)],
    ),
    Case("l2", Pooling("l2_norm", 3, stride=2), lambda x: F.lp_pool2d(x, 2, 3, 2), [normal(2, 3, 7, 9)]),
    Case("l2-of-zeros", Pooling("l2_norm", 2), lambda x: x.view(1, 1, 2, 2).norm(dim=3), [given([[[0, 0, 3, 4]]])]),
]
