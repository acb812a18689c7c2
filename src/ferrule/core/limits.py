"""How large a graph may be. Each limit is far above real use, and docs/files.md states it.

They keep a damaged or hostile file from taking more time or memory than its size explains.
"""

import math
from collections.abc import Sequence

from ferrule.core.errors import FileFormatError, ShapeError

MOST_RANK = 64  # NumPy's.
MOST_ELEMENTS = 2**60  # At eight bytes each, offsets still fit in 64 bits.
MOST_NODES = 10**6
MOST_HEADER_BYTES = 10**8  # As safetensors has it.
MOST_NESTING = 400
"""Of lists and objects in a description. A size takes four for each quotient within a quotient."""
MOST_FACTORS = 10**5
"""Of the formula for a size that depends on named axes."""


def check_shape(shape: Sequence[object]) -> None:
    """Refuse the shape of a tensor that cannot exist. Named axes count as 1."""
    if len(shape) > MOST_RANK:
        raise ShapeError(f"a tensor would have {len(shape):,} axes, and the limit is {MOST_RANK}.")
    lengths = [length for length in shape if isinstance(length, int) and length]
    if min(lengths, default=0) < 0:
        raise ShapeError(f"the shape {tuple(shape)} has a negative length.")
    if math.prod(lengths) > MOST_ELEMENTS:
        raise ShapeError(f"the shape {tuple(shape)} is beyond the limit of 2^60 elements.")


def check_node_count(count: int) -> None:
    if count > MOST_NODES:
        raise FileFormatError(f"the graph has more than {MOST_NODES:,} nodes, which is the limit for a file.")


def check_nesting(data: object) -> None:
    """Refuse data for JSON that is so deep that reading it could exhaust the stack."""
    level = [data]
    for _ in range(MOST_NESTING + 1):
        holders = (x.values() if isinstance(x, dict) else x for x in level if isinstance(x, (dict, list, tuple)))
        if not (level := [item for items in holders for item in items]):
            return
    raise FileFormatError(f"the description nests more than {MOST_NESTING} levels deep, which is the limit.")
