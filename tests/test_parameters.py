"""Sharing, writing and freezing weights."""

import numpy as np
import pytest
from harness import assert_close
from networks import bits_of, losses, samples, trainer

import ferrule as fr
from ferrule.layers import BatchNormalization, FullyConnected
from ferrule.optimizers import SGD


def changed_by_steps(training):
    before = bits_of(training.graph.state_dict())
    losses(training, 2)
    return {name for name, bits in bits_of(training.graph.state_dict()).items() if bits != before[name]}


def test_a_weight_used_twice_is_updated_once_and_stays_shared(device, tmp_path):
    graph = fr.Graph()
    layer = FullyConnected(1, bias=False, init=3, name="tied")
    training = fr.TrainingGraph(graph, layer(layer(graph.constant([2.0]))).sum(), SGD(0.125), device=device)
    training.save(tmp_path / "run")
    for each in (training, fr.TrainingGraph.load(tmp_path / "run", device=device)):
        assert each.gradients({})["tied.weight"].item() == 12
        each.execute({})
        assert {name: x.item() for name, x in each.graph.state_dict().items()} == {"tied.weight": 1.5}


def test_a_weight_tied_through_its_transpose(device):
    graph, layer = fr.Graph(seed=0), FullyConnected(19, bias=False)
    loss = ((layer(graph.input("x", (5, 70))) @ layer.weight) ** 2).sum() / 2
    training, x = fr.TrainingGraph(graph, loss, SGD(0.01), device=device), np.random.default_rng(0).normal(size=(5, 70))
    w = layer.weight.numpy().astype(np.float64)
    for _ in range(2):
        training.execute({"x": x})
        y = x @ w.T @ w
        w = w - 0.01 * w @ (x.T @ y + y.T @ x)
    assert_close(layer.weight.numpy(), w)


def test_every_executable_sees_the_newest_weights(device):
    """Two graphs share a layer. They train and infer in turn, in other layouts and on other devices."""
    layer, x = FullyConnected(35, bias=False, name="shared"), np.ones((3, 70), np.float32)
    first, second = fr.Graph(seed=0), fr.Graph(seed=1)
    y = first.output("y", layer(first.input("x", ("batch", 70))))
    layer(second.input("x", ("batch", 70)))
    second.output("y", second.inputs["x"][:, :35] @ (layer.weight * 2))
    trainers = [
        fr.TrainingGraph(first, y.sum(), SGD(0.25), device=device),
        fr.TrainingGraph(second, layer.weight.sum(), SGD(0.75), device="cpu"),
    ]
    direct, derived = fr.InferenceGraph(first, device="cpu"), fr.InferenceGraph(second, device=device)
    w = layer.weight.numpy()
    for action in (0, 0, 1, "write", 1, 0, "write", "write", 0):
        if action == "write":
            layer.weight.write(w := w[::-1] + 1)
        else:
            for _ in range(2):
                trainers[action].execute({"x": x})
            w = w - 1.5
        for rows in (3, 1):
            assert_close(direct.execute({"x": x[:rows]})["y"], x[:rows] @ w.T)
            assert_close(derived.execute({"x": x[:rows]})["y"], x[:rows, :35] @ (w * 2))
    assert_close(first.state_dict()["shared.weight"], w)


def test_equal_parameters_stay_apart(device):
    graph = fr.Graph()
    a, b = graph.parameter("a", (2,), 1), graph.parameter("b", (2,), 1)
    fr.TrainingGraph(graph, (a + 2 * b).sum(), SGD(1), device=device).execute({})
    assert (list(a.numpy()), list(b.numpy())) == ([0, 0], [-1, -1])


def test_a_batch_norm_used_twice_moves_its_statistics_twice(device):
    graph, layer = fr.Graph(), BatchNormalization(momentum=0.5)
    x = graph.constant([[1.0], [3.0]])
    fr.TrainingGraph(graph, (layer(x) * layer(x * 4)).sum(), SGD(0), device=device).execute({})
    assert layer.running_mean.numpy() == (2 / 2 + 8) / 2


def test_freezing_takes_effect_at_the_next_step(device):
    training = trainer(device)
    parameters = training.graph.parameters
    assert changed_by_steps(training) == set(parameters)
    parameters.select("*", exclude="last.*").freeze()
    assert changed_by_steps(training) == {"last.weight", "last.bias"}
    parameters.select("norm.*").unfreeze()
    parameters["last.bias"].trainable = False
    assert changed_by_steps(training) == set(parameters) - {"first.weight", "last.bias"}


def test_a_frozen_batch_norm_runs_as_in_inference(device):
    graph = fr.Graph()
    y = BatchNormalization(epsilon=0)(graph.input("x", (2, 1)))
    graph.parameters.freeze()
    results = fr.TrainingGraph(graph, y.sum(), SGD(1), device=device).execute({"x": [[1], [5]]})
    assert float(results["loss"]) == 6


def test_choosing_parameters_does_not_change_the_mode(device):
    training = trainer(device, parameters=["last.w*"])
    assert changed_by_steps(training) == {"last.weight", "norm.running_mean", "norm.running_var"}
    assert set(training.gradients(samples())) == {"last.weight"}


def test_selections():
    parameters = trainer("cpu").graph.parameters
    assert list(parameters.select("*.weight", "last.*", exclude=["norm.*"])) == [
        "first.weight",
        "last.weight",
        "last.bias",
    ]
    assert "nothing" not in parameters
    with pytest.raises(fr.UnknownNameError, match="no parameter matches 'head"):
        parameters.select("last.*", "head.*")
    with pytest.raises(fr.UnknownNameError, match="no parameter is left"):
        parameters.select("last.*", exclude="*")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_weights_train(dtype, device):
    graph = fr.Graph(dtype=dtype)
    w = graph.parameter("w", (19,), 1)
    training = fr.TrainingGraph(graph, (w * w).sum(), SGD(0.125, momentum=0.5), device=device)
    assert [float(training.execute({})["loss"]) for _ in range(2)] == [19, 19 * 0.75**2]
    assert w.numpy().dtype == dtype
    assert (w.numpy() == 0.4375).all()
