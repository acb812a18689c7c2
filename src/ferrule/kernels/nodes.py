"""A kernel as a node of a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.core.dims import product
from ferrule.core.dtypes import DataType, check_tensor_type
from ferrule.core.errors import ArgumentError, FileFormatError, one
from ferrule.graph.operations import Context, operation
from ferrule.graph.tensor import Tensor, apply_many, graph_of
from ferrule.ir.quantized import unpack
from ferrule.ir.value import Value
from ferrule.ir.views import assume_shape, reshape
from ferrule.kernels.array import as_array
from ferrule.kernels.choices import KernelOptions
from ferrule.kernels.kernel import CLASSES, restore
from ferrule.kernels.operand import Operand
from ferrule.runtime.storage import Storage

if TYPE_CHECKING:
    from ferrule.kernels.multiary import MultiaryKernel

Encoding = tuple[str, tuple[int, ...]] | None
"""The type and shape of an array that no tensor can hold, for which a constant holds its bytes."""


class _Serialized(str):
    """A kernel's JSON, which is all that a file keeps, and the kernel itself, whose class may not be the only one
    of its name."""

    kernel: MultiaryKernel

    def __new__(cls, kernel: MultiaryKernel) -> _Serialized:
        self = super().__new__(cls, kernel.serialize().decode())
        self.kernel = kernel
        return self


def add_node(kernel: MultiaryKernel, sources: Sequence[Any]) -> Tensor | tuple[Tensor, ...]:
    """The result of `kernel` in the graph of the tensors among `sources`. The others become constants."""
    graph = graph_of(*sources)
    if KernelOptions.DISABLE_INTERNAL_TILING in kernel.options:
        raise ArgumentError("disable_internal_tiling cannot hold in a graph, which is compiled as a whole.")
    name = ".".join(filter(None, [graph._scope, kernel.label])) or type(kernel).__name__
    with graph._within(name, training=True):
        tensors, encodings = zip(*(_as_tensor(graph, source) for source in sources), strict=True)
        results = apply_many("kernel", *tensors, kernel=_Serialized(kernel.copy()), encodings=encodings)
    return results if len(results) > 1 else results[0]


def _as_tensor(graph: Any, source: Any) -> tuple[Tensor, Encoding]:
    if isinstance(source, Tensor):
        return source, None
    array = as_array(source.read() if isinstance(source, Storage) else source)
    if not array.dtype.is_array_only:
        return graph.constant(array.numpy(), array.dtype), None
    stored = np.frombuffer(array.read_bytes(), np.uint8 if array.dtype.bits < 8 else array.dtype.carrier.numpy)
    return graph.constant(stored), (array.dtype.value, array.shape)


def _revive(settings: Mapping[str, Any], given: Mapping[str, type]) -> Mapping[str, Any]:
    """A file chooses among the built-in classes, and those of the user's that were `given` to `load`."""

    def find(name: str) -> type:
        if name not in given and not (name in CLASSES and CLASSES[name]._sealed):
            raise FileFormatError(
                f"the graph uses the kernel {name!r}, which this release lacks. If it is your own, pass its class to "
                "load, as kernels=[...]."
            )
        return given.get(name) or CLASSES[name]

    kernel: Any = restore(settings["kernel"], find)
    if not hasattr(kernel, "_trace_all"):
        raise FileFormatError(f"{one(type(kernel))} cannot be a node of a graph.")
    return {**settings, "kernel": _Serialized(kernel)}


@operation("kernel", revive=_revive)
def _kernel(
    context: Context, *sources: Value, kernel: _Serialized, encodings: tuple[Encoding, ...]
) -> tuple[Value, ...]:
    results = kernel.kernel._trace_all([_decode(x, encoding) for x, encoding in zip(sources, encodings, strict=True)])
    for result in results:
        check_tensor_type(result.dtype)
    return tuple(result.value for result in results)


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
