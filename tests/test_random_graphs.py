"""Random graphs give the same results with all optimizations, with none, and by their NumPy meaning.

`RANDOM_GRAPHS=1000:2000 pytest tests/test_random_graphs.py` tries other seeds.
"""

import os

import numpy as np
import pytest
from guards import guarded
from random_graphs import RandomGraph, numpy_meaning

from ferrule.core.settings import Optimization

SEEDS = range(*map(int, os.environ.get("RANDOM_GRAPHS", "0:24").split(":")))
EVERY_PASS = ",".join(name for name in Optimization if name is not Optimization.CACHE)


def compare(drawn, device, place=np.asarray):
    runner = drawn.executable(device)
    executable = runner._main().executable
    for feed in (drawn.feed(), drawn.feed()):
        expected = numpy_meaning(executable, drawn.sizes, feed)
        results = runner.execute({name: place(array) for name, array in feed.items()})
        results |= {f"storage {number}": storage.read() for number, storage in enumerate(executable._storages)}
        for (name, actual), wanted in zip(results.items(), expected, strict=True):
            assert np.isfinite(wanted).all(), name
            # Both sides round in float32, and long sums may cancel to far less than their terms.
            tolerance = 3e-4 * np.abs(wanted).max(initial=1)
            np.testing.assert_allclose(np.asarray(actual), wanted, rtol=0, atol=tolerance, err_msg=name, strict=True)


@pytest.mark.thinned(2)
@pytest.mark.parametrize("seed", SEEDS)
def test_optimized(seed, target):
    with guarded(target) as guards:
        compare(RandomGraph(seed), target, guards.fenced)


@pytest.mark.parametrize("seed", SEEDS)
def test_optimized_in_a_shared_arena(seed, device):
    compare(RandomGraph(seed), device)


@pytest.mark.parametrize("seed", SEEDS)
def test_unoptimized(seed, device, monkeypatch):
    monkeypatch.setenv("FERRULE_DISABLE", EVERY_PASS)
    compare(RandomGraph(seed), device)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_a_step_in_parts_is_a_whole_one(seed, device):
    drawn = RandomGraph(seed)
    whole, parts = drawn.training(device), RandomGraph(seed).training(device)
    for feed in (drawn.feed(), drawn.feed()):
        expected, results = whole.execute(feed), parts.execute_forward(feed)
        parts.execute_gradient()
        parts.update()
        for training, arrays in ((whole, expected), (parts, results)):
            for name in training.graph.parameters:
                arrays[name] = training.optimizer_data(name)["total"]
        for name, wanted in expected.items():
            tolerance = 3e-4 * np.abs(wanted).max(initial=1)
            np.testing.assert_allclose(results[name], wanted, rtol=0, atol=tolerance, err_msg=name)
