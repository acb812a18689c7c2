"""The layers and functions that rearrange, cut, join and repeat."""

import numpy as np
import torch
from harness import Case, Named, booleans, integers, normal

import ferrule as fr
from ferrule.layers import Concatenation, Reshape, Slice, Split, Transpose

BATCH, LENGTH = Named("batch", 3), Named("length", 11)


def alike(name, function, *inputs):
    """`function` takes the library first, and reads the same in both."""
    return Case(name, lambda *x: function(fr, *x), lambda *x: function(torch, *x), inputs)


def einsum(subscripts, *inputs):
    return alike(f"einsum-{subscripts}", lambda library, *x: library.einsum(subscripts, *x), *inputs)


CASES = [
    Case("reshape", Reshape(("batch", -1, 3)), lambda x: x.reshape(3, -1, 3), [normal(BATCH, 6, LENGTH)]),
    Case("transpose", Transpose((2, 0, -2)), lambda x: x.permute(2, 0, 1), [normal(BATCH, 5, 19)]),
    Case(
        "slice", Slice((0, 1, -9), (None, -1, 99), (1, 2, 3)), lambda x: x[:, 1:-1:2, -9::3], [normal(BATCH, 7, LENGTH)]
    ),
    Case("split-count", Split(4, 1), lambda x: x.chunk(4, 1), [normal(BATCH, 9)]),
    Case("split-named", Split(3, -1), lambda x: x.chunk(3, -1), [normal(2, LENGTH)]),
    Case("split-in-stages", lambda x: Split(70)(x)[3::8], lambda x: x.chunk(70)[3::8], [normal(70, 9)]),
    Case("split-lengths", Split([2, 0, 17], 1), lambda x: x.split([2, 0, 17], 1), [normal(BATCH, 19)]),
    Case("split-at-array", lambda x: fr.split(x, np.cumsum([2, 3])), lambda x: x.split([2, 3, 4]), [normal(9)]),
    Case("split-equally", lambda x: fr.split(x, 3), lambda x: x.chunk(3), [normal(Named("rows", 6), 9)]),
    Case(
        "split-at", lambda x: fr.split(x, [2, -3, 99], 1), lambda x: x.tensor_split([2, -3, 99], 1), [normal(2, LENGTH)]
    ),
    Case(
        "concatenation",
        Concatenation(-1),
        lambda *x: torch.cat(x, -1),
        [normal(BATCH, 9), normal(Named("rows", 3), LENGTH), normal(BATCH, 0), normal(BATCH, 1)],
    ),
    alike("concatenate-promoting", lambda np, *x: np.concatenate(x), integers(BATCH, 9, high=9), normal(LENGTH, 9)),
    alike("concatenate-one", lambda np, x: np.concatenate([x]), normal(9)),
    alike("concatenate-empty", lambda np, *x: np.concatenate(x), normal(Named("none", 0), 9), normal(2, 9)),
    alike("stack", lambda np, x, y: np.stack([x, y, x], -1), normal(BATCH, 9), normal(BATCH, 9)),
    alike("stack-hundreds", lambda np, x, y: np.stack([x, y, x] * 67, 1), normal(BATCH, 9), normal(BATCH, 9)),
    alike("stack-scalars", lambda np, x: np.stack([*x][::-1]), normal(19)),
    alike(
        "axes",
        lambda np, x: (np.moveaxis(x, (0, -1), (2, 0)), np.swapaxes(x, 0, 2), np.reshape(x, (-1, 9)), x.flatten()),
        normal(BATCH, 2, 5, 9),
    ),
    alike("squeeze", lambda np, x: (np.squeeze(x), x.squeeze(-2)), normal(1, BATCH, 1, 9)),
    Case(
        "expand-and-transpose",
        lambda x: (fr.expand_dims(x, (0, -1)), fr.transpose(x), fr.transpose(x, (0, 1))),
        lambda x: (x[None, ..., None], x.T, x),
        [normal(BATCH, 9)],
    ),
    alike("broadcast", lambda np, x: np.broadcast_to(x, (2, x.shape[0], 19)), normal(BATCH, 1)),
    alike("flip", lambda np, x: np.flip(x, (0, 2)), normal(BATCH, 2, 19)),
    alike("roll", lambda np, x: (np.roll(x, (1, -14), (0, 1)), np.roll(x, 5), np.roll(x, 0, 1)), normal(4, LENGTH)),
    alike("tile", lambda np, x: (np.tile(x, (2, 1, 3)), np.tile(x, (2,))), normal(BATCH, 9)),
    Case(
        "repeat",
        lambda x: (fr.repeat(x, 3, 0), fr.repeat(x, 2), fr.repeat(x, x.shape[0], -1), fr.repeat(x, 0, 1)),
        lambda x: (x.repeat_interleave(3, 0), x.repeat_interleave(2), x.repeat_interleave(3, -1), x[:, :0]),
        [normal(BATCH, 9)],
    ),
    alike("triangles", lambda np, x: (np.tril(x), np.triu(x, 2), np.tril(x, -1)), normal(2, BATCH, LENGTH)),
    alike("triangle-of-booleans", lambda np, x: np.triu(x), booleans(9, 9)),
    alike(
        "filled", lambda np, x: (np.zeros_like(x), np.ones_like(x), np.full_like(x, 2.7)), integers(BATCH, 9, high=5)
    ),
    alike("filled-float64", lambda np, x: np.full_like(x, 0.1), normal(9, dtype="float64")),
    einsum("bqd,bkd->bqk", normal(BATCH, 5, 9), normal(BATCH, LENGTH, 9)),
    einsum("kj, ji", normal(5, 9), normal(9, 7)),
    einsum("...ij,...jk->...ik", normal(2, 1, 5, 9), normal(BATCH, 9, 7)),
    einsum("a...b,b...", normal(2, BATCH, 9), normal(9, BATCH)),
    einsum("abcd,dbe->eca", normal(2, 3, 4, 5), normal(5, 3, 9)),
    einsum("ii", normal(LENGTH, LENGTH)),
    einsum("ijii,j->i", normal(5, 3, 5, 5), normal(3)),
    einsum("ij->", normal(BATCH, 9)),
    einsum("i,j->ji", normal(9), normal(LENGTH)),
    einsum("bi,bi->b", normal(BATCH, 19), normal(1, 19)),
    einsum("ix,jy->ij", normal(3, 9), normal(5, 2)),
    einsum("bi,oij,bj,->bo", normal(BATCH, 5), normal(7, 5, 9), normal(BATCH, 9), normal()),
    einsum("iJ,J->i", integers(5, 9, high=9), integers(9, high=9)),
]
