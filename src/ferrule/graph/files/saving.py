"""A graph as JSON and arrays, and back. docs/files.md describes the format."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ferrule.core import dims
from ferrule.core.arguments import flag, integer, text
from ferrule.core.dims import Symbolic
from ferrule.core.errors import ArgumentError, DataTypeError, FileFormatError
from ferrule.core.limits import check_node_count
from ferrule.graph.descriptors import TensorDescriptor
from ferrule.graph.files.container import PRIVATE, Arrays
from ferrule.graph.graph import Graph
from ferrule.graph.node import Call, Node
from ferrule.graph.operations import REVIVERS, is_operation
from ferrule.graph.recorded import RecordedLayer, kind_of, label_of
from ferrule.graph.setting_types import check_settings
from ferrule.graph.tensor import Tensor
from ferrule.graph.weight import Weight

IMPORTED = ("aliases", "literal", "fixed")
"""What only the weights of an imported graph have."""


def encode(setting: Any) -> Any:
    """A setting as JSON, which has no symbolic sizes, infinities or NaN of its own."""
    if isinstance(setting, Symbolic):
        return dims.to_json(setting)
    if isinstance(setting, float) and not math.isfinite(setting):
        return {"float": repr(setting)}
    return [encode(item) for item in setting] if isinstance(setting, tuple | list) else setting


def decode(data: Any) -> Any:
    if isinstance(data, dict):
        return float(data["float"]) if "float" in data else dims.from_json(data)
    return tuple(map(decode, data)) if isinstance(data, list) else data


def reference(tensor: Tensor) -> list[int]:
    """Which result of which node `tensor` is."""
    node = tensor.graph._member(tensor)._node
    return [node.number, next(number for number, result in enumerate(node.results) if result is tensor)]


def referent(graph: Graph, place: list[int]) -> Tensor:
    node, result = (integer("a reference", number, least=0) for number in place)
    return graph._nodes[node].results[result]


def describe_graph(graph: Graph) -> tuple[dict[str, Any], Arrays]:
    check_node_count(len(graph._nodes))
    arrays: Arrays = {}
    layers = {id(layer): number for number, layer in enumerate(graph.layers)}
    calls = {None: None} | {call: number for number, call in enumerate(graph._calls)}
    description = {
        "seed": graph.seed,
        "dtype": graph._dtype,
        "nodes": [_describe_node(node, arrays) | _describe_place(node, calls) for node in graph._nodes],
        "outputs": {name: reference(tensor) for name, tensor in graph.outputs.items()},
        "assignments": [[reference(state), reference(value)] for state, value in graph._assignments.items()],
        "labels": {name: reference(tensor) for name, tensor in graph._labels.items()},
        "layers": [
            {"kind": kind_of(layer), "label": label_of(layer), "debugged": layer.is_debugging_enabled}
            for layer in graph.layers
        ],
        "calls": [_describe_call(call, layers[id(call.layer)], calls[call.parent]) for call in graph._calls],
    }
    return {"graph": description}, arrays


def _describe_call(call: Call, layer: int, parent: int | None) -> dict[str, Any]:
    sources, results = (list(map(reference, tensors)) for tensors in (call.sources, call.results))
    return {"layer": layer, "name": call.name, "parent": parent, "sources": sources, "results": results}


def _describe_place(node: Node, calls: Mapping[Call | None, int | None]) -> dict[str, Any]:
    return ({"call": calls[node.call]} if node.call else {}) | (
        {"stream": node.stream} if node.stream != node.number else {}
    )


def _describe_node(node: Node, arrays: Arrays) -> dict[str, Any]:
    record: dict[str, Any] = {"operation": node.operation, "name": node.name}
    match node.operation:
        case "input":
            return record | {"shape": encode(node.results[0].shape), "dtype": node.results[0].dtype, **node.settings}
        case "parameter":
            if node.name.startswith(PRIVATE) or node.name == "__metadata__":
                raise ArgumentError(f"a parameter called {node.name!r} cannot be saved: files reserve that name.")
            arrays[node.name] = node.payload.read()
            record |= {"dtype": node.results[0].dtype} if node.payload.quantized else {}
            imported = {key: value for key in IMPORTED if (value := getattr(node.payload, key))}
            return record | {"statistic": node.payload.statistic, "frozen": node.payload.frozen, **imported}
        case "state":
            arrays[f"{PRIVATE}node/{node.number}"] = np.array(node.payload.initial(), node.payload.dtype.numpy)
            return record | {"shape": node.payload.shape}
        case "constant":
            arrays[f"{PRIVATE}node/{node.number}"] = node.payload
            return record
    settings = {name: encode(setting) for name, setting in node.settings.items()}
    return record | {"sources": list(map(reference, node.sources)), "settings": settings, "training": node.training}


def kernel_classes(kernels: Any) -> dict[str, type]:
    """The classes of the user's `kernels`, which may be classes already, by the names that files know them by."""
    if not isinstance(kernels, list | tuple) or not all(hasattr(kernel, "_saved_as") for kernel in kernels):
        raise DataTypeError(f"kernels must be a list of kernels or of their classes, but is {kernels!r}.")
    return {kernel._saved_as: kernel if isinstance(kernel, type) else type(kernel) for kernel in kernels}


def rebuild_graph(description: Mapping[str, Any], arrays: Arrays, classes: Mapping[str, type]) -> Graph:
    saved = description["graph"]
    check_node_count(len(saved["nodes"]))
    graph = Graph(seed=integer("seed", saved["seed"]), dtype=saved["dtype"])
    for number, record in enumerate(saved["nodes"]):
        with graph._within(_name(record), flag("training", record.get("training", True))):
            _rebuild_node(graph, record, arrays, f"{PRIVATE}node/{number}", classes)
        if len(graph._nodes) != number + 1:
            raise FileFormatError(f"node {number} of the file's description is not valid.")
    for name, place in saved["outputs"].items():
        graph.output(name, referent(graph, place))
    for state, value in saved["assignments"]:
        graph.assign(referent(graph, state), referent(graph, value))
    for name, place in saved.get("labels", {}).items():
        graph._label(name, referent(graph, place))
    _rebuild_calls(graph, saved.get("calls", ()), saved.get("layers", ()))
    for node, record in zip(graph._nodes, saved["nodes"], strict=True):
        node.stream = integer("stream", record.get("stream", node.number), least=0) % 2**64
        node.call = graph._calls[record["call"]] if "call" in record else None
    graph._settle_streams()
    graph._reserve_names(node.name for node in graph._nodes)
    return graph


def _name(record: Mapping[str, Any]) -> str:
    """That of a node or a call, which may be empty."""
    return "" if record["name"] == "" else text("name", record["name"])


def _rebuild_calls(graph: Graph, calls: Sequence[Mapping[str, Any]], layers: Sequence[Mapping[str, Any]]) -> None:
    made: dict[int, RecordedLayer] = {}
    for record in calls:
        saved, name = layers[record["layer"]], _name(record)
        kind, debugged = text("kind", saved["kind"]), flag("debugged", saved["debugged"])
        label = saved["label"] if saved["label"] in (None, "") else text("label", saved["label"])
        layer = made.setdefault(record["layer"], RecordedLayer(kind, name, label, debugged))
        sources, results = (tuple(referent(graph, place) for place in record[key]) for key in ("sources", "results"))
        parent = None if record["parent"] is None else graph._calls[record["parent"]]
        graph._calls.append(Call(layer, name, parent, sources))
        graph._end_call(graph._calls[-1], results)


def _rebuild_weight(graph: Graph, record: Mapping[str, Any], array: Any) -> Weight:
    dtype = record.get("dtype") or array.dtype.name
    weight = graph._new_weight(record["name"], array.shape, 0, dtype, flag("statistic", record["statistic"]))
    weight.write(weight.checked(array) if "dtype" in record else array)
    weight.frozen = flag("frozen", record["frozen"])
    weight.literal, weight.fixed = (flag(key, record.get(key, False)) for key in ("literal", "fixed"))
    weight.aliases = tuple(text("an alias", alias) for alias in record.get("aliases", ()))
    if weight.literal and math.prod(array.shape) != 1:
        raise FileFormatError(f"the parameter {weight.name!r} is said to be one number, but has shape {array.shape}.")
    return weight


def _rebuild_node(
    graph: Graph, record: Mapping[str, Any], arrays: Arrays, key: str, classes: Mapping[str, type]
) -> None:
    name = record["name"]
    match record["operation"]:
        case "input":
            steps = record.get("sequence_lengths")
            graph.input(name, TensorDescriptor(decode(record["shape"]), record["dtype"], sequence_lengths=steps))
        case "parameter":
            graph._adopt_weight(_rebuild_weight(graph, record, arrays[name]))
        case "state":
            array = arrays[key]
            graph.state(name, record["shape"], array.dtype.name, array if array.ndim else array.item())
        case "constant":
            graph.constant(arrays[key], arrays[key].dtype.name)
        case operation if is_operation(operation):
            settings = {name: decode(setting) for name, setting in record["settings"].items()}
            revived = REVIVERS[operation](settings, classes) if operation in REVIVERS else settings
            sources = [referent(graph, place) for place in record["sources"]]
            check_settings(operation, revived, sources[0].ndim if sources else 0)
            graph._apply(operation, sources, revived)
        case operation:
            raise FileFormatError(
                f"the file uses the operation {operation!r}, which this release lacks. Upgrade Ferrule."
            )
