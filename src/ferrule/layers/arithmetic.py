"""Arithmetic, comparisons and reductions as layers."""

from collections.abc import Callable, Container, Mapping, Sequence
from enum import auto
from functools import partial
from typing import Any

from ferrule.core.arguments import Choice, flag, integer
from ferrule.core.errors import ArgumentError
from ferrule.graph.functions import elementary
from ferrule.graph.layer import ALL_TYPES, FLOATS, INTEGERS, Layer
from ferrule.graph.tensor import Axes, Tensor, elementwise, tensor, tensors


class ArithmeticOperation(Choice):
    """The functions of `Arithmetic`. Those up to `DIVIDE_NO_NAN` take two sources, and the rest one."""

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    POW = auto()
    MIN = auto()
    MAX = auto()
    MULTIPLY_NO_NAN = auto()
    """x * y, but 0 where y is 0, whatever x is."""
    DIVIDE_NO_NAN = auto()
    """x / y, but 0 where y is 0, whatever x is."""
    FLOOR = auto()
    ROUND = auto()
    CEIL = auto()
    SQRT = auto()
    RSQRT = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    SINH = auto()
    COSH = auto()
    TANH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()
    EXP = auto()
    EXP2 = auto()
    LOG = auto()
    LOG2 = auto()


def _multiply_no_nan(x: Any, y: Any) -> Tensor:
    a, b = tensors(x, y)
    return elementary.where((b == 0) & ~elementary.isfinite(a), 0, a) * b


def _divide_no_nan(x: Any, y: Any) -> Tensor:
    x, y = tensors(x, y)
    return elementary.where(y == 0, 0, x) / elementary.where(y == 0, 1, y)


def _primitives(*names: str, **renamed: str) -> dict[str, Callable[..., Tensor]]:
    return {key: partial(elementwise, name) for key, name in ({name: name for name in names} | renamed).items()}


BINARY: Mapping[str, Callable[..., Tensor]] = {
    **_primitives("add", "subtract", "multiply", "divide", pow="power", min="minimum", max="maximum"),
    "multiply_no_nan": _multiply_no_nan,
    "divide_no_nan": _divide_no_nan,
}
UNARY: Mapping[str, Callable[..., Tensor]] = {
    **_primitives("floor", "ceil", "sqrt", "exp", "exp2", "log", "log2", round="rint"),
    **_primitives("sin", "cos", "tan", asin="arcsin", acos="arccos", atan="arctan"),
    **_primitives("sinh", "cosh", "tanh", asinh="arcsinh", acosh="arccosh", atanh="arctanh"),
    "rsqrt": lambda x: 1 / elementary.sqrt(x),
}


def _check_count(operation: str, sources: Sequence[Any], unary: Container[str]) -> None:
    wanted = 1 if operation in unary else 2
    if len(sources) != wanted:
        raise ArgumentError(
            f"{operation} takes {'one source' if wanted == 1 else 'two sources'}, but got {len(sources)}."
        )


class Arithmetic(Layer):
    """f(x) or f(x, y) for each element, where f is an `ArithmeticOperation` or its name. Two sources broadcast."""

    _source_types = FLOATS | INTEGERS

    def __init__(self, operation: ArithmeticOperation | str, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._settings = {"operation": ArithmeticOperation(operation)}

    def forward(self, *sources: Any) -> Tensor:
        operation = self._settings["operation"]
        _check_count(operation, sources, UNARY)
        return {**UNARY, **BINARY}[operation](*sources)


class ComparisonOperation(Choice):
    """The tests of `Comparison`. In the logical ones, whatever is not zero counts as true."""

    EQUAL = auto()
    NOT_EQUAL = auto()
    LESS = auto()
    GREATER = auto()
    LESS_OR_EQUAL = auto()
    GREATER_OR_EQUAL = auto()
    LOGICAL_AND = auto()
    LOGICAL_OR = auto()
    LOGICAL_NOT = auto()
    LOGICAL_NAND = auto()
    LOGICAL_NOR = auto()
    LOGICAL_XOR = auto()


TESTS: Mapping[str, Callable[..., Tensor]] = {
    **_primitives("equal", "not_equal", "less", less_or_equal="less_equal"),
    "greater": lambda x, y: elementwise("less", y, x),
    "greater_or_equal": lambda x, y: elementwise("less_equal", y, x),
    "logical_and": elementary.logical_and,
    "logical_or": elementary.logical_or,
    "logical_not": elementary.logical_not,
    "logical_nand": lambda x, y: ~elementary.logical_and(x, y),
    "logical_nor": lambda x, y: ~elementary.logical_or(x, y),
    "logical_xor": elementary.logical_xor,
}


class Comparison(Layer):
    """Booleans test(x, y) for each element, where the test is a `ComparisonOperation` or its name.

    The two sources broadcast. "logical_not" takes one.
    """

    _source_types = ALL_TYPES

    def __init__(self, operation: ComparisonOperation | str, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._settings = {"operation": ComparisonOperation(operation)}

    def forward(self, *sources: Any) -> Tensor:
        operation = self._settings["operation"]
        _check_count(operation, sources, [ComparisonOperation.LOGICAL_NOT])
        return TESTS[operation](*sources)


class ReductionType(Choice):
    """What `Reduction` computes. `NONE` leaves its input as it is."""

    NONE = auto()
    SUM = auto()
    MEAN = auto()
    MAX = auto()
    MIN = auto()
    ARG_MAX = auto()
    ARG_MIN = auto()
    L1_NORM = auto()
    ANY = auto()
    ALL = auto()


REDUCTIONS: Mapping[str, Callable[..., Tensor]] = {
    "none": lambda x, axis, keepdims: x.astype(x.dtype),
    "sum": Tensor.sum,
    "mean": Tensor.mean,
    "max": Tensor.max,
    "min": Tensor.min,
    "arg_max": Tensor.argmax,
    "arg_min": Tensor.argmin,
    "l1_norm": lambda x, axis, keepdims: abs(x).sum(axis, keepdims=keepdims),
    "any": Tensor.any,
    "all": Tensor.all,
}


class Reduction(Layer):
    """Combines the elements along one axis, several, or with None all, by a `ReductionType` or its name.

    Those axes leave the shape, or with `keepdims` stay with length 1.
    """

    _source_types = FLOATS | INTEGERS

    def __init__(
        self, type: ReductionType | str, axis: Axes = None, *, keepdims: bool = False, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        kind = ReductionType(type)
        if isinstance(axis, tuple | list):
            axis = tuple(integer("axis", item) for item in axis)
            if kind in (ReductionType.ARG_MAX, ReductionType.ARG_MIN) and len(axis) != 1:
                raise ArgumentError(f"{kind} works along one axis, but axis is {axis}.")
        elif axis is not None:
            axis = integer("axis", axis)
        self._settings = {"type": kind, "axis": axis, "keepdims": flag("keepdims", keepdims)}
        if kind is ReductionType.NONE and (axis is not None or keepdims):
            raise ArgumentError("axis and keepdims have no effect on the reduction 'none'.")

    def forward(self, x: Tensor) -> Tensor:
        return REDUCTIONS[self._settings["type"]](
            tensor(x), self._settings["axis"], keepdims=self._settings["keepdims"]
        )
