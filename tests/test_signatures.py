"""Groups with one signature are traced once. That must give the very program that tracing each of them gives."""

import pytest

import ferrule as fr
from ferrule.backends.cpu.backend import CpuCompiler
from ferrule.backends.cpu.targets import host_targets
from ferrule.core.settings import Settings
from ferrule.runtime import compiling


def blocks(depth):
    """Alike but for numbers and functions, which a kernel holds, in the first two."""
    g = fr.Graph(seed=0)
    x = g.input("x", ("batch", 16))
    for number, activation in [(0.0, "tanh"), (-0.0, "tanh"), *[(0.0, "sigmoid")] * depth]:
        x = fr.layers.Activation(activation)(fr.layers.FullyConnected(16)(x)) + number
    return fr.TrainingGraph(g, x.sum(), fr.optimizers.SGD(0.1), device="cpu")._main().executable.function


class Counting(CpuCompiler):
    traced = 0

    def generate(self, *arguments):
        self.traced += 1
        return super().generate(*arguments)

    def compile(self, units):
        return [unit.encode() for unit in units]


def compiled(depth):
    compiler = Counting(host_targets()[0])
    return compiling.compile_function(blocks(depth), {"batch": (5, 8)}, compiler, Settings.read()), compiler.traced


@pytest.fixture(autouse=True)
def _without_cache(monkeypatch):
    monkeypatch.setenv("FERRULE_DISABLE", "cache")


def test_more_blocks_take_no_more_tracing():
    assert compiled(6)[1] == compiled(3)[1]


def test_the_program_is_that_of_tracing_every_group(monkeypatch):
    program, traced = compiled(3)
    signature = compiling.signature
    monkeypatch.setattr(compiling, "signature", lambda *arguments: (object(), signature(*arguments)[1]))
    expected, all_groups = compiled(3)
    assert traced < all_groups
    assert program == expected
