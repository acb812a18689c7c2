"""What calls of cuDNN have in common: a graph for each set of sizes, and the plan that runs it."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from ferrule.backends.cuda.context import Context, exhausted, load_library
from ferrule.backends.cuda.install import PACKAGES
from ferrule.core.errors import DeviceError, FerruleError

MOST_PLANS = 512
TYPES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BFLOAT16", "int32": "INT32"}

Argument = tuple[Any, int, int]
"""A tensor of a graph, the number of the launch's buffer that holds it, and how many bytes into that it starts."""


@contextmanager
def _reporting() -> Iterator[None]:
    """cuDNN's Python package raises a plain `RuntimeError` for whatever fails."""
    try:
        yield
    except FerruleError:
        raise
    except RuntimeError as error:
        raise exhausted("cuDNN") if "ALLOC" in str(error) else DeviceError(f"cuDNN failed: {error}") from error


class Cudnn:
    """It sums in float32, and never rounds float32 to TF32 unless it is told to."""

    @_reporting()
    def __init__(self, context: Context) -> None:
        for name in ("cudart", "nvrtc", "cublasLt", "cudnn"):  # Else it might take the system's own versions.
            load_library(name)
        try:
            import cudnn
        except ImportError as error:
            raise DeviceError(f"cuDNN's Python package is missing. {PACKAGES}") from error
        self._cudnn, self._context, self._handle = cudnn, context, cudnn.create_handle()
        cudnn.set_stream(self._handle, int(context.capture_stream))
        self._graph = lru_cache(MOST_PLANS)(self._build)

    def define(self, graph: Any, sizes: Sequence[int], settings: dict[str, Any]) -> list[Argument]:
        """Add the operation of a launch to `graph`."""
        raise NotImplementedError

    def data_type(self, name: str) -> Any:
        return getattr(self._cudnn.data_type, TYPES[name])

    def plan(
        self, addresses: Sequence[int], workspace_bytes: int, sizes: Sequence[int], **settings: Any
    ) -> Callable[[], None]:
        """What queues the work of a launch on the stream."""
        graph, arguments = self._graph(tuple(sizes), workspace_bytes, json.dumps(settings))
        pointers = {tensor: addresses[number] + start for tensor, number, start in arguments}
        return _reporting()(lambda: graph.execute(pointers, addresses[-1], handle=self._handle))

    @_reporting()
    def _build(self, sizes: tuple[int, ...], workspace_bytes: int, text: str) -> tuple[Any, list[Argument]]:
        cudnn, settings, single = self._cudnn, json.loads(text), self.data_type("float32")
        graph = cudnn.pygraph(
            io_data_type=self.data_type(settings["operands"]),
            intermediate_data_type=single,
            compute_data_type=single,
            handle=self._handle,
        )
        arguments = self.define(graph, sizes, settings)
        try:
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.deselect_numeric_notes([getattr(cudnn.numerical_note, name) for name in self.refused(settings)])
            graph.deselect_workspace_greater_than(workspace_bytes)
            graph.check_support()
            graph.build_plans()
        except cudnn.cudnnGraphNotSupportedError as error:
            raise DeviceError(f"cuDNN has no kernel for the sizes {sizes} with {text}: {error}") from error
        if (needed := graph.get_workspace_size()) > workspace_bytes:
            raise DeviceError(
                f"cuDNN needs {needed:,} bytes, not {workspace_bytes:,}, for the sizes {sizes} with {text}."
            )
        return graph, arguments

    def refused(self, settings: dict[str, Any]) -> list[str]:
        """The numerical notes of the engines that must not be used."""
        return []
