"""What the nodes of a model read, and an order in which they can run."""

from collections.abc import Container, Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

from onnx import AttributeProto, GraphProto, NodeProto, OperatorSetIdProto

from ferrule.core.errors import FileFormatError, listing


def as_text(name: str | bytes) -> str:
    """A name that is not UTF-8 comes as bytes. Those that are not text become escapes."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def label(node: NodeProto) -> str:
    """What messages and profiles call `node`, which need not have a name."""
    return as_text(node.name or next(filter(None, node.output), node.op_type))


def domain_of(holder: NodeProto | OperatorSetIdProto) -> str:
    return "" if holder.domain == "ai.onnx" else holder.domain


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    """If a domain is named twice, the standard gives it the higher version."""
    return {domain_of(entry): entry.version for entry in sorted(imports, key=lambda entry: entry.version)}


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """`nodes`, and then those of the graphs inside them, at any depth."""
    pending = list(nodes)
    for node in pending:
        yield node
        pending += [inner for graph in subgraphs(node) for inner in graph.node]


def reads(node: NodeProto) -> Sequence[str]:
    """The names that `node` reads, and those that the graphs inside it read from outside."""
    if not subgraphs(node):
        return list(node.input)
    graphs = [graph for part in nested([node]) for graph in subgraphs(part)]
    parts = [part for graph in graphs for part in graph.node]
    own = {value.name for graph in graphs for value in graph.input}
    own.update(tensor.name for graph in graphs for tensor in graph.initializer)
    own.update(name for part in parts for name in part.output)
    inner = [*(name for part in parts for name in part.input), *(y.name for graph in graphs for y in graph.output)]
    return [*node.input, *(name for name in inner if name not in own)]


def in_order(nodes: Sequence[NodeProto], given: Container[str]) -> list[NodeProto]:
    """`nodes`, each after those that it reads. Most files have them so, but editing tools do not all keep that."""
    makers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in makers or name in given:
                raise FileFormatError(f"the node {label(node)!r} gives {name!r} a second value.")
            makers[name] = number
    needs = {number: [makers[name] for name in reads(node) if name in makers] for number, node in enumerate(nodes)}
    if all(earlier < number for number, needed in needs.items() for earlier in needed):
        return list(nodes)
    try:
        return [nodes[number] for number in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        raise FileFormatError(
            f"the nodes {listing(label(nodes[n]) for n in error.args[1][1:])} form a cycle."
        ) from None
