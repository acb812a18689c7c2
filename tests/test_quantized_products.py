"""Products with quantized matrices, lookups in them, and the gradients that pass through both."""

import numpy as np
import pytest
from guards import guarded
from harness import assert_close
from packed import KINDS, Kind

import ferrule as fr
from ferrule.layers import Embedding, FullyConnected


def linear(q, rows="rows"):
    graph = fr.Graph(seed=0)
    x = graph.input("x", (rows, q.shape[1]))
    graph.output("y", fr.maximum(x @ graph.parameter("w", q.shape, q).T + 1, -1))
    return graph


def run_guarded(graph, device, batches, **settings):
    with guarded(device) as guards:
        inference = fr.InferenceGraph(graph, device=device, **settings)
        return [np.array(inference.execute({"x": guards.fenced(x)})["y"]) for x in batches]


def activations(rows, length):
    return np.random.default_rng(rows).normal(size=(rows, length)).astype(np.float32)


@pytest.mark.thinned(2)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_product_is_that_with_the_dequantized_matrix(kind, target):
    q, w = kind.draw(75, 203)
    batches = [activations(rows, 203) for rows in (1, 7, 37)]
    for x, y in zip(batches, run_guarded(linear(q), target, batches), strict=True):
        assert_close(y, np.maximum(x @ w.T + 1, -1))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "table" not in kind.extra][:6], ids=str)
def test_int8_rounds_each_block_of_activations(kind):
    if not fr.runtime.device.backend_of(fr.Device("cpu")).compiler.target.byte_dot:
        pytest.skip("this processor has no integer dot product")
    q, w = kind.draw(75, 203)
    batches, size = [activations(rows, 203) for rows in (1, 2, 39)], min(kind.group_size, 32)
    for x, y in zip(batches, run_guarded(linear(q), "cpu", batches, precision="int8"), strict=True):
        blocks = np.pad(x, [(0, 0), (0, -203 % size)]).reshape(len(x), -1, size).astype(np.float64)
        steps = abs(blocks).max(2, keepdims=True) / 127
        rounded = (np.rint(blocks / steps) * steps).reshape(len(x), -1)[:, :203]
        assert_close(y, np.maximum(rounded @ w.T + 1, -1))
        assert abs(y - np.maximum(x @ w.T + 1, -1)).max() > 1e-3


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_int8_holds_the_largest_sums_and_passes_nan_on(bits, device):
    values = np.tile(np.float32([1] * 31 + [0]), (9, 2))
    q = fr.quantize(values, fr.AffineQuantization(bits))
    x = np.array([[3] * 64, [-3e30] * 64, [0] * 64, [1] * 63 + [np.nan]], np.float32)
    graph = fr.Graph()
    graph.output("y", graph.input("x", x.shape) @ graph.parameter("w", q.shape, q).T)
    (y,) = run_guarded(graph, device, [x], precision="int8")
    np.testing.assert_allclose(y, x @ np.asarray(q).T, rtol=1e-5)


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_short_last_group_counts_once(precision, device):
    parts = fr.ir.quantized.Parts(np.full((3, 17), 0x11, np.uint8), np.tile(np.float32([0.5, 2]), (3, 1)))
    graph = linear(fr.quantization.array.assemble((3, 33), 4, 32, parts), 1)
    (y,) = run_guarded(graph, device, [np.ones((1, 33), np.float32)], precision=precision)
    assert_close(y, [[19.0] * 3])


@pytest.mark.parametrize("kind", [KINDS[0], KINDS[3], KINDS[5], KINDS[-1]], ids=str)
def test_either_side_and_either_way_round(kind, device):
    q, w = kind.draw(45, 70)
    graph = fr.Graph()
    x, weight = graph.input("x", (2, "rows", 45)), graph.parameter("w", q.shape, q)
    turned = graph.parameter("turned", (70, 45), q.T)
    outputs = {"right": x @ weight, "left": turned @ x.transpose(0, 2, 1), "both": weight @ turned, "alone": weight * 2}
    xs = activations(22, 45).reshape(2, 11, 45)
    with guarded(device):
        results = fr.InferenceGraph(graph, device=device, outputs=outputs).execute({"x": xs})
        for name, expected in zip(outputs, [xs @ w, (xs @ w).transpose(0, 2, 1), w @ w.T, w * 2], strict=True):
            assert_close(results[name], expected, label=name)


@pytest.mark.parametrize(("dtype", "kind", "start"), [("bfloat16", KINDS[1], 8), ("float16", KINDS[4], 3)], ids=str)
def test_16_bit_activations_from_an_earlier_product(dtype, kind, start, device):
    (q, w), (next_q, next_w) = kind.draw(1304, 203), kind.draw(9, 1280)
    graph = fr.Graph(dtype=dtype)
    h = graph.output("h", graph.input("x", (3, 203), dtype) @ graph.parameter("w", q.shape, q).T)
    graph.output("y", h[:, start : start + 1280] @ graph.parameter("next", next_q.shape, next_q).T)
    x = activations(3, 203).astype(dtype)
    with guarded(device):
        results = {name: np.array(y) for name, y in fr.InferenceGraph(graph, device=device).execute({"x": x}).items()}
    assert_close(results["h"], x.astype(float) @ w.T)
    assert_close(results["y"], results["h"][:, start : start + 1280].astype(float) @ next_w.T)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rows", [1, 40])
def test_a_tied_embedding_is_never_whole_in_memory(rows, dtype, device):
    q, w = Kind(4, 32, "minima").draw(4100, 512)
    graph = fr.Graph(dtype=dtype)
    embedding = Embedding(4100, 512, init=q)
    h = graph.output("h", embedding(graph.input("tokens", (rows,), "int64")))
    logits = graph.output("logits", h @ embedding.weight.T)
    graph.output("dh", fr.gradient((logits[:, :7]).sum(), h))
    inference, tokens = fr.InferenceGraph(graph, device=device), np.arange(4099, 0, -97)[:rows]
    results = inference.execute({"tokens": tokens})
    assert_close(results["h"], w[tokens])
    assert_close(results["logits"], w[tokens] @ w.T)
    assert_close(results["dh"], np.tile(w[:7].sum(0), (rows, 1)))
    if device == "cpu":  # A GPU's arena reuses nothing until it is large.
        assert inference.device_memory_size < w.size * 4 / 2


def test_adapters_train_on_a_frozen_quantized_layer(device):
    import torch

    graph = fr.Graph(seed=0)
    x, y = graph.input("x", ("batch", 96)), graph.input("y", ("batch", 8))
    h = FullyConnected(64, name="base")(x) + FullyConnected(64, name="up")(FullyConnected(4, name="down")(x))
    loss = ((FullyConnected(8, name="head")(fr.tanh(h)) - y) ** 2).mean()
    graph.parameters.select("base.*", "head.*").quantize(fr.AffineQuantization())
    theirs = {name: torch.tensor(np.asarray(value)).requires_grad_() for name, value in graph.state_dict().items()}
    optimizer = torch.optim.SGD([value for name, value in theirs.items() if name[:2] in ("up", "do")], 0.5)
    training = fr.TrainingGraph(graph, loss, fr.optimizers.SGD(0.5), device=device)

    def layer(name, x):
        return torch.nn.functional.linear(x, theirs[f"{name}.weight"], theirs[f"{name}.bias"])

    batch = {"x": activations(20, 96), "y": activations(20, 8)}
    for _ in range(3):
        xs = torch.tensor(batch["x"])
        expected = layer("head", (layer("base", xs) + layer("up", layer("down", xs))).tanh()) - torch.tensor(batch["y"])
        optimizer.zero_grad()
        expected.square().mean().backward()
        optimizer.step()
        assert_close(training.execute(batch)["loss"], expected.square().mean())
    for name, value in graph.state_dict().items():
        assert_close(value, theirs[name], label=name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_slices_of_rows_are_never_whole_in_memory(dtype, device):
    q, w = Kind(4, 32, "table").draw(4100, 512)
    graph, x = fr.Graph(dtype=dtype), activations(3, 512)
    weight, rows = graph.parameter("w", q.shape, q), graph.input("rows", ("rows", 512), dtype)
    outputs = {
        "product": rows @ weight[3:].T,
        "named": rows @ weight[: rows.shape[0]].T,
        "stepped": weight[90:2:-7] * 1,
        "listed": weight[graph.input("at", (2,), "int64")],
    }
    inference = fr.InferenceGraph(graph, device=device, outputs=outputs)
    results = inference.execute({"rows": x, "at": [-1, 5]})
    for name, expected in zip(outputs, [x @ w[3:].T, x @ w[:3].T, w[90:2:-7], w[[-1, 5]]], strict=True):
        assert_close(np.asarray(results[name], np.float32), expected, label=name)
    if device == "cpu":
        assert inference.device_memory_size < w.size * np.dtype(dtype).itemsize * 0.75
