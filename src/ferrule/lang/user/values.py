"""The values that a user's kernel computes with, their types and their operators.

An int64 that is a polynomial of sizes, counters, the lane and other uniform integers is kept as a `Dim`, its *form*.
That shows the compiler which accesses are contiguous, and which need no guard.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Never, TypeAlias

import numpy as np

from ferrule.core import dims
from ferrule.core.dims import Dim, Symbolic
from ferrule.core.dtypes import DataType, Number, limits, working_type
from ferrule.core.errors import ArgumentError, DataTypeError
from ferrule.core.operators import Operators, operator_of_array
from ferrule.lang.kernel import COMPARISONS
from ferrule.lang.user.recording import Register, current

Operand: TypeAlias = "Value | Number | complex"
INDEX, COMPLEX = DataType.INT64, DataType.COMPLEX64
MOST_TERMS = 8  # Of a form. Beyond these limits it is an ordinary value.
LARGEST_FACTOR = 2**40

ON_FORMS: Mapping[str, Callable[..., Dim]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "negative": operator.neg,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "minimum": dims.minimum,
    "maximum": dims.maximum,
}


class Value(Operators):
    """A number in each of a task's 32 lanes. It is *uniform*, the same in all, unless it comes from `k.lane`.

    Operators mean what they do on tensors, and types promote as they do there, but 16-bit floats compute in float32.
    No operation can trap: integers wrap, and an integer's `// 0` and `% 0` are 0.
    """

    __slots__ = ("_dtype", "_form", "_per_lane", "_recording", "_register")
    __array_ufunc__ = operator_of_array

    def __init__(self, held: Register | Dim, dtype: DataType = INDEX, per_lane: bool = False) -> None:
        self._recording = recording = current()
        self._dtype, self._per_lane = dtype, per_lane
        self._register = held if isinstance(held, Register) else None
        self._form: Dim | None = None
        if not isinstance(held, Register):
            self._form, self._per_lane = held, recording.lane in dims.symbols_of(held)
        elif dtype is INDEX and not per_lane:
            self._form = recording.symbol(held).dim

    @property
    def dtype(self) -> DataType:
        """The type of the number."""
        return self._dtype

    def astype(self, dtype: DataType | str) -> Value:
        """The number converted. Floats become integers toward zero, saturating, and NaN becomes 0."""
        target = language_type(dtype)
        if target is self._dtype:
            return self
        if target is COMPLEX:
            return from_parts(self, 0.0)
        if self._dtype is COMPLEX:
            raise DataTypeError(f"a complex number cannot become {target}. Take its .real, its .imag or its abs.")
        return step("convert", [self], target)

    def bitcast(self, dtype: DataType | str) -> Value:
        """The same bits, as another type of the same width."""
        target = language_type(dtype)
        if target.bits != self._dtype.bits or DataType.BOOL in (target, self._dtype):
            raise DataTypeError(f"the bits of a {self._dtype} cannot be read as a {target}.")
        return self if target is self._dtype else step("bitcast", [self], target)

    @property
    def real(self) -> Value:
        """The real part."""
        return self._part(0) if self._dtype is COMPLEX else self

    @property
    def imag(self) -> Value:
        """The imaginary part."""
        return self._part(32) if self._dtype is COMPLEX else as_value(False, self._dtype)

    def _part(self, shift: int) -> Value:
        return (self.bitcast(DataType.UINT64) >> shift).astype(DataType.UINT32).bitcast(DataType.FLOAT32)

    def sum(self) -> Value:
        """The sum of all 32 lanes, which is uniform. Booleans and integers are summed in 64 bits."""
        if self._dtype is COMPLEX:
            return from_parts(self.real.sum(), self.imag.sum())
        return (self if self._dtype.is_float or self._dtype.bits == 64 else self.astype(INDEX))._across("add")

    def max(self) -> Value:
        """The largest of all 32 lanes, or NaN if one is."""
        return self._across("maximum")

    def min(self) -> Value:
        """The smallest of all 32 lanes, or NaN if one is."""
        return self._across("minimum")

    def any(self) -> Value:
        """Whether any lane is true or not zero."""
        return (self != 0)._across("bitwise_or")

    def all(self) -> Value:
        """Whether all 32 lanes are true or not zero."""
        return (self != 0)._across("bitwise_and")

    def _across(self, function: str) -> Value:
        if self._dtype is COMPLEX:
            raise DataTypeError("complex numbers have no largest or smallest.")
        terms = self.astype(working_type(self._dtype))
        return step("fold", [terms], terms.dtype, function, per_lane=False)

    def _operate(self, name: str, *operands: Any) -> Value:
        return operate(name, *operands)

    def __eq__(self, other: Any) -> Value:  # type: ignore[override]
        return operate("equal", self, other)

    def __ne__(self, other: Any) -> Value:  # type: ignore[override]
        return operate("not_equal", self, other)

    __hash__ = object.__hash__

    def __bool__(self) -> Never:
        raise DataTypeError(
            "a kernel's value has no truth value until the kernel runs, so Python's if, while, and, or, not, min and "
            "max cannot use it. Use k.when, fr.lang.where, &, |, ~, fr.lang.minimum or fr.lang.maximum."
        )

    def _needs_number(self, *_: object, **__: object) -> Never:
        raise DataTypeError(
            "a kernel's value, like the length of an axis that may vary, is not a Python number. Use k.loop in place "
            "of range, .astype in place of int and float, and the functions of fr.lang in place of math's or NumPy's."
        )

    __index__ = __int__ = __float__ = __round__ = __array__ = _needs_number

    def __repr__(self) -> str:
        return f"<Value: {'per-lane' if self._per_lane else 'uniform'} {self._dtype}>"


class Misused(Operators):
    """What is easily taken for a value. Its operators say that it is none."""

    __slots__ = ()

    def _operate(self, name: str, *operands: Any) -> Never:
        raise _not_a_value(self)

    def __bool__(self) -> Never:
        raise _not_a_value(self)


def _not_a_value(operand: object) -> DataTypeError:
    return DataTypeError(
        f"a kernel computes with its values and with numbers, but got a {type(operand).__name__}. A variable has "
        "a .value, a source must be indexed, and any other array must be passed as a source."
    )


def language_type(dtype: DataType | str) -> DataType:
    found = DataType(dtype)
    if found.is_array_only and found is not COMPLEX:
        raise DataTypeError(f"arrays can be {found}, but a kernel's values cannot.")
    return found


def register_of(value: Value) -> Register:
    """The step that gives `value`. A form gets one only now, where it is used."""
    recording = current(value._recording)
    if value._register is not None:
        return value._register
    assert value._form is not None
    symbols = tuple(sorted(dims.symbols_of(value._form) - recording.axes))
    origins = [recording.registers[symbol] for symbol in symbols]
    return recording.add("position", origins, INDEX, value._per_lane, (value._form, symbols))


def step(
    op: str, operands: Sequence[Value], dtype: DataType, detail: Any = None, *, per_lane: bool | None = None
) -> Value:
    """Record an instruction. Unless told, its result differs from lane to lane if an operand does."""
    per_lane = any(operand._per_lane for operand in operands) if per_lane is None else per_lane
    return Value(current().add(op, list(map(register_of, operands)), dtype, per_lane, detail), dtype, per_lane)


def checked(operand: object) -> Operand:
    """`operand` as a value of the running kernel, or as a Python number."""
    if isinstance(operand, Value):
        current(operand._recording)
        return operand
    if isinstance(operand, Symbolic) and current().is_size(operand):
        return Value(operand)
    number = operand.item() if isinstance(operand, np.generic) else operand
    if isinstance(number, int | float | complex):
        return number
    raise _not_a_value(operand)


def common_type(function: str, operands: Sequence[Operand], *, working: bool = True) -> DataType:
    """The type in which the element-wise `function` uses `operands`. Unless `working`, it may be a 16-bit float."""
    kinds: list[DataType | Number] = []
    for operand in operands:
        if isinstance(operand, complex) or (isinstance(operand, Value) and operand.dtype is COMPLEX):
            return COMPLEX
        kinds.append(operand.dtype if isinstance(operand, Value) else operand)
    dtype = current().typing(function, kinds)
    return working_type(dtype) if working else dtype


def as_value(operand: object, dtype: DataType | None = None) -> Value:
    """`operand` as a value of `dtype`, or of the type that it has by itself."""
    number = checked(operand)
    dtype = dtype or common_type("where", [number], working=False)
    if isinstance(number, Value):
        return number.astype(dtype)
    if isinstance(number, complex):
        return from_parts(number.real, number.imag).astype(dtype)
    if dtype is COMPLEX or working_type(dtype) is not dtype:
        return as_value(number, DataType.FLOAT32).astype(dtype)
    low, high = limits(dtype)
    if not dtype.is_float and not (low <= number <= high and number == int(number)):
        raise DataTypeError(f"{number} does not fit in {dtype}.")
    if dtype is INDEX and abs(number) <= LARGEST_FACTOR:
        return Value(int(number))
    return step("constant", [], dtype, repr(float(number) if dtype.is_float else int(number)))


def assigned(place: object, operand: object, dtype: DataType) -> Value:
    """`operand` for a `place` that holds `dtype`. Only an `astype` can make an integer of a float, or a Boolean."""
    number = checked(operand)
    given = number.dtype if isinstance(number, Value) else dtype
    if given is not dtype and (dtype is DataType.BOOL or (given.is_float and dtype.is_integer)):
        raise DataTypeError(f"{place} takes {dtype}, but got {given}. Convert the value with astype.")
    return as_value(number, dtype)


def as_index(role: str, operand: object) -> Value:
    """The integer `operand` as an int64."""
    value = as_value(operand)
    if not value.dtype.is_integer:
        raise DataTypeError(f"{role} must be an integer, but is a {value.dtype}.")
    return value.astype(INDEX)


def as_size(role: str, operand: object) -> Dim:
    """The integer `operand`, which may depend on the sizes of the sources, but on nothing else."""
    form = as_index(role, operand)._form
    if form is None or not current().is_size(form):
        raise ArgumentError(
            f"{role} must be known before the kernel starts: an integer below 2**40, or the lengths of axes joined "
            "by +, -, *, minimum and maximum, or divided by an integer with //, % or ceildiv."
        )
    return form


def operate(function: str, *given: object) -> Value:
    """The element-wise `function`, by NumPy's name."""
    operands = list(map(checked, given))
    dtype = common_type(function, operands)
    values = [as_value(operand, dtype) for operand in operands]
    if dtype is COMPLEX:
        return _operate_on_complex(function, values)
    if (form := _form_of(function, [value._form for value in values])) is not None:
        return Value(form)
    return step("apply", values, DataType.BOOL if function in COMPARISONS else dtype, function)


def _form_of(function: str, operands: Sequence[Dim | None]) -> Dim | None:
    """The form of a result, if it has one that is short, and that is right even where data makes an integer wrap."""
    forms = [form for form in operands if form is not None]
    if function not in ON_FORMS or len(forms) < len(operands):
        return None
    sizes = list(map(current().is_size, forms))
    if function in ("floor_divide", "remainder"):
        from_data = any(symbol.interval[0] < 0 for symbol in dims.symbols_of(forms[0]))
        allowed = isinstance(forms[1], int) and forms[1] > 0 and not from_data
    else:
        allowed = {"multiply": any(sizes), "minimum": all(sizes), "maximum": all(sizes)}.get(function, True)
    form = ON_FORMS[function](*forms) if allowed else None
    return form if form is not None and _is_short(form) else None


def _is_short(form: Dim, depth: int = 3) -> bool:
    terms = dims.terms_of(form)
    inner = (x for atoms in terms for atom in atoms if isinstance(atom, dims.Compound) for x in atom.operands)
    small = len(terms) <= MOST_TERMS and all(len(x) <= MOST_TERMS and abs(terms[x]) <= LARGEST_FACTOR for x in terms)
    return small and all(depth > 0 and _is_short(operand, depth - 1) for operand in inner)


def from_parts(real: object, imag: object) -> Value:
    """A complex number is held as the bits of its two parts, and so moves about as a uint64 does."""
    low, high = (as_value(x, DataType.FLOAT32).bitcast(DataType.UINT32).astype(DataType.UINT64) for x in (real, imag))
    return (low | (high << 32)).bitcast(COMPLEX)


def _operate_on_complex(function: str, operands: Sequence[Value]) -> Value:
    parts = [part for operand in operands for part in (operand.real, operand.imag)]
    if function in ("divide", "absolute"):  # Squares of float32 parts cannot overflow in float64.
        parts = [part.astype(DataType.FLOAT64) for part in parts]
    match function, parts:
        case "add" | "subtract" | "negative", _:
            return from_parts(operate(function, *parts[::2]), operate(function, *parts[1::2]))
        case "multiply", [a, b, c, d]:
            return from_parts(a * c - b * d, a * d + b * c)
        case "divide", [a, b, c, d]:
            return from_parts((a * c + b * d) / (c * c + d * d), (b * c - a * d) / (c * c + d * d))
        case "absolute", [a, b]:
            return operate("sqrt", a * a + b * b).astype(DataType.FLOAT32)
        case "equal", [a, b, c, d]:
            return (a == c) & (b == d)
        case "not_equal", [a, b, c, d]:
            return (a != c) | (b != d)
    raise DataTypeError(f"complex numbers take +, -, *, /, ==, != and abs, but not {function}.")
