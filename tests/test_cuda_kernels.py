"""What can be checked of the CUDA back end without a GPU: that its kernels compile, and what waits for what."""

import pytest
from harness import all_cases, lowered

from ferrule.core.settings import Settings
from ferrule.runtime.compiling import compile_function
from ferrule.target.program import Buffer, Slot, Space

pytest.importorskip("cuda.bindings", reason="NVIDIA's packages are not installed")

from ferrule.backends.cuda.capture import Command, dependencies
from ferrule.backends.cuda.compiler import CudaCompiler

CASES = all_cases()


def assert_compiles(case, architecture):
    program = compile_function(*lowered(case), CudaCompiler(architecture), Settings.read())
    kernels = {launch.routine for launch in program.launches if launch.settings is None}
    assert all(name.encode() in b"".join(program.code) for name in kernels)
    assert [code[:4] for code in program.code] == [b"\x7fELF"]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_case_compiles(case):
    assert_compiles(case, "sm_90")


@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_100", "sm_120"])
def test_other_architectures_compile(architecture):
    for case in CASES[:: max(len(CASES) // 4, 1)]:
        assert_compiles(case, architecture)


def test_a_command_waits_for_just_those_that_it_conflicts_with():
    a, b, c, d = (Buffer(Slot(Space.ARENA), 256 * number, 256) for number in range(4))
    commands = [
        Command(print, [a], [a]),
        Command(print, [a, b], [b]),
        Command(print, [a, c], [c]),  # Reads what the one before reads, which is no conflict.
        Command(print, [a, b, d], [d]),  # Needs the first too, which the second has waited for.
        Command(print, [a.part(128, 4)], [a.part(128, 4)]),  # Overwrites part of what three others read.
    ]
    assert dependencies(commands) == [[], [0], [0], [1], [3, 2]]
