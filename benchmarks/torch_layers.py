"""PyTorch's twins of the layers that it lacks, or calls in another way."""

import torch
from torch import nn
from torch.nn import functional


class LSTM(nn.LSTM):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x)[0]


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x, x, x, need_weights=False)[0]


def rotary_embedding(x: torch.Tensor) -> torch.Tensor:
    length, size = x.shape[-2:]
    frequencies = 10000 ** (torch.arange(0, size, 2, device=x.device) / -size)
    angles = torch.outer(torch.arange(length, device=x.device), frequencies)
    cos, sin, (a, b) = angles.cos(), angles.sin(), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def gram_matrix(x: torch.Tensor) -> torch.Tensor:
    rows = x.flatten(2)
    return rows @ rows.mT


def _overlap(distance: torch.Tensor | float, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Intersection over union of boxes with sizes `a` and `b`, whose centres are `distance` apart."""
    shared = torch.minimum((a + b) / 2 - distance, torch.minimum(a, b)).relu().prod(2)
    return shared / (a.prod(2) + b.prod(2) - shared)


def yolo_loss(prediction: torch.Tensor, labels: torch.Tensor, anchors: list[tuple[float, float]]) -> torch.Tensor:
    """With the default settings of Ferrule's. Axis 1 becomes the anchors, and axis 2 the fields of each."""
    (xy, wh, confidence, classes), (true_xy, true_wh, present, true_classes) = (
        x.unflatten(1, (len(anchors), -1)).tensor_split([2, 4, 5], 2) for x in (prediction, labels)
    )
    sizes, xy, present = prediction.new_tensor(anchors)[None, :, :, None, None], xy.sigmoid(), present[:, :, 0] > 0
    with torch.no_grad():
        overlap = _overlap((xy - true_xy).abs(), sizes * wh.exp(), true_wh) * present
        fit = _overlap(0, sizes, true_wh) * present
        found = present & ((overlap > 0.7) | (fit == fit.amax(1, keepdim=True)))
        absent = ~found & (overlap < 0.3)
    box = (xy - true_xy) ** 2 + functional.huber_loss(wh, (true_wh / sizes).log(), reduction="none")
    doubt = functional.binary_cross_entropy_with_logits(confidence[:, :, 0], overlap * found, reduction="none")
    kind = -(classes.log_softmax(2) * true_classes).sum(2)
    return (found * (10 * box.sum(2) + 100 * doubt + 2 * kind) + absent * 5 * doubt).sum()
