"""The passes that a group makes over its reduced axes."""

from collections.abc import Sequence

from ferrule.ir.elements import Element, Total, walk
from ferrule.ir.groups import Store


def levels(stores: Sequence[Store]) -> dict[Element, int]:
    """For each part of `stores`, how many passes must come before it is known."""
    level: dict[Element, int] = {}
    for element in walk(store.element for store in stores):
        level[element] = max((level[part] for part in element.parts), default=0) + isinstance(element, Total)
    return level


def stages(stores: Sequence[Store]) -> list[tuple[list[Total], list[Store]]]:
    """For each pass: the totals that it sums up, and which of `stores` it writes at every term.

    There is one for each level of totals that need earlier ones, as softmax's do. The last may have nothing to do.
    """
    level = levels(stores)
    return [
        (
            [x for x in level if isinstance(x, Total) and level[x] == stage + 1],
            [store for store in stores if not store.per_total and level[store.element] == stage],
        )
        for stage in range(max(level.values()) + 1)
    ]
