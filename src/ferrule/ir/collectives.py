"""Sums over the ranks of a job, each of which runs the function on its own data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ferrule.core.dims import Dim
from ferrule.core.errors import OutOfRangeError
from ferrule.ir.checks import CheckRange
from ferrule.ir.parts import Bundle, parts
from ferrule.ir.value import TensorType, Value


@dataclass(frozen=True)
class AllReduce(Bundle):
    """Each operand, added up over all ranks. The operands have one type, and shapes that every rank shares.

    The `subject` says what they are, and tells this sum from a function's others. Ranks make their sums in the order
    in which those were written. Nothing reads a sum that `overlaps` until the last of that kind has been started.
    """

    subject: str
    overlaps: bool = False

    def result_types(self, *operands: TensorType) -> list[TensorType]:
        return list(operands)

    def gradient(self, dys: Mapping[int, Value], y: Value, *operands: Value) -> tuple[Value | None, ...]:
        """It takes all ranks to do the same with the sums, so that they have the same gradients for them."""
        return tuple(map(dys.get, range(len(operands))))

    def work(self, y: Value) -> Dim:
        return sum(x.size for x in y.operands)


def all_reduce(subject: str, terms: Sequence[Value], *, overlaps: bool = False) -> list[Value]:
    return parts(AllReduce(subject, overlaps)(*terms))


class FailedElsewhereError(OutOfRangeError):
    """Stands in for the error of another rank, until that rank has told it."""


@dataclass(frozen=True)
class CheckRanks(CheckRange):
    """The operand counts the ranks on which a check has failed."""

    def failure(self, witness: int, sizes: Mapping[str, int], source: str = "") -> OutOfRangeError:
        return FailedElsewhereError("an index or a label is out of range on another rank.")
