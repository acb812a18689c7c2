"""Moving some parameters part of the way towards others, on the device where those are."""

from collections.abc import Mapping
from itertools import takewhile
from weakref import WeakKeyDictionary

import numpy as np

from ferrule.core.arguments import number
from ferrule.core.dtypes import DataType, working_type
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError, UnknownNameError, blaming, listing, one
from ferrule.core.recent import remember
from ferrule.graph.graph import Graph
from ferrule.graph.parameters import Parameter
from ferrule.graph.weight import Weight
from ferrule.ir.elementwise import cast, where
from ferrule.ir.function import Function
from ferrule.ir.leaves import Input, State
from ferrule.ir.value import TensorType, Value
from ferrule.runtime.device import Device, Share, backend_of
from ferrule.runtime.executable import Executable
from ferrule.runtime.guards import combine
from ferrule.runtime.plan import Site
from ferrule.runtime.storage import Storage
from ferrule.target.backend import Backend

RATE = TensorType((), DataType.FLOAT64)
MOST_PROGRAMS = 4  # For one first target.

Pairs = tuple[tuple[Storage, Storage], ...]
_programs: WeakKeyDictionary[object, dict[tuple[Backend, Pairs], Executable]] = WeakKeyDictionary()


def blend(targets: Mapping[str, Parameter], source: Graph | Mapping[str, Parameter], rate: float) -> None:
    sources = source.parameters if isinstance(source, Graph) else source
    if not isinstance(sources, Mapping) or not all(isinstance(x, Parameter) for x in sources.values()):
        raise DataTypeError(f"source must be a graph or a selection of parameters, but is {one(type(source))}.")
    rate = number("rate", rate, least=0, most=1)
    matched = [(targets[name], sources[other]) for name, other in _partners(list(targets), list(sources)).items()]
    for target, partner in matched:
        with blaming(target.name):
            _check_pair(target, partner)
    for target, _ in matched:
        Weight.changes += target._weight.literal
        target._weight.literal = False
    pairs = tuple(
        (target._weight.storage, partner._weight.storage) for target, partner in matched if not target._weight.fixed
    )
    if not pairs:
        return
    with combine(storage.guard for pair in pairs for storage in pair).held:
        truths = (pair[side].truth for side in (1, 0) for pair in pairs)
        backend = next((truth.backend for truth in truths if truth), None) or backend_of(Device("cpu"))
        programs = _programs.setdefault(matched[0][0]._weight, {})
        program = programs.get((backend, pairs)) or _program(backend, pairs)
        remember(programs, (backend, pairs), program, MOST_PROGRAMS)
        program.run([np.array(rate, RATE.dtype.numpy)])


def _partners(targets: list[str], sources: list[str]) -> dict[str, str]:
    """The source of each target: that of the same name, or else of the same name after the layers that all share."""
    if not targets:
        raise ArgumentError("there are no parameters to blend.")
    if set(targets) <= set(sources):
        return {name: name for name in targets}
    own, other = _shared_path(targets), _shared_path(sources)
    partners = {name: other + name.removeprefix(own) for name in targets}
    if not set(partners.values()) <= set(sources):
        missing = [name for name in targets if name not in sources and partners[name] not in sources]
        raise UnknownNameError(
            f"the source has no parameter for {listing(missing or targets)}. It has {listing(sources)}."
        )
    return partners


def _shared_path(names: list[str]) -> str:
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return "".join(f"{parts[0]}." for parts in takewhile(lambda parts: len(set(parts)) == 1, levels))


def _check_pair(target: Parameter, source: Parameter) -> None:
    if target.quantized:
        raise ArgumentError("it is quantized, so it cannot be blended. Write floats to it first.")
    if target._weight.fixed:
        target._weight.checked(source.numpy())  # It cannot change, so its source must be the same.
    if target.shape != source.shape:
        raise ShapeError(f"it has shape {target.shape}, but its source {source.name!r} has {source.shape}.")
    if not (target.dtype is source.dtype or (target.dtype.is_float and source.dtype.is_float)):
        raise DataTypeError(f"it is {target.dtype}, but its source {source.name!r} is {source.dtype}.")


def _program(backend: Backend, pairs: Pairs) -> Executable:
    """Each storage stays in the layout that it has there. A target that is not there yet takes its source's."""
    numbers = {storage: n for n, storage in enumerate(dict.fromkeys(storage for pair in pairs for storage in pair))}
    states = {storage: State(n, TensorType(storage.shape, storage.dtype))() for storage, n in numbers.items()}
    rate = Input(0, RATE)()
    function = Function(
        inputs=(RATE,),
        states=tuple(state.type for state in states.values()),
        outputs=(),
        updates={numbers[target]: _mix(states[target], states[source], rate) for target, source in pairs},
        companions={numbers[target]: numbers[source] for target, source in pairs},
    )
    return Executable(
        function, ["rate"], list(numbers), Site(backend, Share.threads, pairs[0][0].guard), range(len(states))
    )


def _mix(target: Value, source: Value, rate: Value) -> Value:
    """Exact at both ends, as it starts from the nearer one. Integers have no places between, and are copied."""
    if not target.dtype.is_float:
        return where(rate > 0, source, target)
    start, end, share = (cast(x, working_type(target.dtype)) for x in (target, source, rate))
    between = where(share < 0.5, start + share * (end - start), end - (1 - share) * (end - start))
    return cast(where(rate >= 1, end, between), target.dtype)
