"""Convolutions by cuDNN. It sums in float32, and never rounds float32 to TF32 unless it is told to."""

import json
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from ferrule.backends.cuda.context import Context, load_library
from ferrule.backends.cuda.install import PACKAGES
from ferrule.core.errors import DeviceError

MOST_PLANS = 512
ROLES = ("image", "weights", "result")
TYPES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BFLOAT16"}


class Cudnn:
    def __init__(self, context: Context) -> None:
        for name in ("cudart", "nvrtc", "cublasLt", "cudnn"):  # Else it might take the system's own versions.
            load_library(name)
        try:
            import cudnn
        except ImportError as error:
            raise DeviceError(f"cuDNN's Python package is missing. {PACKAGES}") from error
        self._cudnn, self._handle = cudnn, cudnn.create_handle()
        cudnn.set_stream(self._handle, int(context.capture_stream))
        self._graph = lru_cache(MOST_PLANS)(self._build)

    def plan(
        self, addresses: Sequence[int], workspace_bytes: int, sizes: Sequence[int], **settings: Any
    ) -> Callable[[], None]:
        """What queues the convolution of a launch on the stream."""
        graph, tensors = self._graph(tuple(sizes), workspace_bytes, json.dumps(settings))
        *pointers, workspace = addresses
        return lambda: graph.execute(dict(zip(tensors, pointers, strict=True)), workspace, handle=self._handle)

    def _build(self, sizes: tuple[int, ...], workspace_bytes: int, settings: str) -> tuple[Any, list[Any]]:
        cudnn, geometry = self._cudnn, json.loads(settings)
        gives, groups, kernel = (geometry.pop(name) for name in ("gives", "groups", "kernel"))
        operands, result, tf32, races = (geometry.pop(name) for name in ("operands", "result", "tf32", "races"))
        batch, channels, filters, *lengths = sizes
        shapes = {
            "image": [batch, channels, *lengths[: len(kernel)]],
            "weights": [filters, channels // groups, *kernel],
            "result": [batch, filters, *lengths[len(kernel) :]],
        }
        given, single, wanted = (getattr(cudnn.data_type, TYPES[name]) for name in (operands, "float32", result))
        graph = cudnn.pygraph(
            io_data_type=given, intermediate_data_type=single, compute_data_type=single, handle=self._handle
        )
        first, second = (graph.tensor(dim=shapes[x], stride=_channels_last(shapes[x])) for x in ROLES if x != gives)
        if gives == "result":
            y = graph.conv_fprop(image=first, weight=second, **geometry)
        elif gives == "weights":
            y = graph.conv_wgrad(image=first, loss=second, **geometry)
        else:
            y = graph.conv_dgrad(loss=second, filter=first, **geometry)
        y.set_output(True).set_dim(shapes[gives]).set_stride(_channels_last(shapes[gives])).set_data_type(wanted)
        notes = cudnn.numerical_note
        refused = [notes.REDUCED_PRECISION_REDUCTION, *([] if races else [notes.NONDETERMINISTIC])]
        if operands == "float32" and not tf32:
            refused += [notes.TENSOR_CORE, notes.DOWN_CONVERT_INPUTS]
        try:
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.deselect_numeric_notes(refused)
            graph.deselect_workspace_greater_than(workspace_bytes)
            graph.check_support()
            graph.build_plans()
        except cudnn.cudnnGraphNotSupportedError as error:
            raise DeviceError(f"cuDNN has no {operands} convolution for the shapes {shapes}: {error}") from error
        return graph, [first, second, y]


def _channels_last(shape: Sequence[int]) -> list[int]:
    """The strides of a tensor whose channels are second in `shape` and last in memory."""
    return [math.prod(shape[1:]), 1, *(shape[1] * math.prod(shape[axis + 1 :]) for axis in range(2, len(shape)))]
