"""Training in several processes, which a real `mpiexec` starts. `ranks.py` has what they check among themselves."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from harness import assert_close
from networks import samples
from ranks import SCENARIOS

import ferrule as fr
from ferrule.core.settings import Settings
from ferrule.graph.fitting.batches import Seat
from ferrule.graph.training import sums
from ferrule.runtime.communicator import Communicator
from ferrule.runtime.compiling import compile_function
from ferrule.target.collective import ALL_REDUCE

ROOT = Path(__file__).parent.parent
MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
needs_mpi = pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="the mpi extra is not installed")
# Open MPI refuses to run as root, as in a container, and with more ranks than cores.
PERMISSIONS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def launch(ranks, *arguments, folder=None, **variables):
    """Run Python in that many processes, or with None, without a launcher. A job that hangs fails the test."""
    paths = os.pathsep.join([str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | PERMISSIONS | {"PYTHONPATH": paths} | variables
    command = [*([MPIEXEC, "-n", str(ranks)] if ranks else []), sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        command, env=environment, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        try:
            output = job.communicate(timeout=600)[0]
        finally:
            job.terminate()  # Unlike a kill, this lets the launcher end its ranks.
    return job.returncode, output


def check_scenarios(ranks, device, folder, names):
    status, output = launch(ranks, ROOT / "tests" / "ranks.py", device, folder, *names)
    assert status == 0, output
    outcomes = json.loads((folder / "outcomes.json").read_text())
    assert list(outcomes) == list(names)
    assert not any(outcomes.values()), "\n".join(f"{name}:\n{failure}" for name, failure in outcomes.items() if failure)


def check_against_pytorch(folder):
    """The ranks' run of `uneven_batches` is PyTorch's on the whole batches."""
    start, end = (np.load(folder / f"{name}.npz") for name in ("start", "end"))
    weights = {name: torch.tensor(x, requires_grad=True) for name, x in start.items()}
    optimizer, losses = torch.optim.SGD(weights.values(), 0.3, momentum=0.9), []
    for seed in range(3):
        x, y = map(torch.from_numpy, samples(11, seed).values())
        hidden = torch.tanh(x @ weights["first.weight"].T + weights["first.bias"])
        losses.append(torch.nn.functional.cross_entropy(hidden @ weights["last.weight"].T + weights["last.bias"], y))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    for name, expected in (weights | {"losses": torch.stack(losses)}).items():
        assert_close(end[name].astype(np.float32), expected, label=name)


@needs_mpi
@pytest.mark.parametrize("share", range(3))
def test_two_ranks(share, device, tmp_path):
    """With one GPU both ranks use it, and their sums go through MPI."""
    names = [name for name in SCENARIOS if name != "large_layers"][share::3]
    check_scenarios(2, device, tmp_path, names)
    if "uneven_batches" in names:
        check_against_pytorch(tmp_path)


@needs_mpi
@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_large_layers(ranks, device, tmp_path):
    check_scenarios(ranks, device, tmp_path, ["large_layers"])


@needs_mpi
def test_three_ranks(tmp_path):
    check_scenarios(3, "cpu", tmp_path, ["the_world", "uneven_batches", "fit_shards"])
    check_against_pytorch(tmp_path)


@needs_mpi
def test_one_rank_needs_no_launcher(device, tmp_path):
    """On a GPU its sums go through NCCL."""
    more = ["clipping_and_buckets", "parts_of_a_step", "profiles"] if device == "gpu" else []
    check_scenarios(None, device, tmp_path, ["the_world", "uneven_batches", *more])
    check_against_pytorch(tmp_path)


DYING = """
import os, signal, sys
import ferrule as fr
world = fr.distributed.init()
if world.rank == 1:
    {death}
world.barrier()
print("went on")
"""


@needs_mpi
@pytest.mark.parametrize(
    ("death", "message"),
    [
        ("raise KeyError('no such file')", "KeyError: 'no such file'"),
        ("sys.exit(0)", "DistributedError: rank 1 has ended, but other ranks still need it in barrier."),
        ("os.kill(os.getpid(), signal.SIGKILL)", "signal 9"),
    ],
    ids=["exception", "exit", "kill"],
)
def test_a_rank_that_dies_ends_the_job(death, message):
    status, output = launch(2, "-c", DYING.format(death=death))
    assert status != 0 and message in output and "went on" not in output, output


@needs_mpi
def test_a_rank_that_cannot_join_its_device_ends_the_job():
    """The others wait inside the device's library then, as they would in NCCL."""
    code = """
import time, ferrule as fr
from ferrule.backends.cpu.backend import CpuBackend
world, graph = fr.distributed.init(), fr.Graph()
CpuBackend.join = lambda *_: time.sleep(3600) if world.rank == 0 else 1 / 0
fr.TrainingGraph(graph, graph.parameter("w", ()), device="cpu", communicator=world)
"""
    status, output = launch(2, "-c", code)
    assert status != 0 and "ZeroDivisionError" in output, output


@needs_mpi
def test_a_forked_child_may_end_as_programs_do():
    status, output = launch(2, "-c", DYING.format(death="os.waitpid(os.fork() or sys.exit(0), 0)"))
    assert (status, output.count("went on")) == (0, 2), output


@needs_mpi
def test_a_library_for_one_thread_is_not_called_from_another():
    code = "import ferrule, threading; threading.Thread(target=ferrule.distributed.init().barrier).start()"
    assert "was started for one thread" in launch(2, "-c", code, MPI4PY_RC_THREAD_LEVEL="funneled")[1]


@needs_mpi
def test_processes_that_the_library_cannot_see_are_an_error():
    status, output = launch(None, "-c", "import ferrule; ferrule.distributed.init()", SLURM_STEP_NUM_TASKS="4")
    assert status != 0 and "DistributedError: SLURM_STEP_NUM_TASKS says that 4 processes were started" in output


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_ranks_share_each_batch_whole(size):
    for batch_size in range(1, 20):
        for samples_in_it in range(1, batch_size + 1):
            parts = [Seat(rank, size).part(samples_in_it, batch_size) for rank in range(size)]
            assert [row for part in parts for row in part] == list(range(samples_in_it))
            lengths = [len(part) for part in parts if part]
            assert parts[0] and max(lengths) - min(lengths) <= 1
            if samples_in_it == batch_size:
                assert len(lengths) == min(size, batch_size)
            if batch_size >= 2 * size and samples_in_it > 1:
                assert min(lengths) >= 2


@needs_mpi
def test_the_manuals_program_runs(tmp_path):
    page = (ROOT / "docs" / "distributed.md").read_text(encoding="utf-8")
    (tmp_path / "train.py").write_text(re.search(r'title="train.py"\n(.*?)^```', page, re.DOTALL | re.MULTILINE)[1])
    status, output = launch(2, "train.py", folder=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert status == 0 and output.count("epoch 5/5") == 1, output
    assert fr.TrainingGraph.load(tmp_path / "run.safetensors", device="cpu").step_count == 5 * 4096 // 128


def test_a_gpu_sums_buckets_during_the_backward_pass(monkeypatch):
    """Nothing waits for a bucket until the last has been started, and products run between the starts."""
    exchange = pytest.importorskip("ferrule.backends.cuda.exchange")
    from ferrule.backends.cuda.capture import Command
    from ferrule.backends.cuda.compiler import CudaCompiler

    monkeypatch.setattr(sums, "BUCKET_BYTES", 2**20)
    graph, alone = fr.Graph(seed=0), Mock(rank=0, size=1, broadcast=lambda item: item)
    hidden = graph.input("x", (4096, 512))
    for _ in range(4):
        hidden = fr.tanh(fr.layers.BatchNormalization()(fr.layers.FullyConnected(512)(hidden)))
    optimizer = fr.optimizers.SGD(0.1, clipping=fr.optimizers.ByGlobalNorm(1))
    training = fr.TrainingGraph(graph, hidden.mean(), optimizer, device="cpu", communicator=Communicator(alone))
    program = compile_function(training._main().executable.function, {}, CudaCompiler("sm_90"), Settings.read())

    def command(launch):
        queue = Mock(exchange.Sum, finish="finish") if launch.routine == ALL_REDUCE else launch.routine
        return Command(queue, launch.buffers, launch.writes)

    def letter(leg):
        if isinstance(leg, list):
            return "P" if any(x.queue == "cublaslt" for x in leg) else "k"
        return "f" if leg == "finish" else "s"

    order = "".join(map(letter, exchange.legs(list(map(command, program.step)))))
    assert re.fullmatch(r"Ps[kP]?f(Ps){4}(k?f){4}(k?sk?f)+k", order), order


@needs_mpi
@pytest.mark.slow
def test_the_benchmark_agrees_with_distributed_data_parallel(capsys):
    from benchmarks import distributed, timing

    distributed.print_table(timing.Pace(rounds=1, block=0.01, pause=0), ("tiny",))
    assert "| `tiny` |" in capsys.readouterr().out
