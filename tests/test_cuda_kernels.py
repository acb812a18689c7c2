"""What can be checked of the CUDA back end without a GPU: that its kernels compile, and what waits for what."""

import math
import re
from dataclasses import replace
from functools import partial

import pytest
from harness import Case, all_cases, lowered, normal

import ferrule as fr
from ferrule.core.precision import Precision
from ferrule.core.settings import Settings
from ferrule.runtime.compiling import compile_function
from ferrule.target.program import Buffer, Slot, Space

pytest.importorskip("cuda.bindings", reason="NVIDIA's packages are not installed")

from ferrule.backends.cuda.capture import Command, dependencies
from ferrule.backends.cuda.compiler import CudaCompiler

CASES = all_cases()
NUMBERS = re.compile(r"/\*.*?\*/|\bk[0-9a-f]{24}|\b(?:v|pointer|size)?\d\w*")  # In comments, names and constants.


def assert_compiles(case, architecture):
    program = compile_function(*lowered(case), CudaCompiler(architecture), Settings.read())
    kernels = {launch.routine for launch in program.launches if launch.settings is None}
    assert all(name.encode() in b"".join(program.code) for name in kernels)
    assert {code[:4] for code in program.code} == {b"\x7fELF"}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_case_compiles(case):
    assert_compiles(case, "sm_90")


class Collecting(CudaCompiler):
    """Compiles nothing, but keeps each kernel that has a statement unlike all before it in more than its numbers."""

    def __init__(self):
        super().__init__("sm_90")
        self.kernels, self._statements = [], set()

    def units(self, sources):
        for source in sources:
            statements = set(re.split(r"\s*(?:\n|, (?=[\w ]+\* __restrict__|long long))\s*", NUMBERS.sub("", source)))
            if not statements <= self._statements:
                self._statements |= statements
                self.kernels.append(source)
        return []


@pytest.mark.parametrize("module", sorted({case.name.partition("-")[0] for case in CASES}))
def test_every_case_has_kernels_and_every_kind_of_statement_compiles(module, monkeypatch):
    monkeypatch.setenv("FERRULE_DISABLE", "cache")
    collecting, compiler = Collecting(), CudaCompiler("sm_90")
    for case in CASES:
        if case.name.startswith(f"{module}-"):
            compile_function(*lowered(case), collecting, Settings.read())
    assert collecting.kernels
    assert {code[:4] for code in compiler.compile(compiler.units(collecting.kernels))} == {b"\x7fELF"}


@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_100", "sm_120"])
def test_other_architectures_compile(architecture):
    for case in CASES[:: max(len(CASES) // 4, 1)]:
        assert_compiles(case, architecture)


def library_calls(function, buckets):
    """The types of the operands and the result of each call of a library, whether it allows TF32, and the program."""
    program = compile_function(function, buckets, CudaCompiler("sm_80"), Settings.read())
    calls = [launch.settings for launch in program.launches if launch.settings]
    return sorted((call["operands"], call["result"], call["tf32"]) for call in calls), program


LARGE = [
    Case("linear", fr.layers.FullyConnected(1024), None, [normal(256, 512)]),
    Case("convolution", fr.layers.Convolution(32, 3), None, [normal(4, 16, 9, 9)]),
]


@pytest.mark.parametrize("precision", ["tf32", "bfloat16", "float16"])
@pytest.mark.parametrize("case", LARGE, ids=str)
def test_libraries_get_the_precision_and_give_a_float32_weight_gradient(case, precision):
    function, buckets = lowered(case)
    calls, _ = library_calls(replace(function, precision=Precision(precision)), buckets)
    stored, tf32 = ("float32", True) if precision == "tf32" else (precision, False)
    of_weight = (stored, "float32", tf32) if case.name == "linear" else ("float32", "float32", True)
    assert calls == [(stored, stored, tf32), (stored, stored, tf32), of_weight]


@pytest.mark.parametrize(("dtype", "precision", "copies"), [("bfloat16", None, 0), ("float32", "bfloat16", 1)])
def test_inference_reads_weights_in_16_bits_and_prepares_no_more(dtype, precision, copies):
    graph = fr.Graph(dtype=dtype)
    graph.output("y", fr.layers.FullyConnected(1024)(graph.input("x", (256, 512), dtype)))
    function = fr.InferenceGraph(graph, device="cpu", precision=precision)._main().executable.function
    calls, program = library_calls(function, {})
    assert [operands for operands, _, _ in calls] == ["bfloat16"]
    assert program.prepared_bytes // (2 * 1024 * 512) == copies


def traced(runner, buckets):
    """The program of an executable that was made for the CPU, without its code."""
    return compile_function(runner._main().executable.function, buckets, Collecting(), Settings.read())


def moved_bytes(program):
    """What the program's own kernels read and write."""
    return sum(buffer.nbytes for launch in program.step if launch.settings is None for buffer in launch.buffers)


def test_a_transformer_block_makes_few_passes_over_its_activations(monkeypatch):
    monkeypatch.setenv("FERRULE_DISABLE", "cache")
    graph, shape = fr.Graph(), (64, 512, 128)
    x = graph.input("x", ("batch", *shape[1:]))
    x = x + fr.layers.MultiheadAttention(2, causal=True)(fr.layers.LayerNormalization()(x))
    loss = fr.layers.FullyConnected(128)(fr.layers.LayerNormalization()(x)).mean()
    training = fr.TrainingGraph(graph, loss, fr.optimizers.SGD(0.1), device="cpu", precision="bfloat16")
    program = traced(training, {"batch": (33, 64)})
    attention = [launch.settings for launch in program.step if launch.routine == "cudnn_attention"]
    assert [(call["pitches"], call.get("packed")) for call in attention] == [((384,) * 3, None), ((384,) * 3, True)]
    assert moved_bytes(program) / (2 * math.prod(shape)) < 25  # Separate column sums would add 4.


@pytest.mark.parametrize(("function", "epilogues"), [("gelu_tanh", ["gelu", "gelu_gradient"]), ("gelu", [])])
def test_only_the_tanh_form_of_gelu_joins_its_products(function, epilogues, monkeypatch):
    monkeypatch.setenv("FERRULE_DISABLE", "cache")
    graph, linear = fr.Graph(), fr.layers.FullyConnected
    network = fr.layers.Sequential(linear(1024), fr.layers.Activation(function), linear(256))
    loss = (network(graph.input("x", ("batch", 512, 256))) ** 2).mean()
    training = fr.TrainingGraph(graph, loss, fr.optimizers.SGD(0.1), device="cpu", precision="bfloat16")
    calls = [launch.settings["epilogue"] for launch in traced(training, {"batch": (5, 8)}).step if launch.settings]
    assert len(calls) == 5 and [call for call in calls if call != "none"] == epilogues


def test_batch_normalization_makes_eight_passes_over_a_16_bit_image(monkeypatch):
    monkeypatch.setenv("FERRULE_DISABLE", "cache")
    graph, shape = fr.Graph(), (64, 32, 40, 40)
    convolution = partial(fr.layers.Convolution, kernel_size=3, padding=1, bias=False)
    stages = convolution(32), fr.layers.BatchNormalization(), fr.layers.Activation("relu"), convolution(8)
    loss = (fr.layers.Sequential(*stages)(graph.input("x", (64, 8, 40, 40))) ** 2).mean()
    training = fr.TrainingGraph(graph, loss, fr.optimizers.SGD(0.1), device="cpu", precision="bfloat16")
    # The first element of each image counts as a ninth pass, and the network's own two ends as one and a half more.
    program = traced(training, {})
    assert moved_bytes(program) / (2 * math.prod(shape)) < 11
    assert sum(launch.routine == "cudnn" for launch in program.step) == 5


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
