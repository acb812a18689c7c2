"""The table of cases on 64-bit ARM, emulated by qemu-user. `make test-arm` sets that up."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import test_attention_tiles
import test_sections
from guards import guarded
from harness import Case, Named, Trial, all_cases, compare, lowered, normal
from test_subnormals import SCALE, TINY, scaling
from torch import nn

from benchmarks import ferrule_side
from benchmarks.timing import Machine
from benchmarks.workers import Worker
from benchmarks.workloads import WORKLOADS
from ferrule.backends.cpu.backend import CpuCompiler
from ferrule.core.settings import Settings
from ferrule.layers import Convolution
from ferrule.runtime.compiling import compile_function

ROOT = Path(__file__).parent.parent
ARM = ROOT / ".venv/arm"
WINOGRAD = Case("winograd", Convolution(64, 3), nn.Conv2d(64, 64, 3), [normal(Named("batch", 7), 64, 18, 17)])
CASES = [*all_cases(), *test_attention_tiles.CASES, *test_sections.CASES, WINOGRAD]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (shutil.which("qemu-aarch64") and (ARM / "site").exists()), reason="see `make test-arm`"),
]


def emulated(module):
    paths = os.pathsep.join(map(str, [ROOT / "src", ROOT, ROOT / "tests", ARM / "site"]))
    python = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", ARM / "root", ARM / "root/usr/bin/python3.11"]
    return Worker(module, {"PYTHONHOME": str(ARM / "root/usr"), "PYTHONPATH": paths}, python)


@pytest.fixture(scope="module")
def arm():
    with emulated("running_cases") as worker:
        yield worker


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients_match_pytorch(case, arm, tmp_path):
    # The emulator finds this program in the cache. It would take ten times as long to compile it.
    target, identity = arm.call("compiler")
    compiler = CpuCompiler(target)
    compiler.identity = identity
    with guarded("cpu"):
        compile_function(*lowered(case), compiler, Settings.read())
    assert target.architecture == "aarch64"

    trial = Trial(case)
    trial.graph.save(tmp_path / "graph")
    actual = arm.call("execute_file", tmp_path / "graph", case.training, trial.inputs | trial.cotangents)
    values, weights = trial.expected()
    compare(trial, actual, values | weights)


def test_only_training_flushes_subnormals(arm, tmp_path):
    graph, _, inputs = scaling(4)
    graph.save(tmp_path / "graph")
    for training, expected in ((True, 0), (False, TINY * SCALE)):
        assert (arm.call("execute_file", tmp_path / "graph", training, inputs)["y"] == expected).all()


def test_it_compiles_and_trains_on_two_threads():
    arguments = WORKLOADS["mlp"], Machine("cpu", threads=2)
    with emulated("benchmarks.ferrule_side") as worker:
        losses = worker.make("Training", *arguments).call("losses", 3)
    np.testing.assert_allclose(losses, ferrule_side.Training(*arguments).losses(3), rtol=1e-4)
