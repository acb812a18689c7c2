"""From a kernel and the arrangements of its arrays to the plan that serves them, and its arguments."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from operator import or_
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.backends.cpu.memory import address_of
from ferrule.core import dims
from ferrule.core.dims import Shape
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ShapeError
from ferrule.core.recent import remember
from ferrule.core.settings import Settings
from ferrule.ir.elementwise import cast
from ferrule.ir.function import Function
from ferrule.ir.layout import Result
from ferrule.ir.leaves import Input
from ferrule.ir.value import TensorType, originating
from ferrule.kernels.access import Access, Unknowns
from ferrule.kernels.arrangement import Arrangement
from ferrule.kernels.array import Array, allocate, over
from ferrule.runtime.device import Device
from ferrule.runtime.direct import DirectPlan, Run, allocate_bytes
from ferrule.target.backend import Backend
from ferrule.target.program import Space

if TYPE_CHECKING:
    from ferrule.kernels.multiary import MultiaryKernel

MOST_PLANS = MOST_BINDINGS = 256
UNALIGNED_BYTES = 2**16  # Up to this size, aligning a result on the CPU takes longer than it saves.


@dataclass(frozen=True)
class Environment:
    """Where, and under which settings, kernels run."""

    device: Device
    backend: Backend
    threads: int
    settings: Settings

    def plan(self, function: Function, stored: Sequence[int] = ()) -> DirectPlan:
        return DirectPlan(function, self.backend, self.threads, self.settings, stored)


class Binding:
    """A kernel's plan at the sizes of one call. `run` takes the addresses of the sources and of the `result`."""

    def __init__(self, run: Run, sources: Sequence[Arrangement], result: Arrangement, environment: Environment) -> None:
        self.run, self.result, self._device = run, result, environment.device
        self.span = low, high = result.span
        self._meetings = [
            (number, low - source.span[1], high - source.span[0])
            for number, source in enumerate(sources)
            if source.size and not source.stored
        ]
        self._is_packed = result.dtype.bits < 8
        self._is_small = environment.backend.gpu is None and self.span[1] <= UNALIGNED_BYTES and not self._is_packed

    def near(self, addresses: Sequence[Any]) -> list[int]:
        """The sources whose spans meet that of the result, given the address of each and then the result's."""
        return [n for n, least, most in self._meetings if least < addresses[n] - addresses[-1] < most]

    def allocate(self) -> Array:
        """A destination with arbitrary contents, except that any spare bits are 0."""
        if self._is_small:
            small = np.empty(self.span[1], np.uint8)
            return over(small, address_of(small), self.result)
        return allocate(self.result, self._device, cleared=self._is_packed)


@dataclass(frozen=True)
class _Variant:
    """All that a plan depends on. `key` is that of the generalized kernel."""

    key: Hashable
    sources: tuple[Access, ...]
    destination: Access | None
    dtype: DataType
    environment: Environment


_plans: dict[_Variant, DirectPlan] = {}


def bind(
    kernel: MultiaryKernel, sources: Sequence[Arrangement], destination: Arrangement, environment: Environment
) -> Run:
    """What computes `destination`, whose shape is that of the kernel's result."""
    if destination.size == 0:
        return lambda addresses: None
    if destination.dtype.bits < 8:
        return _packing(
            lambda codes: _bind(kernel, sources, codes, destination.dtype, environment), destination, environment
        )
    return _bind(kernel, sources, destination, destination.dtype, environment)


def _bind(
    kernel: MultiaryKernel,
    sources: Sequence[Arrangement],
    destination: Arrangement,
    dtype: DataType,
    environment: Environment,
) -> Run:
    unknowns = Unknowns()
    general, shapes = kernel._typed([source.dtype for source in sources])._generalize(
        unknowns, [source.shape for source in sources]
    )
    accesses = tuple(Access.to(source, shape, unknowns) for source, shape in zip(sources, shapes, strict=True))
    target = None
    if not destination.is_contiguous:  # Only its strides matter here, and any shape that has no 1 keeps them all.
        target = Access.to(destination, (0,) * len(destination.shape), unknowns, any_order=False)
    variant = _Variant(general._key(), accesses, target, dtype, environment)
    if (plan := _plans.get(variant)) is None:
        start = time.perf_counter()
        stored = [number for number, source in enumerate(sources) if source.stored]
        plan = environment.plan(_function(general, variant), stored)
        kernel._note(f"compiled {len(plan.program.step)} launches in {time.perf_counter() - start:.3f} s")
    remember(_plans, variant, plan, MOST_PLANS)
    kernel._note(f"uses the plan for {', '.join(map(str, accesses))}, into {target or f'{dtype} contiguous'}")
    if (shape := tuple(dims.evaluate(length, unknowns.sizes) for length in plan.result.shape)) != destination.shape:
        raise ShapeError(f"the shape rule gave {destination.shape}, but before that {shape} for the same sources.")
    run, shift = plan.at(unknowns.sizes), destination.offset * destination.dtype.itemsize
    return (lambda addresses: run([*addresses[:-1], addresses[-1] + shift])) if shift else run


def _function(kernel: MultiaryKernel, variant: _Variant) -> Function:
    shapes = kernel._deduced([(access.shape, access.dtype) for access in variant.sources])
    sources = [replace(access, shape=shape) for access, shape in zip(variant.sources, shapes, strict=True)]
    with originating(type(kernel).__name__):
        y = kernel._trace([access.read(number) for number, access in enumerate(sources)]).converted(variant.dtype)
    inputs, layout = (
        tuple(access.type for access in sources),
        variant.destination.layout if variant.destination else None,
    )
    function = Function(inputs, (*inputs, y.type), (y,), precision=kernel._precision)
    if function.checks:  # As a state, the destination is written only if they all hold.
        last = len(inputs)
        return replace(function, outputs=(), updates={last: Result(Space.STATE, last, layout)(y)})
    return replace(function, outputs=(Result(Space.OUTPUT, 0, layout)(y),))


def _packing(bind_codes: Callable[[Arrangement], Run], destination: Arrangement, environment: Environment) -> Run:
    """Elements that share a byte cannot be written one by one. So the destination's bytes are unpacked, the kernel
    writes among those codes, and all are packed again."""
    dtype, (low, high) = destination.dtype, destination.span
    count = 8 // dtype.bits
    run = bind_codes(destination._replace(dtype=dtype.carrier))
    unknowns = Unknowns()
    unpack, pack = (plan.at(unknowns.sizes) for plan in _packers(unknowns.shape([high - low]), dtype, environment))
    has_neighbours = destination.size < (high - low) * count or destination.overlaps_itself()

    def run_packed(addresses: list[Any]) -> None:
        *sources, address = addresses
        codes = allocate_bytes(environment.backend, (high - low) * count)
        start = environment.backend.address_of(codes)
        if has_neighbours:
            unpack([address + low, start])
        run([*sources, start - low * count])
        pack([start, address + low])

    return run_packed


@lru_cache(maxsize=16)
def _packers(shape: Shape, dtype: DataType, environment: Environment) -> list[DirectPlan]:
    """Plans that unpack bytes of `shape` into a code for each byte, and that pack those."""
    bits, count = dtype.bits, 8 // dtype.bits
    unpacked = Access(dtype, (shape[0] * count,), (0,), (1,))
    # Each word of codes gives one byte.
    words = TensorType(shape, DataType(f"uint{8 * count}"))
    x = Input(0, words)()
    packed = reduce(or_, (((x >> (8 * n)) & (2**bits - 1)) << (bits * n) for n in range(count)))
    functions = (
        Function((unpacked.type,), (), (unpacked.read(0).value,)),
        Function((words,), (), (cast(packed, DataType.UINT8),)),
    )
    return list(map(environment.plan, functions))
