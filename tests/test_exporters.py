"""Small modules through both of PyTorch's exporters: what they take apart is put together again."""

import copy
import gc
import math
import tracemalloc
import warnings
from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
from harness import assert_close
from torch import nn
from torch.nn import functional

import ferrule as fr
from ferrule.ir.composite import Composite
from ferrule.runtime import executable

WIDTH, HEADS, SIZE = 32, 4, 8
EXPORTERS = ["dynamo", "torchscript"]


def heads(x):
    return x.reshape(x.shape[0], x.shape[1], -1, SIZE).transpose(1, 2)


class Encoder(nn.Module):
    """As BERT, with its mask of the lowest float."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x, mask):
        scores = heads(self.q(x)) @ heads(self.k(x)).transpose(-1, -2) / math.sqrt(SIZE)
        weights = (scores + (1 - mask[:, None, None].to(x.dtype)) * torch.finfo(x.dtype).min).softmax(-1)
        return functional.gelu(self.out(self.norm(x + (weights @ heads(self.v(x))).transpose(1, 2).flatten(2))))


class Decoder(nn.Module):
    """As Llama, with grouped queries, and with GPT-2's GELU at the end."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, n, bias=False) for n in (WIDTH, WIDTH // 2, WIDTH // 2))
        self.gain = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x, mask):
        x = self.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        positions = torch.arange(x.shape[1]) * mask
        angles = positions[:, None, :, None].to(x.dtype) * 0.5 ** (torch.arange(SIZE) % (SIZE // 2))

        def turned(y):
            return y * angles.cos() + torch.cat([-y[..., SIZE // 2 :], y[..., : SIZE // 2]], -1) * angles.sin()

        def repeated(y):
            return y[:, :, None].expand(-1, -1, 2, -1, -1).reshape(y.shape[0], HEADS, -1, SIZE)

        q, k, v = turned(heads(self.q(x))), repeated(turned(heads(self.k(x)))), repeated(heads(self.v(x)))
        y = functional.silu(functional.scaled_dot_product_attention(q, k, v, is_causal=True))
        return 0.5 * y * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * torch.pow(y, 3.0))))


EXPECTED = {
    Encoder: {"Attention": 1, "Gelu": 1, "Normalize": 1, "MatMul": 4},
    Decoder: {"Attention": 1, "Gelu": 1, "RMSNormalize": 1, "Rotate": 2, "Silu": 1, "MatMul": 3},
}


def batch(length, samples=3):
    """The second sample ends early, and the third hides every key."""
    generator = np.random.default_rng(length)
    mask = np.arange(length) < np.array([length, length // 2, 0])[:samples, None]
    return {"x": generator.standard_normal((samples, length, WIDTH), np.float32), "mask": mask.astype(np.int64)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives a module and its file."""

    @cache
    def export(kind, exporter):
        if exporter == "dynamo":
            pytest.importorskip("onnxscript")
        torch.manual_seed(0)
        module, path = kind().eval(), tmp_path_factory.mktemp("exported") / "model.onnx"
        axes = {name: {0: "batch", 1: "length"} for name in ("x", "mask")}
        # Opset 14 has no operator for a layer normalization or a GELU.
        settings = {"dynamic_shapes": axes} if exporter == "dynamo" else {"dynamic_axes": axes, "opset_version": 14}
        example = tuple(map(torch.from_numpy, batch(5).values()))
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, example, path, input_names=list(axes), dynamo=exporter == "dynamo", **settings)
        return module, path

    return export


def composites(graph):
    values = fr.InferenceGraph(graph, device="cpu")._main().executable.function.values
    return [value for value in values if isinstance(value.op, Composite)]


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("kind", EXPECTED)
def test_composites_are_found(exported, kind, exporter):
    found = composites(fr.onnx.load(exported(kind, exporter)[1]))
    assert Counter(type(value.op).__name__ for value in found) == EXPECTED[kind]
    (attention,) = (value for value in found if type(value.op).__name__ == "Attention")
    assert attention.op.causal == (kind is Decoder)
    assert attention.shape[1:3] == ((2, 2) if kind is Decoder else (HEADS, 1))


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("kind", EXPECTED)
def test_results_and_gradients_are_pytorchs(exported, kind, exporter, device):
    module, path = exported(kind, exporter)
    graph, inputs = fr.onnx.load(path), batch(7)
    (y,) = graph.outputs.values()
    outputs = {"y": y, "gradient": fr.gradient((y * y).sum(), graph.inputs["x"])}
    results = fr.InferenceGraph(graph, device=device, outputs=outputs).execute(inputs)

    x = torch.from_numpy(inputs["x"]).double().requires_grad_()
    expected = copy.deepcopy(module).double()(x, torch.from_numpy(inputs["mask"]))
    assert_close(results["y"], expected)
    assert_close(results["gradient"], torch.autograd.grad((expected * expected).sum(), x)[0])


def test_the_launches_are_those_of_the_same_model_from_layers(exported):
    def kernels(graph):
        inference = fr.InferenceGraph(graph, device="cpu")
        inference.compile({"batch": 3, "length": 7})
        return Counter(launch.routine for launch in inference._main().executable._current.plan.program.step)

    g = fr.Graph()
    x, mask = g.input("x", ("batch", "length", WIDTH)), g.input("mask", ("batch", "length"), "int64")
    q, k, v = (fr.layers.FullyConnected(WIDTH)(x).reshape(*x.shape[:2], HEADS, SIZE).swapaxes(1, 2) for _ in range(3))
    added = (1 - mask[:, None, None].astype("float32")) * float(np.finfo(np.float32).min)
    h = fr.layers.LayerNormalization()(x + fr.layers.Attention()(q, k, v, mask=added).swapaxes(1, 2).reshape(x.shape))
    g.output("y", fr.layers.Activation("gelu")(fr.layers.FullyConnected(WIDTH)(h)))
    for exporter in EXPORTERS:
        assert kernels(fr.onnx.load(exported(Encoder, exporter)[1])).total() == kernels(g).total()


def test_new_lengths_in_a_bucket_compile_nothing_and_take_no_memory(exported, monkeypatch):
    module, path = exported(Encoder, "torchscript")
    inference = fr.InferenceGraph(fr.onnx.load(path), device="cpu")
    inference.execute(batch(512, 1))
    monkeypatch.setattr(executable, "compile_function", None)
    reserved, held = inference.device_memory_size, []
    gc.collect()  # It empties Python's lists of free objects, whose reuse would not be traced.
    tracemalloc.start()
    try:
        for length in range(257, 512):
            inference.execute(batch(length, 1))
            if length in range(385, 512, 42):  # By the first, each new size takes the place of an old one.
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert inference.device_memory_size == reserved
    # A leak shows in every stretch. One of the interpreter's own tables may grow in any.
    assert min(np.diff(held)) < 42 * 16, held
    (result,) = inference.execute(batch(511, 1)).values()
    assert_close(result, module(*map(torch.from_numpy, batch(511, 1).values())))
