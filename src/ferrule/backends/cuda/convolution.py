"""Convolutions by cuDNN."""

import math
from collections.abc import Sequence
from typing import Any

from ferrule.backends.cuda.cudnn import Argument, Cudnn

ROLES = ("image", "weights", "result")


class CudnnConvolution(Cudnn):
    def define(self, graph: Any, sizes: Sequence[int], settings: dict[str, Any]) -> list[Argument]:
        gives, kernel = settings["gives"], settings["kernel"]
        geometry = {name: settings[name] for name in ("stride", "dilation", "padding")}
        batch, channels, filters, *lengths = sizes
        shapes = {
            "image": [batch, channels, *lengths[: len(kernel)]],
            "weights": [filters, channels // settings["groups"], *kernel],
            "result": [batch, filters, *lengths[len(kernel) :]],
        }
        first, second = (graph.tensor(dim=shapes[x], stride=_channels_last(shapes[x])) for x in ROLES if x != gives)
        if gives == "result":
            y = graph.conv_fprop(image=first, weight=second, **geometry)
        elif gives == "weights":
            y = graph.conv_wgrad(image=first, loss=second, **geometry)
        else:
            y = graph.conv_dgrad(loss=second, filter=first, **geometry)
        y.set_output(True).set_dim(shapes[gives]).set_stride(_channels_last(shapes[gives]))
        y.set_data_type(self.data_type(settings["result"]))
        return [(tensor, number, 0) for number, tensor in enumerate((first, second, y))]

    def refused(self, settings: dict[str, Any]) -> list[str]:
        notes = ["REDUCED_PRECISION_REDUCTION", *([] if settings["races"] else ["NONDETERMINISTIC"])]
        exact = settings["operands"] == "float32" and not settings["tf32"]
        return [*notes, "TENSOR_CORE", "DOWN_CONVERT_INPUTS"] if exact else notes


def _channels_last(shape: Sequence[int]) -> list[int]:
    """The strides of a tensor whose channels are second in `shape` and last in memory."""
    return [math.prod(shape[1:]), 1, *(shape[1] * math.prod(shape[axis + 1 :]) for axis in range(2, len(shape)))]
