"""The protocols between shared code and a back end. Shared code never asks for a back end's name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, runtime_checkable

from ferrule.core.dtypes import DataType, HostArray
from ferrule.core.precision import Precision
from ferrule.core.settings import Optimization
from ferrule.ir.groups import Group
from ferrule.ir.value import Value
from ferrule.target.collective import Collective
from ferrule.target.program import Buffer, Launch, Program, Slot


@runtime_checkable
class Lendable(Protocol):
    """An owner of memory that must be told before another library uses it."""

    def lend(self) -> None: ...


@dataclass(slots=True)
class DeviceArray:
    """An array in a GPU's memory, which stays valid while `owner` lives. `strides` count elements, and
    are None for row-major order."""

    address: int
    shape: tuple[int, ...]
    dtype: DataType
    gpu: int
    owner: object
    strides: tuple[int, ...] | None = None


Data: TypeAlias = HostArray | DeviceArray
Signature = tuple[tuple[int, ...], DataType]
Rule = Callable[[Value], Value | None]
"""Gives a replacement for a value, or None to leave it."""


@dataclass(frozen=True)
class Grid:
    """How a device likes its work divided."""

    lanes: int
    task_elements: int
    """Elements of a simple kernel that make a task worth starting."""
    tasks: int
    """How many tasks keep the largest such device busy. It never depends on the number of threads."""
    vectors: int
    """How many vectors a task should have in flight to hide the latency of memory and arithmetic."""
    strided_cost: float
    """What a vector whose elements are not adjacent costs, in adjacent ones."""
    turns_tiles: bool
    """Whether it pays to transpose such elements in registers, a tile at a time."""
    narrow_indices: bool
    """Whether 32-bit index arithmetic is faster than 64-bit."""
    spare_bytes: int
    """An arena up to this size reuses nothing, so that independent launches can overlap."""
    prefetches: bool = False
    """Whether it pays to ask ahead for memory that will be read out of order."""
    sharers: int = 1
    """About how many groups of a task's lanes can share the terms of adjacent totals, if their number has a bound."""
    merged_rows: int = 1
    """The fewest rows from which products of one operand are faster as one wide product than side by side."""
    cheap: int = 12
    """Instructions that take no longer than storing a value and reading it back."""
    outputs_fastest: bool = False
    """Whether its products lay a weight out with the outputs as the fastest axis, rather than the inputs."""
    native_halves: tuple[DataType, ...] = ()
    """The 16-bit floats that it has instructions to convert to and from."""


class Compiler(Protocol):
    """The half of a back end that makes programs. It needs no device."""

    @property
    def identity(self) -> str:
        """Names everything about the target that compiled code depends on."""

    @property
    def grid(self) -> Grid: ...

    def legalize(self, value: Value, precision: Precision, disabled: frozenset[Optimization]) -> Value | None:
        """A `Rule` that replaces the composites which this back end takes whole, and tidies up after that."""

    def regroup(self, groups: list[Group], disabled: frozenset[Optimization]) -> list[Group]:
        """`groups`, with those joined that only this back end has one kernel for."""

    def workspace_bytes(self, group: Group) -> int:
        """Memory that the launch of `group` needs for itself while it runs."""

    def generate(
        self, group: Group, buffers: Mapping[Value, Buffer], workspace: Buffer | None, disabled: frozenset[Optimization]
    ) -> tuple[Launch, str | None]:
        """The launch that computes `group`, and the source of its kernel unless it calls a library."""

    def units(self, sources: Iterable[str]) -> Iterable[str]:
        """The kernels' `sources`, joined into the pieces in which they are best compiled and cached."""

    def compile(self, units: Iterable[str]) -> list[bytes]:
        """The code of each. Drawing a unit traces its kernels, which compiling the earlier ones may overlap."""


class Call(Protocol):
    """A loaded program at one set of sizes."""

    def prepare(self) -> None: ...

    def start(self) -> None:
        """Run a step that has no inputs, outputs or checks. It need not wait, but all later work comes after it."""

    def warm_up(self) -> None:
        """Do now what the first run would have to do first, which may overwrite the arena."""

    def run(self, inputs: Sequence[Data]) -> tuple[list[Data], int, int]:
        """Run the step and wait. Returns new arrays with its outputs, and the two values of its status."""

    def time(self, inputs: Sequence[Data], seconds: list[float]) -> tuple[list[Data], int, int]:
        """`run`, adding the time of each launch to `seconds`."""


class DirectCall(Protocol):
    """A loaded program at one set of sizes, which works on its caller's memory where that lies."""

    def __call__(self, addresses: Sequence[int]) -> tuple[int, int]:
        """Run the step over the slots at `addresses`, and wait. Returns the two values of its status."""


class Loaded(Protocol):
    """A program whose code is on the device."""

    def bind(self, memory: Mapping[Slot, Data]) -> None:
        """Say where the arena, the states and the prepared values are, from now on."""

    def call(self, sizes: Mapping[str, int], inputs: Sequence[Signature], outputs: Sequence[Signature]) -> Call: ...

    def direct(self, sizes: Mapping[str, int], slots: Sequence[Slot]) -> DirectCall:
        """For a program that prepares nothing. `slots` are all but its constants and its status."""


class Stage(Protocol):
    """Takes one array at a time to a device, from any thread and beside the work that the device is doing."""

    def room(self, shape: tuple[int, ...], dtype: DataType) -> HostArray:
        """The host memory from which `send` copies. An array that is made there saves a copy."""

    def send(self, array: HostArray) -> Data:
        """A copy of a row-major `array` on the device, which the next `send` overwrites."""


class Backend(Protocol):
    """The half of a back end that owns a device."""

    @property
    def name(self) -> str:
        """The processor's model."""

    @property
    def gpu(self) -> int | None:
        """The number of the GPU whose arrays this back end reads directly, if any."""

    @property
    def stream(self) -> int | None:
        """The stream on which it reads them, as DLPack numbers it."""

    @property
    def compiler(self) -> Compiler: ...

    def free_bytes(self) -> int: ...

    def allocate(self, shape: tuple[int, ...], dtype: DataType) -> Data:
        """A row-major array with arbitrary contents."""

    def address_of(self, array: Any) -> int:
        """Where the first element of an array on this device is."""

    def clear(self, array: Any) -> None:
        """Fill an array from `allocate` with zeros."""

    def upload(self, source: Any, destination: Any) -> None:
        """Copy a host array with any strides, or a row-major one on this device, into a row-major one there of the
        same shape and type."""

    def download(self, source: Any) -> HostArray:
        """The contents of an array from `allocate`, which may share its memory."""

    def stage(self) -> Stage | None:
        """A new stage, unless programs read the host's memory where it lies."""

    def join(self, collective: Collective) -> None:
        """Make the sums of later programs over the ranks of `collective`. All of them call this together."""

    def load(self, program: Program, threads: int) -> Loaded: ...
