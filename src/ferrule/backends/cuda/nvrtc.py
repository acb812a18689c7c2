"""Compiling CUDA C to a GPU's machine code. This needs neither a GPU nor its driver."""

from importlib.metadata import PackageNotFoundError, version
from typing import Any

from cuda.bindings import nvrtc

from ferrule.backends.cuda.install import PACKAGES
from ferrule.core.errors import CompilerError, DeviceError


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise DeviceError(f"NVIDIA's compiler failed with {result[0].name}.")
    return result[-1]


def compiler_version() -> str:
    """Asks the package's metadata, so that a start from the cache need not load the compiler."""
    try:
        return version("nvidia-cuda-nvrtc")
    except PackageNotFoundError:
        raise DeviceError(f"NVIDIA's compiler is missing. {PACKAGES}") from None


def compile_cubin(source: str, architecture: str) -> bytes:
    # Products and sums fuse only where the IR says so: a value must be the same in each kernel that computes it.
    options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17", b"--fmad=false"]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"ferrule.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION:
            raise DeviceError(f"version {compiler_version()} of NVIDIA's compiler does not know {architecture}.")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise CompilerError(f"a generated kernel did not compile:\n{log.decode(errors='replace')}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
