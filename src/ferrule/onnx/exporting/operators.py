"""ONNX's operators as primitives of the IR, so that a rule can mix them with any others."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np

from ferrule.core import dims
from ferrule.core.dims import Atom, Compound, Dim, Shape, Symbol
from ferrule.core.dtypes import DataType, HostArray
from ferrule.ir import elementwise as each
from ferrule.ir.elementwise import cast
from ferrule.ir.leaves import constant
from ferrule.ir.value import Primitive, TensorType, Value
from ferrule.ir.views import full


@dataclass(frozen=True)
class Operator(Primitive):
    """A node of the file."""

    name: str
    results: tuple[TensorType, ...]
    attributes: tuple[tuple[str, Any], ...] = ()

    @property
    def is_handle(self) -> bool:
        """Whether its value only stands for the node, from which `Part` takes each result."""
        return len(self.results) > 1 or isinstance(self, Loop)

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType((), DataType.FLOAT32) if self.is_handle else self.results[0]


@dataclass(frozen=True)
class Loop(Operator):
    """An operator with a body. Only the first of its operands are its `inputs`; the body reads the rest by name."""

    inputs: int = 0


@dataclass(frozen=True)
class Absent(Primitive):
    """An optional input that is left out."""

    def infer(self) -> TensorType:
        return TensorType((), DataType.BOOL)


@dataclass(frozen=True)
class Initializer(Primitive):
    """An array that the file holds under `name`. It is read only when needed, and may be part of a quantized one."""

    name: str
    type: TensorType
    read: Callable[[], HostArray] = field(compare=False, repr=False)
    trainable: bool = False
    is_part: bool = False

    def infer(self) -> TensorType:
        return self.type


@dataclass(frozen=True)
class AxisLength(Primitive):
    """A vector of one element: the length of a named axis, read from an input that has it."""

    axis: str

    def infer(self) -> TensorType:
        return TensorType((1,), DataType.INT64)


def operator(name: str, result: TensorType | list[TensorType], *operands: Value | None, **attributes: Any) -> Value:
    """The operator `name`. An operand or attribute that is None is left out."""
    given = max((number + 1 for number, x in enumerate(operands) if x is not None), default=0)
    settings = ((key, tuple(x) if isinstance(x, list) else x) for key, x in attributes.items() if x is not None)
    op = Operator(name, tuple(result) if isinstance(result, list) else (result,), tuple(settings))
    return op(*(Absent()() if x is None else x for x in operands[:given]))


_WIDER = {
    **dict.fromkeys([DataType.BOOL, DataType.INT8, DataType.UINT8, DataType.INT16, DataType.UINT16], DataType.INT32),
    **dict.fromkeys([DataType.UINT32, DataType.UINT64], DataType.INT64),
    DataType.BFLOAT16: DataType.FLOAT32,
}
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Mod", "Abs", "Sign", "Less", "LessOrEqual")
_LACKING: Mapping[str, tuple[DataType, ...]] = {
    **dict.fromkeys(["Equal", "Expand", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"], (DataType.BFLOAT16,)),
    **dict.fromkeys(_ARITHMETIC, (DataType.BFLOAT16, DataType.BOOL)),
    **dict.fromkeys(["Max", "Min", "Pad"], (DataType.BFLOAT16, DataType.BOOL, DataType.INT16, DataType.UINT16)),
}
"""The types for which ONNX Runtime has no kernel. Any other operator lacks all those of `_WIDER`."""


def runnable(name: str, x: Value) -> Value:
    """`x` in a type that the operator `name` takes.

    uint64 may become int64, which changes the order of values, but no sum or product.
    """
    return cast(x, _WIDER[x.dtype]) if x.dtype in _LACKING.get(name, _WIDER) else x


def computed(name: str, shape: Shape, data: Sequence[Value], *others: Value | None, **attributes: Any) -> Value:
    """An operator whose result has the type of its first operands, the `data`, whichever type that is."""
    wide = [runnable(name, x) for x in data]
    return cast(operator(name, TensorType(shape, wide[0].dtype), *wide, *others, **attributes), data[0].dtype)


def integers(sizes: Iterable[Dim]) -> Value:
    """An int64 vector of `sizes`, as operators take shapes, axes and bounds."""
    pieces: list[Value] = []
    known: list[int] = []
    sizes = list(sizes)
    for size in sizes:
        if isinstance(size, int):
            known.append(size)
        else:
            pieces += [*([constant(np.array(known, np.int64))] if known else []), _computed_size(size)]
            known = []
    if known or not pieces:
        pieces.append(constant(np.array(known, np.int64)))
    if len(pieces) == 1:
        return pieces[0]
    return operator("Concat", TensorType((len(sizes),), DataType.INT64), *pieces, axis=0)


def _computed_size(size: Dim) -> Value:
    terms = [
        reduce(each.multiply, map(_factor, atoms), full((1,), times, DataType.INT64))
        for atoms, times in dims.terms_of(size).items()
    ]
    return reduce(each.add, reversed(terms))


def _factor(atom: Atom) -> Value:
    if isinstance(atom, Symbol):
        return AxisLength(atom.name)()
    assert isinstance(atom, Compound)
    a, b = atom.operands
    if atom.function != "floordiv":
        return {"min": each.minimum, "max": each.maximum}[atom.function](integers([a]), integers([b]))
    n, d = integers([a]), integers([dims.maximum(b, 1)])
    exact = n if dims.at_most(0, a) else n - operator("Mod", n.type, n, d)  # Div rounds toward zero.
    return operator("Div", n.type, exact, d)


def shaped(x: Value, shape: Iterable[Dim]) -> TensorType:
    """The type of a tensor with the elements of `x` and another shape."""
    return replace(x.type, shape=tuple(shape))
