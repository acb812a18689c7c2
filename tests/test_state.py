"""Tensors that an executable keeps between runs."""

import numpy as np
import pytest

import ferrule as fr
from ferrule.runtime.storage import Storage


def runs(inference, count, inputs=None):
    return [np.asarray(inference.execute(inputs or {})["y"]).tolist() for _ in range(count)]


def test_each_executable_has_its_own_state_and_can_reset_it(device):
    graph = fr.Graph()
    count = graph.output("y", graph.state("count", (), "int64", init=5))
    graph.assign(count, count + 1)
    first, second = (fr.InferenceGraph(graph, device=device) for _ in range(2))
    assert (runs(first, 3), runs(second, 1)) == ([5, 6, 7], [5])
    first.reset_state()
    assert (runs(first, 2), runs(second, 1)) == ([5, 6], [6])
    assert graph.state_dict() == {}


def test_all_reads_see_the_values_from_before_the_run(target):
    graph = fr.Graph()
    a, b = graph.state("a", (), init=1), graph.state("b", (), init=2)
    graph.assign(a, b)
    graph.assign(b, a)
    graph.output("y", a)
    assert runs(fr.InferenceGraph(graph, device=target), 3) == [1, 2, 1]


@pytest.mark.parametrize(
    "change",
    [lambda s: s.T, lambda s: s[::-1] + s, lambda s: s @ s % 7, lambda s: s - s.max(0), lambda s: s + s[:, :1]],
    ids=["transposed", "reversed", "squared", "reduced", "broadcast"],
)
def test_a_state_is_not_overwritten_while_it_is_read(change, device):
    graph, expected = fr.Graph(), np.random.default_rng(0).integers(0, 7, (35, 35))
    state = graph.output("y", graph.state("state", expected.shape, init=expected))
    graph.assign(state, change(state))
    assert runs(fr.InferenceGraph(graph, device=device), 3)[2] == change(change(expected)).tolist()


def test_a_scalar_update_can_ride_on_a_product_with_one_column(target):
    graph = fr.Graph()
    x, count = graph.input("x", (1, 5)), graph.state("count", (1, 1))
    graph.output("y", x @ x.T + count)
    graph.assign(count, count + 1)
    assert runs(fr.InferenceGraph(graph, device=target), 2, {"x": np.ones((1, 5))}) == [[[5]], [[6]]]


def test_training_assigns_but_gradients_and_evaluation_do_not(device):
    class Counter(fr.Layer):
        def forward(self, x):
            seen = self.state("seen", ())
            x.graph.assign(seen, seen + x.shape[0])
            return seen + x.sum() * self.parameter("w", ())

    graph, data = fr.Graph(), {"x": np.zeros(3)}
    training = fr.TrainingGraph(graph, Counter()(graph.input("x", ("n",))), fr.optimizers.SGD(1), device=device)
    assert float(training.execute(data)["loss"]) == 0
    training.gradients(data)
    assert training.evaluate(data) == {"loss": 3}
    assert float(training.execute(data)["loss"]) == 3


def test_a_state_stays_on_its_device(device, monkeypatch):
    graph = fr.Graph()
    total = graph.state("total", (3,))
    graph.assign(total, graph.output("total", total + graph.input("x", ("n", 3)).sum(0)))
    inference = fr.InferenceGraph(graph, device=device)
    inference.execute({"x": np.ones((1, 3))})
    monkeypatch.delattr(Storage, "_values")  # The only way to the host.
    assert [inference.execute({"x": np.ones((n, 3))})["total"][0] for n in (2, 1)] == [3, 4]


def test_bad_assignments():
    graph = fr.Graph()
    state, x = graph.state("cache", (2,)), graph.input("x", (3,))
    with pytest.raises(fr.ShapeError, match=r"cache: the state has shape \(2,\), but the value has \(3,\)"):
        graph.assign(state, x)
    with pytest.raises(fr.ArgumentError, match="x: only a tensor from"):
        graph.assign(x, x)
    graph.assign(state, x[1:])
    with pytest.raises(fr.ArgumentError, match="assigned already"):
        graph.assign(state, state)
