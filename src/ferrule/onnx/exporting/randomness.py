"""Random tensors, which a runtime draws with its own generator."""

import numpy as np

from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import full
from ferrule.onnx.exporting.operators import operator

WHOLE = 2**24  # A seed is a float32, which holds the integers up to this.


def drawn(distribution: str, result: TensorType, seed: int, stream: int) -> Value:
    """A "uniform" or "normal" float32 tensor. Each `stream` of a graph's `seed` has its own numbers."""
    own_seed = float((np.random.default_rng(seed).integers(WHOLE) + stream) % WHOLE)
    name = f"Random{distribution.title()}"
    if result.shape and all(isinstance(extent, int) for extent in result.shape):
        return operator(name, result, shape=result.shape, seed=own_seed)
    return operator(f"{name}Like", result, full(result.shape, 0, result.dtype), seed=own_seed)
