"""Products of one operand with several weights become one."""

import numpy as np
import pytest
from harness import assert_close

import ferrule as fr
from ferrule.layers import Activation, Attention, FullyConnected

X = np.random.default_rng(0).standard_normal((2, 19, 24), np.float32)


def attending(*, biases=(True, True, True), after_keys=lambda k: k):
    graph = fr.Graph(seed=0)
    x = graph.input("x", ("batch", "length", 24))
    q, k, v = (
        FullyConnected(n, bias=bias, name=name)(x) for name, n, bias in zip("qkv", (32, 16, 16), biases, strict=True)
    )
    heads = (
        y.reshape(*x.shape[:2], y.shape[2] // 8, 8).swapaxes(1, 2) for y in (q * 0.5, after_keys(k * 2.0), v * 3.0)
    )
    graph.output("y", Attention()(*heads))
    return graph


def run(graph, device, precision="float32"):
    """The result, and the number of launches."""
    inference = fr.InferenceGraph(graph, device=device, precision=precision)
    y = np.array(inference.execute({"x": X})["y"])
    return y, len(inference._main().executable._current.plan.program.step)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_merging_saves_launches_and_rounds_alike(precision, device, monkeypatch):
    y, launches = run(attending(), device, precision)
    monkeypatch.setenv("FERRULE_DISABLE", "merge")
    expected, more = run(attending(), device, precision)
    assert_close(y, expected, 1e-5 if precision == "float32" or device == "cpu" else 2e-2)
    assert launches < more if device == "cpu" else launches == more  # A GPU runs small products side by side.


@pytest.mark.parametrize("settings", [{"biases": (True, False, True)}, {"after_keys": Activation("relu")}])
def test_products_that_go_on_differently_keep_their_epilogues(settings):
    products, attention, transposition = 3, 1, 1
    assert run(attending(**settings), "cpu")[1] == products + attention + transposition


def test_weights_that_another_program_updates_are_not_joined_in_every_run(monkeypatch):
    def launches():
        graph = attending()
        training = fr.TrainingGraph(graph, graph.outputs["y"].sum(), fr.optimizers.SGD(0.1), device="cpu")
        training.accumulate({"x": X})
        (ran,) = filter(None, (routine.executable._current for routine in training._made.values()))
        return [launch.routine for launch in ran.plan.program.step]

    usual = launches()
    monkeypatch.setenv("FERRULE_DISABLE", "merge")
    assert usual == launches()


def test_merged_weights_follow_a_write(device):
    graph = attending()
    inference = fr.InferenceGraph(graph, device=device)
    inference.execute({"x": X})
    graph.parameters["v.weight"].write(np.zeros((16, 24)))
    graph.parameters["v.bias"].write(np.ones(16))
    assert_close(inference.execute({"x": X})["y"], np.full((2, 4, 19, 8), 3.0))
