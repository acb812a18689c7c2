"""Checks on the data of a run, such as labels. A run that fails one changes no state."""

from dataclasses import dataclass

from ferrule.core.dims import Dim
from ferrule.ir.views import Identity


@dataclass(frozen=True)
class CheckRange(Identity):
    """The integer operand, each element of which must lie from `low` up to `high`, or equal `exempt`.

    Later kernels still run on a value that fails, so they must not rely on it to stay inside memory.
    """

    noun: str
    low: Dim
    high: Dim
    exempt: int | None = None
