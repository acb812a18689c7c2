"""The rows of the layers' table: each layer at a usual size, beside the same thing in PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks import torch_layers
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


def truths(*shape: int) -> Source:
    return Source(shape, lambda generator, shape: generator.random(shape) < 0.5)


def orders(*shape: int) -> Source:
    """Each row holds every index of the last axis once."""
    return Source(shape, lambda generator, shape: generator.random(shape).argsort())


def yolo_labels(anchors: int, classes: int, grid: int) -> Source:
    def draw(generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        slots = generator.uniform(0.05, 0.95, (shape[0], anchors, 5 + classes, grid, grid)).astype(np.float32)
        slots[:, :, 2:4] *= 6
        slots[:, :, 4] = slots[:, :, 4] < 0.1
        slots[:, :, 5:] /= slots[:, :, 5:].sum(axis=2, keepdims=True)
        return slots.reshape(shape)

    return Source((anchors * (5 + classes), grid, grid), draw)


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
REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}
ANCHORS = [(1.2, 1.3), (2.9, 4.1), (4.3, 2.2), (5.1, 5.6), (0.6, 2.7)]
TOKENS, HEADS = normal(128, 512), normal(8, 256, 64)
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
    on_images("Upsample nearest", layers.Upsample(scale=2), nn.Upsample(scale_factor=2), (64, 14, 14)),
    on_images(
        "Upsample linear",
        layers.Upsample(scale=2, mode="linear"),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        (64, 14, 14),
    ),
    on_images("Padding zero", layers.Padding("zero", [(2, 2), (2, 2)]), nn.ZeroPad2d(2)),
    on_images("Padding reflect", layers.Padding("reflect", [(2, 2), (2, 2)]), nn.ReflectionPad2d(2)),
    on_images("BatchNormalization", layers.BatchNormalization(), nn.BatchNorm2d(64)),
    Case("BatchNormalization on features", 256, [normal(1024)], layers.BatchNormalization(), nn.BatchNorm1d(1024)),
    on_images("InstanceNormalization", layers.InstanceNormalization(), nn.InstanceNorm2d(64)),
    on_images("GroupNormalization", layers.GroupNormalization(8), nn.GroupNorm(8, 64)),
    on_tokens("LayerNormalization", layers.LayerNormalization(), nn.LayerNorm(512)),
    on_tokens("RMSNormalization", layers.RMSNormalization(), nn.RMSNorm(512, eps=1e-6)),
    Case("Embedding", 16, [indices(10000, 128)], layers.Embedding(10000, 256), nn.Embedding(10000, 256)),
    Case("LSTM", 32, [normal(64, 128)], layers.LSTM(256), torch_layers.LSTM(128, 256, batch_first=True)),
    Case(
        "LSTM two-way",
        32,
        [normal(64, 128)],
        layers.LSTM(128, bidirectional=True),
        torch_layers.LSTM(128, 128, batch_first=True, bidirectional=True),
    ),
    on_tokens(
        "MultiheadAttention",
        layers.MultiheadAttention(4),
        torch_layers.SelfAttention(256, 4, batch_first=True),
        width=256,
    ),
    Case("Attention", 4, [HEADS] * 3, layers.Attention(), functional.scaled_dot_product_attention),
    Case(
        "Attention causal",
        4,
        [HEADS] * 3,
        layers.Attention(causal=True),
        partial(functional.scaled_dot_product_attention, is_causal=True),
    ),
    Case(
        "Attention with grouped queries",
        4,
        [HEADS, normal(2, 256, 64), normal(2, 256, 64)],
        layers.Attention(),
        partial(functional.scaled_dot_product_attention, enable_gqa=True),
    ),
    Case("RotaryEmbedding", 4, [HEADS], layers.RotaryEmbedding(), torch_layers.rotary_embedding),
    *(on_tokens(f"Activation {kind}", layers.Activation(kind), theirs) for kind, theirs in ACTIVATIONS.items()),
    on_tokens("Softmax", layers.Softmax(), nn.Softmax(-1)),
    on_tokens("Softmax log_softmax", layers.Softmax(operation="log_softmax"), nn.LogSoftmax(-1)),
    on_images("Softmax over channels", layers.Softmax(axis=1), nn.Softmax(1)),
    Case("Dropout", 16, [TOKENS], layers.Dropout(0.1), nn.Dropout(0.1), random=True),
    on_tokens("Arithmetic multiply", layers.Arithmetic("multiply"), torch.mul, sources=2),
    Case("Arithmetic divide, broadcast", 16, [TOKENS, shares(128, 1)], layers.Arithmetic("divide"), torch.div),
    on_tokens("Arithmetic exp", layers.Arithmetic("exp"), torch.exp),
    Case("Comparison", 16, [normal(128, 512, differentiated=False)] * 2, layers.Comparison("less"), torch.lt),
    *(
        on_tokens(f"Reduction {kind} over axis {axis}", layers.Reduction(kind, axis), partial(theirs, dim=axis))
        for kind, theirs in REDUCTIONS.items()
        for axis in (1, 2)
    ),
    Case("MatMul", 32, [normal(128, 256), normal(256, 128)], layers.MatMul(), torch.matmul),
    on_images("GramMatrix", layers.GramMatrix(), torch_layers.gram_matrix),
    # Alone, a reshape is no work for either side: PyTorch makes a view, and Ferrule changes its neighbour's indices.
    on_tokens(
        "Reshape, then doubled", lambda x: layers.Reshape((-1, 128, 8, 64))(x) * 2, lambda x: x.view(-1, 128, 8, 64) * 2
    ),
    on_tokens("Transpose", layers.Transpose((0, 2, 1)), lambda x: x.mT),
    on_tokens("Slice", layers.Slice((0, 0, 128), (None, None, 384)), lambda x: x[..., 128:384]),
    on_tokens("Split", layers.Split(2, axis=2), lambda x: x.chunk(2, 2)),
    on_tokens("Concatenation", layers.Concatenation(2), lambda *xs: torch.cat(xs, 2), sources=2),
    Case("Gather", 16, [TOKENS, indices(512, 128, 512)], layers.Gather(2), lambda x, at: x.gather(2, at)),
    Case("Scatter", 16, [TOKENS, orders(128, 512), TOKENS], layers.Scatter(2), lambda x, at, y: y.scatter(2, at, x)),
    Case(
        "Scatter sum",
        16,
        [TOKENS, indices(512, 128, 512), TOKENS],
        layers.Scatter(2, "sum"),
        lambda x, at, y: y.scatter_add(2, at, x),
    ),
    Case("Selection", 16, [truths(128, 512), TOKENS, TOKENS], layers.Selection(), torch.where),
    loss("softmax_cross_entropy", functional.cross_entropy, SCORES, indices(1000)),
    loss("categorical_cross_entropy", lambda y, t: functional.nll_loss(y.log(), t), shares(1000), indices(1000)),
    loss("sigmoid_cross_entropy", functional.binary_cross_entropy_with_logits, SCORES, TARGETS),
    loss("log", functional.binary_cross_entropy, shares(1000), TARGETS),
    loss("mean_squared_error", functional.mse_loss, SCORES, TARGETS),
    loss("mean_absolute_error", functional.l1_loss, SCORES, TARGETS),
    loss("huber", functional.huber_loss, SCORES, TARGETS),
    loss("hinge", lambda y, t: (1 - (2 * t - 1) * y).relu().mean(), SCORES, TARGETS),
    loss("cosine_distance", lambda y, t: (1 - (y * t).sum(-1)).mean(), SCORES, TARGETS),
    Case(
        "YOLOLoss",
        32,
        [normal(125, 13, 13), yolo_labels(5, 20, 13)],
        layers.YOLOLoss(ANCHORS),
        partial(torch_layers.yolo_loss, anchors=ANCHORS),
    ),
]
