"""The kernels of quantized products and of caches compile for processors that this host is not."""

from dataclasses import replace

import pytest
from packed import KINDS
from test_caches import attention_graph
from test_quantized_products import linear

import ferrule as fr
from ferrule.backends.cpu import jit
from ferrule.backends.cpu.backend import CpuCompiler
from ferrule.backends.cpu.targets import TARGETS
from ferrule.core.settings import Settings
from ferrule.runtime.compiling import compile_function


def compiled(graph, compiler, **buckets):
    function = fr.InferenceGraph(graph, device="cpu", precision="int8")._main().executable.function
    return compile_function(function, buckets, compiler, Settings.read())


@pytest.mark.parametrize(
    ("name", "features", "instruction"),
    [
        ("avx2", (), "vpmaddubsw"),
        ("avx2", ("avxvnni",), "vpdpbusd"),
        ("avx512", (), "vpmaddubsw"),
        ("avx512", ("avx512vnni",), "vpdpbusd"),
        ("neon", ("dotprod",), "sdot"),
    ],
)
def test_int8_uses_the_dot_product_that_there_is(name, features, instruction, empty_cache, monkeypatch):
    target, listings = replace(TARGETS[name], features=TARGETS[name].features + features), []
    monkeypatch.setattr(
        jit, "compile_objects", lambda texts, _: [listings.append(jit.assembly(x, target)) or b"" for x in texts]
    )
    compiled(linear(KINDS[0].draw(75, 64)[0], 5), CpuCompiler(target))
    assert instruction in "".join(listings)


def test_cuda_kernels_compile():
    pytest.importorskip("cuda.bindings", reason="NVIDIA's packages are not installed")
    from ferrule.backends.cuda.compiler import CudaCompiler

    graphs = [linear(kind.draw(75, 203)[0], 3) for kind in KINDS[2:7:2] + KINDS[3:4]]
    for graph in [*graphs, attention_graph(4, 2, 20, 35, 200, "float16", "bool")]:
        assert {code[:4] for code in compiled(graph, CudaCompiler("sm_90"), length=(3, 4)).code} == {b"\x7fELF"}
