"""The enumerations and flags of array kernels."""

from __future__ import annotations

from enum import IntFlag, auto
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any, Self, TypeVar

from ferrule.core.arguments import Choice, integer
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError, listing

F = TypeVar("F", bound=IntFlag)


class Numbered(Choice):
    """A choice whose members may also be given by their `code`."""

    if TYPE_CHECKING:

        def __new__(cls, value: object) -> Self: ...

    @property
    def code(self) -> int:
        """The number by which Metal Performance Shaders know this member."""
        return list(type(self)).index(self)

    @classmethod
    def _missing_(cls, value: object) -> Self:
        return list(cls)[value] if type(value) is int and 0 <= value < len(cls) else super()._missing_(value)


class EdgeMode(Numbered):
    """What a read outside the source gives. Each member shows `a b c` with two more on each side."""

    ZERO = auto()
    """0 0 a b c 0 0"""
    CLAMP = auto()
    """a a a b c c c"""
    MIRROR = auto()
    """c b a b c b a"""
    MIRROR_WITH_EDGE = auto()
    """b a a b c c b"""
    CONSTANT = auto()
    """v v a b c v v, where v is the kernel's `edge_value`"""


class ChannelFormat(Numbered):
    """How an image stores each channel of a pixel. `NONE` leaves that to the kernel, which keeps its source's."""

    NONE = auto()
    UNORM8 = auto()
    UNORM16 = auto()
    FLOAT16 = auto()
    FLOAT32 = auto()

    @property
    def dtype(self) -> DataType:
        """The type of an array in this format."""
        if self is ChannelFormat.NONE:
            raise ArgumentError("the channel format 'none' has no data type. Choose another.")
        return DataType(self.value)

    def pixel_size(self, channels: int) -> int:
        """The bytes of a pixel with this many `channels`."""
        return self.dtype.itemsize * integer("channels", channels, least=1)


class QuantizationScheme(Numbered):
    """What a quantization descriptor describes."""

    NONE = auto()
    AFFINE = auto()
    LUT = auto()


class KernelOptions(IntFlag):
    """How a kernel does its work. Join several with `|`, or give a list of lower-case names."""

    NONE = 0
    SKIP_API_VALIDATION = 1
    """Do not look for a destination that overlaps itself or a source. Every check that guards memory stays."""
    ALLOW_REDUCED_PRECISION = 2
    """Let products use TF32, and products with quantized weights round the other operand to int8."""
    DISABLE_INTERNAL_TILING = 4
    """Never split a sum into parts that a second launch adds up."""
    INSERT_DEBUG_GROUPS = 8
    """Wrap each encode in a range of the command buffer's `trace`, and of NVTX if `nvtx` is installed."""
    VERBOSE = 16
    """Report plans, compile times and hidden copies on standard error. `FERRULE_DEBUG=1` makes it the default."""


class Aliasing(IntFlag):
    """Whether a view shares its parent's memory, and if it does not, where its copy goes."""

    DEFAULT = 0
    SHALL_ALIAS = 1
    SHALL_NOT_ALIAS = 2
    PREFER_TEMPORARY_MEMORY = 4
    PREFER_NON_TEMPORARY_MEMORY = 8


def flags(kind: type[F], value: Any) -> F:
    """`value`, which is flags, a lower-case name or a list of those, as flags."""
    if isinstance(value, list | tuple | set | frozenset):
        return reduce(or_, (flags(kind, item) for item in value), kind(0))
    names = {name.lower(): member for name, member in kind.__members__.items()}
    if isinstance(value, str) and value in names:
        return names[value]
    if isinstance(value, int) and not isinstance(value, bool) and 0 <= value <= sum(names.values()):
        return kind(value)
    raise ArgumentError(f"{value!r} is not among the {kind.__name__}, which are {listing(names)}.")
