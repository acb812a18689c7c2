"""A graph for people to read: as a table, and as Graphviz text."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from ferrule.graph.graph import Graph
from ferrule.graph.node import Call, Node
from ferrule.graph.parameters import Parameter
from ferrule.graph.recorded import kind_of, label_of
from ferrule.graph.tensor import Tensor

STORED = ("parameter", "state", "constant")
SHAPES = {"input": "ellipse", "parameter": "note", "state": "cylinder", "constant": "plaintext"}


@dataclass
class _Row:
    name: str
    kind: str
    results: str
    parameters: list[Parameter] = field(default_factory=list)


def summary(graph: Graph) -> str:
    parents = {call.parent for call in graph._calls}
    rows: dict[Call | Node, _Row] = {}
    unlisted = dict.fromkeys(graph._parameters.values())
    for node in graph._nodes:
        if node.operation in STORED:
            continue
        if (call := node.call) is None or call in parents:
            row = rows[node] = _Row(_title(node), _function(node), _types(node.results))
        else:
            row = rows.setdefault(call, _Row(_title(node), kind_of(call.layer), _types(call.results)))
        for source in node.sources:
            if isinstance(source, Parameter) and source in unlisted:  # A shared weight counts at its first use.
                row.parameters.append(source)
                del unlisted[source]
    table = [("Name", "Kind", "Result", "Parameters")]
    table += [(x.name, x.kind, x.results, _count(x.parameters) if x.parameters else "") for x in rows.values()]
    table = [(_printable(name), _printable(kind), _printable(results), count) for name, kind, results, count in table]
    a, b, c, d = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = [f"{name:{a}}  {kind:{b}}  {results:{c}}  {count:>{d}}".rstrip() for name, kind, results, count in table]
    parameters = graph._parameters.values()
    totals = f"{_count(parameters)} parameters, of which {_count(x for x in parameters if x.trainable)} train"
    outputs = [_printable(f"Output {name}: {tensor._type}") for name, tensor in graph._outputs.items()]
    rule = "-" * (a + b + c + d + 6)
    return "\n".join([lines[0], rule, *lines[1:], rule, *outputs, totals])


def to_dot(graph: Graph) -> str:
    lines = ["digraph {", "  node [shape=box];"]
    for node in graph._nodes:
        label = _quoted(_title(node), _function(node), _types(node.results))
        shape = f", shape={SHAPES[node.operation]}" if node.operation in SHAPES else ""
        lines.append(f"  n{node.number} [label={label}{shape}];")
        style = " [style=dashed]" if node.operation == "detach" else ""
        lines += [f"  n{source._node.number} -> n{node.number}{style};" for source in node.sources]
    for number, (name, tensor) in enumerate(graph._outputs.items()):
        lines.append(f"  o{number} [label={_quoted(name, str(tensor._type))}, shape=ellipse, peripheries=2];")
        lines.append(f"  n{tensor._node.number} -> o{number};")
    return "\n".join([*lines, "}", ""])


def _title(node: Node) -> str:
    labelled = label_of(node.call.layer) if node.call and node.operation not in STORED else None
    return labelled or node.name or node.results[0]._label or ""


def _function(node: Node) -> str:
    return str(node.settings.get("function", node.operation))


def _types(tensors: Iterable[Tensor]) -> str:
    return ", ".join(str(tensor._type) for tensor in tensors)


def _count(parameters: Iterable[Parameter]) -> str:
    return f"{sum(math.prod(parameter._weight.storage.shape) for parameter in parameters):,}"


def _printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _quoted(*lines: str) -> str:
    """A DOT string that shows `lines` as they are. Graphviz gives backslashes and HTML's entities a meaning."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(_printable(line).translate(escapes) for line in lines if line) + '"'
