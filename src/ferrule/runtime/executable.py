"""An IR function that can be called with arrays of any sizes that it allows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ferrule.core import dims
from ferrule.core.dims import Shape
from ferrule.core.errors import NumericsError, OutOfMemoryError, ShapeError, blaming, listing
from ferrule.core.recent import remember
from ferrule.ir.checks import CheckRange
from ferrule.ir.function import Function
from ferrule.ir.numerics import CheckNumbers
from ferrule.ir.value import Requirement, TensorType
from ferrule.passes.pipeline import run_passes
from ferrule.passes.specialize import Bucket, bucket_of
from ferrule.runtime import debug
from ferrule.runtime.compiling import compile_function
from ferrule.runtime.guards import combine
from ferrule.runtime.plan import Plan, Site
from ferrule.runtime.storage import Clock, Storage
from ferrule.target.backend import Call, Data, Signature
from ferrule.target.program import Launch, Program, unroll

MOST_PLANS = 16
MOST_CALLS = 64
REHEARSALS = 3

Shapes = tuple[tuple[int, ...], ...]
Timings = list[tuple[Launch, float]]


class Sized(NamedTuple):
    """A plan at the sizes of one set of input shapes."""

    plan: Plan
    buckets: tuple[Bucket, ...]
    call: Call
    sizes: Mapping[str, int]
    outputs: Sequence[Signature]
    rest: Call | None
    """What runs the second half, if the function has a pause."""


class Needs(NamedTuple):
    """The memory of one plan: in the arena that all share, and for the values that it keeps prepared."""

    arena_bytes: int
    prepared_bytes: int


class Executable:
    """Runs `function` at `site`, over one storage for each of its states. `names` are those of its inputs.

    The states whose numbers are in `adopted` keep whichever layout their true copy has on the device.
    """

    def __init__(
        self,
        function: Function,
        names: Sequence[str],
        storages: Sequence[Storage],
        site: Site,
        adopted: Sequence[int] = (),
    ) -> None:
        self.function, self.names, self._storages, self.site = function, names, storages, site
        self._adopted = adopted
        self._guard = combine([site.guard, *(storage.guard for storage in storages)])
        self._clock = Clock()
        self._requirements = function.requirements()
        self._plans: dict[tuple[Bucket, ...], Plan] = {}
        self._foreseen: dict[tuple[Bucket, ...], Needs] = {}
        self._calls: dict[Shapes, Sized] = {}
        self._shapes: Shapes | None = None
        self._current: Sized | None = None

    def run(self, inputs: Sequence[Data], timings: Timings | None = None) -> list[Data]:
        """The outputs for `inputs`, which are row-major and have the right data types. Each launch is timed and
        added to `timings`, if they are given."""
        shapes = tuple([array.shape for array in inputs])
        with self._guard.held:
            sized = self._current
            if sized is None or shapes != self._shapes or sized.plan.visits != self._guard.visits:
                sized = self._switch_to(shapes)
            plan = sized.plan
            if plan.writers:
                plan.catch_up(sized.call)
            self.site.paused = None
            self._clock.ticks += 1  # First, in case of Ctrl-C.
            if timings is None and not self.site.settings.debug:
                outputs, failed, witness = sized.call.run(inputs)
            else:
                outputs, failed, witness = self._time(sized.call, plan.program, sized.sizes, inputs, timings)
            if failed:
                self._clock.ticks -= 1
                self._report(failed, witness, sized.sizes)
        return outputs

    def rehearse(self, inputs: Sequence[Data]) -> Timings:
        """The best time of each launch in a few attempts at one run, which changes only copies of the storages."""
        with self._guard.held:
            written = (self._storages[number] for number in self.function.updates)
            copies = {x: Storage(x.shape, x.dtype, x.read, x.guard) for x in written}
            storages = [copies.get(storage, storage) for storage in self._storages]
            twin, rounds = type(self)(self.function, self.names, storages, self.site), list[Timings]()
            for _ in range(REHEARSALS):
                for storage, copy in copies.items():
                    copy.defer(storage.read)
                rounds.append([])
                twin.run(inputs, rounds[-1])
            self.site.paused = None
        return [min(attempts, key=lambda timing: timing[1]) for attempts in zip(*rounds, strict=True)]

    def compile(self, sizes: Mapping[str, int]) -> None:
        """Make the plan for `sizes`, which name every axis, and reserve its memory."""
        with self._guard.held:
            self._switch_to(self._shapes_at(sizes))

    def foresee(self, sizes: Mapping[str, int]) -> None:
        """Count the plan for `sizes` among the `needs`, without generating code or taking memory."""
        buckets = _buckets(self._sizes_of(self._shapes_at(sizes)))
        key, site = tuple(buckets.values()), self.site
        if key not in self._plans and key not in self._foreseen:
            memory = run_passes(self.function, buckets, site.backend.compiler, site.settings.disabled).memory
            self._foreseen[key] = Needs(memory.arena_bytes, memory.prepared_bytes)

    def needs(self) -> list[Needs]:
        """Those of each plan that is held or foreseen."""
        held = {key: Needs(x.program.arena_bytes, x.program.prepared_bytes) for key, x in self._plans.items()}
        return list((self._foreseen | held).values())

    def sized(self, shapes: Shapes) -> Sized:
        """The plan for inputs of `shapes`, which is compiled if need be. Nothing on the device changes."""
        with self._guard.held:
            sized = self._calls.get(shapes) or self._size(shapes)
            remember(self._calls, shapes, sized, MOST_CALLS)
            if dropped := remember(self._plans, sized.buckets, sized.plan, MOST_PLANS):
                self._calls = {key: kept for key, kept in self._calls.items() if kept.plan is not dropped}
            return sized

    def _time(
        self, call: Call, program: Program, sizes: Mapping[str, int], inputs: Sequence[Data], timings: Timings | None
    ) -> tuple[list[Data], int, int]:
        launches, seconds = unroll(program.step, sizes), list[float]()
        outcome = call.time(inputs, seconds)
        if self.site.settings.debug:
            debug.show_times(launches, seconds, sizes)
        if timings is not None:
            timings += zip(launches, seconds, strict=True)
        return outcome

    def _switch_to(self, shapes: Shapes) -> Sized:
        if self._adopted:
            self._adopt_layouts()
        sized = self.sized(shapes)
        if sized.plan.visits != self._guard.visits:
            self._current = self.site.paused = None
            sized.plan.attach(sized.call)
        self._shapes, self._current = shapes, sized
        return sized

    def _adopt_layouts(self) -> None:
        truths = ((number, self._storages[number].truth) for number in self._adopted)
        layouts = {number: truth.layout for number, truth in truths if truth and truth.backend is self.site.backend}
        known = dict(self.function.layouts)
        if not layouts.items() <= known.items():
            self.function = replace(self.function, layouts=dict(sorted((known | layouts).items())))
            self._plans, self._calls, self._current = {}, {}, None

    def _shapes_at(self, sizes: Mapping[str, int]) -> Shapes:
        return tuple(shape for shape, _ in _signatures(self.function.early_inputs, sizes))

    def _sizes_of(self, shapes: Shapes) -> dict[str, int]:
        declared = (tensor.shape for tensor in self.function.early_inputs)
        return sizes_of(dict(zip(self.names, zip(declared, shapes, strict=True), strict=True)))

    def _size(self, shapes: Shapes) -> Sized:
        sizes = self._sizes_of(shapes)
        check_sizes(self._requirements, sizes)
        buckets = _buckets(sizes)
        outputs = _signatures([output.type for output in self.function.outputs], sizes)
        plan = self._plans.get(tuple(buckets.values()))
        if plan is None:
            program = compile_function(self.function, buckets, self.site.backend.compiler, self.site.settings)
            plan = Plan(program, self.site, self._storages, self.function.updates, self._clock, self._guard, outputs)
        inputs = _signatures(self.function.inputs, sizes)
        taken, given = len(self.function.early_inputs), len(self.function.early_outputs)
        call = self.site.wrap(plan.loaded.call(sizes, inputs[:taken], outputs[:given]), plan.program)
        rest = plan.rest.call(sizes, inputs[taken:], outputs[given:]) if plan.rest else None
        return Sized(plan, tuple(buckets.values()), call, sizes, outputs, rest)

    def _report(self, failed: int, witness: int, sizes: Mapping[str, int]) -> None:
        check = self.function.checks[failed - 1]
        if isinstance(check.op, CheckNumbers):
            culprit, fault = check.op.faults[witness - 1]
            with blaming(culprit):
                raise NumericsError(fault)
        assert isinstance(check.op, CheckRange)
        inputs = self.function.inputs_behind(check)
        source = f" (from input {', '.join(repr(self.names[number]) for number in inputs)})" if inputs else ""
        with blaming(check.origin):
            raise check.op.failure(witness, sizes, source)


def sizes_of(inputs: Mapping[str, tuple[Shape, tuple[int, ...]]]) -> dict[str, int]:
    """The size of each named axis, given the declared and the real shape of each input."""
    sizes: dict[str, int] = {}
    givers: dict[str, str] = {}
    for name, (declared, shape) in inputs.items():
        pairs = list(zip(declared, shape, strict=False))
        if len(shape) != len(declared) or any(isinstance(want, int) and want != size for want, size in pairs):
            raise ShapeError(f"input {name!r} must have shape {declared}, but has {shape}.")
        for want, size in pairs:
            if (axis := dims.as_symbol(want)) and sizes.setdefault(axis.name, size) != size:
                raise ShapeError(
                    f"input {name!r} has shape {shape}, which makes axis {axis.name!r} {size} long, "
                    f"but in input {givers[axis.name]!r} it is {sizes[axis.name]} long."
                )
            if axis:
                givers.setdefault(axis.name, name)
    return sizes


def check_sizes(requirements: Mapping[Requirement, str], sizes: Mapping[str, int]) -> None:
    for (slack, message), origin in requirements.items():
        if dims.evaluate(slack, sizes) < 0:
            with blaming(origin):
                raise ShapeError(f"{message} Here {', '.join(f'{name} is {size}' for name, size in sizes.items())}.")


def _buckets(sizes: Mapping[str, int]) -> dict[str, Bucket]:
    buckets = {name: bucket_of(size) for name, size in sizes.items()}
    if endless := [name for name, (_, high) in buckets.items() if high >= dims.OPEN]:  # No memory would be planned.
        raise OutOfMemoryError(f"axis {listing(endless)} is too long for any device.")
    return buckets


def _signatures(types: Sequence[TensorType], sizes: Mapping[str, int]) -> list[Signature]:
    return [(tuple(dims.evaluate(extent, sizes) for extent in each.shape), each.dtype) for each in types]
