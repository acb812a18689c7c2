"""Copying, extracting, substituting and inlining, and what a graph records about its layers."""

import numpy as np
import pytest
import torch
from harness import assert_close

import ferrule as fr
from ferrule.layers import LSTM, BatchNormalization, Dropout, Embedding, FullyConnected, Loss, Sequential

X = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


def network(seed=0):
    g = fr.Graph(seed=seed)
    hidden = fr.tanh(FullyConnected(6, name="body")(g.input("x", ("batch", 4))))
    hidden.label = "features"
    logits = g.output("logits", FullyConnected(3, name="head")(hidden))
    Loss("softmax_cross_entropy", name="loss")(logits, g.input("y", ("batch",), "int64"))
    return g


def features(g, x=X):
    weights = g.state_dict()
    return np.tanh(x @ weights["body.weight"].T + weights["body.bias"])


def logits(g, x=X):
    weights = g.state_dict()
    return features(g, x) @ weights["head.weight"].T + weights["head.bias"]


def run(g, device="cpu", **inputs):
    return {name: np.asarray(x) for name, x in fr.InferenceGraph(g, device=device).execute(inputs).items()}


def step(g, loss, **inputs):
    return fr.TrainingGraph(g, loss, fr.optimizers.SGD(0.1), device="cpu", outputs=g.outputs).execute(inputs)


def reloaded(g, folder):
    g.save(folder / "graph.safetensors")
    return fr.Graph.load(folder / "graph.safetensors")


def inlined(g):
    outer = fr.Graph(seed=g.seed)
    inputs = {name: outer.input(name, x.descriptor) for name, x in g.inputs.items()}
    for name, y in g(inputs).items():
        outer.output(name, y)
    return outer


@pytest.fixture(params=["copy", "extract", "inline", "load"])
def again(request, tmp_path):
    """Each way to get another graph that computes the same."""
    return {
        "copy": fr.Graph.copy,
        "extract": lambda g: g.extract(g.outputs),
        "inline": inlined,
        "load": lambda g: reloaded(g, tmp_path),
    }[request.param]


def test_graph_records_each_call_of_a_layer():
    g, shared, unused = fr.Graph(), FullyConnected(4), FullyConnected(4)
    block = Sequential(shared, fr.tanh, shared, name="block")
    x = g.input("x", (2, 3, 4))
    y = block(x)
    lstm = LSTM(2, result_mode="output_and_states", name="lstm")
    lengths = g.input("lengths", (2,), "int64")
    results = lstm(y, lengths=lengths)
    assert g.layers == [block, shared, lstm]
    assert len({layer.layer_id for layer in (block, shared, lstm, unused)}) == 4
    assert ids(g.source_tensors(block)) == ids([x]) and ids(g.result_tensors("block")) == ids([y])
    assert len(g.source_tensors(shared)) == 2 and g.result_tensors(shared)[1] is y
    assert ids(g.source_tensors(lstm)) == ids([y, lengths]) and ids(g.result_tensors(lstm)) == ids(results)
    assert g.source_tensors(unused) == g.result_tensors(unused) == []
    assert ids(g.tensors[name] for name in ("x", "block", "lstm", "lstm:2")) == ids([x, y, results[0], results[2]])
    assert g.tensors["block.0.weight"] is shared.weight


def ids(tensors):
    return [x.tensor_id for x in tensors]


def test_a_failed_call_leaves_no_record():
    g = network()
    before = g.layers, list(g.tensors), g.to_dot()
    with pytest.raises(fr.ShapeError):
        Sequential(FullyConnected(2), lambda x: x.reshape(3, -1, -1), name="bad")(g.inputs["x"])
    assert (g.layers, list(g.tensors), g.to_dot()) == before


def test_records_survive(again):
    g = network()
    g.layers[0].label, g.layers[0].is_debugging_enabled = "first", True
    other = again(g)
    body, head = other.layers[:2]
    assert (body.name, body.label, body.is_debugging_enabled) == ("body", "first", True)
    assert (head.name, head.label, head.is_debugging_enabled) == ("head", None, False)
    assert other.source_tensors(head)[0] is other.tensors["features"]
    assert other.result_tensors("head")[0] is other.outputs["logits"]
    assert "first" in other.summary() and "FullyConnected" in other.summary()
    assert_close(other.tensors["features"].eval({"x": X}, device="cpu"), features(g))
    FullyConnected(2)(FullyConnected(2)(other.inputs["x"]))  # New names keep clear of those that came along.


def test_every_kind_of_node_survives(again, device):
    g = fr.Graph(seed=1)
    x, total = g.input("x", ("batch", 4)), g.state("total", (4,), init=np.arange(4.0))
    sized = g.input("sized", ("n",))
    g.assign(total, total + x.sum(0))
    weight = g.parameter("weight", (4, 32))
    g.parameters.select("weight").quantize(fr.AffineQuantization(bits=8, group_size=32))
    g.output("y", (BatchNormalization(name="norm")(x * total) + np.arange(4.0)) @ weight / x.shape[0])
    g.output("range", g.arange(sized.shape[0]))
    g.output("slope", fr.gradient(fr.sin(x), x))
    feed = {"x": X, "sized": np.zeros(3)}
    original, other = (fr.InferenceGraph(graph, device=device) for graph in (g, again(g)))
    for _ in range(2):
        expected, actual = original.execute(feed), other.execute(feed)
        for name in g.outputs:
            assert_close(actual[name], np.asarray(expected[name]))
    assert_close(actual["slope"], np.cos(X))


def test_copy_has_weights_of_its_own():
    g = network()
    g.parameters.select("body.bias").freeze()
    before, twin = logits(g), g.copy()
    assert not twin.parameters["body.bias"].trainable
    twin.parameters.unfreeze()
    step(twin, twin.tensors["loss"], x=X, y=[0, 1, 2, 0, 1])
    assert_close(run(g, x=X)["logits"], before)
    assert np.abs(logits(twin) - before).max() > 1e-3
    assert not g.parameters["body.bias"].trainable
    with pytest.raises(fr.ArgumentError, match=r"body.*cannot be called again"):
        twin.layers[0](twin.inputs["x"])


def test_extract_shares_weights_and_drops_the_rest():
    g = network()
    body, head = g.extract("features"), g.extract("logits", inputs={"h": "features"})
    assert (list(body.inputs), list(body.parameters)) == (["x"], ["body.weight", "body.bias"])
    assert (list(head.inputs), list(head.parameters)) == (["h"], ["head.weight", "head.bias"])
    assert body.layers == g.layers[:1] and head.layers == g.layers[1:2]
    before = logits(g)
    step(body, body.outputs["features"].sum(), x=X)
    assert np.abs(logits(g) - before).max() > 1e-3
    assert_close(run(head, h=run(body, x=X)["features"])["logits"], logits(g))


def noisy():
    g = fr.Graph(seed=3)
    x = g.input("x", (256,))
    fr.exp(x).label = "unused"
    g.output("y", Dropout(0.5)(x + 0))
    return g


def mask(g):
    return np.asarray(step(g, g.constant(0.0), x=np.ones(256))["y"]) != 0


def test_random_numbers_do_not_depend_on_where_a_node_stands(tmp_path):
    expected = mask(noisy())
    changed = noisy()
    changed.inputs["x"].eval({"x": np.ones(256)}, device="cpu")
    changed.substitute("x", changed.inputs["x"] * 2)
    for g in (noisy().copy(), noisy().extract("y"), changed, reloaded(noisy().extract("y"), tmp_path)):
        assert (mask(g) == expected).all()
    assert (mask(reloaded(changed, tmp_path)) == expected).all()


def test_added_nodes_draw_other_random_numbers(tmp_path):
    for g in (noisy().extract("y"), reloaded(noisy().extract("y"), tmp_path)):
        x = g.inputs["x"]
        g.output("z", Dropout(0.5)(x))
        g.output("first", noisy()(x=x)["y"])
        g.output("second", noisy()(x=x)["y"])
        masks = [np.asarray(y) != 0 for y in step(g, g.constant(0.0), x=np.ones(256)).values()][1:]
        assert all(0.3 < (a == b).mean() < 0.7 for number, a in enumerate(masks) for b in masks[:number])


def test_substitute_replaces_a_head(device, tmp_path):
    g = network()
    old = fr.TrainingGraph(g, g.tensors["loss"], fr.optimizers.SGD(0.1), device="cpu")
    probabilities = g.output("probabilities", fr.layers.Softmax(name="softmax")(g.outputs["logits"]))
    new = FullyConnected(7, name="wide")(g.tensors["features"])
    g.outputs["logits"].label = "logits"  # As in a graph from an ONNX file.
    g.substitute("logits", new)
    assert g.outputs["logits"] is g.tensors["logits"] is new and g.source_tensors("softmax")[0] is new
    assert probabilities.shape[1] == 7
    weights = g.state_dict()
    expected = torch.tensor(features(g) @ weights["wide.weight"].T + weights["wide.bias"])
    assert_close(run(reloaded(g, tmp_path), device, x=X)["probabilities"], expected.softmax(1))
    labels = torch.tensor([6, 5, 4, 3, 2])
    loss = g.tensors["loss"].eval({"x": X, "y": labels}, device=device)
    assert_close(loss, torch.nn.functional.cross_entropy(expected, labels))
    for each in (g, reloaded(g, tmp_path), g.copy()):
        assert list(each.state_dict()) == ["body.weight", "body.bias", "wide.weight", "wide.bias"]
        assert [layer.name for layer in each.layers] == ["body", "loss", "softmax", "wide"]
        assert "head" not in each.tensors and "head" not in each.summary()
    with pytest.raises(fr.ArgumentError, match="Make a new one"):
        old.gradients({"x": X, "y": [0] * 5})


class Remembering(fr.Layer):
    """Has a state, a child whose weight it shares, and a tensor that it keeps but does not return."""

    def __init__(self, shared, name):
        super().__init__(name=name)
        self.shared, self.lstm = shared, LSTM(4, return_sequences=False)

    def forward(self, x):
        self.aside, last = x * 3, self.state("last", (4,))
        y = self.shared(self.lstm(x[:, None])[:, 0] + last)
        x.graph.assign(last, y.mean(0))
        return y


def test_substitute_removes_just_what_served_the_old_tensor(tmp_path):
    g, shared = fr.Graph(seed=0), FullyConnected(4, name="shared")
    x, block = g.input("x", ("batch", 4)), Remembering(shared, "block")
    old = block(x)
    y = g.output("y", Dropout(0.5, name="drop")(shared(x)) + old)
    before = fr.TrainingGraph(g, old.sum(), fr.optimizers.SGD(0.1), device="cpu", outputs={"old": old})
    g.output("aside", block.aside)
    g.substitute(old, x * 0)
    assert list(g.parameters) == ["block.shared.weight", "block.shared.bias"] and "block.last" not in g.tensors
    before.reset_state()  # It still has the state that the graph has lost.
    weights = g.state_dict()
    for each in (g, reloaded(g, tmp_path)):
        results = run(each, x=X)
        assert_close(results["y"], X @ weights["block.shared.weight"].T + weights["block.shared.bias"])
        assert_close(results["aside"], 3 * X)
    for attempt in (lambda: old + y, lambda: old.eval({"x": X}), lambda: before.save(tmp_path / "run")):
        with pytest.raises(fr.ArgumentError, match="has left its graph"):
            attempt()


def test_a_tensor_from_a_call_that_failed_is_refused():
    x, block = fr.Graph().input("x", (2, 4)), Remembering(FullyConnected(5), "block")
    with pytest.raises(fr.ShapeError, match="the state has shape"):
        block(x)
    with pytest.raises(fr.ArgumentError, match="has left its graph"):
        block.aside.sum()


def test_extract_cuts_where_a_length_is_a_formula():
    x = fr.Graph().input("x", ("batch", 4))
    rows = x.reshape(-1, 2)
    tail = x.graph.extract({"y": rows.sum(1)}, inputs={"rows": rows})
    assert_close(run(tail, rows=X[:3, :2])["y"], X[:3, :2].sum(1))


def test_substitute_leaves_what_the_new_tensor_needs():
    g = network()
    weight, expected = g.parameters["head.weight"], logits(g) + features(g).sum(1, keepdims=True)
    g.substitute(weight, weight + g.parameter("adapter", (3, 6), 1))
    g.substitute("features", g.tensors["features"].detach())
    assert_close(run(g, x=X)["logits"], expected)
    training = fr.TrainingGraph(g, g.tensors["loss"], fr.optimizers.SGD(0.1), device="cpu")
    gradients = {name: np.asarray(x) for name, x in training.gradients({"x": X, "y": [0] * 5}).items()}
    assert not gradients["body.weight"].any() and gradients["adapter"].any()
    assert_close(gradients["adapter"], gradients["head.weight"])


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: fr.layers.BatchNormalization(name="reader"), ()),
        (lambda: fr.layers.Split(2, axis=2, name="reader"), ("batch", 4)),
        (lambda: fr.layers.RotaryEmbedding(name="reader"), (2, 4, "batch")),
    ],
)
def test_substitute_names_the_layer_that_cannot_take_the_new_shape(make, shape):
    g = fr.Graph(seed=0)
    x = g.input("x", ("batch", 4, 6))
    make()(x)
    before = g.summary()
    with pytest.raises(fr.ShapeError, match=r"^reader: its sources would be float32"):
        g.substitute(x, g.random_normal(shape))
    assert g.summary().count("reader") == before.count("reader") and g.source_tensors("reader")[0] is x


def test_substitute_that_fails_changes_nothing():
    g = network()
    total = g.state("total", (3,))
    g.assign(total, g.outputs["logits"].sum(0))
    narrow, wide = g.tensors["features"][:, :2], FullyConnected(5)(g.tensors["features"])
    before = g.to_dot()
    with pytest.raises(fr.ShapeError, match="head"):
        g.substitute("features", narrow)
    with pytest.raises(fr.ShapeError, match="the state 'total'"):
        g.substitute("logits", wide)
    with pytest.raises(fr.ArgumentError, match="nothing would change"):
        g.substitute(wide, narrow)
    assert g.to_dot() == before
    assert_close(run(g, x=X)["logits"], logits(g))


def test_parameters_that_their_layer_changes_cannot_be_replaced():
    g = fr.Graph()
    g.output("y", BatchNormalization(name="norm")(Embedding(3, 2, max_norm=1, name="e")(g.input("i", (4,), "int64"))))
    with pytest.raises(fr.ArgumentError, match=r"'norm\.running_mean' is a running statistic"):
        g.substitute("norm.running_mean", g.constant([0.0, 0.0]))
    g.substitute("e.weight", g.parameters["e.weight"] * 2)
    with pytest.raises(fr.ArgumentError, match="e: the layer changes a parameter"):
        fr.InferenceGraph(g)


def test_inlined_graph_shares_its_parameters_under_a_name(device, tmp_path):
    inner, g = network(), fr.Graph()
    pairs = g.input("pairs", ("n", 2, 4))
    first = g.output("first", inner(x=pairs.reshape(-1, 4), name="net")["logits"])
    second = g.output("second", inner({"x": g.constant(X)}, name="again")["logits"])
    assert (first.shape, second.shape) == ((2 * pairs.shape[0], 3), (5, 3))
    assert list(g.parameters) == [f"net.{name}" for name in inner.parameters]
    assert g.tensors["again.head"] is second

    before, feed = inner.state_dict(), {"pairs": X[:4].reshape(2, 2, 4)}
    inner.parameters.select("body.*").freeze()
    assert not g.parameters["net.body.weight"].trainable
    fr.TrainingGraph(g, first.sum() + second.sum(), fr.optimizers.SGD(0.1), device=device).execute(feed)
    assert_close(inner.parameters["head.bias"].numpy(), before["head.bias"] - 0.1 * (4 + 5))
    assert (inner.parameters["body.bias"].numpy() == before["body.bias"]).all()
    assert_close(run(reloaded(g, tmp_path), device, **feed)["first"], logits(inner, X[:4]))


def test_inlining_renames_axes_in_settings():
    inner, g = fr.Graph(), fr.Graph()
    x = inner.input("x", ("a", "b"))
    inner.output("y", x.reshape(x.shape[1], x.shape[0])[: x.shape[1] - 1] + inner.arange(x.shape[0]) * x.shape[1])
    g.output("swapped", inner(x=g.input("x", ("b", "a")))["y"])
    g.output("fixed", inner(x=g.constant(X))["y"])
    for y in run(g, x=X).values():
        assert_close(y, X.reshape(4, 5)[:3] + np.arange(5) * 4)


def test_inlining_can_force_inference_mode():
    g = fr.Graph(seed=0)
    x = g.input("x", (256,))
    g.output("y", noisy()(x=x, training=False)["y"])
    assert mask(g).all()


def test_inlined_gradient_is_with_respect_to_its_own_input():
    inner, g = fr.Graph(), fr.Graph()
    a, b = inner.input("a", ()), inner.input("b", ())
    inner.output("slope", fr.gradient(a * b, a))
    x = g.input("x", ())
    assert inner(a=x, b=x)["slope"].eval({"x": 3}, device="cpu").item() == 3


def test_each_name_gives_an_inlined_graph_its_own_state():
    inner, g = fr.Graph(), fr.Graph()
    total = inner.state("total", ())
    inner.assign(total, inner.output("sum", total + inner.input("x", ())))
    x = g.input("x", ())
    g.output("y", inner(x=x, name="a")["sum"] * 100 + inner(x=2 * x, name="b")["sum"])
    inference = fr.InferenceGraph(g, device="cpu")
    assert [inference.execute({"x": 1})["y"].item() for _ in range(2)] == [102, 204]


def test_inlining_checks_open_sizes_at_each_call():
    g = fr.Graph()
    g.output("y", network()(x=g.input("x", ("batch", "width")), name="net")["logits"])
    with pytest.raises(fr.ShapeError, match=r"net\.x"):
        run(g, x=np.zeros((2, 5)))


REFUSALS = {
    "missing": (lambda n, x: n(y=x.argmax(1)), "input 'x' is missing"),
    "unknown": (lambda n, x: n(x=x, z=x), "no input 'z'"),
    "positional": (lambda n, x: n(x), "by name"),
    "twice": (lambda n, x: n({"x": x}, x=x), "'x' is given twice"),
    "rank": (lambda n, x: n(x=x[0]), r"x: expected shape \(batch, 4\)"),
    "length": (lambda n, x: n(x=x[:, :3], name="net"), r"net.x: expected shape \(2, 4\), but got \(2, 3\)"),
    "type": (lambda n, x: n(x=x, y=x[:, 0]), "y: expected int64"),
    "axes": (lambda n, x: n(x=x, y=x.argmax(0)), r"y: expected shape \(2,\)"),
    "no-tensor": (lambda n, x: n(x=X), "expected a tensor"),
    "itself": (lambda n, x: n(x=n.inputs["x"]), "in itself"),
    "no-outputs": (lambda n, x: fr.Graph()(x=x), "needs outputs"),
    "clash": (lambda n, x: Sequential(lambda x: n(x=x) | network()(x=x))(x), "another parameter called 'body.weight'"),
    "foreign-output": (lambda n, x: n.extract(x), "another graph"),
    "unknown-output": (lambda n, x: n.extract("nose"), "no tensor 'nose'"),
    "empty": (lambda n, x: n.extract([]), "nothing to extract"),
    "one-name": (lambda n, x: n.extract([-n.inputs["x"], -n.inputs["x"]]), "two outputs would be called"),
    "foreign-substitute": (lambda n, x: n.substitute("x", x), "another graph"),
    "unknown-layer": (lambda n, x: n.source_tensors("nose"), "no layer 'nose'"),
    "taken-label": (lambda n, x: setattr(n.inputs["x"], "label", "features"), "has the label 'features'"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals_change_nothing(name):
    attempt, message = REFUSALS[name]
    g = fr.Graph()
    x = g.input("x", (2, 4))
    with pytest.raises(fr.FerruleError, match=message):
        attempt(network(), x)
    assert not g.parameters and not g.layers and list(g.tensors) == ["x"]


def test_long_graphs_need_no_recursion():
    g = fr.Graph()
    y = x = g.input("x", ("n",))
    for _ in range(3000):
        y = -y
    g.output("y", y)
    g.substitute(x, x[None])
    assert inlined(g.copy().extract("y")).outputs["y"].shape == (1, x.shape[0])
    assert g.to_dot().count("->") > 3000 and g.summary().count("\n") > 3000
