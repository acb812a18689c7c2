"""`ferrule inspect`."""

import math
import textwrap
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping

import ferrule as fr
from ferrule.cli import Report, models
from ferrule.core import dims
from ferrule.core.display import abbreviated, amount, printable, table
from ferrule.core.errors import ArgumentError, ShapeError
from ferrule.graph.tools import describing
from ferrule.graph.tools.costs import multiply_adds
from ferrule.runtime.executable import check_sizes


def run(options: Namespace) -> Report:
    graph = models.load(options)
    if options.dot:
        if options.size or options.precision or options.device != "any":
            raise ArgumentError("--dot draws the graph alone, so it takes no --size, --device or --precision.")
        return {"dot": graph.to_dot()}
    sizes = models.sizes(graph, dict(options.size))
    report: Report = {"sizes": sizes, "inputs": _described(graph.inputs), "outputs": _described(graph.outputs)}
    rows, parameters, work = describing.rows(graph), graph.parameters.values(), None
    report["memory"] = {"weight_bytes": sum(describing.stored_bytes(parameter) for parameter in parameters)}
    if graph.outputs:
        try:
            inference = models.inference(graph, options)
            report["memory"] |= _memory(inference, sizes)
            work = multiply_adds(inference, sizes)
        except ShapeError as error:
            error.add_note("Choose other lengths with --size AXIS=N.")
            if options.size:
                raise
            report["note"] = " ".join([str(error), *error.__notes__])
    report["layers"] = [
        {
            "name": row.name,
            "kind": row.kind,
            "results": [_tensor(result) for result in row.results],
            "parameters": describing.count(row.parameters),
            "multiply_adds": None if work is None else sum(work.get(node, 0) for node in row.nodes),
        }
        for row in rows
    ]
    return report | {
        "operations": dict(Counter(row.kind for row in rows if row.kind != "input").most_common()),
        "parameters": describing.count(parameters),
        "trainable": describing.count(x for x in parameters if x.trainable),
        "quantized": describing.count(x for x in parameters if x.quantized),
        "multiply_adds": None if work is None else sum(work.values()),
    }


def _memory(inference: fr.InferenceGraph, sizes: Mapping[str, int]) -> Report:
    """What a run needs beside its weights, from its plan. No code is generated and no memory taken."""
    executable = inference._main().executable
    check_sizes(executable.function.requirements(), sizes)
    executable.foresee(sizes)
    (needs,) = executable.needs()
    outputs = inference.graph.outputs.values()
    return {
        "device": str(inference.device),
        "prepared_bytes": needs.prepared_bytes,
        "intermediate_bytes": needs.arena_bytes,
        "result_bytes": sum(math.prod(dims.evaluate(n, sizes) for n in y.shape) * y.dtype.itemsize for y in outputs),
    }


def _described(tensors: Mapping[str, fr.Tensor]) -> Report:
    return {name: _tensor(tensor) for name, tensor in tensors.items()}


def _tensor(tensor: fr.Tensor) -> Report:
    return {"dtype": str(tensor.dtype), "shape": [n if isinstance(n, int) else str(n) for n in tensor.shape]}


def type_of(tensor: Report) -> str:
    return f"{tensor['dtype']}[{', '.join(map(str, tensor['shape']))}]"


def show(report: Report) -> Iterator[str]:
    if "dot" in report:
        yield report["dot"].rstrip()
        return
    rows = [
        (
            layer["name"],
            layer["kind"],
            ", ".join(map(type_of, layer["results"])),
            f"{layer['parameters']:,}" if layer["parameters"] else "",
            abbreviated(layer["multiply_adds"]) if layer["multiply_adds"] else "",
        )
        for layer in report["layers"]
    ]
    yield from table([("Name", "Kind", "Result", "Parameters", "Multiply-adds"), *rows], "<<<>>")
    yield ""
    yield from table(list(_totals(report)), "<<", ruled=False)
    if "note" in report:
        yield "\n" + printable(f"The cost of a run is unknown: {report['note']}")


def _totals(report: Report) -> Iterator[tuple[str, str]]:
    for title, tensors in (("Input", report["inputs"]), ("Output", report["outputs"])):
        yield from ((title, f"{name}: {type_of(tensor)}") for name, tensor in tensors.items())
    kinds = [f"{kind}({count})" for kind, count in report["operations"].items()]
    lines = textwrap.wrap(", ".join(kinds), 80, break_long_words=False)
    yield from (("Operations" * (not n), line) for n, line in enumerate(lines))
    packed = f" and {report['quantized']:,} are quantized" if report["quantized"] else ""
    yield "Parameters", f"{report['parameters']:,}, of which {report['trainable']:,} train{packed}"
    memory, sizes = report["memory"], models.at_sizes(report["sizes"])
    yield "Weights", amount(memory["weight_bytes"])
    if report["multiply_adds"] is not None:
        yield "Multiply-adds", f"{abbreviated(report['multiply_adds'])}{sizes}"
        parts = {
            "intermediate values": "intermediate_bytes",
            "prepared weights": "prepared_bytes",
            "results": "result_bytes",
        }
        yield "Further memory", f"{amount(sum(memory[key] for key in parts.values()))} on {memory['device']}{sizes}"
        yield "", ", ".join(f"{amount(memory[key])} of {words}" for words, key in parts.items() if memory[key])
