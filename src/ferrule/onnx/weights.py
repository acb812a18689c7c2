"""Which of a file's initializers are weights, and by what other names users know them."""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from ferrule.core.dtypes import HostArray
from ferrule.onnx.structure import as_text, nested

TRAINABLE = "ferrule.trainable"
"""In an initializer's metadata, "true" or "false" under this key decides whether it starts trainable."""
KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
SCOPES = "pkg.torch.onnx.name_scopes"

LOOKED_THROUGH = ("Transpose", "Cast", "CastLike", "Identity")
NORMALIZATIONS = tuple(f"{kind}Normalization" for kind in ("Batch", "Instance", "Group", "Layer", "RMS"))
SLOTS: Mapping[str, Mapping[int, str]] = {
    **{name: {1: "weight", 2: "bias"} for name in ("Conv", "ConvTranspose", *NORMALIZATIONS)},
    **{name: {1: "weight_ih", 2: "weight_hh", 3: "bias", 7: "weight_peephole"} for name in ("RNN", "GRU", "LSTM")},
    "PRelu": {1: "weight"},
    "Gemm": {0: "weight", 1: "weight", 2: "bias"},
    "MatMul": {0: "weight", 1: "weight"},
    "Gather": {0: "weight"},
}
"""For each operator, the positions of the inputs that it learns, and PyTorch's word for each."""
GROUP_NORM = ("InstanceNormalization", "Reshape", "Mul")  # As PyTorch exports it.
CHAINS: Mapping[tuple[str, ...], str] = {("MatMul", "Add"): "bias", GROUP_NORM: "weight", (*GROUP_NORM, "Add"): "bias"}
"""Runs of operators whose last learns its other input."""


class Weights:
    """The float initializers of a model that look like weights, by how its `nodes` use them."""

    def __init__(self, model: ModelProto, nodes: Collection[NodeProto]) -> None:
        graph = model.graph
        self._kinds = {
            value.name: entry.value
            for value in (*graph.input, *graph.value_info)
            for entry in value.metadata_props
            if entry.key == KIND
        }
        self._functions = {(function.domain, function.name): function for function in model.functions}
        self._readers: dict[str | None, dict[str, list[tuple[NodeProto, int]]]] = {}
        self._makers: dict[str | None, dict[str, NodeProto]] = {}
        self._index(None, nodes)

    def starts_trainable(self, name: str, tensor: TensorProto, values: HostArray) -> bool:
        """Whether `tensor`, which has `values`, is a weight under this one of its names."""
        for entry in tensor.metadata_props:
            if entry.key == TRAINABLE:
                return bool(entry.value == "true")
        if name in self._kinds:
            return self._kinds[name] == "PARAMETER"
        ending = as_text(name).rpartition(".")[2]
        if ending in ("weight", "bias"):
            return ending == "weight" or not _is_causal_mask(values)  # GPT-2 calls its mask "attn.bias".
        return values.size > 1 and any(not self._is_filler(values, node) for node, _ in self._slots(name))

    def aliases(self, name: str) -> tuple[str, ...]:
        """The names of the nodes that have the initializer `name` as a weight, and what PyTorch would call it."""
        found = [alias for node, role in self._slots(name) for alias in (as_text(node.name), _in_module(node, role))]
        return tuple(alias for alias in dict.fromkeys(found) if alias and alias != name)

    def _is_filler(self, values: HostArray, node: NodeProto) -> bool:
        """Whether an exporter that marks parameters made up `values`, for a normalization without gain or bias."""
        marks = "PARAMETER" in self._kinds.values()
        return marks and node.op_type in NORMALIZATIONS and bool((values == 1).all() or not values.any())

    def _index(self, body: str | None, nodes: Collection[NodeProto]) -> None:
        readers = self._readers[body] = defaultdict(list)
        makers = self._makers[body] = {}
        for node in nested(nodes):
            for position, name in enumerate(node.input):
                readers[name].append((node, position))
            makers.update(dict.fromkeys(node.output, node))

    def _follows(self, body: str | None, node: NodeProto, chain: Sequence[str]) -> bool:
        """Whether `node` reads the result of the operators in `chain`, each of which reads the one before."""
        makers = self._makers[body]
        return not chain or any(
            makers[name].op_type == chain[-1] and self._follows(body, makers[name], chain[:-1])
            for name in node.input
            if name in makers
        )

    def _slots(self, name: str) -> Iterator[tuple[NodeProto, str]]:
        """Each node that learns `name`, also within the model's functions, and the role that it has there."""
        pending: list[tuple[str | None, str]] = [(None, name)]
        seen = set(pending)
        for body, value in pending:
            for node, position in self._readers[body].get(value, ()):
                further: list[tuple[str | None, str]] = []
                if function := self._functions.get((node.domain, node.op_type)):
                    key = f"{node.domain}.{node.op_type}"
                    if key not in self._readers:
                        self._index(key, function.node)
                    further = [(key, formal) for formal in function.input[position : position + 1]]
                elif node.op_type in LOOKED_THROUGH and position == 0:
                    further = [(body, output) for output in node.output]
                elif position in SLOTS.get(node.op_type, ()):
                    yield node, SLOTS[node.op_type][position]
                else:
                    chains = (chain for chain in CHAINS if chain[-1] == node.op_type)
                    yield from ((node, CHAINS[chain]) for chain in chains if self._follows(body, node, chain[:-1]))
                pending += [place for place in further if place not in seen]
                seen.update(further)


def _is_causal_mask(values: HostArray) -> bool:
    return values.ndim >= 2 and 1 not in values.shape[-2:] and bool((values == np.tri(*values.shape[-2:])).all())


def _in_module(node: NodeProto, role: str) -> str:
    """The weight's name in the `torch.nn.Module` that `node` was exported from, where the exporter tells it."""
    for entry in node.metadata_props:
        if entry.key == SCOPES:
            with suppress(ValueError, SyntaxError, TypeError, LookupError):
                return f"{ast.literal_eval(entry.value)[-2]}.{role}".lstrip(".")
    if not (name := as_text(node.name)).startswith("/"):
        return ""
    path: list[str] = []
    for scope in name.split("/")[1:-1]:
        # The member of a Sequential repeats its container's name: "/layer1/layer1.0/conv1/Conv".
        if path and scope.startswith(f"{path[-1]}."):
            path.pop()
        path.append(scope)
    return ".".join([*path, role])
