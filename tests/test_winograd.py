"""3x3 convolutions that a CPU computes by Winograd's method."""

import numpy as np
import pytest
import torch
from harness import Case, Looser, Named, check, normal, to_torch
from torch import nn

import ferrule as fr
from ferrule.backends.cpu.winograd import convolution, gradient
from ferrule.backends.cpu.winograd.convolution import IMAGE, WEIGHTS
from ferrule.backends.cpu.winograd.patches import Patches
from ferrule.layers import Activation, Convolution, Sequential

LOOSER = Looser(2e-5, "the transforms magnify rounding errors")


@pytest.fixture
def traced(monkeypatch, empty_cache):
    """The primitives of this method that have been compiled."""
    found = []
    for schedule in (convolution.ProductSchedule, gradient.GradientSchedule):
        monkeypatch.setattr(schedule, "task", lambda self, task=schedule.task: (found.append(self.op), task(self)))
    return found


@pytest.mark.parametrize(
    ("shape", "filters", "padding", "side", "ahead"),
    [
        ((Named("batch", 3), 64, Named("height", 15), 13), 64, 1, 4, WEIGHTS),
        ((Named("batch", 21), 135, 7, 6), 37, 0, 4, IMAGE),
        ((5, 19, 31, Named("width", 30)), 141, 3, 2, WEIGHTS),
        ((Named("batch", 13), 96, 2, 1), 80, 1, 2, IMAGE),
    ],
    ids=["ragged", "odd", "padded", "tiny"],
)
def test_values_and_gradients(shape, filters, padding, side, ahead, target, traced, monkeypatch):
    if target == "gpu":
        pytest.skip("cuDNN chooses its own method")
    monkeypatch.setattr(Patches, "pays", lambda *_: True)
    monkeypatch.setattr(convolution.Plan, "cost", property(lambda p: (p.patches.side, p.ahead) != (side, ahead)))
    monkeypatch.setattr(gradient.PatchGradient, "cost", property(lambda op: op.patches.side != side))
    ours = Sequential(Convolution(filters, 3, padding=padding), Activation("tanh"))
    theirs = nn.Sequential(nn.Conv2d(shape[1], filters, 3, padding=padding), nn.Tanh())
    check(Case("winograd", ours, theirs, [normal(*shape)], tolerance=LOOSER), target)
    assert len(traced) == 3


def test_the_error_and_the_switch(traced, monkeypatch):
    graph, x = fr.Graph(seed=0), np.random.default_rng(0).normal(size=(2, 256, 16, 16)).astype(np.float32)
    y = Convolution(64, 3, padding=1, bias=False, name="c")(graph.input("x", x.shape))
    graph.output("y", y)
    graph.output("dw", fr.gradient((y * y).sum() / 2, [graph.parameters["c.weight"]])[0])
    weight = to_torch(graph.parameters["c.weight"].numpy()).requires_grad_()
    exact = torch.conv2d(to_torch(x), weight, padding=1)
    expected = {"y": exact.detach().numpy(), "dw": torch.autograd.grad(exact, weight, exact)[0].numpy()}

    def error():
        results = fr.InferenceGraph(graph, device="cpu").execute({"x": x})
        return max(abs(np.asarray(results[name]) - right).max() / right.max() for name, right in expected.items())

    assert error() < 5e-6
    assert len(traced) == 2
    monkeypatch.setenv("FERRULE_DISABLE", "winograd")
    assert error() < 1e-6
    assert len(traced) == 2


def test_a_lone_task_is_split_among_threads(traced, monkeypatch):
    monkeypatch.setattr(Patches, "pays", lambda *_: True)
    monkeypatch.setattr(convolution.Plan, "cost", property(lambda p: (p.patches.side, p.ahead) != (4, IMAGE)))
    graph, x = fr.Graph(seed=0), np.random.default_rng(0).normal(size=(1, 512, 20, 17)).astype(np.float32)
    graph.output("y", Convolution(8, 3, padding=1, bias=False, name="c")(graph.input("x", x.shape)))
    runners = [fr.InferenceGraph(graph, device="cpu", threads=threads) for threads in (1, 2)]
    alone, shared = (runner.execute({"x": x})["y"] for runner in runners)
    assert traced[0].plan.grid == (1, 1)
    exact = torch.conv2d(to_torch(x), to_torch(graph.parameters["c.weight"].numpy()), padding=1).numpy()
    np.testing.assert_allclose(shared, exact, atol=1e-5 * exact.max())
    np.testing.assert_array_equal(shared, alone)
