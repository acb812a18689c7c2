"""Laying one loop nest over another, so that both reach each element of a tensor at the same step."""

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.ir.groups import index_symbols
from ferrule.passes.formulas import Access


def visiting_order(access: Access, domain: Shape) -> list[int] | None:
    """If a nest over `domain` makes `access` reach each element once: the order of the domain's axes in
    which the elements come row-major."""
    if 0 in domain:
        return None
    index = index_symbols(domain)
    position = dims.ravel(access.index, access.tensor.shape)
    rates: list[Dim] = []
    for at in index:
        symbol = dims.as_symbol(at)
        rate = dims.coefficient(position, symbol) if symbol else 0
        if rate is None:
            return None
        rates.append(rate)
    order = sorted(range(len(domain)), key=lambda axis: -dims.interval_of(rates[axis])[1])
    dense = dims.ravel([index[axis] for axis in order], [domain[axis] for axis in order])
    return order if dense == position and dims.product(domain) == access.tensor.size and not access.guards else None


def align(access: Access, domain: Shape, target: Shape) -> Shape | None:
    """The index in `domain` at which `access` reaches the element at `target`, if there is just one."""
    order = visiting_order(access, domain)
    if order is None:
        return None
    index = index_symbols(domain)
    if set(access.index) <= {0, *index}:
        matched = dict(zip(access.index, target, strict=True))
        return tuple(0 if at == 0 else matched[at] for at in index)
    coordinates = dims.unravel(dims.ravel(target, access.tensor.shape), [domain[axis] for axis in order])
    return tuple(coordinates[order.index(axis)] for axis in range(len(domain)))


def divided_symbols(index: Shape) -> set[dims.Symbol]:
    """The symbols that `index` divides. Lanes that run along one of them would not be evenly spaced."""
    return {s for at in index for s in dims.symbols_of(at) if dims.coefficient(at, s) is None}
