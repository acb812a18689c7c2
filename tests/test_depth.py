"""Graphs that are far deeper than any formula may be."""

import numpy as np
import pytest
from harness import assert_close, evaluate

from ferrule.layers import LSTM


@pytest.mark.parametrize("step", [0, 1], ids=["views alone", "with arithmetic"])
def test_a_chain_of_shuffles_compiles(step, device):
    def shuffled(x):
        for _ in range(40):
            x = x.T.reshape((6, 10))
            x = x + step if step else x
        return x

    x = np.arange(60, dtype=np.float32).reshape(6, 10)
    assert_close(evaluate(shuffled, x, device=device), shuffled(x))


@pytest.mark.parametrize("flips", [62, 80, 122])
def test_a_long_run_of_views_reaches_a_scan_in_the_right_order(flips, device):
    def both(x, start):
        lstm = LSTM(5)
        flipped = start = start * 2
        for _ in range(flips):
            flipped = flipped[:, ::-1]
        return lstm(x, (flipped, flipped))[0], lstm(x, (start, start))[0]

    start = np.linspace(0, 1, 10, dtype=np.float32).reshape(1, 2, 5)
    assert_close(*evaluate(both, np.ones((2, 3, 4), np.float32), start, device=device))


def test_thousands_of_operations_in_a_row(device):
    def chain(x):
        for _ in range(1200):
            x = 1 - x
        return x

    assert_close(evaluate(chain, [0.25, 2], device=device), [0.25, 2])
