"""Compiling LLVM text to object code, and loading that. No other module touches LLVM's engines."""

import ctypes
import os
import threading
from collections.abc import Iterable
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from ferrule.backends.cpu.targets import Target, host_architecture
from ferrule.core.errors import CompilerError, DeviceError

VERSION = f"llvmlite {llvmlite.__version__} on {llvm.get_process_triple()}"

# llvmlite has a lock of its own, which a child would inherit locked if another thread were compiling.
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise DeviceError(f"this system does not let a process run code that it has compiled: {error}") from error


def _machine(target: Target) -> Any:
    """A new target machine. An engine owns the one that it is given, so none is shared."""
    _initialize()
    native = target.architecture == host_architecture()
    triple = llvm.get_process_triple() if native else f"{target.architecture}-unknown-linux-gnu"
    hints = ["prfchw"] * ("avx2" in target.features)  # A core with AVX2 that lacks this prefetch ignores it.
    features = ",".join(f"+{feature}" for feature in (*target.features, *hints))
    cpu = "x86-64" if target.architecture == "x86_64" else "generic"
    return llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features, opt=2, jit=True)


def _parse(text: str) -> Any:
    # No IR passes run: they leak memory in llvmlite, and the kernel builder has done their work.
    module = llvm.parse_assembly(text)
    module.verify()
    return module


def compile_object(text: str, target: Target) -> bytes:
    with _lock:
        return bytes(_machine(target).emit_object(_parse(text)))


def assembly(text: str, target: Target) -> str:
    with _lock:
        return str(_machine(target).emit_assembly(_parse(text)))


def link_probe(name: str) -> str:
    """Text for the module of function `name`: a pointer that stays null if any symbol fails to link."""
    return f"declare ptr @memcpy(ptr, ptr, i64)\n@{name}_linked = global ptr @memcpy\n"


class Engine:
    """Loaded object code. Whatever holds an address must hold the engine, which frees the code when it goes."""

    def __init__(self, objects: Iterable[bytes], target: Target) -> None:
        with _lock:
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
            for code in objects:
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        with _lock:
            function = int(self._engine.get_function_address(name))
            probe = self._engine.get_global_value_address(f"{name}_linked")
        if not function or not probe or not ctypes.c_size_t.from_address(probe).value:
            raise CompilerError(f"the function {name} is missing, or uses a symbol that did not link")
        return function
