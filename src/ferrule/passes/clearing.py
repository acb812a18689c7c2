"""Giving a value to the elements that a user's kernel leaves out, which would otherwise show what memory last held."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ferrule.ir.elements import Scalar
from ferrule.ir.groups import Group
from ferrule.ir.parts import Part
from ferrule.ir.user import UserKernel


def clear_results(groups: Sequence[Group]) -> list[Group]:
    """Put before each user's kernel a group that zeroes each result, unless the kernel is known to write it all."""
    return [each for group in groups for each in (*_clearings(group), group)]


def _clearings(group: Group) -> Iterator[Group]:
    if group.scheduled and isinstance(kernel := group.scheduled.op, UserKernel):
        for store in group.stores:
            result = store.tensor
            if isinstance(result.op, Part) and not kernel.script.covers(result.op.index):
                yield Group(result.shape, stores=[replace(store, element=Scalar(result.dtype, 0))])
