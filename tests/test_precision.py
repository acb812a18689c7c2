"""Mixed precision rounds just what docs/precision.md says, on every device."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import CPU_TARGETS
from guards import guarded
from harness import Case, Named, Trial, all_cases, assert_close, normal, to_numpy, to_torch
from rounding import MixedPrecision, rounded, rounding
from torch import nn

import ferrule as fr
from ferrule import layers
from ferrule.backends.cpu import gemm, targets
from ferrule.core.dtypes import DataType
from ferrule.lang.math import fma

PRECISIONS = ["bfloat16", "float16", "tf32"]
SPACING = {"bfloat16": 2**-7, "float16": 2**-10, "tf32": 2**-10}
CASES = {case.name: case for case in all_cases()}
CASES |= {
    case.name: case
    for case in (  # Sizes at which a GPU uses its tensor cores.
        Case("large-linear", layers.FullyConnected(264), nn.Linear(136, 264), [normal(Named("batch", 200), 136)]),
        Case("large-odd-linear", layers.FullyConnected(263), nn.Linear(135, 263), [normal(Named("batch", 199), 135)]),
        Case(
            "wide-image", layers.Convolution(24, 3, padding=1), nn.Conv2d(16, 24, 3, padding=1), [normal(3, 16, 9, 8)]
        ),
        Case("wide-strided", layers.Convolution(9, 3, stride=2), nn.Conv2d(19, 9, 3, stride=2), [normal(3, 19, 7, 8)]),
    )
}


def cases(names):
    return pytest.mark.parametrize("case", [CASES[name] for name in names.split()], ids=str)


def results(case, device, precision):
    """Each output of the case's graph, with PyTorch's under the same roundings."""
    trial = Trial(case)
    with guarded(device) as guards:
        feed = {name: guards.fenced(array) for name, array in (trial.inputs | trial.cotangents).items()}
        outputs = fr.InferenceGraph(trial.graph, device=device, precision=precision).execute(feed)
        actual = {name: np.array(x) for name, x in outputs.items()}
    with MixedPrecision(precision):
        expected, _ = trial.expected()
    return [(name, actual[name], to_numpy(x)) for name, x in expected.items()]


def assert_same_roundings(case, device, precision):
    """Nearly all elements agree as float32 does. A sum that lies at a tie may have been rounded the other way."""
    for name, actual, expected in results(case, device, precision):
        assert actual.dtype == np.float32
        assert_close(actual, expected, SPACING[precision], name)
        differs = np.abs(actual - expected) > 1e-5 * np.abs(expected).max(initial=0)
        assert differs.sum() <= max(1, 0.02 * differs.size), f"{name}: {differs.mean():.0%} of its elements differ"


def distance(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def assert_closer_than_a_rounding(case, device, precision):
    """For several products in a row, where a tie that falls the other way spreads."""
    for name, actual, expected in results(case, device, precision):
        assert distance(actual, expected) < SPACING[precision] / 20, (name, distance(actual, expected))


@pytest.mark.parametrize("precision", PRECISIONS)
@cases("matmul-ragged matmul-fully-connected")
def test_a_product_and_its_gradients(case, precision, device):
    assert_same_roundings(case, device, precision)


@pytest.mark.parametrize("precision", PRECISIONS)
@cases("convolution-1d")
def test_a_convolution_and_its_gradients_on_a_cpu(case, precision):
    assert_same_roundings(case, "cpu", precision)


@cases("convolution-depthwise")
def test_a_product_that_is_decomposed(case, device):
    assert_same_roundings(case, device, "bfloat16")


library_cases = cases(
    "matmul-large matmul-large-batched matmul-wide-weight large-linear large-odd-linear wide-image wide-strided "
    "convolution-2d convolution-3d convolution-grouped convolution-uneven-padding convolution-transposed-2d "
    "convolution-named-space convolution-one-channel convolution-1d"
)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@library_cases
def test_the_gpu_libraries_in_16_bits(case, precision):
    assert_same_roundings(case, "gpu", precision)


@pytest.mark.gpu
@library_cases
def test_the_gpu_libraries_in_tf32(case):
    """They do the rounding. At awkward sizes a kernel may leave it out, or err by a whole last bit of each operand."""
    exact, _ = Trial(case).expected()
    for name, actual, expected in results(case, "gpu", "tf32"):
        assert distance(actual, to_numpy(exact[name])) < 2 * SPACING["tf32"], name
        if case.name == "large-linear":
            assert distance(actual, expected) < SPACING["tf32"] / 20, name


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_graph_of_16_bit_tensors(dtype, device):
    graph = fr.Graph(seed=0, dtype=dtype)
    image = layers.Convolution(24, 3, name="conv")(graph.input("x", (40, 16, 8, 8), dtype))
    graph.output("y", layers.FullyConnected(160, name="fc")(image.reshape(40, -1)))
    x = np.random.default_rng(0).normal(size=(40, 16, 8, 8)).astype(dtype)
    weights = list(map(to_torch, graph.state_dict().values()))
    expected = F.linear(rounded(F.conv2d(to_torch(x), *weights[:2]), dtype).flatten(1), *weights[2:])
    assert_close(fr.InferenceGraph(graph, device=device).execute({"x": x})["y"], expected, SPACING[dtype])


@pytest.fixture
def pairs(monkeypatch):
    """The target that multiplies pairs. A host without its one instruction runs the rest, and stands in for that."""

    def dot_pairs(a, b, total):
        a, b = ([half.bitcast(DataType.FLOAT32) for half in (x << 16, x & 0xFFFF0000)] for x in (a, b))
        return fma(a[0], b[0], fma(a[1], b[1], total))

    target = targets.TARGETS["avx512bf16"]
    if target not in CPU_TARGETS:
        host = CPU_TARGETS[0]
        target = replace(target, name="pair-schedules", architecture=host.architecture, features=host.features)
        monkeypatch.setattr(gemm, "dot_pairs", dot_pairs)
    monkeypatch.setattr(targets, "host_targets", lambda: (target,))
    monkeypatch.setenv("FERRULE_CPU_TARGET", target.name)


@cases(
    "matmul-both-transposed matmul-broadcast matmul-outer matmul-named matmul-summed-in-parts large-linear "
    "wide-strided convolution-grouped"
)
def test_products_in_pairs(case, pairs):
    assert_same_roundings(case, "cpu", "bfloat16")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_special_values_and_ties_round_as_stated(precision, device):
    tie = 1 + SPACING[precision] / 2
    x = np.array([tie, -tie, tie + SPACING[precision], 7e4, np.inf, -np.inf, np.nan, 0], np.float32)[:, None]
    x = np.append(x, np.array([[0x7FFFFFFF]], np.uint32).view(np.float32), 0)
    graph = fr.Graph()
    graph.output("y", graph.input("x", x.shape) @ graph.input("one", (1, 1)))
    y = fr.InferenceGraph(graph, device=device, precision=precision).execute({"x": x, "one": np.ones((1, 1))})["y"]
    np.testing.assert_array_equal(y, rounded(torch.from_numpy(x), precision).numpy())


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_an_activation_between_products_is_stored_once(precision, device):
    """The gradient of tanh reads the rounded result, and the first bias's gradient sums the rounded gradient."""

    def network(x):
        hidden = fr.tanh(layers.FullyConnected(24, name="first")(x))
        return layers.FullyConnected(9, name="last")(hidden)

    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.y = rounded(x.tanh(), precision)
            return context.y.clone()

        @staticmethod
        def backward(context, dy):
            return rounded(dy * (1 - context.y**2), precision)

    class Reference(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(17, 24), nn.Linear(24, 9)

        def forward(self, x):
            return self.last(Tanh.apply(self.first(x)))

    assert_closer_than_a_rounding(Case("tanh", network, Reference(), [normal(40, 17)]), device, precision)


@pytest.mark.parametrize("activation", ["none", "relu"])
def test_the_gradient_of_a_maximum_still_finds_its_operand(activation, device):
    """What a ReLU passes on is rounded, so that the pooling meets ties which float32 would not have."""

    def network(x):
        hidden = layers.Activation(activation)(layers.Convolution(5, 3, name="0")(x))
        return layers.Convolution(4, 3, name="1")(layers.Pooling("max", 2)(hidden))

    class Reference(nn.ModuleList):
        def forward(self, x):
            hidden = rounding(self[0](x).relu(), value="bfloat16") if activation == "relu" else self[0](x)
            return self[1](F.max_pool1d(hidden, 2))

    reference = Reference([nn.Conv1d(3, 5, 3), nn.Conv1d(5, 4, 3)])
    inputs = [normal(4, 3, 22, mean=1, deviation=0.02 if activation == "relu" else 1)]
    assert_closer_than_a_rounding(Case("pooled", network, reference, inputs), device, "bfloat16")


def test_a_residual_stream_and_a_softmax_stay_float32(device):
    def network(x):
        stream = x + layers.FullyConnected(12, name="0")(x)
        chances = layers.Softmax()(layers.FullyConnected(12, name="1")(stream))
        return fr.stack([stream, chances, layers.FullyConnected(12, name="2")(chances)])

    class Reference(nn.ModuleList):
        def forward(self, x):
            stream = x + self[0](x)
            chances = self[1](stream).softmax(-1)
            return torch.stack([stream, chances, self[2](chances)])

    reference = Reference(nn.Linear(12, 12) for _ in range(3))
    assert_closer_than_a_rounding(Case("residual", network, reference, [normal(30, 12)]), device, "bfloat16")


@pytest.mark.parametrize(("precision", "length"), [("tf32", 9), ("bfloat16", 260)])
def test_attention_rounds_the_operands_of_its_two_products(precision, length, device):
    def reference(q, k, v):
        return (q @ k.mT / 6**0.5).softmax(-1) @ v

    case = Case("attention", layers.Attention(), reference, [normal(1, 2, length, 6)] * 3)  # Not a size for cuDNN.
    assert_closer_than_a_rounding(case, device, precision)


def test_a_loop_rounds_its_operands_and_keeps_its_state_in_float32(device):
    def reference(x, weight_ih_l0, weight_hh_l0):
        h = c = torch.zeros(len(x), 8, dtype=x.dtype)
        outputs = []
        for driven in F.linear(x, weight_ih_l0).unbind(1):
            i, f, g, o = (driven + h @ weight_hh_l0.T).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            outputs.append(h)
        return torch.stack(outputs, 1)

    case = Case("lstm", layers.LSTM(8, bias=False), reference, [normal(5, 4, 7)])
    assert_closer_than_a_rounding(case, device, "bfloat16")


@cases("matmul-float64 matmul-int32")
def test_other_types_are_left_alone(case, device):
    trial = Trial(case)
    inference = fr.InferenceGraph(trial.graph, device=device, precision="bfloat16")
    assert_close(inference.execute(trial.inputs | trial.cotangents)["result0"], trial.expected()[0]["result0"])


def test_each_precision_has_its_own_place_in_the_cache(empty_cache):
    graph = fr.Graph(seed=0)
    graph.output("y", layers.FullyConnected(3)(graph.input("x", (2, 5))))
    feed = {"x": np.linspace(0, 1, 10, dtype=np.float32).reshape(2, 5)}
    runs = [fr.InferenceGraph(graph, device="cpu", precision=p).execute(feed)["y"] for p in [None, *PRECISIONS]]
    assert len({np.asarray(y).tobytes() for y in runs}) == 4


def test_the_rounded_copy_of_a_weight_follows_the_weight(device):
    graph = fr.Graph(seed=0)
    graph.output("y", layers.FullyConnected(3, bias=False, name="fc")(graph.input("x", (3, 3))))
    inference = fr.InferenceGraph(graph, device=device, precision="bfloat16")
    for seed in range(2):
        weight = np.random.default_rng(seed).normal(size=(3, 3)).astype(np.float32)
        graph.parameters["fc.weight"].write(weight)
        expected = rounded(torch.from_numpy(weight.T), "bfloat16").numpy()
        np.testing.assert_array_equal(inference.execute({"x": np.eye(3)})["y"], expected)
        np.testing.assert_array_equal(graph.parameters["fc.weight"].numpy(), weight)


@pytest.mark.parametrize("precision", ["half", "BFLOAT16", 16, np.float16])
def test_an_unknown_precision_is_refused(precision):
    graph = fr.Graph()
    graph.output("y", graph.input("x", (1,)))
    with pytest.raises(fr.ArgumentError, match=r"is not a Precision\. Choose one of .*'bfloat16'"):
        fr.InferenceGraph(graph, device="cpu", precision=precision)
