"""Moving small arrays into and out of a program's fixed slots, from inside its graph.

A copy queued from Python costs the host several microseconds, and the GPU a gap. So the graph has a kernel
for each small array, which finds the other end of its copy in a table, and a run only fills that in. The
table itself comes first, by the same kernel: each read of the host's memory takes a microsecond.
"""

import math

from ferrule.backends.cuda.emitter import AWAIT

KERNEL = "transfer"
LARGEST = 2**20  # Bytes beyond which the GPU's copy engine is faster.
THREADS = 256

SOURCE = f"""
extern "C" __global__ void __launch_bounds__({THREADS})
{KERNEL}(char* slot, char* const* entry, long long nbytes, long long inward) {{{AWAIT}
  char* other = *entry;
  if (!other) return;
  char* to = inward ? slot : other;
  const char* from = inward ? other : slot;
  const int first = blockIdx.x * blockDim.x + threadIdx.x, stride = gridDim.x * blockDim.x;
  const int words = ((long long)to | (long long)from) % 16 ? 0 : nbytes / 16;
  for (int i = first; i < words; i += stride) ((int4*)to)[i] = ((const int4*)from)[i];
  for (int i = 16 * words + first; i < nbytes; i += stride) to[i] = from[i];
}}
"""


def blocks(nbytes: int) -> int:
    return math.ceil(nbytes / (16 * THREADS))
