"""Training on a CPU takes subnormal numbers for zero, which keeps a long run fast. Nothing else does."""

import numpy as np
import pytest
import torch

import ferrule as fr

TINY = np.float32(1e-30)
SCALE = np.float32(1e-10)


def scaling(size):
    """A graph whose result is subnormal, and an input for it."""
    graph = fr.Graph()
    x = graph.input("x", (size,))
    graph.output("y", x * SCALE)
    return graph, (graph.parameter("w", (1,)) * x).sum(), {"x": np.full(size, TINY)}


@pytest.mark.parametrize("size", [4, 2**23])
def test_every_thread_flushes_in_training_and_none_afterwards(size):
    graph, loss, inputs = scaling(size)
    training = fr.TrainingGraph(graph, loss, fr.optimizers.SGD(0.1), device="cpu", threads=2, outputs=graph.outputs)
    inference = fr.InferenceGraph(graph, device="cpu", threads=2)
    for _ in range(3):
        assert not training.execute(inputs)["y"].numpy().any()
        assert TINY * SCALE > 0
        assert (inference.execute(inputs)["y"].numpy() == TINY * SCALE).all()


def test_the_callers_own_mode_has_no_effect_and_is_kept():
    graph, _, inputs = scaling(2**23)
    inference = fr.InferenceGraph(graph, device="cpu", threads=2)
    if not torch.set_flush_denormal(True):
        pytest.skip("PyTorch cannot set the mode on this processor")
    try:
        result, own = inference.execute(inputs)["y"].numpy(), TINY * SCALE
    finally:
        torch.set_flush_denormal(False)
    assert own == 0
    assert result.all()


def test_the_average_of_an_idle_weight_ends_at_zero():
    """With IEEE's rounding it would stay subnormal for ever, since 0.9 times the smallest number is that number."""
    graph = fr.Graph()
    loss = (graph.parameter("w", (8,)) * graph.input("x", (8,))).sum()
    training = fr.TrainingGraph(graph, loss, fr.optimizers.Adam(), device="cpu")
    for step in range(1200):
        training.execute({"x": np.full(8, step == 0, np.float32)})
    mean, square = training.optimizer_data("w").values()
    assert not mean.any()
    assert square.all()
