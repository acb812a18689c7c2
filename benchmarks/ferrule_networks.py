"""The workloads' networks in Ferrule. Their parameters have the same names as in torch_networks.py."""

import numpy as np

import ferrule as fr
from ferrule import layers
from ferrule.layers import Activation, BatchNormalization, Convolution, FullyConnected, Pooling, Sequential

Shape = tuple[int, ...]


def mlp(shape: Shape, classes: int, widths: Shape) -> fr.Layer:
    hidden = [Sequential(FullyConnected(width), Activation("relu")) for width in widths]
    return Sequential(*hidden, FullyConnected(classes))


def cnn(shape: Shape, classes: int, widths: Shape, hidden: int) -> fr.Layer:
    stages = [
        Sequential(Convolution(width, 3, padding=1), BatchNormalization(), Activation("relu"), Pooling("max", 2))
        for width in widths
    ]
    head = FullyConnected(hidden), Activation("relu"), FullyConnected(classes)
    return Sequential(*stages, lambda x: x.reshape(x.shape[0], -1), *head)


def normalized_convolution(width: int, size: int, stride: int) -> fr.Layer:
    return Sequential(Convolution(width, size, stride=stride, padding=size // 2, bias=False), BatchNormalization())


class ResidualBlock(fr.Layer):
    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.body = Sequential(
            normalized_convolution(width, 3, stride), Activation("relu"), normalized_convolution(width, 3, 1)
        )
        self.shortcut = normalized_convolution(width, 1, stride) if stride > 1 else lambda x: x

    def forward(self, x: fr.Tensor) -> fr.Tensor:
        return Activation("relu")(self.body(x) + self.shortcut(x))


def resnet(shape: Shape, classes: int, widths: Shape) -> fr.Layer:
    stem = normalized_convolution(widths[0], 7, 2), Activation("relu"), Pooling("max", 3, stride=2, padding=1)
    stages = [
        Sequential(ResidualBlock(width, 2 if number else 1), ResidualBlock(width, 1))
        for number, width in enumerate(widths)
    ]
    return Sequential(*stem, *stages, lambda x: x.mean((2, 3)), FullyConnected(classes))


class TransformerBlock(fr.Layer):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.norm = layers.LayerNormalization()
        self.attention = layers.MultiheadAttention(heads)
        self.feed_forward = Sequential(
            layers.LayerNormalization(), FullyConnected(hidden), Activation("gelu"), FullyConnected(width)
        )

    def forward(self, x: fr.Tensor) -> fr.Tensor:
        x = x + self.attention(self.norm(x))
        return x + self.feed_forward(x)


def transformer(shape: Shape, classes: int, depth: int, heads: int, hidden: int) -> fr.Layer:
    blocks = [TransformerBlock(shape[-1], heads, hidden) for _ in range(depth)]
    return Sequential(*blocks, lambda x: x.mean(1), FullyConnected(classes))


def lstm(shape: Shape, classes: int, depth: int, hidden: int) -> fr.Layer:
    return Sequential(layers.LSTM(hidden, layer_count=depth), lambda x: x[:, -1], FullyConnected(classes))


class Bottleneck(fr.Layer):
    def __init__(self, width: int, stride: int, first: bool) -> None:
        super().__init__()
        self.body = Sequential(
            normalized_convolution(width, 1, 1),
            Activation("relu"),
            normalized_convolution(width, 3, stride),
            Activation("relu"),
            normalized_convolution(4 * width, 1, 1),
        )
        self.shortcut = normalized_convolution(4 * width, 1, stride) if first else lambda x: x

    def forward(self, x: fr.Tensor) -> fr.Tensor:
        return Activation("relu")(self.body(x) + self.shortcut(x))


def bottleneck_resnet(shape: Shape, classes: int, widths: Shape, depths: Shape) -> fr.Layer:
    stem = normalized_convolution(widths[0], 7, 2), Activation("relu"), Pooling("max", 3, stride=2, padding=1)
    blocks = [
        Bottleneck(width, 2 if stage and not number else 1, not number)
        for stage, (width, depth) in enumerate(zip(widths, depths, strict=True))
        for number in range(depth)
    ]
    return Sequential(*stem, *blocks, lambda x: x.mean((2, 3)), FullyConnected(classes))


def small_normal(generator: np.random.Generator, shape: Shape) -> np.ndarray:
    return 0.02 * generator.standard_normal(shape, np.float32)


class GptBlock(fr.Layer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, layers.LayerNormalization()
        self.project, self.join = FullyConnected(3 * width), FullyConnected(width)
        self.feed_forward = Sequential(
            layers.LayerNormalization(), FullyConnected(4 * width), Activation("gelu_tanh"), FullyConnected(width)
        )

    def forward(self, x: fr.Tensor) -> fr.Tensor:
        q, k, v = self.project(self.norm(x)).reshape(*x.shape[:2], 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        x = x + self.join(layers.Attention(causal=True)(q, k, v).transpose(0, 2, 1, 3).reshape(x.shape))
        return x + self.feed_forward(x)


class Gpt(fr.Layer):
    def __init__(self, shape: Shape, classes: int, depth: int, width: int, heads: int) -> None:
        super().__init__()
        self.words = layers.Embedding(classes, width, init=small_normal)
        self.blocks = Sequential(*(GptBlock(width, heads) for _ in range(depth)), layers.LayerNormalization())

    def forward(self, tokens: fr.Tensor) -> fr.Tensor:
        x = self.words(tokens)
        return self.blocks(x + self.parameter("positions", x.shape[1:], small_normal)) @ self.words.weight.T
