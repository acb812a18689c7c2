"""The interface of `onnx.backend`, through which ONNX's own tests and tools run a model.

A model is imported when it first runs, for the shapes of its inputs, and again for others. Inputs that turn out to
decide a shape, an axis or a branch are built in as constants.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper
from onnx.backend import base

from ferrule.core.dtypes import HostArray
from ferrule.core.errors import ArgumentError, DataTypeError, DeviceError, FerruleError, UnknownNameError, listing, one
from ferrule.core.recent import remember
from ferrule.graph.graph import Graph
from ferrule.graph.running.inference import InferenceGraph
from ferrule.onnx.element_types import NARROW
from ferrule.onnx.importing import Importer
from ferrule.onnx.loading import build, check_model
from ferrule.onnx.operators.registry import NotKnownError
from ferrule.onnx.support import NEWEST
from ferrule.runtime.device import Device
from ferrule.runtime.feeding import host_array

__all__ = ["prepare", "run_model", "run_node", "supports_device"]

MOST_KEPT = 16  # Imports of one model.


class Prepared(base.BackendRep):
    """A model that is ready to run."""

    def __init__(self, model: ModelProto, device: Device) -> None:
        self._model, self._device = model, device
        self._defaults = {tensor.name for tensor in model.graph.initializer}
        self._names = [value.name for value in model.graph.input if value.name not in self._defaults]
        self._built_in: set[str] = set()
        self._imports: dict[Hashable, InferenceGraph] = {}

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name, for a list of the inputs or a mapping from their names."""
        _check_no_options(kwargs)
        arrays = self._named(inputs)
        executable = self._executable(arrays)
        results = executable.execute({name: arrays[name] for name in executable.graph.inputs})
        outputs = self._model.graph.output
        values = (_as_declared(np.asarray(results[y.name]), y.type.tensor_type.elem_type) for y in outputs)
        return base.namedtupledict("Outputs", [y.name for y in outputs])(*values)

    def _named(self, inputs: Any) -> dict[str, HostArray]:
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) != len(self._names):
                raise ArgumentError(f"the model takes the inputs {listing(self._names)}, but got {len(listed)}.")
            inputs = dict(zip(self._names, listed, strict=True))
        if missing := [name for name in self._names if name not in inputs]:
            raise UnknownNameError(f"input {listing(missing)} is missing. The model takes {listing(self._names)}.")
        return {name: _widened(array) for name, array in inputs.items()}

    def _executable(self, arrays: Mapping[str, HostArray]) -> InferenceGraph:
        while True:
            constants = {name: x for name, x in arrays.items() if name in self._built_in or name in self._defaults}
            shapes = {name: x.shape for name, x in arrays.items() if name not in constants}
            key = (*shapes.items(), *((name, x.shape, x.dtype, x.tobytes()) for name, x in constants.items()))
            if key in self._imports:
                return self._imports[key]
            try:
                graph = build(Importer(self._model, None, Graph(), literal=True), False, shapes, constants)
            except NotKnownError as error:
                if not error.inputs:
                    raise
                self._built_in.update(error.inputs)
                continue
            remember(self._imports, key, InferenceGraph(graph, device=self._device), MOST_KEPT)


def prepare(model: ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
    """`model`, ready to `run` on `"CPU"`, `"CUDA"` or `"CUDA:1"`. What it cannot hold is refused now."""
    _check_no_options(kwargs)
    if not isinstance(model, ModelProto):
        raise DataTypeError(f"expected a ModelProto, but got {one(type(model))}.")
    check_model(model)
    return Prepared(model, _device(device))


def run_model(model: ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    """Prepare `model` and run it once."""
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: NodeProto,
    inputs: Sequence[Any],
    device: str = "CPU",
    outputs_info: object = None,
    opset_version: int = NEWEST,
) -> tuple[Any, ...]:
    """Run one node on its `inputs`. `outputs_info`, a hint of the results' types and shapes, is not needed."""
    names = list(filter(None, node.input))
    if len(names) != len(inputs):
        raise ArgumentError(f"the node takes the inputs {listing(names)}, but got {len(inputs)}.")
    arrays = dict(zip(names, map(np.asarray, inputs), strict=True))
    sources = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in arrays.items()
    ]
    graph = helper.make_graph(
        [node], "node", sources, [helper.make_empty_tensor_value_info(y) for y in node.output if y]
    )
    opsets = [helper.make_opsetid(domain, version) for domain, version in {node.domain: 1, "": opset_version}.items()]
    return run_model(helper.make_model(graph, opset_imports=opsets), arrays, device)


def supports_device(device: str) -> bool:
    """Whether `device`, which is `"CPU"`, `"CUDA"` or `"CUDA:1"`, is there and works."""
    try:
        _device(device)
    except FerruleError:
        return False
    return True


def _device(name: str) -> Device:
    kind, colon, number = str(name).upper().partition(":")
    if kind not in ("CPU", "CUDA"):
        raise DeviceError(f"the device must be 'CPU', 'CUDA' or such as 'CUDA:1', but is {name!r}.")
    return Device("cpu" if kind == "CPU" else f"gpu{colon}{number}")


def _check_no_options(options: Mapping[str, Any]) -> None:
    """ONNX's test runner passes its tolerances on to the back end."""
    if unknown := set(options) - {"rtol", "atol"}:
        raise ArgumentError(f"the back end has no option {listing(sorted(unknown))}.")


def _widened(array: Any) -> HostArray:
    for narrow in NARROW.values():
        if isinstance(array, np.ndarray) and array.dtype == narrow.numpy:
            return array.astype(narrow.carrier.numpy)
    return host_array(array)


def _as_declared(array: HostArray, code: int) -> HostArray:
    return array.astype(NARROW[code].numpy) if code in NARROW else array
