"""Tasks, loops, conditions and variables in a user's kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any, Generic, Never, ParamSpec, TypeVar

from ferrule.core import dims
from ferrule.core.arguments import flag, integer
from ferrule.core.dims import Shape
from ferrule.core.dtypes import DataType, working_type
from ferrule.core.errors import ArgumentError
from ferrule.lang.user.functions import truth
from ferrule.lang.user.recording import Recording, Scope, Typing, current
from ferrule.lang.user.script import LANES, Script, Trips
from ferrule.lang.user.values import (
    INDEX,
    Misused,
    Operand,
    Value,
    as_index,
    as_size,
    as_value,
    assigned,
    language_type,
    register_of,
)
from ferrule.lang.user.views import View

MOST_UNROLLED = 256


Arguments = ParamSpec("Arguments")
T = TypeVar("T")


class _Block(Generic[T]):
    """What `k.loop` and `k.when` return. It would do nothing without a `with`, so that is an error."""

    def __init__(self, name: str, manager: AbstractContextManager[T]) -> None:
        self._name, self._manager, self._unopened = name, manager, current().unopened
        self._unopened.append(self)

    def __enter__(self) -> T:
        if self not in self._unopened:
            raise ArgumentError(f"each `with` needs its own call of k.{self._name}.")
        self._unopened.remove(self)
        return self._manager.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._manager.__exit__(*error)

    def refuse(self) -> Never:
        raise ArgumentError(f"k.{self._name} opens a block. Write `with k.{self._name}(...):`.")

    __iter__ = __bool__ = refuse


def _block(method: Callable[Arguments, Iterator[T]]) -> Callable[Arguments, _Block[T]]:
    @wraps(method)
    def opened(*arguments: Arguments.args, **options: Arguments.kwargs) -> _Block[T]:
        return _Block(method.__name__, contextmanager(method)(*arguments, **options))

    return opened


class Tracer:
    """The `k` that a kernel's code is given. The code runs once in Python, and describes one task.

    Tasks are independent, and run in any order. Each has 32 lanes, which work in step: a warp's threads on a GPU, and
    the elements of a few vector registers on a CPU.
    """

    lanes = LANES
    """The number of lanes, which is 32 on every device."""

    def __init__(self) -> None:
        self._recording = current()
        self._tasks: Shape | None = None

    @property
    def lane(self) -> Value:
        """The number of each lane: 0, 1, ... 31."""
        return Value(current(self._recording).lane.dim)

    def task(self, *counts: Value | int) -> Any:
        """Say how many tasks there are, and learn which this one is: `row = k.task(rows)`, or in a grid,
        `row, block = k.task(rows, blocks)`. A kernel that does not say has one task."""
        recording = current(self._recording)
        if self._tasks is not None or len(recording.scopes) > 1 or recording.written or not counts:
            raise ArgumentError(
                "k.task must be called just once, before any write and outside any block, with a count for each axis."
            )
        self._tasks = tuple(dims.maximum(as_size("a number of tasks", count), 0) for count in counts)
        places = []
        for axis, count in enumerate(self._tasks):
            symbol = recording.symbol(recording.add("task", (), INDEX, False, axis), count)
            recording.scopes[0].counters[symbol] = count
            places.append(Value(symbol.dim))
        return tuple(places) if len(places) > 1 else places[0]

    @_block
    def loop(
        self, start: Value | int, stop: Value | int | None = None, step: int = 1, *, unroll: bool = False
    ) -> Iterator[Value]:
        """`with k.loop(...) as i:` runs the block for each `i` in the `range` with these arguments.

        Its ends are uniform, and `step` is a Python integer. With `unroll`, a loop of fixed length is written out.
        """
        recording = current(self._recording)
        first, end = (as_index("the end of a loop", x) for x in ((0, start) if stop is None else (start, stop)))
        if (step := integer("step", step)) == 0:
            raise ArgumentError("step must not be 0.")
        if first._per_lane or end._per_lane:
            raise ArgumentError(
                "all lanes loop together, but an end of this loop differs from lane to lane. Loop up to its .max(), "
                "and use k.when inside."
            )
        trips = ((end - first if step > 0 else first - end) - 1) // abs(step) + 1
        count = trips._form if recording.is_size(trips._form) else None
        if flag("unroll", unroll) and not (isinstance(count, int) and count <= MOST_UNROLLED):
            raise ArgumentError(f"only a loop with a fixed number of steps, up to {MOST_UNROLLED}, can be unrolled.")
        scope = Scope(conditional=count is None, mask=recording.scopes[-1].mask)
        with recording.nested("loop", register_of(trips), scope, Trips(count, unroll)) as counter:
            symbol = recording.symbol(counter, trips._form)
            scope.counters = {} if count is None else {symbol: count}
            yield first + Value(symbol.dim) * step

    @_block
    def when(self, condition: Operand) -> Iterator[None]:
        """`with k.when(condition):` lets the block write results and variables only in the lanes where it holds."""
        recording = current(self._recording)
        holds, mask = truth(condition), recording.scopes[-1].mask
        if holds._per_lane:
            lanes = holds if mask is None else holds & Value(mask, DataType.BOOL, per_lane=True)
            holds, mask = as_value(True), register_of(lanes)
        with recording.nested("when", register_of(holds), Scope(conditional=True, mask=mask)):
            yield

    def variable(self, initial: Operand, dtype: DataType | str | None = None, *, per_lane: bool = False) -> Variable:
        """A place whose `.value` loops and conditions can change. It is uniform unless `initial` is not, or it is
        `per_lane`. Its type is that of `initial`, but float32 for a 16-bit float."""
        current(self._recording)
        dtype = working_type(as_value(initial).dtype) if dtype is None else language_type(dtype)
        return Variable(assigned("the variable", initial, dtype), flag("per_lane", per_lane))

    def constant(self, number: Operand, dtype: DataType | str) -> Value:
        """`number` as a value of `dtype`. Beside a value, a Python number needs no such help."""
        current(self._recording)
        return assigned("the constant", number, language_type(dtype))


class Variable(Misused):
    """A place in registers that a kernel can change: `total.value += x[i]`. `Tracer.variable` makes one."""

    __slots__ = ("_dtype", "_per_lane", "_recording", "_register")

    def __init__(self, initial: Value, per_lane: bool) -> None:
        self._recording, self._dtype, self._per_lane = current(), initial.dtype, per_lane or initial._per_lane
        self._register = self._recording.add("declare", [register_of(initial)], self._dtype, self._per_lane)

    @property
    def value(self) -> Value:
        """What it holds at this point of the kernel."""
        read = current(self._recording).add("read", [self._register], self._dtype, self._per_lane)
        return Value(read, self._dtype, self._per_lane)

    @value.setter
    def value(self, value: Operand) -> None:
        recording = current(self._recording)
        new = assigned("the variable", value, self._dtype)
        # Under the mask that it was declared under, the other lanes have no effect anyway.
        mask = recording.scopes[-1].mask
        masks = [mask] if mask and mask != self._register.scope.mask else []
        if (new._per_lane or masks) and not self._per_lane:
            raise ArgumentError(
                "a uniform variable cannot take a value that differs from lane to lane. Make it with "
                "k.variable(..., per_lane=True)."
            )
        recording.add("assign", [self._register, register_of(new), *masks], self._dtype, self._per_lane)


def record(
    code: Callable[..., object],
    sources: Sequence[tuple[Shape, DataType]],
    results: Sequence[tuple[Shape, DataType]],
    typing: Typing,
) -> Script:
    """Run `code(k, *sources, *results)` on views of these shapes and types."""
    axes = frozenset(symbol for shape, _ in (*sources, *results) for dim in shape for symbol in dims.symbols_of(dim))
    recording = Recording(typing, axes)
    with recording.running():
        k = Tracer()
        read = [View(number, *source, is_result=False) for number, source in enumerate(sources)]
        written = [View(number, *result, is_result=True) for number, result in enumerate(results)]
        code(k, *read, *written)
    for block in recording.unopened:
        block.refuse()
    script = Script(k._tasks or (), tuple(recording.scopes[0].steps), tuple(recording.reaches))
    for number, view in enumerate(written):
        if not script.stores(number):
            raise ArgumentError(f"the code never writes {view}. It must assign to it, as in y[i] = value.")
    return script
