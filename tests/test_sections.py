"""Loops that visit every section of a row at once: gates in a product's epilogue, and concatenations piece by piece."""

import pytest
import torch
from harness import Case, Named, check, normal
from torch import nn

import ferrule as fr
from ferrule.layers import LSTM, Activation
from ferrule.target.program import Repeat


def gated(sigmoid, x, w):
    """The product is a result too, so all its sections are stored."""
    z = x @ w
    half = z.shape[1] // 2
    return z[:, :half] * sigmoid(z[:, half:]), z


def gated_case(name, rows, depth, columns):
    inputs = [normal(rows, depth), normal(depth, columns, deviation=0.1)]
    return Case(name, lambda *x: gated(Activation("sigmoid"), *x), lambda *x: gated(torch.sigmoid, *x), inputs)


def swapped(join, x, w):
    z = x @ w
    return join([z[:, 64:] * 2, z[:, :64] + z[:, 64:]], 1)


class WithStates(nn.LSTM):
    def forward(self, x, h, c):
        y, states = super().forward(x, (h, c))
        return y, *states


CASES = [
    gated_case("several-blocks-of-depth", Named("rows", 45), 333, 256),
    gated_case("ragged-sections", 7, 9, 42),
    gated_case("sections-that-split-a-panel", 7, 9, 2 * 70),
    Case(
        "joined-again",
        lambda *x: swapped(fr.concatenate, *x),
        lambda *x: swapped(torch.cat, *x),
        [normal(13, 5), normal(5, 128)],
    ),
    Case(
        "lstm",
        lambda x, h, c: LSTM(64, result_mode="output_and_states")(x, (h, c)),
        WithStates(5, 64, batch_first=True),
        [normal(Named("batch", 19), 3, 5), *[normal(1, Named("batch", 19), 64)] * 2],
    ),
]


@pytest.mark.thinned(2)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients_match_pytorch(case, target):
    check(case, target)


def test_a_step_of_an_lstm_is_one_launch_each_way():
    graph = fr.Graph()
    training = fr.TrainingGraph(
        graph, LSTM(256)(graph.input("x", (32, 3, 8))).sum(), fr.optimizers.SGD(1), device="cpu"
    )
    training.compile()
    step = training._main().executable._current.plan.program.step
    assert [len(work.body) for work in step if isinstance(work, Repeat)] == [1, 1]
