"""The machine code of every CPU target, whether or not this host can run it."""

import ctypes
import ctypes.util
import re
import struct
from dataclasses import replace

import pytest
from harness import Case, Named, all_cases, lowered, normal

from ferrule.backends.cpu import jit
from ferrule.backends.cpu.attention.primitives import Tiled
from ferrule.backends.cpu.backend import CpuCompiler
from ferrule.backends.cpu.contraction import Contraction
from ferrule.backends.cpu.pool import driver_source
from ferrule.backends.cpu.targets import TARGETS
from ferrule.backends.cpu.winograd.convolution import PointProducts
from ferrule.backends.cpu.winograd.gradient import PatchGradient
from ferrule.core.precision import Precision
from ferrule.core.settings import Settings
from ferrule.layers import Attention, Convolution, FullyConnected
from ferrule.runtime.compiling import compile_function

LINK_PROBE = "memcpy"
STORE = r"mov\w+\t%.mm\d+, -?\d*\((?!%rsp)|\tst\w+\t(?!.*sp)"  # But not to the stack.
every_target = pytest.mark.parametrize("name", TARGETS)


def undefined_symbols(elf):
    (start,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = list(struct.iter_unpack("<4xI16xQQI20x", elf[start : start + 64 * count]))
    ((_, offset, size, link),) = (section for section in sections if section[0] == 2)  # The table of symbols.
    names = elf[sections[link][1] :]
    symbols = struct.iter_unpack("<I2xH16x", elf[offset : offset + size])
    return {names[at : names.index(0, at)].decode() for at, section in symbols if at and not section}


@every_target
def test_objects_need_nothing_but_the_maths_library(name):
    target, needed = TARGETS[name], set()
    for case in all_cases():
        if re.match("operators-|matmul-(float|int)|reductions-(float16|bool)|convolution-strided", case.name):
            for code in compile_function(*lowered(case), CpuCompiler(target), Settings.read()).code:
                needed |= undefined_symbols(code)
    needed |= undefined_symbols(jit.compile_object(driver_source(target.architecture), target))
    library = ctypes.CDLL(ctypes.util.find_library("m"))
    assert {"sin", LINK_PROBE} <= needed
    assert not [symbol for symbol in needed if symbol.startswith("_") or not hasattr(library, symbol)]
    assert not needed & {"expf", "logf", "tanhf", "erff", "sinf", "powf", "fmaf"}, "these are a call for each lane"


def test_code_from_several_threads_is_that_from_one(monkeypatch):
    target = TARGETS["avx2"]
    texts = [driver_source("x86_64").replace("@share", f"@share{number}") for number in range(20)]
    monkeypatch.setattr(jit, "usable_cores", lambda: 4)
    assert jit.compile_objects(iter(texts), target) == [jit.compile_object(text, target) for text in texts]


class Recording(CpuCompiler):
    def __init__(self, target):
        super().__init__(target)
        self.products = []

    def generate(self, group, *others):
        launch, source = super().generate(group, *others)
        op = group.scheduled and group.scheduled.op
        if isinstance(op, Contraction | PointProducts | PatchGradient | Tiled):
            self.products.append(source)
        return launch, source


def innermost_loops(assembly):
    """The instructions of each block that jumps back to its own start."""
    for label, block in re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+)", assembly, re.MULTILINE):
        if loop := re.match(rf"(.*?){re.escape(label)}\n", block, re.DOTALL):
            yield loop[1]


PRODUCTS = [
    Case("linear", FullyConnected(512), None, [normal(Named("batch", 128), 784)]),
    Case("convolution", Convolution(64, 3, padding=1), None, [normal(Named("batch", 32), 64, 14, 14)]),
    Case("attention", Attention(), None, [normal(2, 4, Named("length", 128), 64)] * 3),
]


@every_target
@pytest.mark.parametrize("case", PRODUCTS, ids=str)
def test_the_inner_loop_of_a_product_leaves_the_stack_alone(case, name, empty_cache):
    compiler, (function, buckets) = Recording(TARGETS[name]), lowered(case)
    multiply_add = "vfmadd|mulps|fmla"
    if compiler.target.multiplies_pairs:
        function, multiply_add = replace(function, precision=Precision.BFLOAT16), "vdpbf16ps"
    compile_function(function, buckets, compiler, Settings.read())
    assert len(compiler.products) >= 2  # The result and its two gradients, of which two may be one kernel.
    for source in compiler.products:
        loops = innermost_loops(jit.assembly(source, compiler.target))
        tiles = [loop for loop in loops if not re.search(STORE, loop)]  # Unlike transforms and epilogues.
        hottest = max(tiles, key=lambda loop: len(re.findall(multiply_add, loop)))
        assert re.search(multiply_add, hottest)
        assert not re.findall(r".*(?:%rsp|\bsp\b).*", hottest)
