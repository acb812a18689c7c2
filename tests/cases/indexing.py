"""Gathering and scattering: embeddings, subscripts with arrays, and the routing layers."""

import math

import numpy as np
import torch
from harness import Case, Named, booleans, given, integers, normal
from torch import nn

import ferrule as fr
from ferrule.layers import Embedding, Gather, Scatter, Selection


def same(name, function, *inputs):
    return Case(name, function, function, inputs)


def embedding(name, count, features, indices, ours=None, theirs=None):
    layer, module = Embedding(count, features, **ours or {}), nn.Embedding(count, features, **theirs or {})
    return Case(f"embedding-{name}", layer, module, [integers(*indices, high=count)])


def gather(name, axis, x, indices):
    return Case(f"gather-{name}", Gather(axis), lambda x, at: x.gather(axis, at.long()), [x, indices])


def scatter_sum(name, axis, *inputs):
    return Case(
        f"scatter-sum-{name}", Scatter(axis, "sum"), lambda x, at, y: y.scatter_add(axis, at, x[_corner(at)]), inputs
    )


def scatter_reduce(ours, theirs, *inputs):
    return Case(f"scatter-{ours}", Scatter(0, ours), lambda x, at, y: y.scatter_reduce(0, at, x, theirs), inputs)


def scatter(name, axis, *inputs):
    def one_by_one(x, indices, y):
        for at, values in zip(indices.split(1, axis), x[_corner(indices)].split(1, axis), strict=True):
            y = y.scatter(axis, at, values)
        return y

    return Case(f"scatter-{name}", Scatter(axis), one_by_one, inputs)


def _corner(indices):
    return tuple(map(slice, indices.shape))


def second_order(gradient):
    return lambda x, at: gradient((x[at] ** 3).sum(), x)


def torch_gradient(y, x):
    return torch.autograd.grad(y, x, create_graph=True)[0]


BATCH = Named("batch", 5)

CASES = [
    embedding("named", 11, 35, (BATCH, Named("length", 7))),
    embedding("one-index", 5, 9, ()),
    embedding("one-row", 1, 9, (7,)),
    embedding("one-feature", 13, 1, (37,)),
    embedding("no-indices", 5, 9, (Named("batch", 0), 3)),
    embedding("rows-among-tasks", 1001, 67, (Named("length", 131),)),
    embedding("columns-among-tasks", 9, 2101, (11,)),
    embedding("summed-in-parts", 7, 9, (Named("length", 1100),)),
    embedding("padding", 6, 9, (23,), {"padding_index": -2}, {"padding_idx": -2}),
    embedding("by-frequency", 6, 9, (3, 5), {"scale_by_frequency": True}, {"scale_grad_by_freq": True}),
    embedding("max-norm", 19, 9, (11,), {"max_norm": 3}, {"max_norm": 3}),
    embedding("max-1-norm", 19, 9, (3,), {"max_norm": 7, "p_norm": 1}, {"max_norm": 7, "norm_type": 1}),
    embedding("max-element", 19, 9, (11,), {"max_norm": 2, "p_norm": math.inf}, {"max_norm": 2, "norm_type": math.inf}),
    Case(
        "embedding-tied",
        lambda tokens: (layer := Embedding(70, 9))(tokens) @ layer.weight.T,
        lambda tokens, weight: weight[tokens.long()] @ weight.T,
        [integers(BATCH, 3, high=70, dtype="uint8")],
    ),
    same("rows", lambda x, at: x[at], normal(Named("rows", 7), 3, 5), integers(2, 9, low=-7, high=7)),
    same("columns", lambda x, at: x[..., at], normal(3, 2, 19), integers(21, low=-19, high=19, dtype="int32")),
    same("middle", lambda x, at: x[1:, at, ::2], normal(3, 5, 19), integers(Named("count", 6), high=5)),
    same("pairs", lambda x, i, j: x[i, j], normal(BATCH, 9), integers(7, 1, high=5), integers(3, low=-9, high=9)),
    same("apart", lambda x, i, j: x[:, i, None, :, j], normal(2, 5, 3, 4), integers(9, high=5), integers(9, high=4)),
    same("list", lambda x: x[:, [2, -1, 2]], normal(BATCH, 9)),
    same("of-a-lookup", lambda x, i, j: (x[i] * 2)[:, j][j], normal(9, 11), integers(7, high=9), integers(6, high=7)),
    same("by-a-lookup", lambda x, i, j: x[i[j]], normal(9, 11), integers(7, high=9), integers(19, high=7)),
    same("then-summed", lambda x, at: x[at].sum(1), normal(9, 11), integers(BATCH, 19, high=9)),
    same("in-an-epilogue", lambda a, b, at: a @ b + b[at], normal(7, 9), normal(9, 19), integers(7, high=9)),
    same("few-of-many", lambda x, at: x[at], normal(40_001), integers(Named("count", 77), high=40_001)),
    same("bfloat16", lambda x, at: x[at], normal(3, 9, dtype="bfloat16"), integers(700, high=3)),
    same("booleans", lambda x, at: x[at], booleans(19), integers(21, high=19)),
    Case("second-order", second_order(fr.gradient), second_order(torch_gradient), [normal(5, 9), integers(7, high=5)]),
    Case("take-flat", fr.take, torch.take, [normal(3, BATCH), integers(2, 9, low=-15, high=15)]),
    Case("take-axis", lambda x: fr.take(x, np.array([[1], [0]]), -2), lambda x: x[:, [[1], [0]]], [normal(3, 4, 9)]),
    Case(
        "take-along-broadcast",
        lambda x, at: fr.take_along_axis(x, at, 2),
        lambda x, at: x.expand(3, 5, 7, 9).gather(2, at.expand(3, 5, 6, 9) % 7),
        [normal(1, BATCH, 7, 9), integers(3, 1, 6, 1, low=-7, high=7)],
    ),
    gather("labels", 1, normal(BATCH, 19), integers(BATCH, 1, high=19)),
    gather("last", -1, normal(BATCH, 19), integers(BATCH, 35, high=19, dtype="int32")),
    gather("first", 0, normal(7, 35), integers(9, 35, high=7)),
    gather("many-planes", 1, normal(301, 17, 3), integers(301, 9, 3, high=17)),
    gather("fewer", 1, normal(BATCH, 7, 11), integers(Named("rows", 3), 9, 10, high=7)),
    scatter_sum("last", 1, normal(BATCH, 19), integers(BATCH, 19, high=11), normal(BATCH, 11)),
    scatter_sum("first", 0, normal(9, 35), integers(9, 35, high=4), normal(Named("rows", 4), 35)),
    scatter_sum("few", 0, normal(3, 9), integers(3, 9, high=2), normal(2, 9)),
    scatter_sum("long", 0, normal(99), integers(99, high=30_001), normal(30_001)),
    scatter_sum("integers", 0, integers(19, high=99), integers(19, high=5), integers(5, high=99)),
    scatter_reduce("product", "prod", normal(9, 5), integers(9, 5, high=4), normal(4, 5)),
    scatter_reduce(
        "min", "amin", integers(3, 9, high=3, dtype="float32"), integers(3, 9, high=2), normal(2, 9, mean=2)
    ),
    scatter("last", 1, normal(BATCH, 19), integers(BATCH, 19, high=11), normal(BATCH, 11)),
    scatter("first", 0, normal(9, 35), integers(9, 35, high=4), normal(4, 35)),
    scatter("few", 0, normal(3, 9), integers(3, 9, high=2), normal(2, 9)),
    scatter("corner", 1, normal(4, 9, 5), integers(2, 7, 3, high=6), normal(3, 6, 4)),
    scatter("float16", 0, normal(9, dtype="float16"), integers(9, high=5), normal(5, dtype="float16")),
    scatter("booleans", 0, booleans(19), integers(19, high=11), booleans(11)),
    Case("selection", Selection(), torch.where, [given([[1], [0], [1]], "bool"), normal(3, 19), normal(19)]),
]
