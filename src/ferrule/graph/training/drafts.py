"""The programs of a training graph. Each is some of: a forward pass, a backward pass, accumulation and an update."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError
from ferrule.graph.running.options import CompilationOption
from ferrule.graph.running.routine import Draft, Observed, SecondHalf
from ferrule.graph.tensor import Tensor
from ferrule.graph.training.halves import Seeds, lower_seeds, pause, seed_inputs
from ferrule.graph.training.scaling import all_finite, guard_statistics
from ferrule.graph.weight import Weight
from ferrule.ir.autodiff import backpropagate, or_zeros
from ferrule.ir.collectives import CheckRanks
from ferrule.ir.elementwise import cast
from ferrule.ir.value import Value, originating
from ferrule.ir.views import full

if TYPE_CHECKING:
    from ferrule.graph.training.stepping import Stepper

Metrics = tuple[tuple[str, Tensor], ...]
"""Scalars that a program gives beside the executable's own outputs."""


def step(training: Stepper, *metrics: tuple[str, Tensor]) -> Draft:
    draft = _forward(training, training._outputs | dict(metrics))
    of_weights, of_tensors = _backward(training, draft)
    _update(training, draft, _pooled(training, draft, of_weights))
    draft.outputs.update(of_tensors.items())
    return draft


def accumulation(training: Stepper) -> Draft:
    draft = _forward_of_parts(training)
    of_weights, of_tensors = _backward(training, draft)
    training._accumulator.lower_addition(draft, _reached(of_weights))
    draft.outputs.update(of_tensors.items())
    return draft


def halves(training: Stepper, seeds: Seeds) -> Draft:
    """An accumulation that pauses before its backward pass, to be given the gradients of `seeds`."""
    draft = _forward_of_parts(training)
    inputs = lower_seeds(draft, seeds)
    of_weights, of_tensors = _backward(training, draft, zip(seeds, inputs, strict=True))
    states = training._accumulator.lower_addition(draft, _reached(of_weights))
    pause(draft, SecondHalf(inputs, dict(of_tensors.items()), states))
    return draft


def update(training: Stepper, reached: Sequence[Weight]) -> Draft:
    draft, trained = Draft(training._lowering(training=True), {}), _trained(training)
    means = training._accumulator.lower_means(draft.lowering, reached)
    _update(training, draft, training._team.pool_accumulated({x: mean for x, mean in means.items() if x in trained}))
    training._accumulator.share_layouts(draft, reached)
    return draft


def gradients(training: Stepper) -> Draft:
    draft = _forward(training, {} if training._loss is None else {"loss": training._loss}, changing=False)
    scaling = training._updater.scaling
    limit = draft.lowering.state(scaling.limit) if scaling else None
    of_weights, of_tensors = _backward(training, draft, most_scale=limit)
    pooled = _pooled(training, draft, of_weights)
    of_weights |= {weight: cast(pooled[weight], x.dtype) for weight, x in _reached(of_weights).items()}
    found = {w.name: or_zeros(x, draft.lowering.state(w.storage)) for w, x in of_weights.items()} | of_tensors
    draft.outputs = {key: x for key, x in draft.outputs.items() if key is CheckRanks}
    draft.outputs.update(found.items())
    if scaling:
        draft.outputs[all_finite] = training._team.everywhere(
            all_finite(cast(x, DataType.FLOAT32) for x in found.values())
        )
    return draft


def evaluation(training: Stepper, *metrics: tuple[str, Tensor]) -> Draft:
    scalars = {name: training._outputs[name] for name in training._scalars()} | dict(metrics)
    draft = training._forward(training._lowering(training=False), scalars, changing=False)
    training._team.pool_forward(draft)
    return draft


def forward_trial(training: Stepper) -> Draft:
    return _own_forward(training, training._outputs).trial()


def trial(training: Stepper, seeds: Seeds, updates: bool) -> Draft:
    """Looks for a NaN in both passes, given the gradients of `seeds` as inputs, and if it `updates` in that too.

    The loss is never scaled up, so that what overflows here is no fault of the scale's.
    """
    draft = _own_forward(training, training._outputs)
    inputs = lower_seeds(draft, seeds)
    draft.lowering.inputs |= seed_inputs(seeds, inputs)
    of_weights, of_tensors = _backward(training, draft, zip(seeds, inputs, strict=True), most_scale=1)
    if updates:
        training._updater.lower(draft.lowering, _reached(of_weights))
    draft.outputs.update([*_reached(of_weights).items(), *of_tensors.items()])
    return draft.trial()


def observed_tensors(training: Stepper) -> list[Tensor]:
    """Those whose gradients a backward pass gives, beside the weights'."""
    graph = training.graph
    tensors = [graph._inputs[name] for name in (*training._links.sources, *training._feeds.trained)]
    if CompilationOption.COMPUTE_ALL_GRADIENTS in training.options:
        tensors += [*graph._inputs.values(), *training._outputs.values()]
    for layer in training._debugged():
        tensors += graph.source_tensors(layer) + graph.result_tensors(layer)
    return [tensor for tensor in tensors if tensor.dtype.is_float]


def _forward(training: Stepper, outputs: Mapping[str, Tensor], *, changing: bool = True) -> Draft:
    draft = _own_forward(training, outputs, changing=changing)
    training._team.pool_forward(draft)
    return draft


def _own_forward(training: Stepper, outputs: Mapping[str, Tensor], *, changing: bool = True) -> Draft:
    """A forward pass that knows nothing of other ranks."""
    lowering = training._lowering(training=True)
    lowering.mark(watched=observed_tensors(training), stopped=training._stopped)
    return training._forward(lowering, outputs, changing=changing)


def _forward_of_parts(training: Stepper) -> Draft:
    draft = _forward(training, training._outputs)
    if training._updater.scaling:
        guard_statistics(draft.lowering)
    return draft


def _backward(
    training: Stepper,
    draft: Draft,
    given: Iterable[tuple[str, Value]] = (),
    *,
    most_scale: Value | float | None = None,
) -> tuple[dict[Weight, Value | None], dict[Observed, Value]]:
    """The gradients of the weights that train, or None where none flows; and those of the observed tensors."""
    lowering, scaling, trained = draft.lowering, training._updater.scaling, _trained(training)
    seeds = _seeds(training._loss, draft, list(given))
    weights = {weight: value for value, weight in lowering.weights.items() if weight in trained}
    lowering.trained.update(weights.values())
    tensors = {x: lowering.values[x] for x in observed_tensors(training) if x in lowering.values}
    tensors = {x: draft.pooled.get(value, value) for x, value in tensors.items()}
    sources = [*weights.values(), *tensors.values()]
    twins = training._recomputation.twins(lowering)
    if scaling:
        found = scaling.backpropagate(lowering, seeds, sources, twins, most_scale)
    else:
        found = backpropagate(seeds, sources, twins)
    first = min(seed.serial for seed in seeds.values())
    draft.backward = range(first, max((x.serial + 1 for x in found if x is not None), default=first))
    of_tensors = map(or_zeros, found[len(weights) :], tensors.values())
    return dict(zip(weights, found, strict=False)), {
        Observed(x, is_gradient=True): cast(gradient, x.dtype) for x, gradient in zip(tensors, of_tensors, strict=True)
    }


def _update(training: Stepper, draft: Draft, gradients: Mapping[Weight, Value]) -> None:
    known = [*gradients.values(), *draft.lowering.updates.values()]
    training._updater.lower(draft.lowering, gradients)
    training._team.pool_update(draft.lowering, known)


def _pooled(training: Stepper, draft: Draft, gradients: Mapping[Weight, Value | None]) -> Mapping[Weight, Value]:
    return training._team.pool_backward(draft, _reached(gradients), training._site.backend.compiler.grid)


def _seeds(loss: Tensor | None, draft: Draft, given: list[tuple[str, Value]]) -> dict[Value, Value]:
    """The gradient of each result that the backward pass starts from."""
    if loss is not None and "loss" not in dict(given):
        with originating(loss._node.label):
            given = [*given, ("loss", full(loss.shape, 1, loss.dtype))]
    if not given:
        raise ArgumentError("there is no loss. Use execute_forward, and give gradients to execute_gradient.")
    seeds: dict[Value, Value] = {}
    for name, gradient in given:
        result = draft.outputs[name]
        seeds[result] = seeds[result] + gradient if result in seeds else gradient
    return seeds


def _trained(training: Stepper) -> set[Weight]:
    left_out = {x._node.name for x in training._stopped if x._node.operation in ("input", "parameter")}
    if training._chosen is not None:
        left_out |= training.graph._parameters.keys() - training._chosen
    return {weight for name, weight in training._weights().items() if weight.trainable and name not in left_out}


def _reached(gradients: Mapping[Weight, Value | None]) -> dict[Weight, Value]:
    """As in PyTorch, a parameter that no gradient reaches is left alone, decay and momentum included."""
    return {weight: gradient for weight, gradient in gradients.items() if gradient is not None}
