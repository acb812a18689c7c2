"""The Python side of `pool.ll`: loading the driver, and starting workers."""

import ctypes
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_int, c_int64, c_void_p, pythonapi
from functools import cache
from importlib.resources import files

import numpy as np

from ferrule.backends.cpu import jit
from ferrule.backends.cpu.memory import address_of, allocate
from ferrule.backends.cpu.targets import host_targets
from ferrule.core.dtypes import DataType
from ferrule.core.locks import Lock, after_fork

SPIN_SECONDS = 200e-6  # Long enough to span the Python between two steps.
LINE = 16  # Words that keep two threads' fields out of one cache line.
SETTINGS, THREADS = 3 * LINE, 4 * LINE  # Where those parts of %Pool start.
PAUSE = {
    "x86_64": ("call void @llvm.x86.sse2.pause()", "declare void @llvm.x86.sse2.pause()"),
    "aarch64": ("call void @llvm.aarch64.hint(i32 1)", "declare void @llvm.aarch64.hint(i32)"),
}
MODE_ACCESS = {
    "x86_64": """
        declare void @llvm.x86.sse.stmxcsr(ptr)
        declare void @llvm.x86.sse.ldmxcsr(ptr)
        define internal i64 @get_mode() nounwind {
          %word = alloca i32
          call void @llvm.x86.sse.stmxcsr(ptr %word)
          %bits = load i32, ptr %word
          %mode = zext i32 %bits to i64
          ret i64 %mode
        }
        define internal void @set_mode(i64 %mode) nounwind {
          %word = alloca i64
          store i64 %mode, ptr %word
          call void @llvm.x86.sse.ldmxcsr(ptr %word)
          ret void
        }""",
    "aarch64": """
        declare i64 @llvm.aarch64.get.fpcr()
        declare void @llvm.aarch64.set.fpcr(i64)
        define internal i64 @get_mode() nounwind {
          %mode = call i64 @llvm.aarch64.get.fpcr()
          ret i64 %mode
        }
        define internal void @set_mode(i64 %mode) nounwind {
          call void @llvm.aarch64.set.fpcr(i64 %mode)
          ret void
        }""",
}
MODES = {"x86_64": (0x1F80, 0x1F80 | 1 << 15 | 1 << 6), "aarch64": (0, 1 << 24)}
"""IEEE's arithmetic; and the same, except that subnormal operands and results are zero. Some cores take a hundred
times as long over those."""


def driver_source(architecture: str) -> str:
    call, declaration = PAUSE[architecture]
    text = files(__package__).joinpath("pool.ll").read_text(encoding="utf-8").replace("PAUSE", call)
    probes = [f"@ferrule_{name}_linked = alias ptr, ptr @pool_linked" for name in ("run", "spin", "work")]
    return "\n".join([text, declaration, MODE_ACCESS[architecture], jit.link_probe("pool"), *probes])


def _immortal(thing: object) -> None:
    """Keep `thing` beyond the interpreter's end, when a worker may still be spinning in it."""
    pythonapi.Py_IncRef(ctypes.py_object(thing))


class Driver:
    """The loaded functions of `pool.ll`."""

    def __init__(self) -> None:
        target = host_targets()[-1]
        engine = jit.Engine([jit.compile_object(driver_source(target.architecture), target)], target)
        _immortal(engine)
        self.modes = MODES[target.architecture]
        self.run: Callable[[int], None] = CFUNCTYPE(None, c_void_p)(engine.address("ferrule_run"))
        # Taking the global lock back can take milliseconds beside a busy Python thread.
        self.run_holding_gil: Callable[[int], None] = PYFUNCTYPE(None, c_void_p)(engine.address("ferrule_run"))
        self.spin = PYFUNCTYPE(c_int64, c_void_p, c_int64, c_int64)(engine.address("ferrule_spin"))
        self.work = CFUNCTYPE(None, c_void_p, c_int64)(engine.address("ferrule_work"))


driver = cache(Driver)


class Pool:
    """`threads - 1` workers, which sleep while there is no work. Hold `lock` to launch on them."""

    def __init__(self, threads: int) -> None:
        self.lock = Lock()
        self._threads = threads
        self._words = allocate((THREADS + 2 * LINE * threads,), DataType.INT64)
        self.address = address_of(self._words)
        self.started = False
        _immortal(self._words)
        after_fork(self._forget_workers)

    def start(self) -> None:
        words = self._words
        words[:] = 0
        acquire, release = (
            ctypes.cast(pythonapi[f"PyThread_{verb}_lock"], c_void_p).value for verb in ("acquire", "release")
        )
        words[SETTINGS : SETTINGS + 4] = np.array([self._threads, self._calibrate(), acquire, release])
        # Launches need no worker, so if Ctrl-C or the system's limit stops this, they go on with those that there are.
        self.started = True
        with suppress(RuntimeError):
            self._start_workers()

    def _start_workers(self) -> None:
        for worker in range(1, self._threads):
            lock = PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", pythonapi))()
            PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", pythonapi))(lock, 1)
            self._words[THREADS + (2 * worker + 1) * LINE + 1] = lock
            threading.Thread(target=driver().work, args=(self.address, worker), name="ferrule", daemon=True).start()

    def _calibrate(self) -> int:
        """The spins that last `SPIN_SECONDS`. A pause takes from 1 to 140 cycles, depending on the core."""

        def seconds(spins: int) -> float:
            start = time.perf_counter()
            driver().spin(self.address, 0, spins)
            return time.perf_counter() - start

        return int(SPIN_SECONDS * 2000 / min(seconds(2000) for _ in range(3)))

    def _forget_workers(self) -> None:
        self.started = False


pool_of = cache(Pool)
"""The one pool with a given number of threads."""
