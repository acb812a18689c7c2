"""Exported files give Ferrule's numbers: at the edges of each type, and for random graphs."""

import math
import os

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from exported import Exported, onnxruntime
from harness import assert_close
from packed import Kind
from random_graphs import RandomGraph, numpy_meaning

import ferrule as fr
from ferrule.core.dtypes import limits
from ferrule.graph.tensor import apply
from ferrule.ir.elementwise import Cast, Elementwise
from ferrule.ir.value import OPERATORS
from ferrule.layers import Attention, Embedding, FullyConnected

SEEDS = range(*map(int, os.environ.get("RANDOM_GRAPHS", "0:40").split(":")))
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TYPES = ["bool", *INTEGERS, "float16", "bfloat16", "float32", "float64"]
ARITY = {"fma": 3, "where": 3}
ROUNDINGS = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-6, "float64": 1e-14}


@pytest.fixture
def export(tmp_path):
    return lambda graph: Exported(graph, tmp_path / "model.onnx")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def edges(dtype):
    if dtype.is_float:
        return np.array(
            [0, 1e-3, -3e-4, 0.5, -0.75, 1, -1, 2.5, -3, 7, 300, math.inf, -math.inf, math.nan], dtype.numpy
        )
    low, high = limits(dtype)
    return np.array(
        [n for n in (low, high, high // 2 + 1, -7, -2, -1, 0, 1, 2, 3, 7, 31) if low <= n <= high], dtype.numpy
    )


@pytest.mark.parametrize("dtype", [*map(fr.DataType, TYPES)])
def test_each_function_and_cast_of_each_pair_of_edge_values(dtype, export):
    graph, values = fr.Graph(), edges(dtype)
    feed = dict(zip("ab", map(np.ravel, np.meshgrid(values, values)), strict=True))
    a, b = (graph.input(name, ("n",), dtype) for name in feed)
    expected = {}
    with np.errstate(all="ignore"):
        for name, op in OPERATORS.items():
            if isinstance(op, Elementwise) and op.domain.admit(dtype) is dtype:
                count = ARITY.get(name) or getattr(op.numpy, "nin", 2 if name == "power" else 1)
                graph.output(name, apply("elementwise", *(a, b, a)[:count], function=name, numbers=(None,) * count))
                expected[name] = op.reference(*(feed["a"], feed["b"], feed["a"])[:count])
        for other in map(fr.DataType, TYPES):
            graph.output(f"as {other}", a.astype(other))
            expected[f"as {other}"] = Cast(other).reference(feed["a"])
    for name, actual in export(graph)(feed).items():
        assert actual.dtype == expected[name].dtype, name
        if rounding := ROUNDINGS.get(actual.dtype.name):
            wide = (x.astype(np.float64) for x in (actual, expected[name]))
            np.testing.assert_allclose(*wide, rtol=rounding, atol=rounding * 1e-3, err_msg=name)
        else:
            np.testing.assert_array_equal(actual, expected[name], name)


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS])
def test_reductions_and_movements_of_integers(dtype, export):
    x = np.stack([edges(fr.DataType(dtype)), edges(fr.DataType(dtype))[::-1]])
    functions = {
        "max": lambda np, x: x.max(1),
        "min": lambda np, x: x.min(0),
        "argmax": lambda np, x: x.argmax(1),
        "any": lambda np, x: x.any(0),
        "sum": lambda np, x: x[:1, 3:].sum(1),  # ONNX Runtime sums int64 as float64.
        "cumsum": lambda np, x: np.cumsum(x, 1),
        "pad": lambda np, x: np.pad(x, 1, constant_values=1),
        "reflect": lambda np, x: np.pad(x, 1, "reflect"),
        "repeat": lambda np, x: np.repeat(x, 2, 1)[:, ::-3],
    }
    graph = fr.Graph()
    tensor = graph.input("x", ("rows", x.shape[1]), dtype)
    for name, function in functions.items():
        graph.output(name, function(fr, tensor))
    for name, actual in export(graph)({"x": x}).items():
        np.testing.assert_array_equal(actual, functions[name](np, x).astype(actual.dtype), name)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(seed, export):
    drawn = RandomGraph(seed)
    graph, feed = drawn.graph, drawn.feed()
    expected = numpy_meaning(fr.InferenceGraph(graph, device="cpu")._main().executable, drawn.sizes, feed)
    results = export(graph)(feed | {name: x._node.payload.initial() for name, x in graph._states.items()})
    for name, wanted in zip(graph.outputs, expected, strict=False):
        tolerance = 3e-4 * np.abs(wanted).max(initial=1)
        np.testing.assert_allclose(results[name], wanted, rtol=0, atol=tolerance, err_msg=name, strict=True)


@pytest.mark.parametrize("length", [0, 1, 2, 7])
def test_short_and_empty_axes(length, export):
    functions = {
        "backward": lambda np, x: x[-3::-2],
        "tail": lambda np, x: x[-4:],
        "head": lambda np, x: x[:-1],
        "flat": lambda np, x: x.reshape(-1),
        "cumprod": lambda np, x: np.cumprod(x, 0),
        "prod": lambda np, x: np.prod(x, 0),
        "sum": lambda np, x: x.sum(0),
        "product": lambda np, x: x.T @ x,
    }
    graph, x = fr.Graph(), normal(length, 3)
    tensor = graph.input("x", ("n", 3))
    for name, function in functions.items():
        graph.output(name, function(fr, tensor))
    for name, actual in export(graph)({"x": x}).items():
        assert_close(actual, functions[name](np, x), label=name)


@pytest.mark.parametrize("hidden", [-math.inf, float(np.finfo(np.float32).min), -1e4])
def test_attention_that_is_written_out_keeps_what_a_query_without_keys_gives(hidden, export):
    graph = fr.Graph()
    x, mask = graph.input("x", ("batch", 2, "length", 4)), graph.input("mask", ("batch", 1, 1, "length"), "bool")
    graph.output("y", fr.layers.Softmax()(fr.where(mask, x @ x.swapaxes(2, 3) * 0.5, hidden)) @ x)
    feed = {"x": normal(2, 2, 3, 4), "mask": np.array([[1, 0, 1], [0, 0, 0]], bool).reshape(2, 1, 1, 3)}
    q = torch.tensor(feed["x"])
    expected = torch.where(torch.tensor(feed["mask"]), q @ q.mT * 0.5, hidden).softmax(-1) @ q
    assert_close(export(graph)(feed)["y"], expected.nan_to_num())


def test_state_becomes_inputs_and_outputs(export):
    graph = fr.Graph()
    x = graph.input("x", (1, 2, 1, 4))
    cache, position = graph.state("cache", (1, 2, 5, 4)), graph.state("position", (), "int64")
    seen = cache.update_slice(x, position, 2)
    graph.output("y", Attention(causal=True)(x, seen, seen, offset=position))
    graph.assign(cache, seen)
    graph.assign(position, position + 1)
    graph.state("unread", (3,))
    model, tokens = export(graph), normal(1, 2, 4, 4)
    state = {"cache": np.full((1, 2, 5, 4), np.nan, np.float32), "position": np.int64(0)}
    expected = F.scaled_dot_product_attention(*[torch.tensor(tokens)] * 3, is_causal=True)
    assert [x.name for x in model.model.graph.input] == ["x", "cache", "position"]
    for step in range(4):
        results = model({"x": tokens[:, :, step : step + 1], **state})
        assert list(results) == ["y", "cache.next", "position.next"]
        assert_close(results["y"], expected[:, :, step : step + 1])
        state = {name: results[f"{name}.next"] for name in state}


def test_random_tensors_are_fresh_and_independent(export):
    graph = fr.Graph(seed=0)
    x = graph.input("x", ("n",))
    noise = graph.output("normal", graph.random_normal(x.shape))
    graph.output("twin", graph.random_normal(x.shape))
    graph.output("uniform", graph.random_uniform((4000,)))
    graph.output("gradient", fr.gradient(x * noise, x))
    model, feed = export(graph), {"x": np.zeros(4000, np.float32)}
    first, second = model(feed), model(feed)
    np.testing.assert_array_equal(first["gradient"], first["normal"])
    np.testing.assert_allclose(
        [first["normal"].mean(), first["normal"].std(), first["uniform"].mean()], [0, 1, 0.5], atol=0.05
    )
    assert 0 <= first["uniform"].min() < first["uniform"].max() < 1
    correlations = np.corrcoef([first["normal"], first["twin"], second["normal"], second["twin"]])
    np.testing.assert_allclose(correlations, np.eye(4), atol=0.06)


def test_an_index_out_of_range_is_an_error_in_the_runtime_too(export):
    graph = fr.Graph()
    graph.output("y", Embedding(5, 3)(graph.input("x", ("n",), "int64")))
    with pytest.raises(Exception, match="out of data bounds"):
        export(graph)({"x": np.array([1, 5])})


@pytest.mark.parametrize(("operator", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_an_imported_recurrent_layer_is_exported_as_its_operator(operator, gates, export):
    rows, setting = 3 * gates, ", linear_before_reset=1" * (operator == "GRU")
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21]>
        g (float[n, 2, 4] x, int32[2] lengths, float[2, 2, 3] h) => (float[n, 2, 2, 3] y, float[2, 2, 3] last) {{
            y, last = {operator}<hidden_size=3, direction="bidirectional"{setting}>(x, w, r, b, lengths, h)
        }}"""
    )
    weights = {"w": normal(2, rows, 4), "r": normal(2, rows, 3, seed=1), "b": normal(2, 2 * rows, seed=2)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    feed = {"x": normal(5, 2, 4), "lengths": np.int32([5, 2]), "h": normal(2, 2, 3)}
    again = export(fr.onnx.load(model))
    assert operator in again.operators
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    for actual, wanted in zip(again(feed).values(), expected, strict=True):
        assert_close(actual, wanted)


def test_a_custom_gradient_is_the_one_that_is_exported(export):
    graph = fr.Graph()
    x = graph.input("x", ("n",))
    y = graph.output("y", fr.custom_gradient(fr.floor, lambda dy, y, x: dy * x)(x))
    graph.output("gradient", fr.gradient(y * 2, x))
    np.testing.assert_equal(export(graph)({"x": np.float32([1.5, -0.25])}), {"y": [1, -1], "gradient": [3, -0.5]})


def test_zeros_that_are_padded_before_a_max_pool_can_win(export):
    graph = fr.Graph()
    padded = fr.layers.Padding("zero", 1)(graph.input("x", ("n", 1, 2, 2)) * 2)
    graph.output("y", fr.layers.Pooling("max", 2)(padded))
    assert_close(export(graph)({"x": np.float32([[[[-1, 2], [-3, -4]]]])})["y"], [[[[0.0, 4], [0, 0]]]])


def test_array_kernels_on_tensors(export):
    graph, feed = fr.Graph(), {"x": normal(2, 5, 7, 3)}
    x = graph.input("x", ("batch", 5, 7, 3))
    resized = graph.output("resized", fr.kernels.Resample(edge_mode="clamp", shape=(None, 11, 4, None))(x))
    graph.output("gradient", fr.gradient(resized * resized, x))
    graph.output("product", fr.kernels.MatrixMultiplication(alpha=2.0, beta=0.5)(x, x.swapaxes(2, 3), x[..., :1]))
    results, tensor = export(graph)(feed), torch.tensor(feed["x"], requires_grad=True)
    expected = F.interpolate(tensor.permute(0, 3, 1, 2), (11, 4), mode="bilinear").permute(0, 2, 3, 1)
    assert_close(results["resized"], expected)
    assert_close(results["gradient"], *torch.autograd.grad(expected.square().sum(), tensor))
    assert_close(results["product"], 2 * tensor @ tensor.mT + 0.5 * tensor[..., :1])


def test_imported_operators_on_codes_are_exported_as_they_were(export, tmp_path):
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21]> g (float[n, 2] x) => (float[n, 3] y)
        <int8[2, 3] w = {1, -2, 3, 40, 5, -6}, int8 zero = {3}> {
            codes, scale, point = DynamicQuantizeLinear(x)
            sums = MatMulInteger(codes, w, point, zero)
            y = DequantizeLinear(sums, scale)
        }"""
    )
    fr.onnx.load(model).save(tmp_path / "graph.safetensors")
    again, feed = export(fr.Graph.load(tmp_path / "graph.safetensors")), {"x": normal(5, 2)}
    assert again.operators == [node.op_type for node in model.graph.node]
    assert_close(again(feed)["y"], *onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed))


SCHEMES = {
    "symmetric": (fr.AffineQuantization(4, 32, symmetric=True), True),
    "minima": (fr.AffineQuantization(4, 16), True),
    "two bits": (fr.AffineQuantization(2, 64), True),
    "eight bits": (fr.AffineQuantization(8, 32), True),
    "whole rows": (fr.AffineQuantization(8, None, symmetric=True), True),
    "eight bits in odd groups": (fr.AffineQuantization(8, 50), False),
    "odd groups": (fr.AffineQuantization(4, 7), False),
    "table": (fr.LUTQuantization(4), False),
}


@pytest.mark.parametrize(("scheme", "multiplied_packed"), SCHEMES.values(), ids=SCHEMES)
def test_quantized_weights_stay_packed_and_are_stored_once(scheme, multiplied_packed, export, tmp_path):
    graph, table = fr.Graph(seed=0), Embedding(1000, 120, name="table")
    hidden = FullyConnected(120, name="inner")(table(graph.input("x", ("batch", "length"), "int64")))
    logits = graph.output("y", hidden @ table.weight.T)
    graph.output("gradient", fr.gradient(logits[..., 3], hidden))
    graph.parameters.select("*.weight").quantize(scheme)
    model, x = export(graph), np.array([[1, 999, 4], [0, 4, 7]])
    weights = {name: parameter.numpy() for name, parameter in graph.parameters.items()}
    rows, results = weights["table.weight"], model({"x": x})
    assert_close(results["y"], (rows[x] @ weights["inner.weight"].T + weights["inner.bias"]) @ rows.T)
    assert_close(results["gradient"], np.broadcast_to(rows[3], (2, 3, 120)))
    assert model.operators.count("MatMulNBits") == 2 * multiplied_packed
    packed = sum(x.quantized.nbytes for x in graph.parameters.values() if x.quantized)
    assert (tmp_path / "model.onnx").stat().st_size < 1.25 * packed + 16_000

    loaded = fr.onnx.load(tmp_path / "model.onnx")
    assert [name for name, parameter in loaded.parameters.items() if parameter.trainable] == ["inner.bias"]
    assert_close(export(loaded)({"x": x})["y"], results["y"])
    assert (tmp_path / "model.onnx").stat().st_size < 1.25 * packed + 24_000


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_some_rows_of_a_quantized_weight(dtype, export):
    q, w = Kind(4, 32, "zero_points").draw(12, 64)
    graph, x = fr.Graph(dtype=dtype), np.linspace(-1, 1, 128, dtype=dtype).reshape(2, 64)
    weight = graph.parameter("w", q.shape, q)
    graph.output("y", graph.input("x", x.shape, dtype) @ weight[4:9].T + weight[11:1:-2][:, 0])
    assert_close(export(graph)({"x": x})["y"].astype(np.float32), x @ w[4:9].T + w[11:1:-2, 0])
