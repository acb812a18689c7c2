"""Convolutions and pools with random geometry, against PyTorch.

`RANDOM_WINDOWS=100:600 pytest tests/test_random_windows.py` tries other seeds.
"""

import os
import random

import pytest
import torch.nn.functional as F
from harness import Case, Named, check, normal
from torch import nn

from ferrule.layers import Convolution, Pooling

SEEDS = range(*map(int, os.environ.get("RANDOM_WINDOWS", "0:8").split(":")))


class Geometry:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rank = self.random.choice([1, 1, 2, 2, 3])
        self.size, self.stride, self.dilation = (self.per_axis(1, most) for most in (4, 3, 2))
        self.padding = tuple(self.random.randint(0, size // 2) for size in self.size)

    def per_axis(self, least, most):
        return tuple(self.random.randint(least, most) for _ in range(self.rank))

    def image(self, channels):
        reaches = [(size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilation, strict=True)]
        lengths = [self.random.randint(1, 5), *(reach + self.random.randint(0, 18 // self.rank) for reach in reaches)]
        batch, *space = (self.random.choice([n, n, Named(f"axis{axis}", n)]) for axis, n in enumerate(lengths))
        return normal(batch, channels, *space)


@pytest.mark.parametrize("seed", SEEDS)
def test_convolution(seed, device):
    geometry = Geometry(seed)
    groups = geometry.random.choice([1, 1, 2, 9])
    inputs, channels = (groups * geometry.random.choice([1, 2, 5, 17]) for _ in range(2))
    settings = {"stride": geometry.stride, "dilation": geometry.dilation, "padding": geometry.padding, "groups": groups}
    kind, module = geometry.random.choice([("standard", "Conv"), ("transposed", "ConvTranspose")])
    if kind == "transposed":
        settings["output_padding"] = tuple(geometry.random.randrange(stride) for stride in geometry.stride)
    ours = Convolution(channels, geometry.size, type=kind, **settings)
    theirs = getattr(nn, f"{module}{geometry.rank}d")(inputs, channels, geometry.size, **settings)
    check(Case(repr(ours), ours, theirs, [geometry.image(inputs)]), device)


@pytest.mark.parametrize("seed", SEEDS)
def test_pooling(seed, device):
    geometry = Geometry(seed)
    ceil_mode, counted, largest = (geometry.random.random() < 0.5 for _ in range(3))
    settings = {"kernel_size": geometry.size, "stride": geometry.stride, "padding": geometry.padding}
    settings["ceil_mode"] = ceil_mode
    if largest:
        ours = Pooling("max", dilation=geometry.dilation, **settings)
        pool, settings["dilation"] = getattr(F, f"max_pool{geometry.rank}d"), geometry.dilation
    else:
        ours = Pooling("average", count_includes_padding=counted, **settings)
        pool, settings["count_include_pad"] = getattr(F, f"avg_pool{geometry.rank}d"), counted
    check(Case(repr(ours), ours, lambda x: pool(x, **settings), [geometry.image(9)]), device)
