"""A graph for people to read: as a table in text or HTML, and as Graphviz text."""

import html
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from ferrule.core.display import printable, table
from ferrule.graph.graph import Graph
from ferrule.graph.node import Call, Node
from ferrule.graph.parameters import Parameter
from ferrule.graph.recorded import kind_of, label_of
from ferrule.graph.tensor import Tensor

STORED = ("parameter", "state", "constant")
SHAPES = {"input": "ellipse", "parameter": "note", "state": "cylinder", "constant": "plaintext"}
COLUMNS = ("Name", "Kind", "Result", "Parameters")
MOST_HTML_ROWS = 1000  # A notebook keeps its outputs in its file.


@dataclass
class Row:
    """A call of a layer that has no children, or an operation outside of such."""

    name: str
    kind: str
    results: tuple[Tensor, ...]
    nodes: list[Node] = field(default_factory=list)
    parameters: list[Parameter] = field(default_factory=list)


def rows(graph: Graph) -> list[Row]:
    parents = {call.parent for call in graph._calls}
    found: dict[Call | Node, Row] = {}
    unlisted = dict.fromkeys(graph._parameters.values())
    for node in graph._nodes:
        if node.operation in STORED:
            continue
        if (call := node.call) is None or call in parents:
            row = found[node] = Row(_title(node), _function(node), node.results)
        else:
            row = found.setdefault(call, Row(_title(node), kind_of(call.layer), call.results))
        row.nodes.append(node)
        for source in node.sources:
            if isinstance(source, Parameter) and source in unlisted:  # A shared weight counts at its first use.
                row.parameters.append(source)
                del unlisted[source]
    return list(found.values())


def count(parameters: Iterable[Parameter]) -> int:
    return sum(math.prod(parameter._weight.storage.shape) for parameter in parameters)


def stored_bytes(parameter: Parameter) -> int:
    return parameter.quantized.nbytes if parameter.quantized else count([parameter]) * parameter.dtype.itemsize


def summary(graph: Graph) -> str:
    heading, rule, *lines = table([COLUMNS, *_cells(graph)], "<<<>")
    return "\n".join([heading, rule, *lines, rule, *_totals(graph)])


def to_html(graph: Graph) -> str:
    """The summary for a notebook. The classes keep MathJax from reading names as formulas."""

    def line(tag: str, cells: Iterable[str]) -> str:
        pairs = zip(cells, ("left", "left", "left", "right"), strict=True)
        return "".join(f'<{tag} style="text-align: {side}">{html.escape(printable(x))}</{tag}>' for x, side in pairs)

    cells = _cells(graph)
    more = [f"{len(cells) - MOST_HTML_ROWS:,} more rows are in summary()."] * (len(cells) > MOST_HTML_ROWS)
    body = "\n".join(f"<tr>{line('td', row)}</tr>" for row in cells[:MOST_HTML_ROWS])
    return (
        '<div class="tex2jax_ignore mathjax_ignore"><div style="max-height: 30em; overflow: auto">\n'
        f"<table><thead><tr>{line('th', COLUMNS)}</tr></thead><tbody>\n{body}\n</tbody></table></div>\n"
        f"<p>{'<br/>'.join(map(html.escape, [*more, *_totals(graph)]))}</p></div>"
    )


def _cells(graph: Graph) -> list[tuple[str, ...]]:
    return [(x.name, x.kind, _types(x.results), f"{count(x.parameters):,}" * bool(x.parameters)) for x in rows(graph)]


def _totals(graph: Graph) -> list[str]:
    parameters = graph._parameters.values()
    outputs = [printable(f"Output {name}: {tensor._type}") for name, tensor in graph._outputs.items()]
    return [
        *outputs,
        f"{count(parameters):,} parameters, of which {count(x for x in parameters if x.trainable):,} train",
    ]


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


def _quoted(*lines: str) -> str:
    """A DOT string that shows `lines` as they are. Graphviz gives backslashes and HTML's entities a meaning."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines if line) + '"'
