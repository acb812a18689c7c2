"""Turning nodes into a graph's operations, through the bodies of functions and the branches of `If`."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Generator, Hashable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count, zip_longest
from pathlib import Path
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto, helper

from ferrule.core.dtypes import DataType
from ferrule.core.errors import FerruleError, FileFormatError, UnsupportedError, blaming
from ferrule.core.limits import check_node_count
from ferrule.graph.graph import Graph
from ferrule.graph.parameters import Parameter
from ferrule.graph.tensor import Tensor
from ferrule.onnx import integer_operators
from ferrule.onnx.bodies import Attributes, bound, standard_body
from ferrule.onnx.element_types import CODES, NARROW
from ferrule.onnx.faults import validating
from ferrule.onnx.folding import Folder
from ferrule.onnx.operators.registry import STANDARD_BODY, Call, Operator, Steps
from ferrule.onnx.reading import read_array
from ferrule.onnx.structure import domain_of, in_order, label, opsets_of, reads
from ferrule.onnx.support import check_supported, find, functions_of, schema_of
from ferrule.quantization.array import QuantizedArray

Sources = list[Tensor | None]


@dataclass(frozen=True)
class Scope:
    """What the nodes of one graph or function see. `path` starts their names, and `needed` are the values that
    something reads. A function's input that is left out is None. Unrolled loops import them `repeats` times."""

    values: MutableMapping[str, Tensor | None]
    opsets: Mapping[str, int]
    attributes: Attributes = field(default_factory=dict)
    path: str = ""
    needed: frozenset[str] = frozenset()
    repeats: int = 1


class Importer:
    """Adds the nodes of `model`, which came from the file `path`, to `graph`.

    Nodes become what layers are: those exported in training mode follow the mode of the executable, and a float16
    softmax rounds once. If `literal`, they keep the file's mode, and round after each step of the standard's body.
    """

    def __init__(self, model: ModelProto, path: Path | None, graph: Graph, *, literal: bool = False) -> None:
        self.model, self.path, self.graph, self.literal = model, path, graph, literal
        self.folder = Folder(graph)
        self.functions = functions_of(model)
        self._narrow: dict[Tensor, int] = {}
        self._folded: dict[Hashable, Sequence[Tensor | None]] = {}
        self._expanding: set[int] = set()
        self._imported = 0

    def run(self, nodes: Sequence[NodeProto], values: dict[str, Any]) -> None:
        """Add to `values` all that `nodes` compute from them."""
        scope = Scope(values, opsets_of(self.model.opset_import))
        # A body is handed back to this loop rather than called, so that nesting meets no recursion limit.
        stack: list[Steps] = [self._nodes(nodes, scope, [output.name for output in self.model.graph.output])]
        results: Any = None
        while stack:
            try:
                stack.append(stack[-1].send(results))
                results = None
            except StopIteration as stop:
                stack.pop()
                results = stop.value

    def typed(self, tensor: Tensor, code: int) -> Tensor:
        """`tensor`, remembered to hold ONNX's type number `code`."""
        if code not in NARROW:
            return tensor
        if tensor in self.folder.constants:  # Equal constants of other types share that tensor.
            tensor = tensor.detach()
        self._narrow[tensor] = code
        return tensor

    def code(self, tensor: Tensor) -> int:
        """ONNX's number for the type of `tensor`."""
        return self._narrow.get(tensor, CODES[tensor.dtype])

    def packed(self, codes: Tensor, values: QuantizedArray, dtype: DataType) -> Parameter:
        """A quantized parameter with `values`. It takes the name of their `codes`, which seldom have another use."""
        parameters, name = self.graph._parameters, codes._node.label
        if parameters.get(name) is codes:
            codes._node.name = codes._node.payload.name = self._unused(f"{name}.codes")
            parameters[codes._node.name] = parameters.pop(name)
        return self.graph.parameter(self._unused(name), values.shape, values, dtype=dtype)

    def _unused(self, name: str) -> str:
        candidates = chain([name], (f"{name}:{number}" for number in count(1)))
        return next(candidate for candidate in candidates if candidate not in self.graph._parameters)

    def subgraph(self, graph: GraphProto, sources: Sequence[Tensor], outer: Scope) -> Steps:
        """The outputs of `graph`, which is the attribute of a node in `outer`."""
        check_supported(graph.node, outer.opsets, self.functions)
        if len(sources) != len(graph.input):
            raise FileFormatError(f"the graph {graph.name!r} has {len(graph.input)} inputs, but gets {len(sources)}.")
        own: dict[str, Tensor | None] = {value.name: source for value, source in zip(graph.input, sources, strict=True)}
        for tensor in graph.initializer:
            with blaming(f"initializer {tensor.name!r}"):
                own[tensor.name] = self.typed(self.folder.constant(read_array(tensor, self.path)), tensor.data_type)
        maps = outer.values.maps if isinstance(outer.values, ChainMap) else [outer.values]
        return self._nodes(graph.node, replace(outer, values=ChainMap(own, *maps)), [y.name for y in graph.output])

    def _nodes(self, nodes: Sequence[NodeProto], scope: Scope, outputs: Sequence[str]) -> Steps:
        values = scope.values
        ordered = in_order(nodes, values.maps[0] if isinstance(values, ChainMap) else values)
        self._imported += len(ordered) + 1
        check_node_count(max(self._imported, len(self.graph._nodes), scope.repeats * len(ordered)))
        scope = replace(scope, needed=frozenset([*outputs, *(name for node in ordered for name in reads(node))]))
        for node in ordered:
            name = scope.path + label(node)
            try:
                results = self._node(node, name, scope)
                if isinstance(results, Generator):
                    results = yield from self._within(name, results)
                for position, output in enumerate(node.output):
                    if output and position < len(results) and results[position] is not None:
                        values[output] = results[position]
                    elif output and output in scope.needed:
                        raise UnsupportedError(f"its output number {position}, {output!r}, is not supported.")
            except FerruleError as error:
                if error.culprit in (None, name):
                    error.culprit = f"node {name!r} ({node.op_type})"
                raise
        return [values.get(name) for name in outputs]

    def _within(self, name: str, steps: Steps) -> Steps:
        """`steps`, with each stretch between two bodies counted as the work of the node `name`."""
        results = None
        while True:
            with validating("it"), self.graph._within(name, True):
                try:
                    body = steps.send(results)
                except StopIteration as stop:
                    return stop.value  # type: ignore[no-any-return]
            results = yield body

    def _node(self, node: NodeProto, name: str, scope: Scope) -> Sequence[Any] | Steps:
        sources = [self._source(source, scope) for source in node.input]
        attributes = bound(node.attribute, scope.attributes)
        opset = scope.opsets.get(domain_of(node), 0)
        meaning = find(node, opset, self.functions)
        if isinstance(meaning, Operator):
            wanted = tuple(bool(output) and output in scope.needed for output in node.output)
            results = self._apply(meaning, Call(self, name, opset, wanted, scope), sources, attributes)
            if node.op_type in integer_operators.OPERATORS and not domain_of(node):
                return self._remembered(node.op_type, name, sources, attributes, results)
            if results is not STANDARD_BODY:
                return results
            meaning = schema_of(domain_of(node), node.op_type, opset)
        if not isinstance(meaning, FunctionProto):
            with validating("it"):
                types = [None if x is None else self._described(x) for x in sources]
                meaning = standard_body(meaning, opset, node, types, attributes)
            check_supported(meaning.node, {**scope.opsets, **opsets_of(meaning.opset_import)}, self.functions)
        return self._expand(meaning, name, sources, attributes, scope)

    def _remembered(
        self, kind: str, name: str, sources: Sources, attributes: Attributes, results: Any
    ) -> Sequence[Any]:
        if any(x in self._narrow for x in (*sources, *results)) or any(y in self.folder.constants for y in results):
            return list(results)
        with self.graph._within(name, True):
            return integer_operators.remembered(kind, sources, {k: _value(a) for k, a in attributes.items()}, results)

    def _source(self, name: str, scope: Scope) -> Tensor | None:
        if name and name not in scope.values:
            raise FileFormatError(f"it reads {name!r}, which no input, initializer or node gives.")
        return scope.values[name] if name else None

    def _apply(self, operator: Operator, call: Call, sources: Sources, attributes: Attributes) -> Sequence[Any] | Steps:
        """Results that depend only on constants are worked out, once for all the layers that repeat them."""
        key = None
        if operator.repeatable and sources and all(x is None or x in self.folder.constants for x in sources):
            settings = ((name, attribute.SerializeToString()) for name, attribute in attributes.items())
            key = (id(operator), call.opset, call.wanted, *map(id, sources), *settings)
            if key in self._folded:
                return self._folded[key]
        with validating("it"), self.graph._within(call.name, True):
            results = operator(call, sources, {name: _value(attribute) for name, attribute in attributes.items()})
            if key and not isinstance(results, Generator) and results is not STANDARD_BODY:
                results = [y if y is None or y in self._narrow else self.folder.fold(y) for y in results]
                self._folded[key] = results
        return results

    def _expand(self, body: FunctionProto, name: str, sources: Sources, attributes: Attributes, outer: Scope) -> Steps:
        if id(body) in self._expanding:
            raise FileFormatError(f"the function {body.name!r} calls itself, which is a cycle.")
        if len(sources) > len(body.input):
            raise FileFormatError(f"it has {len(sources)} inputs, but its function takes {len(body.input)}.")
        values = dict(zip_longest(body.input, sources))
        attributes = {**{default.name: default for default in body.attribute_proto}, **attributes}
        opsets = {**outer.opsets, **opsets_of(body.opset_import)}
        scope = Scope(values, opsets, attributes, outer.path or f"{name}/", repeats=outer.repeats)
        self._expanding.add(id(body))
        results: Sequence[Any] = yield self._nodes(body.node, scope, list(body.output))
        self._expanding.remove(id(body))
        return results

    def _described(self, x: Tensor) -> TypeProto:
        return helper.make_tensor_type_proto(self.code(x), [n if isinstance(n, int) else None for n in x.shape])


def _value(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, list):
        return tuple(item.decode(errors="replace") if isinstance(item, bytes) else item for item in value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
