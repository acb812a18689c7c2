"""Compiling LLVM text to object code, and loading that. No other module touches LLVM's engines."""

import ctypes
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from ferrule.backends.cpu.host import usable_cores
from ferrule.backends.cpu.targets import Target, host_architecture
from ferrule.core.errors import CompilerError, DeviceError
from ferrule.core.interrupts import uninterrupted

VERSION = f"llvmlite {llvmlite.__version__} on {llvm.get_process_triple()}"
MOST_HELPERS = 3  # Tracing keeps no more than these busy.

_lock = threading.Lock()
"""Keeps a fork out of a series of calls. llvmlite's own lock covers only one, and any finalizer may take that.
It is written in Python, so Ctrl-C could leave it locked: calls are `uninterrupted`."""
_generating: set[threading.Lock] = set()
"""One for each thread that is in LLVM's code generator without either lock."""


def _before_fork() -> None:
    _lock.acquire()
    for running in list(_generating):
        with running:
            pass
    ffi.lib._lock.__enter__()  # Last, as the threads above may need it to finish.


def _after_fork() -> None:
    ffi.lib._lock.__exit__()
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


@cache
def _initialize(native: bool) -> None:
    if native:  # The others would take memory.
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise DeviceError(f"this system does not let a process run code that it has compiled: {error}") from error


def _machine(target: Target) -> Any:
    """A new target machine. An engine owns the one that it is given, so none is shared."""
    native = target.architecture == host_architecture()
    _initialize(native)
    triple = llvm.get_process_triple() if native else f"{target.architecture}-unknown-linux-gnu"
    hints = ["prfchw"] * ("avx2" in target.features)  # A core with AVX2 that lacks this prefetch ignores it.
    features = ",".join(f"+{feature}" for feature in (*target.features, *hints))
    cpu = "x86-64" if target.architecture == "x86_64" else "generic"
    return llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features, opt=2, jit=True)


def _parse(text: str, context: Any = None) -> Any:
    # No IR passes run: they leak memory in llvmlite, and the kernel builder has done their work.
    module = llvm.parse_assembly(text, context)
    module.verify()
    return module


@contextmanager
def _in_generator() -> Iterator[None]:
    """Keep a fork waiting, but no other thread that compiles."""
    running = threading.Lock()
    with running:
        with _lock:
            _generating.add(running)
        try:
            yield
        finally:
            _generating.discard(running)


class _Job:
    """A module with a context and a target machine of its own, so that any thread can generate its code.

    Only that one long call is left to a helper, which waits milliseconds for Python's global lock after each call.
    """

    def __init__(self, text: str, target: Target) -> None:
        with uninterrupted(), _lock:
            self._machine, self._context = _machine(target), llvm.create_context()
            module = _parse(text, self._context)
            self._module = module._ptr
            module.detach()  # The context frees it.
        self._claim = threading.Lock()
        self.buffer: Any = None

    def generate(self, *, wait: bool = False) -> None:
        """Generate the code, unless that is done. If another thread is at it, return at once or `wait`."""
        emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn  # Without llvmlite's lock.
        if not self._claim.acquire(wait):
            return
        try:
            with uninterrupted(), _in_generator(), ffi.OutputString() as error:
                self.buffer = self.buffer or emit(self._machine, self._module, 1, error)
                if not self.buffer:
                    raise CompilerError(f"LLVM could not generate code: {error}")
        finally:
            self._claim.release()

    def code(self) -> bytes:
        self.generate(wait=True)
        with uninterrupted(), _lock:
            code = ctypes.string_at(
                ffi.lib.LLVMPY_GetBufferStart(self.buffer), ffi.lib.LLVMPY_GetBufferSize(self.buffer)
            )
            ffi.lib.LLVMPY_DisposeMemoryBuffer(self.buffer)
            self._context.close()
            self._machine.close()
        return code


def compile_objects(texts: Iterable[str], target: Target) -> list[bytes]:
    """Other threads generate code while this one draws more `texts`, and it joins in when they fall behind."""
    helpers, jobs, objects = min(usable_cores() - 1, MOST_HELPERS), deque[_Job](), []
    with ThreadPoolExecutor(max(helpers, 1), "ferrule-compiler") as pool:
        for text in texts:
            jobs.append(job := _Job(text, target))
            if helpers:
                with suppress(RuntimeError):  # No thread starts once the interpreter has begun to end.
                    pool.submit(job.generate)
            while jobs and jobs[0].buffer:
                objects.append(jobs.popleft().code())
            if sum(not job.buffer for job in jobs) > 4 * helpers:
                job.generate()
        for job in reversed(jobs):
            job.generate()
        return objects + [job.code() for job in jobs]


def compile_object(text: str, target: Target) -> bytes:
    return _Job(text, target).code()


def assembly(text: str, target: Target) -> str:
    with uninterrupted(), _lock:
        return str(_machine(target).emit_assembly(_parse(text)))


def link_probe(name: str) -> str:
    """Text for the module of function `name`: a pointer that stays null if any symbol fails to link."""
    return f"declare ptr @memcpy(ptr, ptr, i64)\n@{name}_linked = global ptr @memcpy\n"


class Engine:
    """Loaded object code. Whatever holds an address must hold the engine, which frees the code when it goes."""

    def __init__(self, objects: Iterable[bytes], target: Target) -> None:
        with uninterrupted(), _lock:
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
            for code in objects:
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        with uninterrupted(), _lock:
            function = int(self._engine.get_function_address(name))
            probe = self._engine.get_global_value_address(f"{name}_linked")
        if not function or not probe or not ctypes.c_size_t.from_address(probe).value:
            raise CompilerError(f"the function {name} is missing, or uses a symbol that did not link")
        return function
