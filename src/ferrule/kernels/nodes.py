"""A kernel as a node of a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.core.dims import product
from ferrule.core.dtypes import DataType, check_tensor_type
from ferrule.core.errors import ArgumentError, FileFormatError
from ferrule.graph.operations import Context, operation
from ferrule.graph.tensor import Tensor, apply, graph_of
from ferrule.ir.quantized import unpack
from ferrule.ir.value import Value
from ferrule.ir.views import assume_shape, reshape
from ferrule.kernels.array import as_array
from ferrule.kernels.choices import KernelOptions
from ferrule.kernels.kernel import Kernel
from ferrule.kernels.operand import Operand

if TYPE_CHECKING:
    from ferrule.kernels.multiary import MultiaryKernel

Encoding = tuple[str, tuple[int, ...]] | None
"""The type and shape of an array that no tensor can hold, for which a constant holds its bytes."""


class _Serialized(str):
    """A kernel's JSON, which is all that a file keeps, and the kernel itself, whose class may not be the only one
    of its name."""

    kernel: Kernel


def add_node(kernel: MultiaryKernel, sources: Sequence[Any]) -> Tensor:
    """The result of `kernel` in the graph of the tensors among `sources`. The others become constants."""
    graph = graph_of(*sources)
    if KernelOptions.DISABLE_INTERNAL_TILING in kernel.options:
        raise ArgumentError("disable_internal_tiling cannot hold in a graph, which is compiled as a whole.")
    serialized = _Serialized(kernel.serialize().decode())
    serialized.kernel = kernel.copy()
    name = ".".join(filter(None, [graph._scope, kernel.label])) or type(kernel).__name__
    with graph._within(name, training=True):
        tensors, encodings = zip(*(_as_tensor(graph, source) for source in sources), strict=True)
        return apply("kernel", *tensors, kernel=serialized, encodings=encodings)


def _as_tensor(graph: Any, source: Any) -> tuple[Tensor, Encoding]:
    if isinstance(source, Tensor):
        return source, None
    array = as_array(source)
    if not array.dtype.is_array_only:
        return graph.constant(array.numpy(), array.dtype), None
    stored = np.frombuffer(array.read_bytes(), np.uint8 if array.dtype.bits < 8 else array.dtype.carrier.numpy)
    return graph.constant(stored), (array.dtype.value, array.shape)


@operation("kernel")
def _kernel(context: Context, *sources: Value, kernel: str, encodings: tuple[Encoding, ...]) -> Value:
    built = kernel.kernel if isinstance(kernel, _Serialized) else Kernel.deserialize(kernel)
    trace = getattr(built, "_trace", None)
    if trace is None:
        raise FileFormatError(f"a {type(built).__name__} cannot be a node of a graph.")
    result: Operand = trace([_decode(x, encoding) for x, encoding in zip(sources, encodings, strict=True)])
    check_tensor_type(result.dtype)
    return result.value


def _decode(x: Value, encoding: Encoding) -> Operand:
    if encoding is None:
        return Operand.of(x)
    dtype, shape = DataType(encoding[0]), encoding[1]
    if dtype.bits < 8:
        x = assume_shape(
            x, (-(-product(shape) * dtype.bits // 8),), f"{x.type} does not hold {dtype} of shape {shape}."
        )
        x = unpack(x, dtype.bits, product(shape), signed=dtype.carrier.is_signed)
    return Operand(reshape(x, shape), dtype)
