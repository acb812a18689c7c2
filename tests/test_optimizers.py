"""Optimizers and their settings, against `torch.optim`."""

import math

import numpy as np
import pytest
import torch
from harness import assert_close, to_torch

import ferrule as fr
from ferrule.optimizers import L1, L2, SGD, Adam, AdamW, ByGlobalNorm, ByNorm, ByValue, Group, RMSProp
from ferrule.runtime import executable
from ferrule.runtime.plan import Plan

SHAPES = {"weight": (3, 19), "bias": (19,), "scale": ()}


def problem(optimizer, device, dtype="float32"):
    """Each parameter's gradient is its own value times an input."""
    graph = fr.Graph(seed=0, dtype=dtype)
    terms = [
        (graph.parameter(name, shape, "normal") ** 2 * graph.input(name, shape)).sum() / 2
        for name, shape in SHAPES.items()
    ]
    return fr.TrainingGraph(graph, sum(terms), optimizer, device=device)


def compare(optimizer, make_theirs, device, prepare=lambda weights: None, dtype="float32"):
    """`make_theirs` takes PyTorch's weights by name. `prepare` may change their gradients before each update."""
    training, generator = problem(optimizer, device, dtype), np.random.default_rng(0)
    weights = {name: to_torch(x) for name, x in training.graph.state_dict().items()}
    theirs = make_theirs(weights)
    for size in (1, 3, 0.01, 0.02, 1):  # The small gradients are below every limit, and tell AMSGrad from Adam.
        feed = {name: generator.normal(0, size, shape).astype(np.float32) for name, shape in SHAPES.items()}
        training.execute(feed)
        for name, weight in weights.items():
            weight.grad = weight * to_torch(feed[name])
        prepare(weights)
        theirs.step()
        for name, weight in weights.items():
            assert_close(training.graph.parameters[name].numpy(), weight, label=name)


def their(kind, *arguments, **settings):
    return lambda weights: getattr(torch.optim, kind)(weights.values(), *arguments, **settings)


RULES = {
    "sgd": (SGD(0.1), their("SGD", 0.1)),
    "momentum": (SGD(0.1, momentum=0.9), their("SGD", 0.1, momentum=0.9)),
    "nesterov": (SGD(0.1, momentum=0.8, nesterov=True), their("SGD", 0.1, momentum=0.8, nesterov=True)),
    "sgd-l2": (SGD(0.1, momentum=0.9, regularization=L2(0.2)), their("SGD", 0.1, momentum=0.9, weight_decay=0.2)),
    "adam": (Adam(), their("Adam")),
    "adam-settings": (Adam(0.1, beta1=0, beta2=0.7, epsilon=0.01), their("Adam", 0.1, betas=(0.0, 0.7), eps=0.01)),
    "amsgrad": (Adam(0.1, beta2=0.5, amsgrad=True), their("Adam", 0.1, betas=(0.9, 0.5), amsgrad=True)),
    "adam-l2": (Adam(0.1, regularization=L2(0.2)), their("Adam", 0.1, weight_decay=0.2)),
    "adamw": (AdamW(0.1), their("AdamW", 0.1)),
    "adamw-amsgrad": (AdamW(0.1, weight_decay=0.5, amsgrad=True), their("AdamW", 0.1, weight_decay=0.5, amsgrad=True)),
    "rmsprop": (RMSProp(), their("RMSprop")),
    "rmsprop-momentum": (RMSProp(momentum=0.5, epsilon=0.1), their("RMSprop", momentum=0.5, eps=0.1)),
    "rmsprop-centered": (RMSProp(alpha=0.8, centered=True), their("RMSprop", alpha=0.8, centered=True)),
}


@pytest.mark.parametrize("name", RULES)
def test_rule_matches_pytorch(name, device):
    optimizer, make_theirs = RULES[name]
    compare(type(optimizer)(**optimizer.descriptor), make_theirs, device)


def test_float64_weights_keep_their_precision(device):
    compare(Adam(0.1), their("Adam", 0.1), device, dtype="float64")


def joint_norm(weights):
    return math.hypot(*(weight.grad.norm() for weight in weights.values()))


PREPARATIONS = {
    "by-value": ({"clipping": ByValue(-0.2, 0.5)}, lambda w, norm: w.grad.clamp(-0.2, 0.5)),
    "by-norm": ({"clipping": ByNorm(2)}, lambda w, norm: w.grad * 2 / max(w.grad.norm(), 2)),
    "by-global-norm": ({"clipping": ByGlobalNorm(2)}, lambda w, norm: w.grad * 2 / max(norm, 2)),
    "custom-global-norm": ({"clipping": ByGlobalNorm(2, custom_global_norm=8)}, lambda w, norm: w.grad / 4),
    "l1": ({"regularization": L1(0.3)}, lambda w, norm: w.grad + 0.3 * w.sign()),
    "clip-then-rescale-then-regularize": (
        {"clipping": ByValue(), "gradient_rescale": 0.5, "regularization": L2(0.3)},
        lambda w, norm: w.grad.clamp(-1, 1) * 0.5 + 0.3 * w,
    ),
}


@pytest.mark.parametrize("name", PREPARATIONS)
def test_gradients_are_prepared(name, device):
    settings, formula = PREPARATIONS[name]

    def prepare(weights):
        norm = joint_norm(weights)
        for weight in weights.values():
            weight.grad = formula(weight, norm)

    compare(SGD(0.1, **settings), their("SGD", 0.1), device, prepare)


@pytest.mark.parametrize(
    ("kind", "decay"), [(AdamW, {"weight_decay": 0.5}), (SGD, {"regularization": L2(0.5)})], ids=["AdamW", "SGD"]
)
def test_groups_have_their_own_rate_and_decay(kind, decay, device):
    groups = [Group("b*", rate_scale=0.25, weight_decay=0), Group(["scale"], weight_decay=2)]

    def make_theirs(weights):
        own = {"weight": {}, "bias": {"lr": 0.025, "weight_decay": 0}, "scale": {"weight_decay": 2}}
        listed = [{"params": [weights[name]], **settings} for name, settings in own.items()]
        return getattr(torch.optim, kind.__name__)(listed, 0.1, weight_decay=0.5)

    compare(kind(0.1, groups=groups, **decay), make_theirs, device)


class Adagrad(fr.Optimizer):
    slots = ("squares",)

    def update(self, weight, gradient, slots, step):
        squares = slots["squares"] + gradient * gradient
        rate = (step.learning_rate / (1 + (step.count - 1) * 0.5)).astype(weight.dtype)
        return weight - rate * gradient / (fr.sqrt(squares) + 1e-10), {"squares": squares}


def test_a_users_optimizer_gets_the_common_settings(device):
    compare(Adagrad(0.1, regularization=L2(0.2)), their("Adagrad", 0.1, lr_decay=0.5, weight_decay=0.2), device)


def descending(optimizer, device):
    graph = fr.Graph()
    return fr.TrainingGraph(graph, graph.parameter("w", (), 1) * 1, optimizer, device=device)


def weight_after_step(training):
    training.execute({})
    return float(training.graph.parameters["w"].numpy())


def test_the_rate_changes_without_compiling(device, monkeypatch):
    training = descending(SGD(0.1), device)
    assert weight_after_step(training) == pytest.approx(0.9)
    monkeypatch.delattr(executable, "compile_function")
    training.learning_rate = 0.01
    assert weight_after_step(training) == pytest.approx(0.89)
    training.learning_rate = lambda step: step / 10
    assert training.learning_rate == 0.2
    assert [weight_after_step(training), weight_after_step(training)] == pytest.approx([0.69, 0.39])
    training.learning_rate = 0.09
    assert weight_after_step(training) == pytest.approx(0.3)


def test_cosine_schedule_warms_up_then_falls(device):
    training = descending(SGD(fr.schedules.cosine(0.4, steps=6, warmup=2)), device)
    weights = [1, *(weight_after_step(training) for _ in range(8))]
    falling = [0.2 * (1 + math.cos(math.pi * quarters / 4)) for quarters in range(5)]
    assert -np.diff(weights) == pytest.approx([0.2, 0.4, *falling, 0], abs=1e-6)


@pytest.mark.parametrize("kind", [SGD, AdamW])
def test_a_schedule_uploads_the_rate_and_nothing_else(kind, device, monkeypatch):
    training, twin = (descending(kind(lambda step: 0.1 * step), device) for _ in range(2))
    expected = [weight_after_step(twin) for _ in range(3)]
    first = weight_after_step(training)
    monkeypatch.delattr(Plan, "attach")
    assert [first, weight_after_step(training), weight_after_step(training)] == expected


def test_a_schedule_that_gives_nonsense_changes_nothing(device):
    training = descending(SGD(lambda step: math.nan if step else 0.1), device)
    weight_after_step(training)
    with pytest.raises(fr.ArgumentError, match="learning rate at step 1"):
        training.execute({})
    assert training.step_count == 1


def test_a_parameter_without_a_gradient_does_not_decay(device):
    graph = fr.Graph()
    used, unused = graph.parameter("used", (), 1), graph.parameter("unused", (), 1)
    fr.TrainingGraph(graph, used * unused.detach(), AdamW(0.1, weight_decay=1), device=device).execute({})
    assert (used.numpy(), unused.numpy()) == pytest.approx((0.8, 1))


@pytest.mark.parametrize(
    "result",
    [lambda w: w, lambda w: (w, None), lambda w: (0.0, {}), lambda w: (w.sum(), {}), lambda w: (w, {"extra": w})],
)
def test_a_users_update_must_return_the_weight_and_its_slots(result):
    class Careless(fr.Optimizer):
        def update(self, weight, gradient, slots, step):
            return result(weight)

    with pytest.raises(fr.FerruleError, match="Careless for weight: update must return"):
        problem(Careless(0.1), "cpu")


def test_a_users_optimizer_must_call_the_base_constructor():
    class Forgetful(fr.Optimizer):
        def __init__(self):
            pass

    with pytest.raises(fr.ArgumentError, match=r"Forgetful.__init__ must call super"):
        problem(Forgetful(), "cpu")


def test_groups_must_match_and_not_overlap():
    with pytest.raises(fr.UnknownNameError, match="no parameter matches 'gain'"):
        problem(SGD(0.1, groups=[Group("gain")]), "cpu")
    with pytest.raises(fr.ArgumentError, match="'bias' is in two"):
        problem(SGD(0.1, groups=[Group("*"), Group("bias")]), "cpu")


def test_an_empty_group_does_not_stand_for_every_parameter():
    with pytest.raises(fr.ArgumentError, match="parameters is empty"):
        Group([], weight_decay=0)
