"""What a GPU does only at larger sizes: runs of elements, teams of many warps, and cuDNN's attention."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import Case, Named, Trial, check, normal, to_numpy
from rounding import MixedPrecision
from torch import nn

import ferrule as fr
from ferrule import layers
from ferrule.passes import overwriting

pytestmark = pytest.mark.gpu


def attention(name, *shapes, causal=False):
    def theirs(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    return Case(name, layers.Attention(causal=causal), theirs, [normal(*shape) for shape in shapes])


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x, need_weights=False)[0]


def joined(concatenate):
    return lambda a, b: concatenate([a, 2 * b, a[:, 3:]], 1)


LOOPS = [
    Case("rows-in-registers", layers.LayerNormalization(), nn.LayerNorm(776), [normal(Named("batch", 37), 776)]),
    Case("rows-and-columns", layers.LayerNormalization(), nn.LayerNorm(136), [normal(Named("batch", 3), 1101, 136)]),
    Case("long-rows", layers.Softmax(), nn.Softmax(-1), [normal(3, 1800 * 4)]),
    Case("long-odd-rows", layers.Softmax(), nn.Softmax(-1), [normal(1100, Named("length", 131))]),
    Case("columns-in-chunks", lambda x: x.sum(0), lambda x: x.sum(0), [normal(Named("batch", 2051), 44)]),
    Case("columns-twice", layers.Softmax(axis=1), nn.Softmax(1), [normal(3, 67, 100)]),
    Case("runs-across-joins", joined(fr.concatenate), joined(torch.cat), [normal(150, 39), normal(150, 45)]),
]
FUSED = [
    attention("grouped", (Named("batch", 3), 4, 70, 24), *[(Named("batch", 3), 2, 45, 24)] * 2),
    attention("named-length", *[(Named("batch", 3), 2, Named("length", 77), 64)] * 3, causal=True),
    Case("one-projection", layers.MultiheadAttention(4), SelfAttention(128, 4, batch_first=True), [normal(2, 96, 128)]),
]


def distance(actual, expected):
    return float(np.linalg.norm(actual - to_numpy(expected)) / np.linalg.norm(to_numpy(expected)))


def distances(case, precision, **settings):
    trial = Trial(case)
    outputs = fr.InferenceGraph(trial.graph, device="gpu", precision=precision, **settings).execute(
        trial.inputs | trial.cotangents
    )
    return {name: distance(outputs[name].numpy(), x) for name, x in trial.expected()[0].items()}


@pytest.mark.parametrize("case", LOOPS, ids=str)
def test_large_loops(case, monkeypatch):
    monkeypatch.setattr("ferrule.backends.cuda.blocks.teams.SMALL", 0)
    monkeypatch.setattr("ferrule.backends.cuda.blocks.runs.UNCACHED", 0)
    check(case, "gpu")


def test_a_result_takes_the_place_of_what_its_last_pass_reads(monkeypatch):
    def scores(softmax):
        return lambda x, w: softmax(x @ w) @ w.T

    monkeypatch.setattr(overwriting, "HUGE", 0)
    check(Case("heir", scores(layers.Softmax()), scores(nn.Softmax(-1)), [normal(40, 32), normal(32, 2100)]), "gpu")


@pytest.mark.parametrize("case", FUSED, ids=str)
def test_fused_attention_and_its_gradients(case):
    assert max(distances(case, "bfloat16").values()) < 1e-2


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("rest", [1, 2], ids=["gelu-last", "product-last"])
def test_gelu_in_the_epilogues_of_products(precision, rest, monkeypatch):
    monkeypatch.setattr("ferrule.backends.cuda.rules.gelu.LARGE", 0)
    ours = [layers.FullyConnected(520), layers.Activation("gelu_tanh"), layers.FullyConnected(136)][: 1 + rest]
    theirs = [nn.Linear(264, 520), nn.GELU("tanh"), nn.Linear(520, 136)][: 1 + rest]
    case = Case("gelu", layers.Sequential(*ours), nn.Sequential(*theirs), [normal(Named("batch", 3), 67, 264)])
    assert max(distances(case, precision).values()) < {"bfloat16": 1e-2, "float16": 2e-3}[precision]


def test_small_products_whose_sizes_are_no_whole_runs():
    ours, theirs = layers.FullyConnected(134), nn.Linear(259, 134)
    check(Case("ragged", ours, theirs, [normal(Named("batch", 21), 259)]), "gpu")


def test_a_stem_with_its_strides_folded_into_channels():
    ours, theirs = layers.Convolution(64, 7, stride=2, padding=3), nn.Conv2d(3, 64, 7, 2, 3)
    case = Case("stem", ours, theirs, [normal(Named("batch", 3), 3, 131, 128)])
    assert max(distances(case, "bfloat16").values()) < 1e-2


def test_fused_attention_without_atomics():
    assert max(distances(FUSED[0], "float16", options="deterministic").values()) < 2e-3


def test_attention_reads_nothing_beyond_a_shorter_input():
    graph = fr.Graph()
    x = graph.input("x", ("batch", 2, "length", 64))
    y = layers.Attention(causal=True)(x, x, x)
    graph.output("dx", fr.gradient(y * y, x))
    inference = fr.InferenceGraph(graph, device="gpu", precision="bfloat16")
    inference.execute({"x": np.full((4, 2, 128, 64), np.nan)})
    x = torch.randn(3, 2, 77, 64, generator=torch.manual_seed(0), requires_grad=True)
    F.scaled_dot_product_attention(x, x, x, is_causal=True).square().sum().backward()
    assert distance(inference.execute({"x": x.detach()})["dx"].numpy(), x.grad) < 2e-2


def image_network():
    """A graph, its loss, a batch, and the same network in PyTorch."""
    graph, generator, relu = fr.Graph(), np.random.default_rng(0), layers.Activation("relu")
    first, second = ((layers.Convolution(32, size, bias=False), layers.BatchNormalization()) for size in (3, 1))
    y = layers.Sequential(*first, relu, *second)(graph.input("x", ("batch", 16, 28, 28)))
    torch.manual_seed(0)
    first, second = ((nn.Conv2d(n, 32, size, bias=False), nn.BatchNorm2d(32)) for n, size in ((16, 3), (32, 1)))
    twin = nn.Sequential(*first, nn.ReLU(), *second)
    graph.load_state_dict(twin.state_dict())
    data = {"x": generator.normal(2, 1, (24, 16, 28, 28)), "y": generator.normal(size=(24, 32, 26, 26))}
    return graph, layers.Loss("mean_squared_error")(y, graph.input("y", y.shape)), data, twin


def test_convolutions_and_batch_statistics_in_16_bits():
    graph, loss, data, twin = image_network()
    with MixedPrecision("bfloat16"):
        F.mse_loss(twin.double()(torch.tensor(data["x"])), torch.tensor(data["y"])).backward()
    training = fr.TrainingGraph(graph, loss, fr.optimizers.SGD(1), device="gpu", precision="bfloat16")
    training.execute(data)
    after = graph.state_dict()
    for name, x in twin.named_parameters():
        assert distance(to_numpy(x) - after[name], x.grad) < 2e-2, name
    for number in (1, 4):
        assert distance(after[f"{number}.running_var"] - 0.9, twin[number].running_var - 0.9) < 1e-3


def test_deterministic_training_repeats_its_bits():
    def trained():
        graph, loss, data, _ = image_network()
        training = fr.TrainingGraph(graph, loss, fr.optimizers.Adam(), device="gpu", options="deterministic")
        for _ in range(3):
            training.execute(data)
        return [x.tobytes() for x in graph.state_dict().values()]

    assert trained() == trained()


def test_a_bias_in_the_library_call():
    graph = fr.Graph(seed=0, dtype="bfloat16")
    graph.output("y", layers.FullyConnected(264, name="fc")(graph.input("x", ("batch", 136), "bfloat16")))
    x = np.random.default_rng(0).normal(size=(200, 136)).astype("bfloat16")
    weight, bias = (array.astype(np.float64) for array in graph.state_dict().values())
    y = fr.InferenceGraph(graph, device="gpu").execute({"x": x})["y"].numpy()
    np.testing.assert_allclose(y.astype(np.float64), x.astype(np.float64) @ weight.T + bias, rtol=2**-8, atol=1e-5)


def test_one_row_times_a_matrix_either_way_round():
    check(Case("row", lambda x, w: x @ w @ w.T, lambda x, w: x @ w @ w.T, [normal(1, 264), normal(264, 300)]), "gpu")
