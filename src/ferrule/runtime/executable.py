"""An IR function that can be called with arrays of any sizes that it allows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from ferrule.core import dims
from ferrule.core.dtypes import HostArray
from ferrule.core.errors import OutOfRangeError, ShapeError, blaming
from ferrule.ir.checks import CheckRange
from ferrule.ir.function import Function
from ferrule.ir.value import TensorType
from ferrule.passes.specialize import Bucket, bucket_of
from ferrule.runtime import debug
from ferrule.runtime.compiling import compile_function
from ferrule.runtime.plan import Plan, Site
from ferrule.runtime.storage import Storage, combine
from ferrule.target.backend import Call, Data, Signature
from ferrule.target.program import unroll

MOST_PLANS = 16
MOST_CALLS = 64

Shapes = tuple[tuple[int, ...], ...]
K = TypeVar("K")
V = TypeVar("V")


class Sized(NamedTuple):
    """A plan at the sizes of one set of input shapes."""

    plan: Plan
    buckets: tuple[Bucket, ...]
    call: Call
    sizes: Mapping[str, int]


class Executable:
    """Runs `function` at `site`, over one storage for each of its states. `names` are those of its inputs."""

    def __init__(self, function: Function, names: Sequence[str], storages: Sequence[Storage], site: Site) -> None:
        self.function, self.names, self._storages, self._site = function, names, storages, site
        self._guard = combine([site.guard, *(storage.guard for storage in storages)])
        self._requirements = function.requirements()
        self._plans: dict[tuple[Bucket, ...], Plan] = {}
        self._calls: dict[Shapes, Sized] = {}
        self._shapes: Shapes | None = None
        self._current: Sized | None = None
        self._visits = -1

    def run(self, inputs: Sequence[Data]) -> list[Data]:
        """The outputs for `inputs`, which are row-major and have the right data types."""
        shapes = tuple([array.shape for array in inputs])
        with self._guard.held:
            sized = self._current
            if sized is None or shapes != self._shapes or self._guard.visits != self._visits:
                sized = self._switch_to(shapes)
            if self._site.settings.debug:
                seconds: list[float] = []
                outputs, failed, witness = sized.call.time(inputs, seconds)
                debug.show_times(unroll(sized.plan.program.step, sized.sizes), seconds, sized.sizes)
            else:
                outputs, failed, witness = sized.call.run(inputs)
        if failed:
            self._report(failed, witness, sized.sizes)
        return outputs

    def write(self, storage: Storage, values: HostArray) -> None:
        """Write to one of the storages, without making the next run look at all the others."""
        with self._guard.held:
            attached = self._current if self._guard.visits == self._visits else None
            storage.write(values)
            if attached and attached.plan.refresh(storage):
                self._visits = self._guard.visits

    def compile(self, sizes: Mapping[str, int]) -> None:
        """Make the plan for `sizes`, which name every axis, and reserve its memory."""
        with self._guard.held:
            self._switch_to(tuple(shape for shape, _ in _signatures(self.function.inputs, sizes)))

    @property
    def prepared_bytes(self) -> int:
        return sum(plan.program.prepared_bytes for plan in self._plans.values())

    def _switch_to(self, shapes: Shapes) -> Sized:
        sized = self._calls.get(shapes) or self._size(shapes)
        _keep(self._calls, shapes, sized, MOST_CALLS)
        if dropped := _keep(self._plans, sized.buckets, sized.plan, MOST_PLANS):
            self._calls = {key: kept for key, kept in self._calls.items() if kept.plan is not dropped}
        if self._current is None or sized.plan is not self._current.plan or self._guard.visits != self._visits:
            self._current = None
            sized.plan.attach(sized.call)
        self._shapes, self._current, self._visits = shapes, sized, self._guard.visits
        return sized

    def _size(self, shapes: Shapes) -> Sized:
        sizes = self._sizes_of(shapes)
        for (slack, message), origin in self._requirements.items():
            if dims.evaluate(slack, sizes) < 0:
                with blaming(origin):
                    raise ShapeError(
                        f"{message} Here {', '.join(f'{name} is {size}' for name, size in sizes.items())}."
                    )
        buckets = {name: bucket_of(size) for name, size in sizes.items()}
        outputs = _signatures([output.type for output in self.function.outputs], sizes)
        plan = self._plans.get(tuple(buckets.values()))
        if plan is None:
            program = compile_function(self.function, buckets, self._site.backend.compiler, self._site.settings)
            plan = Plan(program, self._site, self._storages, self.function.updates, outputs)
        call = plan.loaded.call(sizes, _signatures(self.function.inputs, sizes), outputs)
        return Sized(plan, tuple(buckets.values()), call, sizes)

    def _sizes_of(self, shapes: Shapes) -> dict[str, int]:
        """The size of each named axis."""
        sizes: dict[str, int] = {}
        givers: dict[str, str] = {}
        for name, expected, shape in zip(self.names, self.function.inputs, shapes, strict=True):
            pairs = list(zip(expected.shape, shape, strict=False))
            if len(shape) != len(expected.shape) or any(isinstance(want, int) and want != size for want, size in pairs):
                raise ShapeError(f"input {name!r} must have shape {expected.shape}, but has {shape}.")
            for want, size in pairs:
                if (axis := dims.as_symbol(want)) and sizes.setdefault(axis.name, size) != size:
                    raise ShapeError(
                        f"input {name!r} has shape {shape}, which makes axis {axis.name!r} {size} long, "
                        f"but in input {givers[axis.name]!r} it is {sizes[axis.name]} long."
                    )
                if axis:
                    givers.setdefault(axis.name, name)
        return sizes

    def _report(self, failed: int, witness: int, sizes: Mapping[str, int]) -> None:
        check = self.function.checks[failed - 1]
        assert isinstance(check.op, CheckRange)
        low, high = dims.evaluate(check.op.low, sizes), dims.evaluate(check.op.high, sizes)
        inputs = self.function.inputs_behind(check)
        source = f" (from input {', '.join(repr(self.names[number]) for number in inputs)})" if inputs else ""
        with blaming(check.origin):
            raise OutOfRangeError(f"{check.op.noun} {witness}{source} is not in the range from {low} to {high - 1}.")


def _signatures(types: Sequence[TensorType], sizes: Mapping[str, int]) -> list[Signature]:
    return [(tuple(dims.evaluate(extent, sizes) for extent in each.shape), each.dtype) for each in types]


def _keep(recent: dict[K, V], key: K, value: V, most: int) -> V | None:
    """Make `key` the newest entry of `recent`. Returns the oldest, if it had to make room."""
    recent.pop(key, None)
    recent[key] = value
    return recent.pop(next(iter(recent))) if len(recent) > most else None
