"""Small ONNX models from the standard's text form, and the check that compares one with ONNX Runtime."""

import numpy as np
import onnx
import pytest
from harness import assert_close

import ferrule as fr
from ferrule.core import dims


def model(text, opset=21, **initializers):
    """`text` is a graph without its name, `(inputs) => (outputs) { nodes }`, and then any functions."""
    opsets = f'"" : {opset}, "com.microsoft" : 1, "own" : 1'
    parsed = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> test {text}")
    for name, values in initializers.items():
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return parsed


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def codes(*shape, dtype="uint8", bits=8):
    low = 0 if "uint" in dtype else -(2 ** (bits - 1))
    return np.random.default_rng(shape).integers(low, low + 2**bits, shape).astype(dtype)


def drawn(graph, sizes):
    """Inputs for `graph`, whose named axes have `sizes`."""
    feed = {}
    for seed, (name, x) in enumerate(graph.inputs.items()):
        shape = [dims.evaluate(extent, sizes) for extent in x.shape]
        feed[name] = (
            normal(*shape, seed=seed).astype(x.dtype.numpy) if x.dtype.is_float else codes(*shape, dtype=x.dtype)
        )
    return feed


def run(graph, device="cpu", **feed):
    """The outputs of a graph or a model, as a list."""
    graph = graph if isinstance(graph, fr.Graph) else fr.onnx.load(graph)
    return [np.asarray(y) for y in fr.InferenceGraph(graph, device=device).execute(feed).values()]


def reference(proto, feed):
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(proto.SerializeToString(), options).run(None, feed)


def compare(proto, device="cpu", sizes=({},), tolerance=None, **given):
    """Import once, and compare a run with ONNX Runtime's for each of `sizes`. Returns the graph."""
    graph = fr.onnx.load(proto)
    inference = fr.InferenceGraph(graph, device=device)
    for lengths in sizes:
        feed = drawn(graph, lengths) | given
        for (name, y), expected in zip(inference.execute(feed).items(), reference(proto, feed), strict=True):
            assert y.numpy().dtype == expected.dtype, name
            assert_close(y, expected, tolerance, name)
    return graph
