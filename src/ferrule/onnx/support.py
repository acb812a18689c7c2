"""Which operators can be imported, and how: by a function of ours, or from a body of other operators."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter

from onnx import FunctionProto, ModelProto, NodeProto, defs

from ferrule.core.errors import FileFormatError, UnsupportedError, listing
from ferrule.core.limits import MOST_NODES, check_node_count
from ferrule.onnx.operators import OPERATORS
from ferrule.onnx.operators.registry import Operator
from ferrule.onnx.structure import domain_of, label, nested, opsets_of, subgraphs

OLDEST, NEWEST = 7, 29
"""The opsets whose meanings the operators here follow. Before these, arithmetic did not broadcast as NumPy's does."""

Functions = Mapping[tuple[str, str, str], FunctionProto]
"""A model's own functions, by domain, name and overload."""


def functions_of(model: ModelProto) -> Functions:
    return {(function.domain, function.name, function.overload): function for function in model.functions}


def schema_of(domain: str, name: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(name, opset, domain)
    except defs.SchemaError:
        return None


def find(node: NodeProto, opset: int, functions: Functions) -> FunctionProto | Operator | defs.OpSchema | None:
    """What gives `node` its meaning in `opset`: a function of the model's, one of ours, or the standard's body."""
    key = domain_of(node), node.op_type
    if (*key, node.overload) in functions:
        return functions[*key, node.overload]
    if not key[0] and not OLDEST <= opset <= NEWEST:
        # An operator that has not changed since, or until, those opsets is the same one.
        theirs, ours = (schema_of(*key, version) for version in (opset, min(max(opset, OLDEST), NEWEST)))
        if opset > defs.onnx_opset_version() or not theirs or not ours or theirs.since_version != ours.since_version:
            return None
    for operator in OPERATORS.get(key, ()):
        if operator.since <= opset:
            return operator
    schema = schema_of(*key, opset)
    return schema if schema and has_body(schema) else None


def has_body(schema: defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def check_supported(nodes: Iterable[NodeProto], opsets: Mapping[str, int], functions: Functions) -> None:
    """Refuse in one error all that is unsupported in `nodes`, in the graphs inside them and in the functions they call.

    What is only in the branch of an `If` is let through, because that branch may never be taken.
    """
    missing: dict[str, list[str]] = defaultdict(list)
    certain, seen = False, set()
    pending = [(node, opsets, True) for node in nodes]
    for node, versions, taken in pending:
        domain = domain_of(node)
        meaning = find(node, versions.get(domain, 0), functions)
        if meaning is None:
            opset = f"opset {versions[domain]}" if domain in versions else "no opset"
            missing[f"{_full_name(domain, node.op_type)} ({opset})"].append(label(node))
            certain |= taken
        elif isinstance(meaning, FunctionProto) and (call := (id(meaning), taken)) not in seen:
            seen.add(call)
            inner = {**versions, **opsets_of(meaning.opset_import)}
            pending += [(part, inner, taken) for part in meaning.node]
        for graph in subgraphs(node):
            pending += [(part, versions, taken and node.op_type != "If") for part in graph.node]
    if certain:
        found = "; ".join(f"{operator} at {listing(names)}" for operator, names in missing.items())
        raise UnsupportedError(f"these operators are not supported: {found}.")


def check_size(nodes: Iterable[NodeProto], functions: Functions) -> None:
    """Refuse `nodes` if they are too many once their functions are written out, each of which may double them."""

    def callees(nodes: Iterable[NodeProto]) -> list[tuple[str, str, str]]:
        return [(domain_of(node), node.op_type, node.overload) for node in nested(nodes)]

    calls, sizes = {key: callees(function.node) for key, function in functions.items()}, dict[object, int]()
    try:
        for key in TopologicalSorter(calls).static_order():
            sizes[key] = min(1 + sum(sizes[callee] for callee in calls.get(key, ())), MOST_NODES + 1)
    except CycleError as error:
        raise FileFormatError(f"the function {error.args[1][0][1]!r} calls itself, which is a cycle.") from None
    check_node_count(sum(sizes.get(callee, 1) for callee in callees(nodes)))


def operator_table() -> str:
    """What can be imported, by family, as the Markdown table in docs/onnx.md."""
    families: dict[str, set[str]] = defaultdict(set)
    for (domain, name), (newest, *_) in sorted(OPERATORS.items(), key=lambda item: item[1][0].function.__module__):
        family = newest.function.__module__.rpartition(".")[2].replace("_", " ").capitalize()
        families[family].add(_full_name(domain, name))
    for schema in defs.get_all_schemas():
        if has_body(schema) and (schema.domain, schema.name) not in OPERATORS and "Sequence" not in schema.name:
            families["From the standard's body"].add(_full_name(schema.domain, schema.name))
    rows = (f"| {family} | {', '.join(f'`{name}`' for name in sorted(names))} |" for family, names in families.items())
    return "\n".join(["| Family | Operators |", "|---|---|", *rows])


def _full_name(domain: str, name: str) -> str:
    return f"{domain}.{name}" if domain else name
