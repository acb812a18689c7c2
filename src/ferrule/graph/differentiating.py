"""The backward pass of a training graph: where it starts, where it stops, and whose gradients it gives."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from ferrule.graph.parameters import Weight
from ferrule.graph.routine import Draft, Observed
from ferrule.graph.scaling import LossScale
from ferrule.graph.tensor import Tensor
from ferrule.ir.autodiff import backpropagate, or_zeros
from ferrule.ir.elementwise import cast
from ferrule.ir.value import Value


class Gradients(NamedTuple):
    """Those of the weights that train, or None where none flows; and those of the tensors that are observed."""

    weights: dict[Weight, Value | None]
    tensors: dict[Observed, Value]

    @property
    def reached(self) -> dict[Weight, Value]:
        """As in PyTorch, a parameter that no gradient reaches is left alone, decay and momentum included."""
        return {weight: gradient for weight, gradient in self.weights.items() if gradient is not None}


def differentiate(
    draft: Draft,
    seeds: Mapping[Value, Value],
    trained: Container[Weight],
    observed: Sequence[Tensor],
    scaling: LossScale | None,
) -> Gradients:
    """Add the backward pass from `seeds`, the gradients of some results, to the forward pass in `draft`."""
    lowering = draft.lowering
    weights = {weight: value for value, weight in lowering.weights.items() if weight in trained}
    tensors = {x: lowering.values[x] for x in observed if x in lowering.values and x.dtype.is_float}
    sources = [*weights.values(), *tensors.values()]
    found = scaling.backpropagate(lowering, seeds, sources) if scaling else backpropagate(seeds, sources)
    of_weights, of_tensors = found[: len(weights)], map(or_zeros, found[len(weights) :], tensors.values())
    first = min(seed.serial for seed in seeds.values())
    draft.backward = range(first, max((x.serial + 1 for x in found if x is not None), default=first))
    return Gradients(
        dict(zip(weights, of_weights, strict=True)),
        {Observed(x, True): cast(gradient, x.dtype) for x, gradient in zip(tensors, of_tensors, strict=True)},
    )
