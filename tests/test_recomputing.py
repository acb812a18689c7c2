"""Blocks that the backward pass computes again give the same results in less memory."""

import numpy as np
import pytest
import torch

import ferrule as fr
from benchmarks import ferrule_networks, torch_networks, torch_side
from ferrule.layers import LSTM, Activation, BatchNormalization, Dropout, Embedding, FullyConnected, Sequential

NETWORKS = {  # The shape of a sample, the settings, and the blocks.
    "resnet": ((3, 12, 12), {"widths": (4, 8)}, ["0", "[34].?"]),
    "cnn": ((1, 8, 8), {"widths": (4,), "hidden": 6}, "0"),
    "transformer": ((5, 8), {"depth": 2, "heads": 2, "hidden": 12}, "[01]"),
    "lstm": ((4, 3), {"depth": 1, "hidden": 5}, "*"),
}


def classifier(network, shape, device="cpu", **settings):
    graph = fr.Graph(seed=0)
    logits = network(graph.input("x", ("batch", *shape)))
    graph.output("logits", logits)
    loss = fr.layers.Loss("softmax_cross_entropy")(logits, graph.input("y", ("batch",), "int64"))
    return fr.TrainingGraph(graph, loss, fr.optimizers.SGD(0.1), device=device, **settings)


def batch(shape):
    return {"x": np.random.default_rng(0).standard_normal((6, *shape), np.float32), "y": np.arange(6) % 3}


def noisy():
    blocks = (Sequential(FullyConnected(8), BatchNormalization(), Activation("tanh"), Dropout(0.4)) for _ in range(2))
    return Sequential(*blocks, FullyConnected(3))


def wide():
    return Sequential(FullyConnected(512), Activation("gelu"), FullyConnected(32))


def planned(training):
    training.compile({"batch": 2**16})  # So large that a GPU reuses memory too.
    return training.device_memory_size


def assert_same(actual, expected, tolerance=1e-5):
    assert expected.keys() <= actual.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=tolerance, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_step_is_pytorchs(name, device):
    shape, settings, blocks = NETWORKS[name]
    ours, theirs = (getattr(side, name)(shape, 3, **settings) for side in (ferrule_networks, torch_networks))
    training, data = classifier(ours, shape, device, recompute=blocks), batch(shape)
    torch_side.load(theirs, training.graph.state_dict())
    torch.nn.functional.cross_entropy(theirs(torch.from_numpy(data["x"])), torch.from_numpy(data["y"])).backward()
    torch.optim.SGD(theirs.parameters(), 0.1).step()
    training.execute(data)
    assert_same(theirs.state_dict(), training.graph.state_dict(), 1e-4)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("float16", 5e-3)])
def test_masks_are_the_same_and_statistics_move_once(precision, tolerance, device):
    plain, lean = (classifier(noisy(), (5,), device, precision=precision, recompute=x) for x in (None, "[01]"))
    for _ in range(3):
        assert_same(lean.execute(batch((5,))), plain.execute(batch((5,))), tolerance)
    assert_same(lean.graph.state_dict(), plain.graph.state_dict(), tolerance)


def test_a_step_in_parts_is_the_same(device):
    plain, lean = classifier(noisy(), (5,), device), classifier(noisy(), (5,), device, recompute="[01]")
    plain.execute(batch((5,)))
    lean.execute_forward(batch((5,)))
    lean.execute_gradient()
    lean.update()
    assert_same(lean.graph.state_dict(), plain.graph.state_dict())


def test_memory_holds_one_block_at_a_time(device):
    plain, lean = (classifier(Sequential(*(wide() for _ in range(8))), (32,), device, recompute=x) for x in (None, "*"))
    assert planned(lean) < 0.3 * planned(plain)


def test_each_call_of_a_shared_layer_is_a_block_and_a_saved_run_keeps_them(tmp_path):
    block = wide()
    lean = classifier(Sequential(*[block] * 8), (32,), recompute=block)
    lean.save(tmp_path / "run.safetensors")
    loaded = fr.TrainingGraph.load(tmp_path / "run.safetensors", device="cpu")
    assert planned(loaded) == planned(lean) < 0.3 * planned(classifier(Sequential(*[wide()] * 8), (32,)))


def test_nodes_of_an_onnx_file_are_blocks_by_their_names(tmp_path):
    def block():
        return torch.nn.Sequential(torch.nn.Linear(32, 512), torch.nn.GELU(), torch.nn.Linear(512, 32))

    network, path = torch.nn.Sequential(*(block() for _ in range(8))), tmp_path / "model.onnx"
    torch.onnx.export(
        network, (torch.ones(2, 32),), path, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, dynamo=False
    )
    graph = fr.onnx.load(path)
    loss = sum((y * y).sum() for y in graph.outputs.values())
    plain, lean = (
        fr.TrainingGraph(graph, loss, fr.optimizers.SGD(0.1), device="cpu", recompute=x) for x in (None, "/?")
    )
    assert planned(lean) < 0.3 * planned(plain)
    assert_same(lean.gradients({"x": batch((32,))["x"]}), plain.gradients({"x": batch((32,))["x"]}))


class Awkward(fr.Layer):
    """It has a check, tied weights, a loop with several results, and a gradient of its own."""

    def __init__(self):
        super().__init__(name="awkward")
        self.embedding, self.lstm = Embedding(7, 4), LSTM(4, result_mode="output_and_states")

    def forward(self, x):
        halved = fr.custom_gradient(fr.tanh, lambda dy, y, x: dy * (1 - y * y) / 2)
        output, _, cell = self.lstm(halved(self.embedding(x.argmax(-1)) * x.max(-1, keepdims=True)))
        return (output[:, -1] + cell[0]) @ self.embedding.weight.T


def test_awkward_blocks_give_the_same_gradients(device):
    settings = {"options": "compute_all_gradients"}
    plain, lean = (classifier(Awkward(), (3, 7), device, recompute=x, **settings) for x in (None, "awkward"))
    assert_same(lean.gradients(batch((3, 7))), plain.gradients(batch((3, 7))))


@pytest.mark.parametrize(
    ("choose", "error", "message"),
    [
        (lambda network: ["0", "blocks.*"], fr.UnknownNameError, r"'blocks\.\*', but no layer matches"),
        (lambda network: FullyConnected(2), fr.UnknownNameError, "has not been called in this graph"),
        (lambda network: network, fr.ArgumentError, "the whole network"),
        (lambda network: True, fr.DataTypeError, "takes layers, their names or globs, but got True"),
    ],
)
def test_a_wrong_choice_is_refused(choose, error, message):
    network = noisy()
    with pytest.raises(error, match=message):
        classifier(network, (5,), recompute=choose(network))
