"""The table of cases on 64-bit ARM, emulated by qemu-user. `make test-arm` sets that up."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from guards import guarded
from harness import Trial, all_cases, compare, lowered

from benchmarks import ferrule_side
from benchmarks.timing import Machine
from benchmarks.workers import Worker
from benchmarks.workloads import WORKLOADS
from ferrule.backends.cpu.backend import CpuCompiler
from ferrule.core.settings import Settings
from ferrule.runtime.compiling import compile_function

ROOT = Path(__file__).parent.parent
ARM = ROOT / ".venv/arm"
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


@pytest.mark.parametrize("case", all_cases(), ids=str)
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


def test_it_compiles_and_trains_on_two_threads():
    arguments = WORKLOADS["mlp"], Machine("cpu", threads=2)
    with emulated("benchmarks.ferrule_side") as worker:
        losses = worker.make("Training", *arguments).call("losses", 3)
    np.testing.assert_allclose(losses, ferrule_side.Training(*arguments).losses(3), rtol=1e-4)
