"""The values of tensors that are known at import: shapes, and all that is computed from those and from constants.

An array holds Python objects if any of its elements depends on a named axis.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Never

import numpy as np

from ferrule.core.dims import Dim, Symbolic
from ferrule.core.dtypes import DataType, HostArray
from ferrule.core.errors import OutOfRangeError
from ferrule.graph.functions.joining import stack
from ferrule.graph.graph import Graph
from ferrule.graph.lowering import lower_node
from ferrule.graph.node import Node, nodes_behind
from ferrule.graph.tensor import Tensor
from ferrule.ir.checks import CheckRange
from ferrule.ir.elementwise import Cast, Elementwise
from ferrule.ir.indexing import Gather
from ferrule.ir.interpreter import interpret
from ferrule.ir.joining import Concatenate
from ferrule.ir.leaves import Input, Size
from ferrule.ir.reductions import Reduce
from ferrule.ir.running import Running
from ferrule.ir.value import Value, ancestry
from ferrule.ir.views import Overlay, View
from ferrule.onnx import sizes
from ferrule.onnx.sizes import Ratio, Undecided

MOST_FOLDED = 256  # Elements of a result that is worked out unasked. Anything larger is left to the compiler.
MOST_KNOWN = 2**24


class Folder:
    """Makes a graph's constants, one for each small value, and works out the tensors that depend on nothing else."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.constants: dict[Tensor, HostArray] = {}
        self._by_value: dict[Hashable, Tensor] = {}
        self._values: dict[Tensor, HostArray | None] = {}

    def constant(self, array: HostArray) -> Tensor:
        """A tensor for `array`, which must not change afterwards."""
        dtype = DataType(array.dtype)

        def make() -> Tensor:
            if array.size == 1 and array.ndim and dtype.is_float:  # As a number, the passes can see what it is.
                return self.constant(array.reshape(())).reshape(array.shape)
            return self._graph.constant(array, dtype)

        return self._intern(array, dtype, make)

    def shape(self, lengths: Sequence[Dim]) -> Tensor:
        """An int64 vector of `lengths`."""
        array = _settled(np.array(lengths, object), DataType.INT64)
        if array.dtype != object:
            return self.constant(array)
        return self._intern(array, DataType.INT64, lambda: stack([self._graph.constant(n) for n in lengths]))

    def fold(self, tensor: Tensor) -> Tensor:
        """A constant for `tensor`, which is computed from constants, if it is small and can be worked out."""
        small = isinstance(tensor.size, int) and tensor.size <= MOST_FOLDED
        array = self.value(tensor) if small and tensor not in self.constants else None
        if array is None:
            return tensor
        return self._intern(array, tensor.dtype, lambda: tensor) if array.dtype == object else self.constant(array)

    def value(self, tensor: Tensor) -> HostArray | None:
        """The value of `tensor` with the parameters that it has been told to `know`, or None if it is not known."""
        if tensor not in self._values:
            for node in nodes_behind([tensor], self._values):
                try:
                    self._values.update(zip(node.results, self._evaluate(node), strict=True))
                except Undecided:
                    self._values.update(dict.fromkeys(node.results))
        return self._values[tensor]

    def know(self, parameter: Tensor, array: HostArray) -> None:
        self._values[parameter] = array

    def fix(self, tensor: Tensor) -> None:
        """Record that the graph was built on the value of `tensor`, so the parameters behind it cannot change."""
        for node in nodes_behind([tensor], self.constants):
            if node.operation == "parameter":
                node.payload.fixed = True

    def _intern(self, array: HostArray, dtype: DataType, make: Callable[[], Tensor]) -> Tensor:
        contents = (
            tuple(array.flat) if array.dtype == object else array.tobytes() if array.size <= MOST_FOLDED else None
        )
        key = (dtype, array.shape, contents)
        if contents is None or key not in self._by_value:
            tensor = self._by_value[key] = make()
            self.constants[tensor] = self._values[tensor] = array
        return self._by_value[key]

    def _evaluate(self, node: Node) -> list[HostArray]:
        if node.operation == "constant":
            return [node.payload]
        if node.operation in ("input", "parameter") or any(self._values[source] is None for source in node.sources):
            raise Undecided
        if node.operation not in ("size", "elementwise") and node.named_axes():
            raise Undecided
        operands = [Input(number, source._type)() for number, source in enumerate(node.sources)]
        arrays: dict[Value, Any] = {x: self._values[source] for x, source in zip(operands, node.sources, strict=True)}
        results = lower_node(node, _BeforeAnyRun(), operands)
        for value in ancestry(results, arrays):
            arrays[value] = _compute(value, [arrays[operand] for operand in value.operands])
        return [np.asarray(arrays[result]) for result in results]


class _BeforeAnyRun:
    """The context of an operation at import. One that asks for the mode or for random numbers has no value yet."""

    def __getattr__(self, name: str) -> Never:
        raise Undecided


def _compute(y: Value, operands: list[HostArray]) -> HostArray:
    if isinstance(y.size, Symbolic) or y.size > MOST_KNOWN:
        raise Undecided
    if isinstance(y.op, Size) or any(x.dtype == object for x in operands):
        return _settled(np.array(_compute_with_sizes(y, operands), object), y.dtype)
    if isinstance(y.op, CheckRange):
        _check_range(y.op, *operands)
    return np.asarray(interpret([y], dict(zip(y.operands, operands, strict=True)))[0])


def _check_range(check: CheckRange, values: HostArray) -> None:
    for number in values.ravel().tolist():
        if number != check.exempt and not check.low <= number < check.high:
            raise OutOfRangeError(f"{check.noun} {number} is outside the range from {check.low} up to {check.high}.")


def _compute_with_sizes(y: Value, operands: list[HostArray]) -> Any:
    objects = [(x.astype(int) if x.dtype == bool else x).astype(object) for x in operands]
    match y.op:
        case Size(dim):
            return dim
        case Cast(dtype):
            return np.frompyfunc(partial(sizes.convert, dtype=dtype), 1, 1)(*objects)
        case Elementwise(name=name):
            return np.frompyfunc(sizes.function(name, y.operands[-1].dtype), len(objects), 1)(*objects)
        case Reduce(combine=combine, axes=axes):
            (x,) = objects
            for axis in axes:
                x = np.frompyfunc(sizes.function(combine.name, y.dtype), 2, 1).reduce(x, axis, keepdims=True)
            return x
        case Running(combine, _, axis):
            return np.frompyfunc(sizes.function(combine.name, y.dtype), 2, 1).accumulate(*objects, axis)
        case Gather() if operands[1].dtype != object:
            return y.op.reference(*operands)
        case View() | Overlay() | Concatenate() if not isinstance(y.op, CheckRange):
            return y.op.reference(*objects)
    raise Undecided


def _settled(objects: HostArray, dtype: DataType) -> HostArray:
    """`objects` as an array of `dtype`, if none of them depends on a size."""
    plain = np.array([sizes.settled(x) for x in objects.flat], object).reshape(objects.shape)
    return plain if any(isinstance(x, Symbolic | Ratio) for x in plain.flat) else plain.astype(dtype.numpy)
