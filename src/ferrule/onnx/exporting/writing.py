"""From a function of ONNX's operators to a model."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx
from onnx import helper

from ferrule.core import dims
from ferrule.core.dtypes import DataType, HostArray
from ferrule.ir.function import Function
from ferrule.ir.leaves import Constant, Input, Literal
from ferrule.ir.parts import Part
from ferrule.ir.scan import Body
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import concrete
from ferrule.onnx.element_types import CODES
from ferrule.onnx.exporting.operators import Absent, AxisLength, Initializer, Loop, Operator
from ferrule.onnx.weights import TRAINABLE

OPSET = 21
LATER = {"Attention": 23, "RMSNormalization": 23, "RotaryEmbedding": 23, "ceil_mode": 22}
"""Operators and attributes that need a later opset, which a file asks for only if it uses them."""
DOMAINS = {"MatMulNBits": "com.microsoft"}


class Unfilled(NamedTuple):
    """A tensor of a model that is still without its values."""

    tensor: onnx.TensorProto
    nbytes: int
    read: Callable[[], HostArray]


def _described(name: str, tensor: TensorType) -> onnx.ValueInfoProto:
    shape = [
        extent if isinstance(extent, int) else symbol.name if (symbol := dims.as_symbol(extent)) else repr(extent)
        for extent in tensor.shape
    ]
    return helper.make_tensor_value_info(name, CODES[tensor.dtype], shape)


class Writer:
    """Writes one model. `inputs` are its own, and no other value gets one of the `reserved` names."""

    def __init__(self, inputs: Mapping[str, TensorType], reserved: Iterable[str]) -> None:
        self._inputs, self._opsets = inputs, {"": OPSET}
        self._taken, self._repeats = set(reserved), Counter[str]()
        self._axes = {
            symbol.name: (name, axis)
            for name, tensor in reversed(list(inputs.items()))
            for axis, symbol in enumerate(map(dims.as_symbol, tensor.shape))
            if symbol
        }
        self.model = onnx.ModelProto(producer_name="ferrule")
        self.unfilled: list[Unfilled] = []

    def write(self, function: Function, outputs: Sequence[str]) -> None:
        """Make `function` the model's graph. `outputs` names its results."""
        graph = self.model.graph
        graph.name = "main"
        graph.input.extend(_described(name, tensor) for name, tensor in self._inputs.items())
        self._fill(graph, function, list(self._inputs), outputs)
        self.model.opset_import.extend(map(helper.make_opsetid, self._opsets, self._opsets.values()))
        self.model.ir_version = helper.find_min_ir_version_for(self.model.opset_import, ignore_unknown=True)

    def _declare(self, tensor: onnx.TensorProto, kind: TensorType, read: Callable[[], HostArray]) -> None:
        tensor.data_type = CODES[kind.dtype]
        tensor.dims.extend(concrete(kind.shape))
        self.unfilled.append(Unfilled(tensor, kind.nbytes, read))

    def _leaf(self, op: Input | Initializer | Absent, inputs: Sequence[str]) -> str:
        if isinstance(op, Initializer):
            tensor = self.model.graph.initializer.add(name=op.name)
            tensor.metadata_props.add(key=TRAINABLE, value=str(op.trainable).lower())
            self._declare(tensor, op.type, op.read)
            return op.name
        return inputs[op.index] if isinstance(op, Input) else ""

    def _fresh(self, origin: str, kind: str) -> str:
        """A new name for a node of the layer `origin`, and for its result."""
        wanted = name = origin if origin.endswith(kind) else f"{origin}/{kind}" if origin else kind
        while name in self._taken:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        self._taken.add(name)
        return name

    def _fill(self, graph: onnx.GraphProto, function: Function, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        wanted = dict(zip(reversed(function.outputs), reversed(outputs), strict=True))
        names: dict[Value, str] = {}
        nodes: dict[Value, onnx.NodeProto] = {}
        for value in function.values:
            if isinstance(value.op, Input | Initializer | Absent):
                names[value] = self._leaf(value.op, inputs)
                continue
            if isinstance(value.op, Part):
                node, place = nodes[value.operands[0]], value.op.index
            else:
                node = nodes[value] = self._node(graph, value, [names[x] for x in value.operands])
                place = 0
                if isinstance(value.op, Operator) and value.op.is_handle:
                    node.output.extend(self._fresh(node.name, "result") for _ in value.op.results)
                    continue
                node.output.append(node.name)
            names[value] = node.output[place] = wanted.get(value, node.output[place])
            if value not in wanted and node.op_type != "Constant":
                graph.value_info.append(_described(names[value], value.type))
        for name, value in zip(outputs, function.outputs, strict=True):
            if names[value] != name:
                graph.node.add(
                    op_type="Identity", name=self._fresh(name, "Identity"), input=[names[value]], output=[name]
                )
            graph.output.append(_described(name, value.type))

    def _node(self, graph: onnx.GraphProto, value: Value, operands: list[str]) -> onnx.NodeProto:
        op = value.op
        node: onnx.NodeProto
        if isinstance(op, Constant | Literal):
            node = graph.node.add(op_type="Constant", name=self._fresh("", "Constant"))
            self._declare(node.attribute.add(name="value", type=onnx.AttributeProto.TENSOR).t, value.type, op.reference)
            return node
        if isinstance(op, AxisLength):
            source, axis = self._axes[op.axis]
            op, operands = Operator("Shape", (value.type,), (("start", axis), ("end", axis + 1))), [source]
        assert isinstance(op, Operator)
        inputs = op.inputs if isinstance(op, Loop) else len(operands)
        node = graph.node.add(op_type=op.name, name=self._fresh(value.origin, op.name), input=operands[:inputs])
        self._opsets[""] = max(self._opsets[""], *(LATER.get(key, 0) for key in (op.name, *dict(op.attributes))))
        if op.name in DOMAINS:
            node.domain = DOMAINS[op.name]
            self._opsets[node.domain] = 1
        for key, setting in op.attributes:
            if isinstance(setting, Body):
                body = node.attribute.add(name=key, type=onnx.AttributeProto.GRAPH).g
                self._body(body, node.name, setting.function, inputs, operands[inputs:])
            else:
                node.attribute.append(
                    helper.make_attribute(key, CODES[setting] if isinstance(setting, DataType) else setting)
                )
        return node

    def _body(self, graph: onnx.GraphProto, owner: str, function: Function, inputs: int, outer: list[str]) -> None:
        """A loop's body, whose first `inputs` are its own. The others are the values named in `outer`."""
        graph.name = owner
        own = [self._fresh(owner, "input") for _ in range(inputs)]
        graph.input.extend(map(_described, own, function.inputs))
        self._fill(graph, function, own + outer, [self._fresh(owner, "output") for _ in function.outputs])
