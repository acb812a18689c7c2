"""The base of all optimizers, ours and users'."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Never, TypedDict

from ferrule.core.arguments import number
from ferrule.core.dtypes import working_type
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError, blaming
from ferrule.graph.configured import Configured, check_takes_one
from ferrule.graph.functions.elementary import where
from ferrule.graph.parameters import Parameters, Selection, as_globs
from ferrule.graph.tensor import Tensor

LearningRate = float | Callable[[int], float]
Updated = tuple[Tensor, Mapping[str, Tensor]]


class Savable(Configured):
    """An optimizer or one of its settings, which a file records by its class and descriptor."""

    _classes: ClassVar[dict[str, type["Savable"]]] = {}
    """Ferrule's own subclasses by name. A file can name these and no others."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("ferrule."):
            Savable._classes[cls.__name__] = cls


class Clipping(Savable):
    """A limit on gradients."""

    def clip(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """The gradients of all parameters, limited."""
        raise NotImplementedError


class Regularization(Savable):
    """A penalty on weights. It is added to their gradients, and is no part of the reported loss."""

    def gradient(self, weight: Tensor) -> Tensor:
        """The gradient of the penalty."""
        raise NotImplementedError


class Group(Savable):
    """Other settings for some `parameters`: a selection, a glob, or a list of those.

    Their learning rate is multiplied by `rate_scale`. `weight_decay` replaces AdamW's; with other optimizers
    it replaces their regularization by an L2 penalty of that scale. A parameter may be in one group only.
    """

    def __init__(self, parameters: Selection, *, rate_scale: float = 1, weight_decay: float | None = None) -> None:
        super().__init__(
            parameters=as_globs(parameters),
            rate_scale=number("rate_scale", rate_scale, least=0),
            weight_decay=None if weight_decay is None else number("weight_decay", weight_decay, least=0),
        )
        if not self._settings["parameters"]:
            raise ArgumentError("parameters is empty. Leave the group out.")


class CommonSettings(TypedDict, total=False):
    """The keyword arguments that every optimizer takes. See `Optimizer`."""

    gradient_rescale: float
    regularization: Regularization | None
    clipping: Clipping | None
    groups: Sequence[Group]


@dataclass(frozen=True)
class Step:
    """The scalars of one update, as float64 tensors: its `count`, which starts at 1, and the `learning_rate`."""

    count: Tensor
    learning_rate: Tensor


class Optimizer(Savable):
    """A rule that updates parameters. Subclass it, name your `slots`, and write `update` with tensors.

    `learning_rate` is a number, or a function of the number of steps done. Before `update`, gradients are
    limited by `clipping`, multiplied by `gradient_rescale`, and given the `regularization`, in that order.
    `groups` gives some parameters another rate or decay.
    """

    slots: Sequence[str] = ()
    """The names of the tensors that it keeps for each parameter. They have its shape, and start at zero."""

    _decoupled_decay: float | None = None

    def __init__(
        self,
        learning_rate: LearningRate,
        *,
        gradient_rescale: float = 1,
        regularization: Regularization | None = None,
        clipping: Clipping | None = None,
        groups: Sequence[Group] = (),
        **unknown: Never,
    ) -> None:
        for name in unknown:
            hint = " Use AdamW, or regularization=L2(...)." if name == "weight_decay" else ""
            raise DataTypeError(f"it has no setting {name!r}.{hint}")
        if not isinstance(regularization, Regularization | None):
            raise DataTypeError(f"regularization must be L1(...) or L2(...), but is {regularization!r}.")
        if not isinstance(clipping, Clipping | None):
            raise DataTypeError(
                f"clipping must be ByValue(...), ByNorm(...) or ByGlobalNorm(...), but is {clipping!r}."
            )
        if not isinstance(groups, Sequence) or not all(isinstance(group, Group) for group in groups):
            raise DataTypeError(f"groups must be a list of Group(...), but is {groups!r}.")
        super().__init__(
            learning_rate=checked_rate(learning_rate),
            gradient_rescale=number("gradient_rescale", gradient_rescale),
            regularization=regularization,
            clipping=clipping,
            groups=tuple(groups),
        )

    def update(self, weight: Tensor, gradient: Tensor, slots: Mapping[str, Tensor], step: Step) -> Updated:
        """The new weight and the new value of each slot. All have the weight's shape, and are at least float32.

        Compute with the scalars of `step`, then convert the outcome with `astype(weight.dtype)`.
        """
        raise ArgumentError(f"{type(self).__name__} must define update.")

    def _groups_by_name(self, parameters: Parameters) -> dict[str, Group]:
        groups: dict[str, Group] = {}
        for group in self._settings["groups"]:
            for name in parameters.select(*group.descriptor["parameters"]):
                if groups.setdefault(name, group) is not group:
                    raise ArgumentError(f"the parameter {name!r} is in two of the optimizer's groups.")
        return groups

    def _update_all(
        self,
        weights: Mapping[str, Tensor],
        gradients: Sequence[Tensor],
        slots: Mapping[str, Mapping[str, Tensor]],
        step: Step,
        groups: Mapping[str, Group],
        clips: Tensor | None,
    ) -> dict[str, Updated]:
        """The new weight and slots of every parameter, by its name. `clips` switches the clipping, if there is any."""
        gradients = [gradient.astype(working_type(gradient.dtype)) for gradient in gradients]
        if clips is not None and gradients:
            clipped = self._settings["clipping"].clip(gradients)
            gradients = [where(clips, *pair) for pair in zip(clipped, gradients, strict=True)]
        results: dict[str, Updated] = {}
        for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
            with blaming(f"{type(self).__name__} for {name}"), weight.graph._within(f"update of {name}", training=True):
                settings = groups.get(name, Group("*")).descriptor
                scaled = Step(step.count, step.learning_rate * settings["rate_scale"])
                prepared = self._penalize(weight.astype(gradient.dtype), gradient, scaled, settings["weight_decay"])
                new_weight, new_slots = self._checked(self.update(*prepared, slots[name], scaled), weight)
                results[name] = (
                    new_weight.astype(weight.dtype),
                    {key: x.astype(gradient.dtype) for key, x in new_slots.items()},
                )
        return results

    def _checked(self, updated: object, weight: Tensor) -> Updated:
        match updated:
            case (new_weight, Mapping() as slots) if set(slots) == set(self.slots) and all(
                isinstance(x, Tensor) and x.shape == weight.shape for x in (new_weight, *slots.values())
            ):
                return weight.graph._member(new_weight), slots
        raise ShapeError(
            f"update must return the weight and a dict of the slots {list(self.slots)}, each of shape {weight.shape}."
        )

    def _penalize(
        self, weight: Tensor, gradient: Tensor, step: Step, group_decay: float | None
    ) -> tuple[Tensor, Tensor]:
        gradient = gradient * self._settings["gradient_rescale"]
        if self._decoupled_decay is None and group_decay is not None:
            return weight, gradient + group_decay * weight if group_decay else gradient
        if self._settings["regularization"]:
            gradient = gradient + self._settings["regularization"].gradient(weight)
        if decay := self._decoupled_decay if group_decay is None else group_decay:
            weight = weight * (1 - step.learning_rate * decay).astype(weight.dtype)
        return weight, gradient


def checked_rate(learning_rate: LearningRate) -> LearningRate:
    if not callable(learning_rate):
        return number("learning_rate", learning_rate, least=0)
    check_takes_one("a schedule", learning_rate, "the number of steps done")
    return learning_rate
