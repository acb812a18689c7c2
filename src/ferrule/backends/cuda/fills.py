"""Turning the memsets of a captured graph into kernels.

cuBLASLt and cuDNN clear a few counters before many of their kernels. On an H100, a memset between two kernels takes
3 to 4 µs longer than a kernel that does the same.
"""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from ferrule.backends.cuda.context import Context, checked
from ferrule.backends.cuda.nvrtc import compile_cubin

THREADS = 256
LARGEST = 2**22  # Bytes. Longer memsets, for which that matters less, are left to the driver.
SOURCE = """
extern "C" __global__ void fill(char* to, long long value, long long size, long long count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  if (size == 4) ((int*)to)[i] = value;
  else if (size == 2) ((short*)to)[i] = value;
  else to[i] = value;
}
"""


def replace_memsets(context: Context, graph: Any) -> None:
    """The context must be current."""
    for node in _nodes(cu.cuGraphGetNodes, graph):
        if checked(cu.cuGraphNodeGetType(node)) != cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMSET:
            continue
        memset = checked(cu.cuGraphMemsetNodeGetParams(node))
        if memset.height == 1 and 0 < memset.width * memset.elementSize <= LARGEST:
            before, after = _nodes(cu.cuGraphNodeGetDependencies, node), _nodes(cu.cuGraphNodeGetDependentNodes, node)
            launch = _launch(context, memset)
            checked(cu.cuGraphDestroyNode(node))
            fill = checked(cu.cuGraphAddKernelNode(graph, before, len(before), launch))
            if after:
                checked(cu.cuGraphAddDependencies(graph, [fill] * len(after), after, None, len(after)))


def _nodes(query: Callable[..., tuple[Any, ...]], owner: Any) -> list[Any]:
    """The list of nodes from a `query` of the driver, which must first be asked for its length."""
    count = checked(query(owner))
    status, nodes, *_ = query(owner, count) if count else (0, [])
    return list(checked((status, nodes)))


def _launch(context: Context, memset: Any) -> Any:
    launch, arguments = cu.CUDA_KERNEL_NODE_PARAMS(), (int(memset.dst), memset.value, memset.elementSize, memset.width)
    if memset.elementSize == 1 and int(memset.dst) % 4 == memset.width % 4 == 0:
        arguments = int(memset.dst), (memset.value & 0xFF) * 0x01010101, 4, memset.width // 4
    launch.func, launch.kernelParams = _kernel(context), (arguments, (ctypes.c_longlong,) * len(arguments))
    launch.gridDimX, launch.blockDimX = math.ceil(arguments[-1] / THREADS), THREADS
    launch.gridDimY = launch.gridDimZ = launch.blockDimY = launch.blockDimZ = 1
    return launch


@cache
def _kernel(context: Context) -> Any:
    module = checked(cu.cuModuleLoadData(compile_cubin(SOURCE, context.architecture)))
    return checked(cu.cuModuleGetFunction(module, b"fill"))
