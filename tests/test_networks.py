"""Whole networks follow PyTorch's losses and weights, step by step, while the batch size changes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_close, to_torch
from networks import bits_of
from torch import nn

import ferrule as fr
from ferrule.backends.cpu import host
from ferrule.layers import Activation, BatchNormalization, Convolution, FullyConnected, Loss, Pooling, Sequential

CLASSES = 5
DRIFT = 1e-4  # Each step starts from the rounding errors of those before it.


def mlp():
    ours = Sequential(FullyConnected(67), Activation("relu"), FullyConnected(33), Activation("gelu"), FullyConnected(5))
    theirs = nn.Sequential(nn.Linear(301, 67), nn.ReLU(), nn.Linear(67, 33), nn.GELU(), nn.Linear(33, 5))
    return ours, theirs, (301,)


def cnn():
    ours, theirs = [], []
    for inputs, channels in ((1, 9), (9, 19)):
        ours += [Convolution(channels, 3, padding=1), BatchNormalization(), Activation("relu"), Pooling("max", 2)]
        theirs += [nn.Conv2d(inputs, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU(), nn.MaxPool2d(2)]
    ours += [lambda x: x.reshape(x.shape[0], -1), FullyConnected(CLASSES)]
    return Sequential(*ours), nn.Sequential(*theirs, nn.Flatten(), nn.Linear(19 * 9, CLASSES)), (1, 14, 13)


class Residual(fr.Layer):
    def __init__(self, channels):
        super().__init__()
        first, second = (Convolution(channels, 3, stride=stride, padding=1, bias=False) for stride in (2, 1))
        self.body = Sequential(first, BatchNormalization(), Activation("relu"), second, BatchNormalization())
        self.shortcut = Convolution(channels, 1, stride=2)

    def forward(self, x):
        return Activation("relu")(self.body(x) + self.shortcut(x))


class TorchResidual(nn.Module):
    def __init__(self, inputs, channels):
        super().__init__()
        first, second = (
            nn.Conv2d(inputs, channels, 3, 2, 1, bias=False),
            nn.Conv2d(channels, channels, 3, 1, 1, bias=False),
        )
        self.body = nn.Sequential(first, nn.BatchNorm2d(channels), nn.ReLU(), second, nn.BatchNorm2d(channels))
        self.shortcut = nn.Conv2d(inputs, channels, 1, 2)

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


def resnet():
    ours = [Convolution(8, 5, stride=2, padding=2), Pooling("max", 3, stride=2, padding=1), Residual(17)]
    ours += [lambda x: x.mean((2, 3)), Activation("none"), FullyConnected(CLASSES)]
    theirs = [nn.Conv2d(3, 8, 5, 2, 2), nn.MaxPool2d(3, 2, 1), TorchResidual(8, 17)]
    theirs += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(17, CLASSES)]
    return Sequential(*ours), nn.Sequential(*theirs), (3, 21, 20)


def prepared(network, optimizer, device, **options):
    torch.manual_seed(0)
    ours, theirs, shape = network()
    graph = fr.Graph(seed=0)
    logits = graph.output("logits", ours(graph.input("x", ("batch", *shape))))
    loss = Loss("softmax_cross_entropy")(logits, graph.input("y", ("batch",), dtype="int64"))
    graph.load_state_dict(theirs.state_dict())
    return fr.TrainingGraph(graph, loss, optimizer, device=device, **options), theirs.double()


def batches(training, sizes):
    generator, shape = np.random.default_rng(0), training.graph.inputs["x"].shape[1:]
    for size in sizes:
        yield {"x": generator.standard_normal((size, *shape), np.float32), "y": generator.integers(0, CLASSES, size)}


def follow(training, module, optimizer, sizes):
    for batch in batches(training, sizes):
        optimizer.zero_grad()
        loss = F.cross_entropy(module(to_torch(batch["x"])), to_torch(batch["y"]))
        loss.backward()
        optimizer.step()
        assert_close(training.execute(batch)["loss"], loss, DRIFT)
    for name, weight in training.graph.state_dict().items():
        assert_close(weight, module.state_dict()[name], DRIFT, name)
    logits = fr.InferenceGraph(training.graph, device=training.device).execute(batch)["logits"]
    assert_close(logits, module.eval()(to_torch(batch["x"])), DRIFT)


@pytest.mark.thinned(2)
@pytest.mark.parametrize("network", [mlp, cnn, resnet])
def test_training_with_momentum(network, target):
    training, module = prepared(network, fr.optimizers.SGD(0.02, momentum=0.9), target)
    follow(training, module, torch.optim.SGD(module.parameters(), 0.02, momentum=0.9), [8, 5, 3, 7])


def test_training_with_adam_across_many_plans(device):
    training, module = prepared(mlp, fr.optimizers.Adam(epsilon=1e-4), device)
    follow(training, module, torch.optim.Adam(module.parameters(), eps=1e-4), [130, 1, 17, 256, 2, 130])


def test_gradients_match_and_change_nothing(device):
    training, module = prepared(cnn, fr.optimizers.Adam(), device)
    before, (batch,) = bits_of(training.graph.state_dict()), batches(training, [6])
    F.cross_entropy(module(to_torch(batch["x"])), to_torch(batch["y"])).backward()
    gradients = training.gradients(batch)
    assert set(gradients) == {name for name, _ in module.named_parameters()}
    for name, parameter in module.named_parameters():
        assert_close(gradients[name], parameter.grad, label=name)
    assert bits_of(training.graph.state_dict()) == before
    assert training.step_count == 0


@pytest.mark.parametrize("network", [mlp, cnn])
def test_the_number_of_threads_changes_no_bit(network, monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 3)

    def weights(threads):
        training, _ = prepared(network, fr.optimizers.Adam(), "cpu", threads=threads)
        for batch in batches(training, [256, 130, 201]):
            training.execute(batch)
        return bits_of(training.graph.state_dict())

    assert weights(1) == weights(2) == weights(3)
