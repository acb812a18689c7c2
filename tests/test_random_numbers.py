"""Dropout and random tensors: fresh in every run, and repeatable from the seed."""

import numpy as np
import pytest

import ferrule as fr
from ferrule.layers import Dropout

ONES = {"x": np.ones((64, 64), np.float32)}


def dropping(device, graph_seed=0, rate=0.5, **settings):
    graph = fr.Graph(seed=graph_seed)
    x, layer = graph.input("x", (64, 64)), Dropout(rate, **settings)
    y = graph.output("y", layer(x))
    outputs = {"y": y, "gradient": fr.gradient(y, x), "again": layer(x), "fixed": layer(x, training=False)}
    return fr.TrainingGraph(graph, y.sum(), fr.optimizers.SGD(0), device=device, outputs=outputs)


def masks(training, runs=2):
    return np.array([training.execute(ONES)["y"] for _ in range(runs)])


def test_masks_are_fresh_and_follow_the_seed(device):
    first, second = both = masks(dropping(device))
    assert set(both.flat) == {0, 2}
    assert np.mean(first == second) == pytest.approx(0.5, abs=0.04)
    assert np.array_equal(both, masks(dropping("cpu")))
    assert not np.array_equal(both, masks(dropping(device, graph_seed=1)))


def test_a_layers_own_seed_replaces_the_graphs(device):
    assert np.array_equal(masks(dropping(device, 1, seed=7)), masks(dropping(device, 2, seed=7)))


def test_the_gradient_has_the_same_mask_and_inference_has_none(device):
    training = dropping(device, rate=0.2)
    results = {name: np.asarray(x) for name, x in training.execute(ONES).items()}
    assert np.mean(results["y"] == 0) == pytest.approx(0.2, abs=0.03)
    assert results["y"].max() == 1.25
    assert np.array_equal(results["gradient"], results["y"])
    assert not np.array_equal(results["again"], results["y"])
    assert np.array_equal(results["fixed"], ONES["x"])
    assert np.array_equal(fr.InferenceGraph(training.graph, device=device).execute(ONES)["y"], ONES["x"])


def test_random_tensors_have_their_distributions(device):
    graph, count = fr.Graph(seed=0), 100_000
    outputs = {"uniform": graph.random_uniform((count,)), "normal": graph.random_normal((count,))}
    inference = fr.InferenceGraph(graph, device=device, outputs=outputs)
    uniform, normal, later, _ = (np.asarray(x) for _ in range(2) for x in inference.execute({}).values())
    assert 0 <= uniform.min() < uniform.max() < 1
    assert np.histogram(uniform, 10, (0, 1))[0] == pytest.approx([count / 10] * 10, rel=0.04)
    assert [np.mean(normal**power) for power in (1, 2, 3, 4)] == pytest.approx([0, 1, 0, 3], abs=0.1)
    correlations = np.corrcoef([uniform, np.roll(uniform, 1), normal, later])
    assert np.abs(correlations - np.eye(4)).max() < 0.015


@pytest.mark.parametrize(
    ("init", "mean", "deviation"),
    [("uniform", 0.5, 12**-0.5), ("normal", 0, 1), ("glorot_uniform", 0, 0.05), ("xavier", 0, 0.05)],
)
def test_initializers(init, mean, deviation):
    values = fr.Graph(seed=0).parameter("w", (60, 20, 10), init).numpy()
    assert values.mean() == pytest.approx(mean, abs=0.03 * deviation)
    assert values.std() == pytest.approx(deviation, rel=0.03)


def test_first_values_depend_on_the_seed_and_the_name_alone():
    def drawn(seed, *names):
        graph = fr.Graph(seed=seed)
        return [graph.parameter(name, (3,)).numpy().tolist() for name in names][-1]

    assert drawn(0, "a") == drawn(0, "b", "a")
    assert drawn(0, "a") not in (drawn(1, "a"), drawn(0, "b"), drawn(None, "a"))


def test_an_executable_that_could_not_be_made_changes_no_random_number():
    def second_draw(fail):
        graph = fr.Graph(seed=0)
        y = graph.output("y", graph.random_uniform((4,)))
        first = fr.InferenceGraph(graph, device="cpu").execute({})["y"]
        if fail:
            with pytest.raises(fr.ShapeError):
                fr.TrainingGraph(graph, y, fr.optimizers.SGD(0), device="cpu")
        second = fr.InferenceGraph(graph, device="cpu").execute({})["y"]
        assert not np.array_equal(first, second)
        return second

    assert np.array_equal(second_draw(fail=True), second_draw(fail=False))
