"""Joining the job that `mpiexec` or Slurm has started, and leaving it."""

import atexit
import os
import sys
from functools import cache
from typing import TYPE_CHECKING, Any

from ferrule.backends.cpu import host
from ferrule.core.errors import DistributedError, MissingPackageError
from ferrule.core.extras import install_command, require_extra
from ferrule.runtime.communicator import Communicator
from ferrule.runtime.device import Share

if TYPE_CHECKING:
    from ferrule.distributed.mpi import Mpi

LAUNCHED = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
"""Where launchers say how many processes they have started."""


@cache
def init() -> Communicator:
    """Join the processes that `mpiexec` or `srun` has started. Without a launcher, there is one rank.

    Call it before making any executable. From then on `"gpu"` and `"any"` mean this rank's own GPU, `threads`
    defaults to its share of the machine's cores, and an exception that nothing catches ends all ranks.
    """
    require_extra("mpi", "mpi4py")
    _finalize_only_here()
    try:
        from ferrule.distributed.mpi import Mpi
    except (ImportError, RuntimeError) as error:
        raise MissingPackageError(f"mpi4py finds no MPI library. Install one with: {install_command('mpi')}") from error
    mpi = Mpi()
    _check_launcher(mpi)
    _share_machine(mpi)
    world = Communicator(mpi)
    if world.size > 1:
        _end_together(world, mpi)
    return world


def _finalize_only_here() -> None:
    """Take over the end of MPI, unless the program has seen to it. mpi4py would also end it as a forked child exits,
    which cuts the rank itself off from its launcher."""
    import mpi4py

    def finalize(process: int) -> None:
        library = sys.modules.get("mpi4py.MPI")
        if os.getpid() == process and library and library.Is_initialized() and not library.Is_finalized():
            library.Finalize()

    if "mpi4py.MPI" not in sys.modules and mpi4py.rc.finalize is None:
        mpi4py.rc.finalize = False
        atexit.register(finalize, os.getpid())


def _check_launcher(mpi: "Mpi") -> None:
    """Under a launcher that the library does not understand, each process would quietly train alone."""
    for name in LAUNCHED if mpi.size == 1 else ():
        if os.environ.get(name, "1") != "1":
            raise DistributedError(
                f"{name} says that {os.environ[name]} processes were started, but {mpi.vendor} finds only this one. "
                "Use the mpiexec of that library, or give srun an --mpi= that it supports."
            )


def _share_machine(mpi: "Mpi") -> None:
    cores = host.allowed_cores()
    neighbours = mpi.gather_on_machine((mpi.rank, cores))
    rivals = sum(not cores.isdisjoint(theirs) for _, theirs in neighbours)  # A launcher may have bound each to its own.
    Share.gpu = [rank for rank, _ in neighbours].index(mpi.rank)
    Share.threads = max(1, min(len(cores) // rivals, host.core_quota() // len(neighbours)))


def _end_together(world: Communicator, mpi: "Mpi") -> None:
    report, process = sys.excepthook, os.getpid()

    def abort(*failure: Any) -> None:
        report(*failure)
        if os.getpid() == process:  # A forked child is no rank.
            mpi.abort()

    def leave() -> None:
        if os.getpid() == process and mpi.is_running:
            world._leave()

    sys.excepthook = abort
    atexit.register(leave)
