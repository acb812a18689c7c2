"""Upsampling and padding."""

import math

import numpy as np
import torch
from harness import Case, Named, integers, normal
from torch.nn import functional

import ferrule as fr
from ferrule.layers import Convolution, Padding, Upsample

BATCH, HEIGHT, WIDTH = Named("batch", 3), Named("height", 5), Named("width", 11)
LINEAR = {3: "linear", 4: "bilinear", 5: "trilinear"}


def upsample(name, x, size=None, scale=None, mode="nearest", align_corners=False):
    def reference(x):
        if mode == "nearest":
            return functional.interpolate(x, size, scale)
        return functional.interpolate(x, size, scale, LINEAR[x.ndim], align_corners)

    return Case(name, Upsample(size, scale=scale, mode=mode, align_corners=align_corners), reference, [x])


def mirrored(widths, mode):
    """NumPy's padding of the elements' numbers says which element goes where."""
    return lambda x: x.flatten()[np.pad(np.arange(x.numel()).reshape(x.shape), widths, mode)]


def after_convolution(name, layer, reference):
    """The compiler then keeps channels last."""
    return Case(
        f"{name}-channels-last",
        lambda x: layer(Convolution(19, 1, bias=False)(x)),
        lambda x, weight: reference(functional.conv2d(x, weight)),
        [normal(2, 3, 5, 7)],
    )


def smooth(x):
    return functional.interpolate(x, scale_factor=2, mode="bilinear")


CASES = [
    upsample("nearest-twice", normal(BATCH, 2, HEIGHT, WIDTH), scale=2),
    upsample("nearest-whole-size", normal(1, 2, 2, 3, 5), size=(2, 9, 20)),
    upsample("nearest-many-times", normal(1, 2, 3), scale=33),
    upsample("nearest-size", normal(BATCH, 2, HEIGHT, WIDTH), size=(13, 7)),
    upsample("nearest-fraction", normal(2, 2, HEIGHT, 19), scale=(2.5, 0.75)),
    upsample("linear-twice", normal(BATCH, 2, HEIGHT, WIDTH), scale=2, mode="linear"),
    upsample("linear-size", normal(2, 3, WIDTH), size=37, mode="linear"),
    upsample("linear-fraction", normal(1, 2, 7, WIDTH), scale=1.7, mode="linear"),
    upsample("linear-shrinking", normal(1, 2, 9, 37), size=(4, 5), mode="linear"),
    upsample("linear-third", normal(1, 2, 27), scale=1 / 3, mode="linear"),
    upsample("linear-many-times", normal(1, 2, 1, 2), size=(5, 67), mode="linear"),
    upsample("linear-volume", normal(1, 2, 2, 3, 5, dtype="float64"), size=(3, 7, 9), mode="linear"),
    upsample("linear-float16", normal(1, 2, 9, dtype="float16"), scale=3, mode="linear"),
    upsample("aligned", normal(BATCH, 2, HEIGHT, WIDTH), scale=(3, 1.5), mode="linear", align_corners=True),
    upsample("aligned-from-and-to-one", normal(1, 2, 1, 9), size=(5, 1), mode="linear", align_corners=True),
    Case("last-axis-only", Upsample((9,)), lambda x: functional.interpolate(x, (3, 9)), [normal(1, 2, 3, 4)]),
    Case("nearest-integers", Upsample(19), lambda x: x[..., torch.arange(19) * 7 // 19], [integers(1, 2, 7, high=99)]),
    Case(
        "to-another's-size",
        lambda x, y: Upsample(y.shape[2:], mode="linear")(x) + y,
        lambda x, y: functional.interpolate(x, y.shape[2:], mode="bilinear") + y,
        [normal(1, 2, Named("rows", 3), 4), normal(1, 2, HEIGHT, WIDTH)],
    ),
    Case(
        "linear-second-order",
        lambda x: fr.gradient(Upsample(scale=2, mode="linear")(x) ** 3, x),
        lambda x: torch.autograd.grad((smooth(x) ** 3).sum(), x, create_graph=True)[0],
        [normal(1, 1, 3, 5)],
    ),
    after_convolution("linear", Upsample(scale=2, mode="linear"), smooth),
    Case("pad-zero", Padding("zero", 2), lambda x: functional.pad(x, [2] * 4), [normal(BATCH, 2, HEIGHT, WIDTH)]),
    Case(
        "pad-constant",
        Padding("constant", [(0, 3), 1], value=-math.inf),
        lambda x: functional.pad(x, (1, 1, 0, 3), value=-math.inf),
        [normal(2, 5, 19)],
    ),
    Case(
        "pad-reflect",
        Padding("reflect", [(4, 1), (0, 9)]),
        lambda x: functional.pad(x, (0, 9, 4, 1), "reflect"),
        [normal(BATCH, 2, HEIGHT, WIDTH)],
    ),
    Case(
        "pad-symmetric", Padding("symmetric", [(3, 2), 9]), mirrored([(3, 2), (9, 9)], "symmetric"), [normal(3, WIDTH)]
    ),
    after_convolution("pad-reflect", Padding("reflect", 2), lambda x: functional.pad(x, [2] * 4, "reflect")),
    Case("pad-every-axis", lambda x: fr.pad(x, (1, 2), "reflect"), mirrored((1, 2), "reflect"), [normal(3, 4, 9)]),
    Case(
        "pad-to-a-multiple",
        lambda x: fr.pad(x, [(0, -x.shape[0] % 8)], constant_values=7),
        lambda x: functional.pad(x, (0, 5), value=7),
        [integers(WIDTH, high=5)],
    ),
]
