"""`ferrule convert`."""

import math
import os
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import ferrule as fr
from ferrule.cli import Report, models
from ferrule.core.display import amount, counted, printable, table
from ferrule.core.dtypes import HostArray
from ferrule.core.errors import ArgumentError, blaming
from ferrule.graph.tools.describing import stored_bytes
from ferrule.quantization.schemes import Scheme

GROUP_SIZE = 32


def run(options: Namespace) -> Report:
    scheme, suffix = _scheme(options), Path(options.output).suffix.lower()
    models.check_output(options.output, options)
    with blaming(options.output):
        if suffix not in (".onnx", ".safetensors"):
            raise ArgumentError("the file to write must end in .onnx or .safetensors.")
    save = fr.onnx.save if suffix == ".onnx" else fr.Graph.save  # A missing extra shows before the work.
    graph = models.load(options)
    before = _weight_bytes(graph)
    errors = {} if scheme is None else _quantize(graph, scheme, options.only, options.exclude)
    save(graph, options.output)
    return {
        "file": options.output,
        "file_bytes": os.path.getsize(options.output),
        "weight_bytes": {"before": before, "after": _weight_bytes(graph)},
        "scheme": options.quantize,
        "relative_errors": errors,
    }


def _weight_bytes(graph: fr.Graph) -> int:
    return sum(map(stored_bytes, graph.parameters.values()))


def _scheme(options: Namespace) -> Scheme | None:
    name, size = options.quantize, options.group_size or GROUP_SIZE
    if name is None:
        if options.group_size or options.symmetric or options.only or options.exclude:
            raise ArgumentError("--group-size, --symmetric, --only and --exclude need --quantize.")
        return None
    if name.startswith("int"):
        return fr.AffineQuantization(int(name[-1]), size, options.symmetric)
    if options.symmetric:
        raise ArgumentError(f"--symmetric is for int8, int4 and int2, not for {name}.")
    return fr.LUTQuantization(int(name[-1]), size, "nf4" if name == "nf4" else "kmeans")


def _quantize(graph: fr.Graph, scheme: Scheme, only: list[str], exclude: list[str]) -> dict[str, float]:
    """Pack the chosen matrices. Returns the norm of each one's error, as a share of its own."""
    chosen = graph.parameters.select(*only, exclude=exclude) if graph.parameters else {}
    # Masks and rotary tables are matrices too, but do not train and are not called weights.
    matrices = {name: x for name, x in chosen.items() if _is_matrix(x) and (only or x.trainable or "weight" in name)}
    if not matrices:
        raise ArgumentError("there is no weight matrix of floats to quantize. Other parameters always stay floats.")
    turned, errors = _summed_along_first_axis(graph), {}
    for name, parameter in matrices.items():
        values = parameter.numpy().astype(np.float32, copy=False)
        with blaming(name):
            packed = fr.quantize(values.T, scheme).T if parameter in turned else fr.quantize(values, scheme)
        parameter.write(packed)
        errors[name] = _norm(np.asarray(packed) - values) / (_norm(values) or 1)
    return errors


def _norm(matrix: HostArray) -> float:
    return math.sqrt(np.einsum("ij,ij", matrix, matrix, dtype=np.float64))


def _is_matrix(parameter: fr.Parameter) -> bool:
    weight = parameter._weight
    shaped = parameter.ndim == 2 and min(weight.storage.shape) > 1
    return shaped and parameter.dtype.is_float and not (weight.quantized or weight.fixed or weight.statistic)


def _summed_along_first_axis(graph: fr.Graph) -> set[fr.Tensor]:
    """The right operands of products, as ONNX stores a linear layer's weight. Groups must run along the sum."""
    return {node.sources[1] for node in graph._nodes if node.operation in ("matmul", "scaled_matmul")}


def show(report: Report) -> Iterator[str]:
    if errors := report["relative_errors"]:
        weights, worst = report["weight_bytes"], max(errors, key=errors.__getitem__)
        facts = [
            ("Quantized", f"{counted(len(errors), 'matrix', 'matrices')} to {report['scheme']}"),
            ("Weights", f"{amount(weights['after'])}, from {amount(weights['before'])}"),
            (
                "Error",
                f"{np.mean(list(errors.values())):.1%} of a matrix's norm on average, {errors[worst]:.1%} in {worst}",
            ),
        ]
        yield from table(facts, "<<", ruled=False)
        yield ""
    yield f"Wrote {printable(report['file'])} ({amount(report['file_bytes'])})."
