"""A value in a graph, with NumPy's operators and methods."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Never

import numpy as np

from ferrule.core import dims
from ferrule.core.arguments import axes_of, axis_of, dim, flag, integer, text
from ferrule.core.cached import cached_property
from ferrule.core.dims import Dim, Shape, Symbol, Symbolic
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError
from ferrule.core.operators import Operators, operator_of_array
from ferrule.graph.node import Node
from ferrule.ir.value import TensorType
from ferrule.runtime.feeding import host_array

if TYPE_CHECKING:
    from ferrule.graph.descriptors import TensorDescriptor
    from ferrule.graph.graph import Graph
    from ferrule.runtime.array import Array
    from ferrule.runtime.device import Device

Axes = int | Sequence[int] | None
_identifiers = count()


class Tensor(Operators):
    """A value that a graph computes. It has a shape and a type, but no data until the graph runs.

    Operators and methods follow NumPy, except that types promote as in PyTorch: an integer never widens a float.
    """

    _label: str | None = None

    def __init__(self, graph: Graph, node: Node, type: TensorType) -> None:
        self._graph, self._node, self._type = graph, node, type

    @property
    def graph(self) -> Graph:
        """The graph that this tensor belongs to."""
        return self._graph

    @cached_property
    def tensor_id(self) -> int:
        """A number that no other tensor in this process has."""
        return next(_identifiers)

    @property
    def label(self) -> str:
        """The name of what made it. Setting it gives the tensor a name of its own in `Graph.tensors`."""
        return self._label or self._node.label

    @label.setter
    def label(self, label: str) -> None:
        self._graph._label(label, self)

    @property
    def shape(self) -> Shape:
        """The length of each axis: an integer, or a size that depends on named axes."""
        return self._type.shape

    @property
    def dtype(self) -> DataType:
        """The type of the elements."""
        return self._type.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Dim:
        """The number of elements."""
        return dims.product(self.shape)

    @property
    def descriptor(self) -> TensorDescriptor:
        """Its shape and type, with the sequence lengths of an input that was declared with them."""
        from ferrule.graph.descriptors import TensorDescriptor

        declared = self._node.settings if self._node.operation == "input" else {}
        return TensorDescriptor(self.shape, self.dtype, sequence_lengths=declared.get("sequence_lengths"))

    @property
    def T(self) -> Tensor:
        """The tensor with its axes reversed."""
        return self.transpose()

    def eval(self, inputs: Mapping[str, Any] | None = None, *, device: Device | str = "any") -> Array:
        """Its value for `inputs`, in inference mode and with every state at its first value.

        Each call makes an `InferenceGraph`, so use it for a look, and an executable of your own in a loop.
        """
        from ferrule.graph.running.inference import InferenceGraph

        graph = self._graph
        with graph._locked():
            executables = graph._executables
            inference = InferenceGraph(graph, device=device, outputs={"value": self})
            graph._executables = executables  # A look must not change the random numbers of later executables.
        return inference.execute({} if inputs is None else inputs)["value"]

    def astype(self, dtype: DataType | str) -> Tensor:
        """The values converted. Floats become integers toward zero, saturating, and NaN becomes 0."""
        return apply("cast", self, dtype=DataType(dtype))

    def quantize(self, dtype: DataType | str, scale: Any, bias: Any = 0, axis: int | None = None) -> Tensor:
        """round(x / scale) + bias as int8, uint8 or int32: ties go to even, the ends saturate, and NaN becomes 0.

        `scale` and the integer `bias` are numbers or tensors. With `axis`, they may have an entry for each index.
        """
        from ferrule.graph.functions.affine import quantize

        return quantize(self, DataType(dtype), scale, bias, axis)

    def dequantize(self, dtype: DataType | str, scale: Any, bias: Any = 0, axis: int | None = None) -> Tensor:
        """(x - bias) * scale as floats of `dtype`, for codes from `quantize`."""
        from ferrule.graph.functions.affine import dequantize

        return dequantize(self, DataType(dtype), scale, bias, axis)

    def detach(self) -> Tensor:
        """The same values, through which no gradient flows back."""
        return apply("detach", self)

    def update_slice(self, value: Tensor, start: Tensor | Dim, axis: int = 0) -> Tensor:
        """This tensor with `value` in place of as many positions along `axis`, from `start` on.

        `start` may be an integer tensor. A run in which the slice does not fit fails. Assigned to the state that
        it updates, the result costs only the writing of `value`.
        """
        return apply("update_slice", *tensors(self, value, start), axis=axis_of(axis, self.ndim))

    def reshape(self, *shape: Dim | str | Sequence[Dim | str]) -> Tensor:
        """The same elements in the same row-major order. One length may be -1."""
        return apply("reshape", self, shape=lengths(_unpacked(shape), least=-1))

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        """Axis `k` of the result is `axes[k]` of this tensor. With no `axes`, they are reversed."""
        order = axes_of(_unpacked(axes), self.ndim) if axes else tuple(reversed(range(self.ndim)))
        return apply("transpose", self, axes=order)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        """The tensor with two axes exchanged."""
        a, b = axis_of(axis1, self.ndim), axis_of(axis2, self.ndim)
        return self.transpose([{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)])

    def squeeze(self, axis: Axes = None) -> Tensor:
        """The tensor without `axis`, which must have length 1; or without all axes whose length is fixed at 1."""
        axes = [a for a in axes_of(axis, self.ndim) if axis is not None or self.shape[a] == 1]
        if any(isinstance(self.shape[a], int) and self.shape[a] != 1 for a in axes):
            raise ShapeError(f"cannot squeeze axis {axis} out of shape {self.shape}: its length is not 1.")
        return self.reshape([length for a, length in enumerate(self.shape) if a not in axes])

    def flatten(self) -> Tensor:
        """All the elements along one axis. To keep the batch, use `x.reshape(x.shape[0], -1)`."""
        return self.reshape(self.size)

    def clip(self, min: Any = None, max: Any = None) -> Tensor:
        """The values limited to a range, either end of which may be None. NaN stays NaN."""
        raised = self if min is None else elementwise("where", self < min, min, self)
        return raised if max is None else elementwise("where", raised > max, max, raised)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The sum along `axis`, or of everything. Booleans and integers are summed as int64."""
        return self._reduce("sum", axis, keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The average along `axis`, or of everything."""
        return self._reduce("mean", axis, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The largest element, or NaN if there is one. Ties share the gradient evenly."""
        return self._reduce("max", axis, keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The smallest element, or NaN if there is one. Ties share the gradient evenly."""
        return self._reduce("min", axis, keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """The int64 index of the first largest element or NaN: along `axis`, or in the flattened tensor."""
        return self._reduce("argmax", axis, keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """The int64 index of the first smallest element or NaN: along `axis`, or in the flattened tensor."""
        return self._reduce("argmin", axis, keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Whether any element along `axis`, or any at all, is true or not zero."""
        return self._reduce("any", axis, keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Whether every element along `axis`, or every one at all, is true or not zero."""
        return self._reduce("all", axis, keepdims)

    def var(self, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
        """The variance: the sum of squared distances from the mean, divided by their number less `ddof`."""
        return self._variance(axis, ddof, keepdims, root=False)

    def std(self, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
        """The square root of `var`. Where it is 0, so is its gradient."""
        return self._variance(axis, ddof, keepdims, root=True)

    def _variance(self, axis: Axes, ddof: int, keepdims: bool, *, root: bool) -> Tensor:
        axes, ddof = tuple(sorted(axes_of(axis, self.ndim))), integer("ddof", ddof, least=0)
        return apply("variance", self, axes=axes, ddof=ddof, root=root, keepdims=flag("keepdims", keepdims))

    def _reduce(self, function: str, axis: Axes, keepdims: bool) -> Tensor:
        axes = tuple(sorted(axes_of(axis, self.ndim)))
        return apply("reduce", self, function=function, axes=axes, keepdims=flag("keepdims", keepdims))

    def _operate(self, name: str, *operands: Any) -> Tensor:
        return elementwise(name, *operands)

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else elementwise("equal", self, other)

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else elementwise("not_equal", self, other)

    __hash__ = object.__hash__

    def __matmul__(self, other: Any) -> Tensor:
        return apply("matmul", *tensors(self, other))

    def __rmatmul__(self, other: Any) -> Tensor:
        return apply("matmul", *tensors(other, self))

    def __getitem__(self, index: Any) -> Tensor:
        from ferrule.graph.functions.indexing import subscript

        return subscript(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise DataTypeError("a tensor cannot be changed. Make a new one with fr.where, fr.concatenate or a Scatter.")

    def __len__(self) -> int:
        if not self.shape or not isinstance(self.shape[0], int):
            raise DataTypeError(f"the shape {self.shape} has no first axis of fixed length for len. Use x.shape[0].")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        if not self.shape or not isinstance(self.shape[0], int):
            raise ShapeError(f"only a first axis of fixed length can be iterated, but the shape is {self.shape}.")
        rows = apply_many("split", self, lengths=(1,) * len(self), axis=0)
        return (row.reshape(self.shape[1:]) for row in rows)

    def __bool__(self) -> bool:
        raise DataTypeError("a tensor has no truth value until its graph runs. Use fr.where to choose by it.")

    def _refuse_values(self, *arguments: object, **options: object) -> Never:
        raise DataTypeError(
            "a tensor has no values until its graph runs. Compute with the functions in fr rather than NumPy's or "
            "Python's, or make it an output and execute the graph."
        )

    __array__ = __float__ = __int__ = __round__ = _refuse_values
    __array_ufunc__ = operator_of_array

    def __array_function__(self, function: Any, types: object, arguments: Any, options: Any) -> Any:
        """NumPy's functions work as far as they only use a tensor's attributes and methods, as `np.ndim` does."""
        with suppress(TypeError):
            return function.__wrapped__(*arguments, **options)
        self._refuse_values()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.label!r}: {self._type}>"


def _unpacked(arguments: tuple[Any, ...]) -> Sequence[Any]:
    """The items of `f(1, 2)` or of `f((1, 2))`."""
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], tuple | list) else arguments


def lengths(shape: Any, *, least: int = 0) -> Shape:
    """`shape`, which may be one length, as a tuple of integers and symbolic sizes. A string names an axis."""
    given = shape if isinstance(shape, tuple | list) else [shape]
    items = (Symbol(text("an axis", item)).dim if isinstance(item, str) else item for item in given)
    return tuple(dim("a length", item, least=least) for item in items)


def graph_of(*operands: object) -> Graph:
    """The one graph that the tensors among `operands` belong to."""
    found = [operand for operand in operands if isinstance(operand, Tensor)]
    if not found:
        kinds = ", ".join(type(operand).__name__ for operand in operands) or "nothing"
        raise DataTypeError(f"expected a tensor, but got {kinds}. Make one with Graph.input or Graph.constant.")
    for other in found:
        if other.graph is not found[0].graph:
            raise ArgumentError(f"{other} and {found[0]} belong to different graphs.")
        other.graph._member(other)
    return found[0].graph


def tensor(x: object) -> Tensor:
    """`x`, which must be a tensor."""
    graph_of(x)
    assert isinstance(x, Tensor)
    return x


def tensors(*operands: object) -> list[Tensor]:
    """`operands` as tensors, with constants for those that are numbers or arrays."""
    graph = graph_of(*operands)
    precise = any(isinstance(operand, Tensor) and operand.dtype is DataType.FLOAT64 for operand in operands)

    def constant(value: object) -> Tensor:
        """Beside a float64 tensor, float64 values are not rounded."""
        keep = precise and not isinstance(value, Symbolic) and host_array(value).dtype == np.float64
        return graph.constant(value, DataType.FLOAT64 if keep else None)

    return [operand if isinstance(operand, Tensor) else constant(operand) for operand in operands]


def apply_many(operation: str, *sources: Tensor, **settings: Any) -> tuple[Tensor, ...]:
    """Add a node to the graph of `sources`, and return its results."""
    for source in sources:
        graph_of(source)
    return graph_of(*sources)._apply(operation, sources, settings)


def apply(operation: str, *sources: Tensor, **settings: Any) -> Tensor:
    (result,) = apply_many(operation, *sources, **settings)
    return result


def elementwise(function: str, *operands: object) -> Tensor:
    """The element-wise primitive `function`. Numbers become settings, and yield to the tensors' type."""
    numbers = tuple(map(_as_number, operands))
    sources = tensors(*(operand for operand, number in zip(operands, numbers, strict=True) if number is None))
    return apply("elementwise", *sources, function=function, numbers=numbers)


def _as_number(operand: object) -> bool | int | float | Symbolic | None:
    if isinstance(operand, bool | np.bool_):
        return bool(operand)
    if isinstance(operand, Real):
        return int(operand) if isinstance(operand, Integral) else float(operand)
    return operand if isinstance(operand, Symbolic) else None


def along(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """`x` and the position of `axis`; or with no axis, `x` flattened and its only one."""
    return (tensor(x).flatten(), 0) if axis is None else (x, axis_of(axis, tensor(x).ndim))
