"""Two ranks of one thread each, beside PyTorch's `DistributedDataParallel` on gloo.

`print_table` starts this module under `mpiexec`. Each rank then holds both sides, which take turns.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

import ferrule as fr
from benchmarks import ferrule_side, report, torch_side
from benchmarks.sides import ALLOCATORS, DisagreementError
from benchmarks.steps import CHECKED_STEPS, TOLERANCE
from benchmarks.timing import Contender, Machine, Pace, summarize
from benchmarks.workers import WorkerError
from benchmarks.workloads import WORKLOADS, Workload

RANKS = 2
MACHINE = Machine("cpu", threads=1)


@dataclass(frozen=True)
class Part(Workload):
    """One rank's samples of a workload's batch."""

    rank: int = 0

    def data(self) -> dict[str, np.ndarray]:
        return {name: np.split(array, RANKS)[self.rank] for name, array in super().data().items()}


class Replicated(torch_side.Training):
    def __init__(self, workload: Workload, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__(workload, MACHINE, weights)
        self._network = DistributedDataParallel(
            self._network, forward_sync_buffers=False, gradient_as_bucket_view=True, static_graph=True
        )


def contenders(world: fr.distributed.Communicator, workload: Workload) -> dict[str, Contender]:
    """Both sides, once their losses have agreed; and Ferrule on the same samples without any exchange."""
    part = Part(**vars(workload), rank=world.rank)
    ours = ferrule_side.Training(part, MACHINE, communicator=world)
    theirs = Replicated(part, ours.weights())
    losses, expected = ours.losses(CHECKED_STEPS), world.mean(theirs.losses(CHECKED_STEPS))
    if not np.allclose(losses, expected, rtol=TOLERANCE, atol=TOLERANCE):
        raise DisagreementError(f"Ferrule's losses are {losses}, but PyTorch's are {expected}.")
    alone = ferrule_side.Training(part, MACHINE)
    alone.step()
    return {"ours": ours, "theirs": theirs, "alone": alone}


def alternate(world: fr.distributed.Communicator, sides: Mapping[str, Contender], pace: Pace) -> dict[str, list[float]]:
    """The time of each side's step in each round. All ranks take the same number of steps."""

    def seconds(side: Contender, steps: int) -> float:
        torch.set_flush_denormal(isinstance(side, Replicated))
        world.barrier()
        times = []
        for _ in range(steps):
            start = time.perf_counter()
            side.step()
            times.append(time.perf_counter() - start)
        return world.mean(median(times))

    steps = {name: max(round(pace.block / seconds(side, 1)), 2) for name, side in sides.items()}
    rounds = [{name: seconds(side, steps[name]) for name, side in sides.items()} for _ in range(pace.rounds)]
    return {name: [times[name] for times in rounds] for name in sides}


def run_rank(folder: Path, pace: Pace, names: list[str]) -> None:
    world = fr.distributed.init()
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=world.rank, world_size=world.size)
    times = {name: alternate(world, contenders(world, WORKLOADS[name]), pace) for name in names}
    torch.distributed.destroy_process_group()
    if world.rank == 0:
        (folder / "times.json").write_text(json.dumps(times))


def run_job(names: list[str], pace: Pace, variables: Mapping[str, str]) -> dict[str, dict[str, list[float]]]:
    launcher = shutil.which("mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]))
    if launcher is None:
        raise WorkerError("there is no mpiexec. Install the extra `mpi`")
    with tempfile.TemporaryDirectory() as folder:
        rank = [sys.executable, "-m", __name__, folder, json.dumps(astuple(pace)), *names]
        environment = {**os.environ, **variables, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        if status := subprocess.run([launcher, "-n", str(RANKS), *rank], env=environment, check=False).returncode:
            raise WorkerError(f"the ranks ended with status {status}")
        return json.loads(Path(folder, "times.json").read_text())


def print_table(pace: Pace, names: tuple[str, ...] = tuple(WORKLOADS)) -> None:
    """Each row is from the allocator that suits PyTorch better."""
    jobs = {setup: run_job(list(names), pace, variables) for setup, variables in ALLOCATORS.items()}
    report.heading(f"{RANKS} ranks of one thread", *report.COMPARISON, "PyTorch's best", "Ferrule without exchange, ms")
    for name in names:
        rows = (summarize(times[name]["ours"], {setup: times[name]["theirs"]}) for setup, times in jobs.items())
        best = min(rows, key=lambda comparison: comparison.ratio)
        alone = report.milliseconds(median(jobs[best.setup][name]["alone"]))
        report.row(f"`{name}`", *report.cells(best), best.setup, alone)
    print(f"\nEach rank has half of the batch. The first {CHECKED_STEPS} losses agree within {TOLERANCE:g}.")


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), Pace(*json.loads(sys.argv[2])), sys.argv[3:])
