"""Exchanging weights with PyTorch and with safetensors files."""

import numpy as np
import pytest
import torch
from harness import assert_close
from networks import bits_of
from safetensors.torch import load_file, save_file
from torch import nn

import ferrule as fr
from ferrule.layers import BatchNormalization, Convolution, FullyConnected, Sequential


@pytest.fixture
def graph():
    graph = fr.Graph(seed=0)
    network = Sequential(Convolution(40, 3), BatchNormalization(), FullyConnected(50))
    graph.output("y", network(graph.input("x", (2, 5, 6, 22))))
    return graph


@pytest.fixture
def module():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(5, 40, 3), nn.BatchNorm2d(40), nn.Linear(20, 50)).eval()


def assert_holds(graph, module):
    for name, values in graph.state_dict().items():
        np.testing.assert_array_equal(values, module.state_dict()[name].float().numpy(), name)


def test_names_shapes_and_first_values_are_pytorchs(graph, module):
    ours, theirs = graph.state_dict(), module.state_dict()
    assert set(theirs) - set(ours) == {"1.num_batches_tracked"}
    for name, values in ours.items():
        assert values.shape == theirs[name].shape
        assert np.abs(values).max() == pytest.approx(theirs[name].abs().max().item(), rel=0.15)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_weights_load_from_a_module_and_from_its_file(graph, module, dtype, tmp_path):
    save_file(module.to(dtype).state_dict(), tmp_path / "weights")
    graph.load_state_dict(tmp_path / "weights")
    assert_holds(graph, module)
    nn.init.normal_(module[0].weight)
    graph.load_state_dict(module.to(memory_format=torch.channels_last).state_dict())
    assert_holds(graph, module)


def test_tensors_that_require_gradients_load_too(graph, module):
    graph.load_state_dict(module.state_dict(keep_vars=True))
    assert_holds(graph, module)


def test_pytorch_reads_a_saved_graph(graph, module, tmp_path, device):
    graph.save(tmp_path / "graph")
    module.load_state_dict(load_file(tmp_path / "graph"))
    x = torch.randn(2, 5, 6, 22)
    assert_close(fr.InferenceGraph(graph, device=device).execute({"x": x})["y"], module(x))


def test_values_are_copied_both_ways(graph, module):
    graph.load_state_dict(module.state_dict())
    before = bits_of(graph.state_dict())
    nn.init.zeros_(module[0].weight)
    graph.state_dict()["0.weight"][...] = 1
    assert bits_of(graph.state_dict()) == before


def test_a_load_that_fails_writes_nothing(graph, module):
    before, weights = bits_of(graph.state_dict()), module.state_dict()
    with pytest.raises(fr.ShapeError, match=r"2.bias: expected values of shape \(50,\), but got \(7,\)"):
        graph.load_state_dict(weights | {"2.bias": torch.zeros(7)}, strict=False)
    weights["extra"] = weights.pop("2.bias")
    with pytest.raises(fr.UnknownNameError, match=r"Missing: '2.bias'. Not in the graph: 'extra'"):
        graph.load_state_dict(weights)
    with pytest.raises(fr.DataTypeError, match="state_dict"):
        graph.load_state_dict(module)
    assert bits_of(graph.state_dict()) == before


def test_ignoring_a_head_keeps_the_rest_strict(graph, module):
    head = graph.state_dict()["2.weight"]
    weights = module.state_dict() | {"2.weight": torch.zeros(7, 20)}
    graph.load_state_dict(weights, ignore="2.*")
    assert np.array_equal(graph.state_dict()["2.weight"], head)
    assert np.array_equal(graph.state_dict()["0.weight"], weights["0.weight"])
    del weights["0.bias"]
    with pytest.raises(fr.UnknownNameError, match=r"Missing: '0.bias'"):
        graph.load_state_dict(weights, ignore=["2.*"])
    graph.load_state_dict({"0.bias": np.ones(40), "extra": np.ones(1)}, strict=False)
    assert (graph.state_dict()["0.bias"] == 1).all()
