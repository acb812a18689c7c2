"""Loops over one section of a tensor's last axis, each step of which visits the same place in every section.

The gates of a recurrent cell lie side by side in one product, and their gradients are joined for another. With
sections, the cell is the epilogue of the first, and writes the operand of the second.
"""

from ferrule.core.dims import Shape
from ferrule.ir.groups import index_symbols

MOST_SECTIONS = 4


def count_sections(whole: Shape, section: Shape) -> int:
    """How many of `section` lie side by side in `whole`, or 0. Axes of length 1 make no difference."""
    if not (whole and section and isinstance(whole[-1], int) and isinstance(section[-1], int) and section[-1] > 1):
        return 0
    count, rest = divmod(whole[-1], section[-1])
    return count if not rest and count <= MOST_SECTIONS and long_axes(whole[:-1]) == long_axes(section[:-1]) else 0


def sections_of(whole: Shape, section: Shape) -> list[Shape]:
    """An index into each section of `whole`, in the symbols of loops over `section`."""
    if not (count := count_sections(whole, section)):
        return []
    *outer, last = index_symbols(section)
    moving = (at for at, extent in zip(outer, section, strict=False) if extent != 1)
    rows = [0 if extent == 1 else next(moving) for extent in whole[:-1]]
    return [(*rows, number * section[-1] + last) for number in range(count)]


def long_axes(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)
