"""Checks on the data of a run, such as labels. A run that fails one changes no state."""

from collections.abc import Mapping
from dataclasses import dataclass

from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.core.errors import OutOfRangeError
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

    def failure(self, witness: int, sizes: Mapping[str, int], source: str = "") -> OutOfRangeError:
        """The error of a run at `sizes` in which an element, which came from `source`, was `witness`."""
        low, high = dims.evaluate(self.low, sizes), dims.evaluate(self.high, sizes)
        return OutOfRangeError(f"{self.noun} {witness}{source} is not in the range from {low} to {high - 1}.")
