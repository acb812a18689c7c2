"""Gradients that the user gives, and gradients of gradients."""

import numpy as np
import pytest
import torch
from harness import Case, assert_close, check, evaluate, normal, to_torch
from torch import nn

import ferrule as fr
from ferrule.layers import Activation, Convolution, FullyConnected, LayerNormalization, Pooling, Sequential

X = np.array([-1.6, -0.2, 0.4, 2.5], np.float32)
straight_through = fr.custom_gradient(fr.round, lambda dy, y, x: dy)
clipped = fr.custom_gradient(lambda x, limit: x, lambda dy, y, x, limit: dy.clip(-limit, limit))


class Product(torch.autograd.Function):
    """Its gradients are deliberately not those of its value."""

    @staticmethod
    def forward(context, a, b):
        y = (a * b).sin()
        context.save_for_backward(y, a, b)
        return y

    @staticmethod
    def backward(context, dy):
        y, a, b = context.saved_tensors
        return dy * y * b, (dy * a * a).sum(0)


product = fr.custom_gradient(lambda a, b: fr.sin(a * b), lambda dy, y, a, b: (dy * y * b, (dy * a * a).sum(0)))


class Pair(torch.autograd.Function):
    """Its gradient is not linear in those of its results, so it must be given them all at once."""

    @staticmethod
    def forward(context, x):
        y = x.sin(), x.sum(0), x.argmax(0), x.cos()
        context.save_for_backward(y[0])
        return y

    @staticmethod
    def backward(context, *dy):
        return dy[0] * dy[1] * context.saved_tensors[0] + dy[3]


pair = fr.custom_gradient(
    lambda x: (fr.sin(x), x.sum(0), x.argmax(0), fr.cos(x)), lambda dy, y, x: dy[0] * dy[1] * y[0] + dy[3]
)


def mixed(sine, total, index, unused):
    return sine * sine * total + index


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


CASES = [
    Case("first", lambda a, b: product(a, b) * a, lambda a, b: Product.apply(a, b) * a, [normal(3, 17), normal(17)]),
    Case(
        "second",
        lambda a, b: fr.gradient(product(a, b) ** 2, a),
        lambda a, b: slope(Product.apply(a, b) ** 2, a),
        [normal(3, 17), normal(17)],
    ),
    Case("several", lambda x: mixed(*pair(x)), lambda x: mixed(*Pair.apply(x)), [normal(3, 17)]),
    Case(
        "several-second",
        lambda x: fr.gradient(mixed(*pair(x)), x),
        lambda x: slope(mixed(*Pair.apply(x)), x),
        [normal(3, 17)],
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_custom_gradient_matches_pytorch(case, device):
    check(case, device)


def test_gradient_sees_the_whole_incoming_gradient(device):
    def slopes(x):
        y = clipped(x, limit=1.0)
        return fr.gradient(y * x.detach() + y * x.detach(), x)

    assert_close(evaluate(slopes, X, device=device), np.clip(2 * X, -1, 1))


def test_none_stops_a_gradient_and_integers_need_none():
    pick = fr.custom_gradient(lambda x, scale, i: x[i] * scale, lambda dy, y, x, scale, i: (3 * dy[i], None, None))
    dx, dscale = evaluate(lambda x, s: fr.gradient(pick(x, s, [3, 2, 1, 0]), [x, s]), X, X, device="cpu")
    assert dx.tolist() == [3] * 4 and not dscale.any()


def test_parameters_inside_the_function_keep_their_gradient():
    g, layer = fr.Graph(), FullyConnected(2, name="fc")
    x = g.input("x", (4,))
    y = fr.custom_gradient(layer, lambda dy, y, x: -x)(x)
    dx, dweight = (z.eval({"x": X}, device="cpu") for z in fr.gradient(y, [x, layer.weight]))
    assert_close(dx, -X)
    assert_close(dweight, np.stack([X, X]))


def test_custom_gradient_survives_saving_copying_and_inlining(tmp_path, device):
    inner = fr.Graph()
    inner.output("y", straight_through(inner.input("x", ("n",)) * inner.parameter("w", (), 1)))
    inner.save(tmp_path / "inner")
    g = fr.Graph()
    y = fr.Graph.load(tmp_path / "inner").copy().extract("y")(x=g.input("x", ("m",)))["y"]
    training = fr.TrainingGraph(g, (y**2).sum(), fr.optimizers.SGD(0.1), device=device)
    assert training.execute({"x": X})["loss"].item() == (X.round() ** 2).sum()
    assert_close(g.parameters["w"].numpy(), 1 - 0.1 * (2 * X.round() * X).sum())


@pytest.mark.parametrize(
    ("function", "gradient", "message"),
    [
        (fr.exp, lambda dy, y, x: dy[:2], r"shape \(4,\), but its gradient has \(2,\)"),
        (fr.exp, lambda dy, y, x: (dy, dy), "exp: there are 1 sources, but the gradient returned 2"),
        (fr.exp, lambda dy: dy, "positional argument"),
        (fr.exp, lambda dy, y, x: 1.0, "expected a tensor"),
        (fr.exp, None, "gradient must be a function"),
        (fr.isnan, lambda dy, y, x: dy, "only floats have gradients"),
        (lambda x: (x, 1.0), lambda dy, y, x: dy[0], "expected a tensor, but got a float"),
    ],
)
def test_a_bad_custom_gradient_adds_nothing(function, gradient, message):
    g = fr.Graph()
    x = g.input("x", (4,))
    with pytest.raises(fr.FerruleError, match=message):
        fr.custom_gradient(function, gradient)(x)
    assert "1 nodes" in repr(g)


def test_gradient_penalty_trains_as_in_pytorch(device):
    critic = Sequential(
        Convolution(4, 3, stride=2, padding=1),
        Activation("relu", 0.2),
        Pooling("max", 2),
        lambda x: x.reshape(x.shape[0], -1),
        LayerNormalization(),
        Activation("gelu"),
        FullyConnected(1),
    )
    reference = nn.Sequential(
        nn.Conv2d(2, 4, 3, 2, 1),
        nn.LeakyReLU(0.2),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.LayerNorm(16),
        nn.GELU(),
        nn.Linear(16, 1),
    ).double()
    g = fr.Graph(seed=0)
    x = g.input("x", ("batch", 2, 8, 8))
    score = critic(x)
    loss = score.mean() + 10 * ((fr.sqrt((fr.gradient(score, x) ** 2).sum((1, 2, 3))) - 1) ** 2).mean()
    reference.load_state_dict({name: to_torch(array) for name, array in g.state_dict().items()})
    training = fr.TrainingGraph(g, loss, fr.optimizers.SGD(0.01), device=device)
    optimizer = torch.optim.SGD(reference.parameters(), 0.01)
    for images in np.random.default_rng(0).normal(size=(3, 5, 2, 8, 8)).astype(np.float32):
        x = to_torch(images).requires_grad_()
        score = reference(x)
        expected = score.mean() + 10 * ((slope(score, x).flatten(1).norm(dim=1) - 1) ** 2).mean()
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()
        assert_close(training.execute({"x": images})["loss"], expected, 1e-4)
    for name, values in reference.state_dict().items():
        assert_close(g.parameters[name].numpy(), values, 1e-4, name)
