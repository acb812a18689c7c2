"""Sums, means and extremes, along each kind of axis."""

import numpy as np
import torch
from harness import Case, Named, booleans, given, integers, normal


def along(name, x, axis, keepdims=False):
    """All reductions along `axis`, which is one axis."""
    methods = ["sum", "mean", "max", "min", "argmax", "argmin"]
    theirs = [torch.sum, torch.mean, torch.amax, torch.amin, torch.argmax, torch.argmin]
    return Case(
        name,
        lambda x: [getattr(x, method)(axis, keepdims=keepdims) for method in methods],
        lambda x: [function(x, axis, keepdim=keepdims) for function in theirs],
        [x],
    )


def same(name, function, *inputs):
    return Case(name, function, function, inputs)


def exact(x):
    return x.sum(), x.sum(0), x.max(1), x.min(0), x.argmax(1), x.argmin()


CASES = [
    along("rows", normal(3, 67), 1),
    along("columns", normal(5, 67), 0, keepdims=True),
    along("middle", normal(Named("n", 3), Named("m", 7), 5), -2),
    along("ties", integers(5, 19, high=3, dtype="float32"), 1),
    along("length-one", normal(9, 1), 1),
    along("float16", normal(3, 1001, dtype="float16", mean=30), 1),
    along("float64", normal(19, 9, dtype="float64"), 0),
    along("nan", given([[2, np.nan, 7, np.nan], [1, -np.inf, 3, 0]]).constant(), 1),
    same("several-axes", lambda x: (x.sum((0, 2)), x.mean((1, 3), keepdims=True), x.sum()), normal(3, 5, 2, 9)),
    same("of-transposed", lambda x: (x.T * 2).sum(1), normal(19, 35)),
    same("of-nothing", lambda x: (x.sum(0), x.sum(1), x.sum()), normal(Named("n", 0), 3)),
    same("of-scalar", lambda x: x.sum() + x.mean(), normal()),
    same("several-passes", lambda x: ((x - x.mean(1, keepdims=True)) ** 2).sum(1) + x.sum(1), normal(5, 37)),
    same("split-row", lambda x: (x.mean(), x.max()), normal(Named("n", 140_001), mean=1)),
    same("split-columns", lambda x: x.mean(0), normal(Named("n", 9001), 9, mean=1)),
    same("split-outer-axes", lambda x: x.mean((0, 2)), normal(37, 3, 4099, mean=1)),
    Case("int8", exact, lambda x: exact(x.numpy()), [integers(5, 67, low=-128, high=128, dtype="int8")]),
    Case("bool", exact, lambda x: exact(x.numpy()), [booleans(5, 35, chance=0.1)]),
]
