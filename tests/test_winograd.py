"""3x3 convolutions that a CPU computes by Winograd's method."""

import numpy as np
import pytest
import torch
from harness import Case, Looser, Named, check, normal, to_torch
from torch import nn

import ferrule as fr
from ferrule.backends.cpu import legalize
from ferrule.layers import Activation, Convolution, Sequential

LOOSER = Looser(3e-5, "the transforms magnify rounding errors")


@pytest.fixture
def sides(monkeypatch, empty_cache):
    """The side of the patches of each convolution that is compiled this way."""
    found, convolve = [], legalize.convolve_in_patches
    monkeypatch.setattr(legalize, "convolve_in_patches", lambda *given: found.append(given[-1]) or convolve(*given))
    return found


@pytest.mark.parametrize(
    ("shape", "padding", "expected"),
    [((Named("batch", 3), 64, Named("height", 15), 13), 1, [4, 4]), ((Named("batch", 21), 128, 8, 8), 0, [2, 4])],
    ids=["ragged", "small"],
)
def test_values_and_gradients(shape, padding, expected, target, sides):
    if target == "gpu":
        pytest.skip("cuDNN chooses its own method")
    ours = Sequential(Convolution(shape[1], 3, padding=padding), Activation("tanh"))
    theirs = nn.Sequential(nn.Conv2d(shape[1], shape[1], 3, padding=padding), nn.Tanh())
    check(Case("winograd", ours, theirs, [normal(*shape)], tolerance=LOOSER), target)
    assert sorted(sides) == expected


def test_the_error_and_the_switch(sides, monkeypatch):
    graph, x = fr.Graph(seed=0), np.random.default_rng(0).normal(size=(2, 256, 16, 16)).astype(np.float32)
    graph.output("y", Convolution(64, 3, padding=1, bias=False, name="c")(graph.input("x", x.shape)))
    exact = torch.conv2d(to_torch(x), to_torch(graph.parameters["c.weight"].numpy()), padding=1).numpy()

    def error():
        return (
            abs(np.asarray(fr.InferenceGraph(graph, device="cpu").execute({"x": x})["y"]) - exact).max() / exact.max()
        )

    assert error() < 2e-5
    monkeypatch.setenv("FERRULE_DISABLE", "winograd")
    assert error() < 1e-6
    assert sides == [4]
