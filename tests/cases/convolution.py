"""Convolution in 1 to 3 dimensions, with each of its settings."""

import torch
import torch.nn.functional as F
from harness import Case, Named, normal
from torch import nn

import ferrule as fr
from ferrule.layers import Convolution


def standard(name, x, channels, size, **settings):
    kind = getattr(nn, f"Conv{len(x.shape) - 2}d")
    return Case(name, Convolution(channels, size, **settings), kind(x.shape[1], channels, size, **settings), [x])


def transposed(name, x, channels, size, **settings):
    kind = getattr(nn, f"ConvTranspose{len(x.shape) - 2}d")
    layer = Convolution(channels, size, type="transposed", **settings)
    return Case(f"transposed-{name}", layer, kind(x.shape[1], channels, size, **settings), [x])


def padded_by(sides, **settings):
    return lambda x, weight, bias: F.conv2d(F.pad(x, sides), weight, bias, **settings)


def first_gradients(x):
    layer = Convolution(4, 3, stride=2, padding=1)
    y = layer(x)
    return fr.gradient(y * y, [x, layer.weight])


def torch_first_gradients(x, weight, bias):
    return torch.autograd.grad((F.conv2d(x, weight, bias, 2, 1) ** 2).sum(), [x, weight], create_graph=True)


CASES = [
    standard("1d", normal(2, 3, 19), 17, 3),
    standard("2d", normal(Named("batch", 3), 5, 7, 9), 19, 3, padding=1),
    standard("3d", normal(2, 2, 4, 5, 6), 3, (2, 3, 2), stride=(1, 2, 1), padding=(1, 0, 1)),
    standard("one-channel", normal(2, 1, 9, 9), 1, 3, bias=False),
    standard("pointwise-strided", normal(2, 9, 7, 6), 67, 1, stride=2),
    standard("strided", normal(2, 3, 11, 10), 9, (5, 3), stride=2, padding=(2, 1)),
    standard("taps-on-padding", normal(7, 17, 1, 2), 19, 3, stride=(1, 2), padding=1),
    standard("dilated-beyond-image", normal(2, 9, 3, 5), 5, (5, 3), dilation=(3, 5), padding=(7, 5)),
    standard("only-padding", normal(2, 9, 1), 5, 2, dilation=4, padding=2),
    standard("stride-beyond-kernel", normal(2, 3, 17), 5, 2, stride=3),
    standard("dilated", normal(2, 3, 9, 11), 5, 3, dilation=(2, 3), padding=2),
    standard("dilated-and-strided", normal(2, 3, 23), 5, 4, dilation=2, stride=3, padding=1),
    standard("padding-beyond-kernel", normal(2, 3, 5), 4, 2, padding=3),
    standard("kernel-covers-all", normal(3, 4, 3, 3), 5, 3),
    standard("grouped", normal(2, 6, 5, 7), 10, 3, groups=2, padding=1),
    standard("grouped-to-one-each", normal(2, 6, 9), 3, 3, groups=3),
    standard("deep", normal(1, 67, 4, 5), 9, 3, padding=1),
    standard("weight-gradient-in-parts", normal(Named("batch", 5), 2, 23, 21), 3, 3, padding=1),
    standard("named-space", normal(2, 3, Named("height", 7), Named("width", 10)), 5, 3, stride=(2, 1), padding=1),
    standard("empty-batch", normal(Named("batch", 0), 3, 5), 4, 3),
    standard("float16", normal(2, 3, 9, dtype="float16"), 5, 3),
    standard("float64", normal(2, 3, 9, dtype="float64"), 9, 3, stride=2),
    Case(
        "depthwise",
        Convolution(17, 3, type="depthwise", padding=1),
        nn.Conv2d(17, 17, 3, groups=17, padding=1),
        [normal(2, 17, 5, 6)],
    ),
    Case(
        "depthwise-multiplied",
        Convolution(6, 3, type="depthwise", stride=2),
        nn.Conv1d(3, 6, 3, groups=3, stride=2),
        [normal(2, 3, Named("length", 12))],
    ),
    Case("uneven-padding", Convolution(4, 3, padding=[(2, 0), (1, 3)]), padded_by((1, 3, 2, 0)), [normal(2, 3, 5, 4)]),
    Case("same-even-kernel", Convolution(4, (2, 4), padding="same"), padded_by((1, 2, 0, 1)), [normal(2, 3, 5, 6)]),
    Case(
        "same-strided-named",
        Convolution(4, 3, padding="same", stride=2),
        padded_by((1, 1, 0, 1), stride=2),
        [normal(2, 3, Named("height", 6), Named("width", 7))],
    ),
    transposed("1d", normal(2, 5, Named("length", 7)), 9, 3, stride=2),
    transposed("2d", normal(2, 4, 5, 3), 6, 3, stride=2, padding=1, output_padding=(1, 0), groups=2),
    transposed("3d", normal(1, 2, 3, 2, 3), 3, 2, dilation=(2, 1, 1), stride=(1, 1, 3)),
    Case(
        "transposed-same",
        Convolution(3, (5, 1), stride=2, padding="same", type="transposed"),
        lambda x, weight, bias: F.pad(F.conv_transpose2d(x, weight, None, 2), (0, 1, -1, -2)) + bias[:, None, None],
        [normal(2, 2, 4, 3)],
    ),
    Case("second-order", first_gradients, torch_first_gradients, [normal(2, 3, 5, 6)]),
]
