"""Fine-tuning an imported model: which initializers train, their names, and gradients against PyTorch's."""

import io
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest
import torch
from harness import assert_close
from onnx_text import model, normal, run
from torch import nn
from torch.nn import functional

import ferrule as fr
from ferrule.onnx.weights import KIND, SCOPES

MIXED = """(float[n, 4] x, int64[n] ids) => (y) {
    ["/block/first/MatMul"] a = MatMul(x, w) ["/block/first/Add"] b = Add(a, bias0)
    t = Transpose(v) c = Cast<to=1>(t) ["/last/MatMul"] d = MatMul(b, c)
    rows = Gather(table, ids) e = Add(d, rows) f = Pow(e, exponent) g = Add(f, mask) h = Mul(g, temperature)
    y = BatchNormalization(h, gain, shift, mean, variance)
}"""


def mixed(**options):
    matrices = {name: normal(4, 4, seed=seed) for seed, name in enumerate(["w", "v", "table"])}
    vectors = {
        name: abs(normal(4, seed=n)) for n, name in enumerate(["bias0", "mask", "gain", "shift", "mean", "variance"])
    }
    proto = model(MIXED, **matrices, **vectors, exponent=2.0, temperature=[0.5], **{"unused.weight": [1.0]})
    return fr.onnx.load(proto, **options)


FEED = {"x": normal(3, 4), "ids": [0, 3, 3]}


def trainable(graph):
    return {name for name, parameter in graph.parameters.items() if parameter.trainable}


def exported(module, *inputs, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, inputs, file := io.BytesIO(), input_names=["x"], dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def test_only_weights_start_trainable(device):
    graph = mixed()
    weights = {"w", "bias0", "v", "table", "gain", "shift", "unused.weight"}
    assert trainable(graph) == weights
    assert set(graph.parameters) - weights == {"exponent", "mask", "temperature", "mean", "variance"}
    before = graph.state_dict()
    fr.TrainingGraph(graph, graph.outputs["y"].sum(), fr.optimizers.SGD(0.1), device=device).execute(FEED)
    assert {name for name, now in graph.state_dict().items() if (now != before[name]).any()} == weights - {
        "unused.weight"
    }


def test_a_causal_mask_that_is_called_bias_does_not_train():
    text = '(float[3, 3] x) => (y) { h = Mul(x, "attn.bias") y = Add(h, "relative.bias") }'
    proto = model(text, **{"attn.bias": np.tri(3)[None, None], "relative.bias": np.zeros((3, 3))})
    assert trainable(fr.onnx.load(proto)) == {"relative.bias"}


def test_a_group_norm_trains_its_gain_and_bias_but_not_the_exporters_fillers():
    text = """(float[n, 4, 3] x) => (y) {
        groups = Reshape(x, grouped) h = InstanceNormalization(groups, ones, zeros) whole = Reshape(h, back)
        scaled = Mul(whole, gain) shifted = Add(scaled, shift) y = Mul(shifted, marked)
    }"""
    terms = {"ones": np.ones(2), "zeros": np.zeros(2), "gain": np.ones((4, 1)), "shift": np.zeros((4, 1))}
    proto = model(text, grouped=[0, 2, -1], back=[0, 4, 3], marked=normal(3), **terms)
    proto.graph.value_info.add(name="marked").metadata_props.add(key=KIND, value="PARAMETER")
    assert trainable(fr.onnx.load(proto)) == {"gain", "shift", "marked"}


def test_trainable_takes_flags_and_globs():
    assert trainable(mixed(trainable=False)) == set()
    assert trainable(mixed(trainable=["/last/*", "temperature"])) == {"v", "temperature"}
    assert trainable(mixed(trainable=np.array(["v", "w"]))) == {"v", "w"}
    everything = mixed(trainable=True)
    assert set(everything.parameters) - trainable(everything) == {"mean", "variance"}
    with pytest.raises(fr.UnknownNameError, match="no parameter matches 'all'"):
        mixed(trainable="all")


def test_weights_go_by_the_names_of_their_nodes_and_modules(tmp_path):
    mixed().save(tmp_path / "graph.safetensors")
    for graph in (mixed(), mixed().copy(), fr.Graph.load(tmp_path / "graph.safetensors")):
        assert set(graph.parameters.select("/block/*")) == {"w", "bias0"}
        assert set(graph.parameters.select("block.first.weight")) == {"w"}
        assert set(graph.parameters.select("*/MatMul", exclude="block.*")) == {"v"}


def test_a_number_that_is_built_in_can_still_be_written_and_trained(device):
    graph = fr.onnx.load(model("(float[2] x) => (y) { y = Mul(x, scale) }", scale=3.0))
    inference, feed = fr.InferenceGraph(graph, device=device), {"x": [1, 2]}
    assert inference.execute(feed)["y"].numpy().tolist() == [3, 6]
    graph.parameters["scale"].write(5)
    assert inference.execute(feed)["y"].numpy().tolist() == [5, 10]

    graph = fr.onnx.load(model("(float[2] x) => (y) { y = Mul(x, scale) }", scale=3.0))
    inference = fr.InferenceGraph(graph, device=device)
    training = fr.TrainingGraph(graph, graph.outputs["y"].sum(), fr.optimizers.SGD(0.5), device=device)
    graph.parameters["scale"].trainable = True
    training.execute(feed)
    assert inference.execute(feed)["y"].numpy().tolist() == [1.5, 3]


def test_an_initializer_that_decided_a_shape_cannot_change():
    graph = fr.onnx.load(
        model("(float[1, 1, 2] x) => (y) { y = Resize(x, , scales) }", scales=[1.0, 1, 2]), trainable=True
    )
    graph.load_state_dict(graph.state_dict())
    assert trainable(graph) == set()
    with pytest.raises(fr.ArgumentError, match=r"scales: .* cannot change"):
        graph.parameters["scales"].write([1, 1, 3])


def test_initializers_merged_behind_identity_nodes_train_apart(device):
    text = (
        '(float[n, 2] x) => (y) { "b.bias" = Identity("a.bias") h = Add(x, "a.bias") g = Add(h, h) '
        'y = Add(g, "b.bias") }'
    )
    graph = fr.onnx.load(model(text, **{"a.bias": np.zeros(2)}))
    fr.TrainingGraph(graph, graph.outputs["y"].sum(), fr.optimizers.SGD(1), device=device).execute({"x": normal(1, 2)})
    assert {name: x.tolist() for name, x in graph.state_dict().items()} == {"a.bias": [-2, -2], "b.bias": [-1, -1]}


def test_a_buffer_does_not_train_for_being_merged_with_a_weight():
    text = '(float[n, 2] x) => (y) { w = Identity(mask) h = Add(x, mask) ["fc"] y = MatMul(h, w) }'
    graph = fr.onnx.load(model(text, mask=np.eye(2)))
    assert trainable(graph) == set(graph.parameters.select("fc")) == {"w"}


def test_weights_are_found_within_functions():
    text = (
        "(float[n, 2] x) => (y) { y = own.Linear(x, w, c) }\n"
        '<domain: "own", opset_import: ["" : 18]> Linear (p, q, r) => (s) { t = MatMul(p, q) s = Mul(t, r) }'
    )
    assert trainable(fr.onnx.load(model(text, 18, w=normal(2, 2), c=normal(2)))) == {"w"}


def test_statistics_move_once_unfrozen(device):
    torch.manual_seed(0)
    module, x = nn.BatchNorm1d(3, momentum=0.3), torch.randn(5, 3)
    graph = fr.onnx.load(exported(module.eval(), x))
    training = fr.TrainingGraph(graph, next(iter(graph.outputs.values())).sum(), fr.optimizers.SGD(0), device=device)
    training.execute({"x": x})
    assert not graph.parameters["running_mean"].numpy().any()
    graph.parameters.select("running_*").unfreeze()
    training.execute({"x": x})
    module.train()(x)
    for name in ("running_mean", "running_var"):
        assert_close(graph.parameters[name].numpy(), getattr(module, name))


class Applying(nn.Module):
    """A linear layer, and a `function` of its result and of an `inner` module."""

    def __init__(self, function, inner=None):
        super().__init__()
        self.first, self.function, self.inner = nn.Linear(4, 4), function, inner

    def forward(self, x):
        return self.function(self.first(x), *([self.inner] if self.inner else []))


PLACES = torch.tensor([[[0, 1, 0, 0], [1, 1, 0, 1], [0, 0, 0, 1], [1, 0, 1, 1], [0, 1, 1, 1]]] * 2)
MODULES = {
    "gru": lambda: Applying(lambda x, inner: inner(x)[0], nn.GRU(4, 3, bidirectional=True)),
    "rnn": lambda: Applying(lambda x, inner: inner(x)[0], nn.RNN(4, 3)),
    "lstm": lambda: Applying(lambda x, inner: inner(x)[0], nn.LSTM(4, 3)),
    "cubic": lambda: Applying(lambda x: functional.interpolate(x[None], (7, 3), mode="bicubic")),
    "grid": lambda: Applying(lambda x: functional.grid_sample(x[None], x.reshape(1, 4, 5, 2), align_corners=False)),
    "top": lambda: Applying(lambda x: x.topk(2, 1)[0] * x.norm(dim=1, keepdim=True)),
    "product": lambda: Applying(lambda x: x.scatter_reduce(1, PLACES, x.flip(0).relu(), "prod")),
    "maximum": lambda: Applying(lambda x: x.scatter_reduce(1, PLACES, x.flip(0), "amax")),
}


@pytest.mark.parametrize("name", MODULES)
def test_gradients_are_pytorchs(name, device):
    torch.manual_seed(0)
    module, x = MODULES[name](), torch.randn(2, 5, 4)
    graph = fr.onnx.load(exported(module.eval(), x))
    (y,) = graph.outputs.values()
    gradients = fr.TrainingGraph(graph, (y * y).sum(), fr.optimizers.SGD(0), device=device).gradients({"x": x})
    module(x).square().sum().backward()
    (weight,) = graph.parameters.select("first.weight")
    assert_close(gradients[weight], module.first.weight.grad.T, 3e-5)
    assert_close(gradients["first.bias"], module.first.bias.grad, 3e-5)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 4))
        self.register_buffer("turn", torch.randn(4, 4))
        self.blocks = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 2))

    def forward(self, x):
        return self.blocks((x + self.token) @ self.turn)


def test_the_exporters_metadata_tells_parameters_from_buffers():
    text = "(float[n, 4] x) => (y) { a = Add(x, token) b = MatMul(a, turn) y = MatMul(b, val_0) }"
    proto = model(text, token=normal(4), turn=normal(4, 4), val_0=normal(4, 2))
    for name, kind in {"token": "PARAMETER", "turn": "BUFFER"}.items():
        proto.graph.value_info.add(name=name).metadata_props.add(key=KIND, value=kind)
    proto.graph.node[2].metadata_props.add(key=SCOPES, value="['', 'blocks', 'blocks.2', 'linear_1']")
    graph = fr.onnx.load(proto)
    assert trainable(graph) == {"token", "val_0"}
    assert list(graph.parameters.select("blocks.2.weight")) == ["val_0"]


def test_a_new_head_trains_on_a_frozen_body(device):
    torch.manual_seed(0)
    module, x = Tokens().eval(), torch.randn(64, 1, 4)
    graph = fr.onnx.load(exported(module, x, dynamic_axes={"x": {0: "batch"}}), seed=0)
    graph.parameters.freeze()
    before, features = graph.state_dict(), graph.tensors["/blocks/blocks.1/Gelu_output_0"]
    labels = graph.input("labels", ["batch"], "int64")
    loss = fr.layers.Loss("softmax_cross_entropy")(fr.layers.FullyConnected(3, name="head")(features[:, 0]), labels)
    training = fr.TrainingGraph(graph, loss, fr.optimizers.Adam(0.1), device=device)
    wanted = module.blocks[:2]((x + module.token) @ module.turn)[:, 0, :3].argmax(1)
    losses = [float(training.execute({"x": x, "labels": wanted})["loss"]) for _ in range(100)]
    assert losses[-1] < 0.3 * losses[0]
    assert all((graph.parameters[name].numpy() == values).all() for name, values in before.items())


WITHOUT_ONNX = """
import sys
sys.modules["onnx"] = None
import numpy as np, ferrule as fr
graph = fr.Graph.load("graph.safetensors")
np.save("y.npy", fr.InferenceGraph(graph, device="cpu").execute({"x": np.load("x.npy")}).popitem()[1])
try:
    fr.onnx
except fr.FerruleError as error:
    print(isinstance(error, ImportError), error)
"""


def test_an_imported_graph_loads_where_onnx_is_not_installed(tmp_path):
    graph, x = fr.onnx.load(exported(MODULES["gru"](), torch.zeros(2, 5, 4))), normal(2, 5, 4)
    graph.save(tmp_path / "graph.safetensors")
    np.save(tmp_path / "x.npy", x)
    script = f"import sys; sys.path[:0] = {sys.path!r}\n{WITHOUT_ONNX}"
    said = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert said.stdout.startswith("True") and "[onnx]" in said.stdout
    assert_close(np.load(tmp_path / "y.npy"), run(graph, x=x)[0])
