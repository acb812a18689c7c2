"""Convolutions by cuDNN."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver as cu

from ferrule.backends.cuda.context import checked
from ferrule.backends.cuda.libraries.cudnn import Argument, Cudnn
from ferrule.backends.cuda.memory import Allocation
from ferrule.core.dtypes import DataType

ROLES = ("image", "weights", "result")
RESULT = 2  # The number of its buffer in a launch.
TENSOR_ALIGNMENT = 16  # What cuDNN takes for granted. Its Python package has no way to say otherwise.


class CudnnConvolution(Cudnn):
    def plan(
        self, addresses: Sequence[int], workspace_bytes: int, sizes: Sequence[int], **settings: Any
    ) -> Callable[[], None]:
        """In a loop, a tensor is one step of a sequence and may start anywhere. Such a one goes by way of a copy."""
        *tensors, workspace = addresses
        if not any(address % TENSOR_ALIGNMENT for address in tensors):
            return super().plan(addresses, workspace_bytes, sizes, **settings)
        shapes, gives, stream = _shapes(sizes, settings), settings["gives"], self._context.capture_stream
        nbytes = [math.prod(shapes[x]) * DataType(settings["operands"]).itemsize for x in ROLES if x != gives]
        nbytes.append(math.prod(shapes[gives]) * DataType(settings["result"]).itemsize)
        copies = {n: Allocation(self._context, nbytes[n]) for n, at in enumerate(tensors) if at % TENSOR_ALIGNMENT}
        aligned = [copies[number].address if number in copies else at for number, at in enumerate(tensors)]
        convolve = super().plan([*aligned, workspace], workspace_bytes, sizes, **settings)

        def queue() -> None:
            for number in copies.keys() - {RESULT}:
                checked(cu.cuMemcpyDtoDAsync(aligned[number], tensors[number], nbytes[number], stream))
            convolve()
            if RESULT in copies:
                checked(cu.cuMemcpyDtoDAsync(tensors[RESULT], aligned[RESULT], nbytes[RESULT], stream))

        return queue

    def define(self, graph: Any, sizes: Sequence[int], settings: dict[str, Any]) -> list[Argument]:
        gives, shapes = settings["gives"], _shapes(sizes, settings)
        geometry = {name: settings[name] for name in ("stride", "dilation", "padding")}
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


def _shapes(sizes: Sequence[int], settings: dict[str, Any]) -> dict[str, list[int]]:
    (batch, channels, filters, *lengths), kernel = sizes, settings["kernel"]
    return {
        "image": [batch, channels, *lengths[: len(kernel)]],
        "weights": [filters, channels // settings["groups"], *kernel],
        "result": [batch, filters, *lengths[len(kernel) :]],
    }


def _channels_last(shape: Sequence[int]) -> list[int]:
    """The strides of a tensor whose channels are second in `shape` and last in memory."""
    return [math.prod(shape[1:]), 1, *(shape[1] * math.prod(shape[axis + 1 :]) for axis in range(2, len(shape)))]
