"""The workloads' networks in PyTorch."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn

Shape = tuple[int, ...]


class Apply(nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *sources: torch.Tensor) -> torch.Tensor:
        return self.function(*sources)


def mlp(shape: Shape, classes: int, widths: Shape) -> nn.Module:
    hidden = [nn.Sequential(nn.Linear(*pair), nn.ReLU(inplace=True)) for pair in pairwise((*shape, *widths))]
    return nn.Sequential(*hidden, nn.Linear(widths[-1], classes))


def cnn(shape: Shape, classes: int, widths: Shape, hidden: int) -> nn.Module:
    channels, rows, columns = shape
    stages = [
        nn.Sequential(
            nn.Conv2d(before, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(inplace=True), nn.MaxPool2d(2)
        )
        for before, width in pairwise((channels, *widths))
    ]
    features = widths[-1] * (rows >> len(widths)) * (columns >> len(widths))
    head = nn.Linear(features, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, classes)
    return nn.Sequential(*stages, nn.Flatten(), *head)


def normalized_convolution(before: int, width: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, width, size, stride, size // 2, bias=False), nn.BatchNorm2d(width))


class ResidualBlock(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            normalized_convolution(before, width, 3, stride),
            nn.ReLU(inplace=True),
            normalized_convolution(width, width, 3, 1),
        )
        self.shortcut = normalized_convolution(before, width, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def resnet(shape: Shape, classes: int, widths: Shape) -> nn.Module:
    stem = normalized_convolution(shape[0], widths[0], 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    stages = [
        nn.Sequential(ResidualBlock(before, width, 2 if number else 1), ResidualBlock(width, width, 1))
        for number, (before, width) in enumerate(pairwise((widths[0], *widths)))
    ]
    return nn.Sequential(*stem, *stages, Apply(lambda x: x.mean((2, 3))), nn.Linear(widths[-1], classes))


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normal = self.norm(x)
        x = x + self.attention(normal, normal, normal, need_weights=False)[0]  # This takes the fused kernel.
        return x + self.feed_forward(x)


def transformer(shape: Shape, classes: int, depth: int, heads: int, hidden: int) -> nn.Module:
    blocks = [TransformerBlock(shape[-1], heads, hidden) for _ in range(depth)]
    return nn.Sequential(*blocks, Apply(lambda x: x.mean(1)), nn.Linear(shape[-1], classes))


def lstm(shape: Shape, classes: int, depth: int, hidden: int) -> nn.Module:
    recurrent = nn.LSTM(shape[-1], hidden, depth, batch_first=True)
    return nn.Sequential(recurrent, Apply(lambda results: results[0][:, -1]), nn.Linear(hidden, classes))


class Bottleneck(nn.Module):
    def __init__(self, before: int, width: int, stride: int, first: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(
            normalized_convolution(before, width, 1, 1),
            nn.ReLU(inplace=True),
            normalized_convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            normalized_convolution(width, 4 * width, 1, 1),
        )
        self.shortcut = normalized_convolution(before, 4 * width, 1, stride) if first else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def bottleneck_resnet(shape: Shape, classes: int, widths: Shape, depths: Shape) -> nn.Module:
    stem = normalized_convolution(shape[0], widths[0], 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    blocks, before = [], widths[0]
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        for number in range(depth):
            blocks.append(Bottleneck(before, width, 2 if stage and not number else 1, not number))
            before = 4 * width
    return nn.Sequential(*stem, *blocks, Apply(lambda x: x.mean((2, 3))), nn.Linear(before, classes))


class GptBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.project, self.join = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (y.unflatten(2, (self.heads, -1)).transpose(1, 2) for y in self.project(self.norm(x)).chunk(3, 2))
        heads = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.join(heads.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Gpt(nn.Module):
    def __init__(self, shape: Shape, classes: int, depth: int, width: int, heads: int) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(classes, width), nn.Parameter(torch.zeros(*shape, width))
        self.blocks = nn.Sequential(*(GptBlock(width, heads) for _ in range(depth)), nn.LayerNorm(width))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.blocks(self.words(tokens) + self.positions) @ self.words.weight.T
