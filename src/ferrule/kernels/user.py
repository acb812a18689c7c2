"""The base of users' own kernels, which are written in `ferrule.lang`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError, DataTypeError, OutOfRangeError, ShapeError, blaming
from ferrule.graph.configured import call
from ferrule.graph.functions.custom_gradient import each_gradient, fitted
from ferrule.graph.tensor import lengths
from ferrule.ir import user
from ferrule.ir.autodiff import or_zeros
from ferrule.ir.parts import parts
from ferrule.ir.user import Signature
from ferrule.ir.value import TensorType, Value
from ferrule.kernels.access import Unknowns
from ferrule.kernels.choices import EdgeMode
from ferrule.kernels.formulas import Formulas
from ferrule.kernels.multiary import MultiaryKernel, stand_ins
from ferrule.kernels.operand import Operand
from ferrule.kernels.properties import Property, at_least, optional
from ferrule.kernels.window import Window


class Source(NamedTuple):
    """What a shape rule knows of a source. A length that may vary takes +, -, *, //, % and ==, as a tensor's does."""

    shape: Shape
    dtype: DataType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)


class UserKernel(MultiaryKernel):
    """The base of your own kernels. A subclass defines `code`, and may define `result` and `gradient`.

    It then runs on every device, on arrays or in a graph, and has all that the built-in kernels have. Each method sees
    the sources through their windows. docs/own-kernels.md builds one step by step.
    """

    fixed_shapes: ClassVar[bool] = False
    """Whether a call on arrays is compiled for its very shapes, so that the methods see Python integers."""

    result_index: Property[int | None] = Property(None, optional(at_least(0)))
    """Which one of several results a call gives. On arrays it must be set, because a call has one destination."""

    _source_types: tuple[DataType, ...]

    def result(self, *args: Any, **kwargs: Any) -> Any:
        """`result(*sources)` is the shape rule: from each source's `shape` and `dtype`, it gives `(shape, dtype)` or
        a list of such pairs. It may also refuse the sources. By default, the result is like the first one."""
        return args[0]

    def code(self, *args: Any, **kwargs: Any) -> None:
        """`code(k, *sources, *results)` describes one task, with a `fr.lang.Tracer` and a `fr.lang.View` of each."""
        raise DataTypeError("the class has no code. Define the method code(self, k, *sources, *results).")

    def gradient(self, *args: Any, **kwargs: Any) -> Any:
        """`gradient(dy, y, *sources)` takes tensors, and returns the gradient of the only source, or a list with one
        or None for each. It may call other kernels. With several results, `dy` and `y` are tuples."""
        raise ArgumentError("the kernel has no gradient. Define its method gradient, or detach its sources.")

    def _typed(self, dtypes: Sequence[DataType]) -> Self:
        return self._with(_source_types=tuple(dtypes))

    def _generalize(self, unknowns: Unknowns, shapes: Sequence[tuple[int, ...]]) -> tuple[Self, Sequence[Shape]]:
        is_general = not self.fixed_shapes and self._rule_is_general(shapes)
        return super()._generalize(unknowns, shapes) if is_general else (self, shapes)

    def _rule_is_general(self, shapes: Sequence[tuple[int, ...]]) -> bool:
        """Whether the shape rule says the same of symbols as of `shapes`. One that looks at the numbers does not."""
        unknowns = Unknowns()
        exact, general = (
            self._all_seen(stand_ins(list(zip(each, self._source_types, strict=True))))
            for each in (shapes, unknowns.alike(shapes))
        )
        try:
            found = self._signatures(general)
        except Exception as error:  # Whatever the rule raises, it has accepted the real shapes.
            self._note(f"is compiled for each shape, as its shape rule needs numbers: {error}")
            return False
        evaluated = [(tuple(dims.evaluate(n, unknowns.sizes) for n in shape), dtype) for shape, dtype in found]
        return evaluated == self._signatures(exact)

    def _describe(self, sources: Sequence[Signature]) -> Signature:
        """The shape rule is enough for this, so a call with new sizes does not run the code."""
        signatures = self._signatures(self._all_seen(stand_ins(sources)))
        return signatures[self._only(len(signatures))]

    def _define(self, sources: Sequence[Operand]) -> Operand:
        results = self._define_all(sources)
        return results[self._only(len(results))]

    def _trace_all(self, sources: Sequence[Operand]) -> Sequence[Operand]:
        return self._define_all(self._all_seen(sources)) if self.result_index is None else [self._trace(sources)]

    def _only(self, count: int) -> int:
        if self.result_index is None and count > 1:
            raise ArgumentError(f"the kernel has {count} results, but a call on arrays gives one. Set result_index.")
        if (self.result_index or 0) >= count:
            raise OutOfRangeError(f"result_index is {self.result_index}, but the kernel has {count} results.")
        return self.result_index or 0

    def _define_all(self, sources: Sequence[Operand]) -> list[Operand]:
        signatures = self._signatures(sources)
        read = [(x.shape, _seen_as(x.dtype)) for x in sources]
        written = [(shape, _seen_as(dtype)) for shape, dtype in signatures]
        types = tuple(TensorType(shape, dtype.carrier) for shape, dtype in written)
        primitive = user.UserKernel(user.trace(partial(call, self.code), read, written), types, self._backward)
        values = parts(primitive(*(x.numbers() if x.dtype.is_normalized else x.value for x in sources)))
        return [
            Operand(y, dtype) if _seen_as(dtype) is dtype else Operand(Operand.rounding(y, dtype).value, dtype)
            for y, (_, dtype) in zip(values, signatures, strict=True)
        ]

    def _signatures(self, sources: Sequence[Operand]) -> list[Signature]:
        if not sources:
            raise ArgumentError("a kernel needs at least one source.")
        for number in range(len(sources)):
            _check_heeded(self._window(number))
        returned = call(self.result, *(Source(x.shape, x.dtype) for x in sources))
        pairs = returned if isinstance(returned, list) else [returned]
        if not pairs or not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
            raise DataTypeError(f"result must return (shape, dtype) or a list of those, but returned {returned!r}.")
        signatures = [(lengths(shape), DataType(dtype)) for shape, dtype in pairs]
        known = frozenset().union(*(dims.symbols_of(length) for x in sources for length in x.shape))
        for shape, _ in signatures:
            if not all(dims.symbols_of(length) <= known for length in shape):
                raise ShapeError(f"the result's shape {shape} depends on an axis that no source has.")
        return signatures

    def _backward(self, dys: Mapping[int, Value], ys: Sequence[Value], xs: Sequence[Value]) -> tuple[Value | None, ...]:
        formulas = Formulas()
        incoming = [or_zeros(dys.get(number), y) for number, y in enumerate(ys)]
        dy, y, sources = (tuple(map(formulas.tensor, values)) for values in (incoming, ys, xs))
        with blaming(self._name), formulas.called(self._name):
            returned = call(self.gradient, *((dy, y) if len(y) > 1 else (*dy, *y)), *sources)
            gradients = zip(each_gradient(sources, returned), xs, strict=True)
            return tuple(None if dx is None else fitted(formulas.value(dx), x) for dx, x in gradients)


def _seen_as(dtype: DataType) -> DataType:
    """The type that code reads and writes in an array of `dtype`."""
    return DataType.FLOAT32 if dtype.is_normalized else dtype.carrier if dtype.bits < 8 else dtype


def _check_heeded(window: Window) -> None:
    """Refuse the settings that act on a window's taps, or on its reads beyond an edge, where it has none."""
    if _is_all(window.kernel_sizes, 1) and not _is_all(window.dilation_rates, 1):
        raise ArgumentError("dilation_rates has no effect unless kernel_sizes gives the window several taps.")
    if _is_all(window.kernel_sizes, 1) and _is_all(window.offsets, 0) and window.edge_mode is not EdgeMode.ZERO:
        raise ArgumentError(
            "edge_mode has no effect unless kernel_sizes or offsets make the window reach beyond the source. "
            "What the code itself reads outside a view is the fill of its load."
        )


def _is_all(setting: Any, number: int) -> bool:
    return set(setting if isinstance(setting, tuple) else [setting]) <= {number}
