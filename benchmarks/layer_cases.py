"""The rows of the layers' table: each layer at a usual size, beside the same thing in PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from ferrule import layers


@dataclass(frozen=True)
class Source:
    """An input, by the shape of one sample. It gets a gradient if it is `differentiated`."""

    shape: tuple[int, ...]
    draw: Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
    differentiated: bool = False


def normal(*shape: int, differentiated: bool = True) -> Source:
    return Source(shape, lambda generator, shape: generator.standard_normal(shape, np.float32), differentiated)


def shares(*shape: int, differentiated: bool = True) -> Source:
    return Source(shape, lambda generator, shape: generator.uniform(0.05, 0.95, shape).astype("f4"), differentiated)


def indices(count: int, *shape: int) -> Source:
    return Source(shape, lambda generator, shape: generator.integers(0, count, shape))


@dataclass(frozen=True)
class Case:
    """If a layer is `random`, the two sides can agree only in the spread of their results."""

    name: str
    batch: int
    sources: Sequence[Source]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    has_images: bool = False
    random: bool = False

    def inputs(self, batch: int) -> list[np.ndarray]:
        generator = np.random.default_rng(0)
        return [source.draw(generator, (batch, *source.shape)) for source in self.sources]


def on_images(name: str, ours: Callable[..., Any], theirs: Callable[..., Any], shape=(64, 28, 28)) -> Case:
    return Case(name, 32, [normal(*shape)], ours, theirs, has_images=len(shape) > 2)


def on_tokens(name: str, ours: Callable[..., Any], theirs: Callable[..., Any], width=512, sources=1) -> Case:
    return Case(name, 16, [normal(128, width)] * sources, ours, theirs)


def convolution(name: str, shape: tuple[int, ...], channels: int, size: int, **settings: int) -> Case:
    theirs = getattr(nn, f"Conv{len(shape) - 1}d")(shape[0], channels, size, **settings)
    return on_images(f"Convolution {name}", layers.Convolution(channels, size, **settings), theirs, shape)


def loss(kind: str, theirs: Callable[..., Any], prediction: Source, labels: Source) -> Case:
    return Case(f"Loss {kind}", 512, [prediction, labels], layers.Loss(kind), theirs)


ACTIVATIONS = {
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "elu": functional.elu,
    "soft_plus": functional.softplus,
    "hard_swish": functional.hardswish,
}
SCORES, TARGETS = normal(1000), shares(1000, differentiated=False)

CASES = [
    Case("FullyConnected", 128, [normal(1024)], layers.FullyConnected(1024), nn.Linear(1024, 1024)),
    on_tokens("FullyConnected on tokens", layers.FullyConnected(1024), nn.Linear(256, 1024), width=256),
    convolution("3x3", (64, 28, 28), 64, 3, padding=1),
    convolution("1x1", (256, 14, 14), 128, 1),
    convolution("3x3, stride 2", (64, 28, 28), 128, 3, stride=2, padding=1),
    convolution("7x7 on colour", (3, 64, 64), 64, 7, stride=2, padding=3),
    convolution("dilated", (64, 14, 14), 64, 3, dilation=2, padding=2),
    convolution("in 8 groups", (128, 14, 14), 128, 3, padding=1, groups=8),
    convolution("in 1 dimension", (64, 256), 128, 5, padding=2),
    convolution("in 3 dimensions", (16, 8, 14, 14), 32, 3, padding=1),
    on_images(
        "Convolution depthwise",
        layers.Convolution(64, 3, padding=1, type="depthwise"),
        nn.Conv2d(64, 64, 3, padding=1, groups=64),
    ),
    on_images(
        "Convolution transposed",
        layers.Convolution(64, 4, stride=2, padding=1, type="transposed"),
        nn.ConvTranspose2d(64, 64, 4, stride=2, padding=1),
        (64, 14, 14),
    ),
    on_images("Pooling max 2x2", layers.Pooling("max", 2), nn.MaxPool2d(2)),
    on_images("Pooling max 3x3, stride 2", layers.Pooling("max", 3, stride=2, padding=1), nn.MaxPool2d(3, 2, 1)),
    on_images("Pooling average", layers.Pooling("average", 2), nn.AvgPool2d(2)),
    on_images("Pooling l2_norm", layers.Pooling("l2_norm", 2), nn.LPPool2d(2, 2)),
    on_images("BatchNormalization", layers.BatchNormalization(), nn.BatchNorm2d(64)),
    Case("BatchNormalization on features", 256, [normal(1024)], layers.BatchNormalization(), nn.BatchNorm1d(1024)),
    on_images("InstanceNormalization", layers.InstanceNormalization(), nn.InstanceNorm2d(64)),
    on_images("GroupNormalization", layers.GroupNormalization(8), nn.GroupNorm(8, 64)),
    on_tokens("LayerNormalization", layers.LayerNormalization(), nn.LayerNorm(512)),
    on_tokens("RMSNormalization", layers.RMSNormalization(), nn.RMSNorm(512, eps=1e-6)),
    *(on_tokens(f"Activation {kind}", layers.Activation(kind), theirs) for kind, theirs in ACTIVATIONS.items()),
    on_tokens("Softmax", layers.Softmax(), nn.Softmax(-1)),
    on_tokens("Softmax log_softmax", layers.Softmax(operation="log_softmax"), nn.LogSoftmax(-1)),
    on_images("Softmax over channels", layers.Softmax(axis=1), nn.Softmax(1)),
    Case("Dropout", 16, [normal(128, 512)], layers.Dropout(0.1), nn.Dropout(0.1), random=True),
    loss("softmax_cross_entropy", functional.cross_entropy, SCORES, indices(1000)),
    loss("categorical_cross_entropy", lambda y, t: functional.nll_loss(y.log(), t), shares(1000), indices(1000)),
    loss("sigmoid_cross_entropy", functional.binary_cross_entropy_with_logits, SCORES, TARGETS),
    loss("log", functional.binary_cross_entropy, shares(1000), TARGETS),
    loss("mean_squared_error", functional.mse_loss, SCORES, TARGETS),
    loss("mean_absolute_error", functional.l1_loss, SCORES, TARGETS),
    loss("huber", functional.huber_loss, SCORES, TARGETS),
    loss("hinge", lambda y, t: (1 - (2 * t - 1) * y).relu().mean(), SCORES, TARGETS),
    loss("cosine_distance", lambda y, t: (1 - (y * t).sum(-1)).mean(), SCORES, TARGETS),
]
