"""A training step in parts: accumulation, the two halves, and the gradients that can be read or given."""

import numpy as np
import pytest
import torch
from guards import guarded
from harness import assert_close
from networks import bits_of, classifier, samples, trainer

import ferrule as fr
from ferrule.layers import LSTM, Activation, BatchNormalization, Convolution, Dropout, Embedding, FullyConnected, Loss
from ferrule.runtime import executable
from ferrule.runtime.storage import Storage

TOLERANCE = 2e-5
SGD = fr.optimizers.SGD


def network():
    """A graph without randomness, its loss, and its middle layer."""
    graph = fr.Graph(seed=0)
    x, y = graph.input("x", ("batch", 4)), graph.input("y", ("batch",), dtype="int64")
    squash = Activation("tanh", name="squash")
    hidden = graph.output("hidden", squash(FullyConnected(9, name="first")(x)))
    logits = graph.output("logits", FullyConnected(3, name="last")(hidden))
    return graph, Loss("softmax_cross_entropy", name="criterion")(logits, y), squash


class Twin:
    """`network` in PyTorch. A call gives each of its tensors by name, and they all keep their gradients."""

    def __init__(self, graph):
        self.weights = {name: torch.tensor(x, requires_grad=True) for name, x in graph.state_dict().items()}

    def __call__(self, batch):
        w, x = self.weights, torch.as_tensor(batch["x"]).requires_grad_()
        first = x @ w["first.weight"].T + w["first.bias"]
        logits = (hidden := first.tanh()) @ w["last.weight"].T + w["last.bias"]
        for tensor in (first, hidden, logits):
            tensor.retain_grad()
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(batch["y"]))
        return {"x": x, "first": first, "hidden": hidden, "logits": logits, "loss": loss}

    def check_gradients(self, training):
        for name, weight in self.weights.items():
            close(training.gradient_data(name), weight.grad, name)


def close(actual, expected, name=""):
    assert_close(np.asarray(actual), expected, TOLERANCE, name)


def same_weights(graph, expected):
    for name, array in graph.state_dict().items():
        close(array, expected[name], name)


def in_halves(training, batch):
    results = training.execute_forward(batch)
    training.execute_gradient()
    return results


def test_an_update_applies_the_mean_of_what_has_accumulated(device):
    graph, loss, _ = network()
    training, twin = fr.TrainingGraph(graph, loss, fr.optimizers.Adam(0.05), device=device), Twin(graph)
    theirs = torch.optim.Adam(twin.weights.values(), 0.05)
    for passes in ([training.accumulate] * 2, [lambda batch: in_halves(training, batch), training.accumulate] * 2):
        theirs.zero_grad()
        for number, run in enumerate(passes):
            batch = samples(8 - number, number)
            expected = twin(batch)["loss"]
            (expected / len(passes)).backward()
            close(run(batch)["loss"], expected)
        same_weights(graph, twin.weights)
        twin.check_gradients(training)
        training.update()
        theirs.step()
        same_weights(graph, twin.weights)
    assert training.step_count == 2
    assert training.gradient_data(graph.parameters["first.bias"]) is None


def images():
    graph = fr.Graph(seed=0)
    x = Dropout(0.3)(graph.input("x", ("batch", 2, 5, 5)))
    hidden = Activation("relu")(BatchNormalization()(Convolution(18, 3, bias=False)(x)))
    return graph, FullyConnected(3)(Dropout(0.3)(hidden.reshape(x.shape[0], -1))), lambda r, n: r.random((n, 2, 5, 5))


def sequences():
    graph = fr.Graph(seed=0)
    memory = graph.state("memory", (5,), init=1)
    hidden = LSTM(5)(Embedding(7, 4, max_norm=1)(graph.input("x", ("batch", 3), "int64")))[:, -1] * memory
    graph.assign(memory, hidden.mean(0) + 1)
    return graph, FullyConnected(3)(hidden), lambda r, n: r.integers(0, 7, (n, 3))


@pytest.mark.parametrize("build", [images, sequences])
def test_three_calls_are_one_step(build, device):
    """With the same masks, statistics and state that move once, and inputs and results that their owner changes."""

    def make():
        graph, logits, draw = build()
        loss = Loss("softmax_cross_entropy")(logits, graph.input("y", ("batch",), "int64"))
        optimizer = SGD(lambda step: 0.1 / (1 + step), momentum=0.9)
        return fr.TrainingGraph(graph, loss, optimizer, device=device, outputs={"logits": logits}), draw

    with guarded(device):
        (whole, draw), (parts, _), generator = make(), make(), np.random.default_rng(0)
        for count in (8, 5, 7):
            x = draw(generator, count).astype(whole.graph.inputs["x"].dtype.numpy)
            batch = {"x": x, "y": generator.integers(0, 3, count)}
            expected, results = whole.execute(batch), parts.execute_forward(batch)
            close(results["logits"], expected["logits"].numpy())
            for array in (*batch.values(), np.asarray(results["logits"])):
                array[...] = 1
            parts.execute_gradient()
            parts.update()
            same_weights(parts.graph, whole.graph.state_dict())


def test_steps_in_parts_stay_on_the_device_and_compile_nothing(device, monkeypatch):
    training = trainer(device, options="link_graphs")
    training.compile({"batch": 8})
    size = training.device_memory_size
    monkeypatch.delattr(executable, "compile_function")
    monkeypatch.delattr(Storage, "upload")
    for count in (8, 5):
        in_halves(training, samples(count))
        training.update()
    training.execute(samples())
    assert (training.step_count, training.device_memory_size) == (3, size)


def test_user_gradients_stand_in_for_a_loss(device):
    graph, _, _ = network()
    training, twin, batch = fr.TrainingGraph(graph, None, SGD(1), device=device), Twin(graph), samples()
    theirs, generator = twin(batch), np.random.default_rng(1)
    given = {name: generator.standard_normal(theirs[name].shape, np.float32) for name in ("hidden", "logits")}
    assert list(training.execute_forward({"x": batch["x"]})) == ["hidden", "logits"]
    assert training.execute_gradient(given) == {}
    torch.autograd.backward([theirs[name] for name in given], list(map(torch.tensor, given.values())))
    twin.check_gradients(training)
    training.update()
    same_weights(graph, {name: weight - weight.grad for name, weight in twin.weights.items()})
    with pytest.raises(fr.ArgumentError, match="there is no loss"):
        training.execute(batch)


def test_user_gradients_add_to_the_loss(device):
    graph, loss, _ = network()
    training = fr.TrainingGraph(graph, loss, device=device, outputs={"hidden": graph.outputs["hidden"]})
    twin, batch, extra = Twin(graph), samples(), np.full((8, 9), 0.25, np.float32)
    training.execute_forward(batch)
    training.execute_gradient({"hidden": extra, "loss": 3})
    theirs = twin(batch)
    (3 * theirs["loss"] + 0.25 * theirs["hidden"].sum()).backward()
    twin.check_gradients(training)


def test_a_result_without_a_gradient_is_no_part_of_the_backward_pass(device):
    graph = fr.Graph()
    w, unused = graph.parameter("w", (2,), 0), graph.parameter("unused", (2,), 1)
    outputs = {"y": w * graph.input("x", (2,)), "steep": fr.sqrt(w) * unused}
    training = fr.TrainingGraph(graph, None, fr.optimizers.AdamW(0.5, weight_decay=1), device=device, outputs=outputs)
    training.execute_forward({"x": [1, 2]})
    training.execute_gradient({"y": [3, 4]})
    assert training.gradient_data(w).tolist() == [3, 8]
    training.update()
    assert unused.numpy().tolist() == [1, 1]


def test_a_forward_pass_survives_whatever_runs_before_its_gradient(device):
    def run(interrupt):
        graph, loss = classifier()
        training = fr.TrainingGraph(graph, loss, SGD(0.5), device=device)
        for _ in range(2):
            training.execute_forward(samples())
            if interrupt:
                training.evaluate(samples(7, seed=1))
                with pytest.raises(fr.OutOfRangeError):
                    training.execute_forward(samples(seed=2) | {"y": np.full(8, 3)})
            training.execute_gradient()
            training.update()
        return graph

    same_weights(run(interrupt=True), run(interrupt=False).state_dict())


def test_calls_out_of_order_change_nothing(device):
    training, twin = trainer(device), trainer(device)
    with pytest.raises(fr.CallOrderError, match="needs an execute_forward"):
        training.execute_gradient()
    training.execute_forward(samples())
    with pytest.raises(fr.CallOrderError, match="no gradients to update with"):
        training.update()
    for gradients, message in [
        ({"logits": np.ones((8, 3))}, "no result of floats is called 'logits'"),
        ({"loss": np.ones(2)}, r"the gradient of 'loss': it must have the output's shape \(\)"),
        ([1], "user_gradients must map"),
    ]:
        with pytest.raises(fr.FerruleError, match=message):
            training.execute_gradient(gradients)
    training.execute_gradient()
    with pytest.raises(RuntimeError, match="needs an execute_forward"):
        training.execute_gradient()
    with pytest.raises(fr.OutOfRangeError, match="label 3"):
        training.accumulate(samples() | {"y": np.full(8, 3)})
    in_halves(twin, samples())
    for each in (training, twin):
        each.update()
    assert bits_of(training.graph.state_dict()) == bits_of(twin.graph.state_dict())
    with pytest.raises(fr.CallOrderError, match="no gradients"):
        training.update()


def test_weights_must_not_change_between_the_halves(device):
    training = trainer(device)
    for change in (
        lambda: training.graph.parameters["last.bias"].write(np.ones(3)),
        lambda: training.execute(samples()),
    ):
        training.execute_forward(samples())
        change()
        with pytest.raises(fr.CallOrderError, match=r"'last\.bias' has changed since execute_forward"):
            training.execute_gradient()


def test_dropped_and_frozen_gradients_are_not_applied(device):
    graph, loss, _ = network()
    training, twin = fr.TrainingGraph(graph, loss, SGD(1), device=device), Twin(graph)
    training.accumulate(samples(seed=1))
    training.reset_gradients()
    training.accumulate(samples())
    graph.parameters.select("first.*").freeze()
    training.update()
    twin(samples())["loss"].backward()
    same_weights(graph, {name: w - w.grad * name.startswith("last") for name, w in twin.weights.items()})
    graph.parameters.unfreeze()
    training.accumulate(samples())
    close(training.gradient_data("first.weight"), training.gradients(samples())["first.weight"].numpy())


def test_gradients_of_inputs_and_layers(device):
    graph, loss, squash = network()
    options, batch = ["debug_layers", "compute_all_gradients"], samples()
    training = fr.TrainingGraph(graph, loss, SGD(0), device=device, outputs=graph.outputs, options=options)
    theirs = Twin(graph)(batch)
    theirs["loss"].backward()
    with pytest.raises(fr.ArgumentError, match="'squash' is not debugged"):
        training.result_gradient_tensors(squash)
    squash.is_debugging_enabled = True
    training.execute_forward(batch)
    with pytest.raises(fr.CallOrderError, match="no gradient pass"):
        training.source_gradient_tensors(squash)
    close(training.execute_gradient()["x"], theirs["x"].grad)
    for _ in range(2):
        close(training.result_data("squash")[0], theirs["hidden"])
        close(training.source_gradient_tensors(squash)[0], theirs["first"].grad)
        close(training.result_gradient_tensors(squash)[0], theirs["hidden"].grad)
        close(training.gradient_tensor(graph.inputs["x"]), theirs["x"].grad)
        close(training.gradient_tensor("logits"), theirs["logits"].grad)
        assert training.gradient_tensor("y") is None
        training.execute(batch)
    close(training.gradients(batch)["x"], theirs["x"].grad)
    with pytest.raises(fr.ArgumentError, match="belongs to another graph"):
        training.gradient_tensor(network()[0].inputs["x"])


def test_inputs_have_no_gradients_unless_asked_for(device):
    training = trainer(device)
    training.execute(samples())
    assert training.gradient_tensor("x") is None


def test_a_stopped_gradient_is_a_detached_one(device, tmp_path):
    graph, loss, _ = network()
    training, twin = fr.TrainingGraph(graph, loss, SGD(1), device=device), Twin(graph)
    with pytest.raises(fr.ArgumentError, match="belongs to another graph"):
        training.stop_gradient([graph.outputs["logits"], network()[1]])
    training.stop_gradient([graph.outputs["hidden"], graph.parameters["last.bias"]])
    training.save(tmp_path / "run")
    twin(samples())["loss"].backward()
    for each in (training, fr.TrainingGraph.load(tmp_path / "run", device=device)):
        each.execute(samples())
        same_weights(each.graph, {name: w - w.grad * (name == "last.weight") for name, w in twin.weights.items()})


def test_an_input_can_be_trained(device, tmp_path):
    graph, loss, _ = network()
    graph.parameters.freeze()
    training, twin, batch = (
        fr.TrainingGraph(graph, loss, fr.optimizers.Adam(0.1), device=device),
        Twin(graph),
        samples(7),
    )
    with pytest.raises(fr.DataTypeError, match="input 'y': only floats can train"):
        training.train_inputs(batch)
    training.train_inputs({"x": batch["x"]})
    x = torch.tensor(batch["x"], requires_grad=True)
    theirs = torch.optim.Adam([x], 0.1)
    for _ in range(2):
        theirs.zero_grad()
        twin(batch | {"x": x})["loss"].backward()
        theirs.step()
        training.execute({"y": batch["y"]})
        close(training.gradient_tensor("x"), x.grad)
        close(training.trained_inputs["x"], x)
        training.save(tmp_path / "run")
        training = fr.TrainingGraph.load(tmp_path / "run", device=device)
    with pytest.raises(fr.ArgumentError, match="input 'x' is constant or is being trained"):
        training.execute(batch)
    with pytest.raises(fr.ShapeError, match="'batch'"):
        training.execute({"y": batch["y"][:5]})
    with pytest.raises(fr.UnknownNameError, match="only one of the two runs trains the input 'x'"):
        fr.TrainingGraph(graph, loss, fr.optimizers.Adam(0.1), device=device).restore(tmp_path / "run")


def test_accumulated_gradients_are_part_of_a_checkpoint(device, tmp_path):
    training, other = trainer(device), trainer(device, seed=1)
    training.save(tmp_path / "empty")
    training.accumulate(samples())
    training.save(tmp_path / "run")
    other.accumulate(samples(seed=2))
    other.restore(tmp_path / "run")
    runs = training, other, fr.TrainingGraph.load(tmp_path / "run", device=device)
    for each in runs:
        each.accumulate(samples(seed=1))
        each.update()
    assert all(bits_of(each.graph.state_dict()) == bits_of(training.graph.state_dict()) for each in runs)
    other.accumulate(samples())
    other.restore(tmp_path / "empty")
    with pytest.raises(fr.CallOrderError, match="no gradients"):
        other.update()


def test_an_optimizer_can_come_later(device, tmp_path):
    graph, loss, _ = network()
    training, twin = fr.TrainingGraph(graph, loss, device=device), Twin(graph)
    training.execute(samples())
    training.save(tmp_path / "run")
    training = fr.TrainingGraph.load(tmp_path / "run", device=device)
    for call in (training.update, lambda: training.fit(samples(), epochs=1, batch_size=8)):
        with pytest.raises(fr.CallOrderError, match="there is no optimizer"):
            call()
    with pytest.raises(fr.ArgumentError, match="must define update"):
        training.compile_optimizer(fr.Optimizer(1))
    assert training.optimizer is None
    training.compile_optimizer(SGD(1))
    training.update()
    twin(samples())["loss"].backward()
    same_weights(training.graph, {name: weight - weight.grad for name, weight in twin.weights.items()})


def test_clipping_can_be_switched_between_updates(device, tmp_path):
    graph = fr.Graph()
    loss = -8 * graph.parameter("w", (), 0)
    training = fr.TrainingGraph(graph, loss, SGD(1, clipping=fr.optimizers.ByNorm(1)), device=device)
    for clips, expected in ((True, 1), (False, 9), (True, 10), (False, 18)):
        training.applies_gradient_clipping = clips
        training.execute()
        assert graph.parameters["w"].numpy() == pytest.approx(expected)
    training.save(tmp_path / "run")
    assert not fr.TrainingGraph.load(tmp_path / "run", device=device).applies_gradient_clipping
    with pytest.raises(fr.ArgumentError, match="there is no clipping to apply"):
        trainer(device).applies_gradient_clipping = True


def test_optimizer_state_can_be_read_and_bound(device):
    graph, loss, _ = network()
    twin = Twin(graph)
    theirs = torch.optim.Adam(twin.weights.values(), 0.05)
    earlier = None
    for bind in (None, fr.TrainingGraph.optimizer_data, fr.TrainingGraph.optimizer_device_data):
        training = fr.TrainingGraph(graph, loss, fr.optimizers.Adam(0.05), device=device)
        for name in twin.weights if bind else ():
            training.bind_optimizer_data(name, list(bind(earlier, name).values()))
            training.step_count = earlier.step_count
        theirs.zero_grad()
        twin(samples())["loss"].backward()
        theirs.step()
        training.execute(samples())
        same_weights(graph, twin.weights)
        first, earlier = earlier, training
    for each in (first, training):  # They share their slots.
        state = theirs.state[twin.weights["last.weight"]]
        close(each.optimizer_data("last.weight")["mean"], state["exp_avg"])
        close(each.optimizer_data(graph.parameters["last.weight"])["square"], state["exp_avg_sq"])

    before = bits_of(training.optimizer_data("last.bias"))
    for data, message in [
        ({"mean": np.ones(3), "square": np.ones(4)}, r"slot 'square': expected values of shape \(3,\)"),
        ({"momentum": np.ones(3)}, r"last\.bias: there is no slot 'momentum'"),
        ([np.ones(3)], "a list of the 2 'mean', 'square'"),
        (training.optimizer_device_data("first.bias"), r"expected float32 of shape \(3,\)"),
        ({"square": training.optimizer_device_data("last.bias")["mean"]}, "cannot serve two slots"),
        (trainer(device).optimizer_device_data("last.bias"), "shares no weights"),
    ]:
        with pytest.raises(fr.FerruleError, match=message):
            training.bind_optimizer_data("last.bias", data)
    assert bits_of(training.optimizer_data("last.bias")) == before


def test_linked_graphs_train_as_one(device):
    graph, _, _ = network()
    twin, batch = Twin(graph), samples()
    body, head, penalty = fr.Graph(), fr.Graph(), fr.Graph()
    first, squash, last = (layer for layer in graph.layers if layer.name != "criterion")
    body.output("hidden", squash(first(body.input("x", ("batch", 4)))))
    loss = Loss("softmax_cross_entropy")(last(head.input("hidden", ("n", 9))), head.input("y", ("n",), "int64"))
    losses = {body: None, head: loss, penalty: (penalty.input("hidden", ("n", 9)) ** 2).mean()}
    a, b, c = (fr.TrainingGraph(each, loss, SGD(1), device=device) for each, loss in losses.items())
    a.link([b, c])

    with pytest.raises(fr.CallOrderError, match="input 'hidden' comes from a linked graph"):
        b.execute_forward({"y": batch["y"]})
    a.execute_forward({"x": batch["x"]})
    b.execute_forward({"y": batch["y"]})
    c.execute()
    with pytest.raises(fr.CallOrderError, match="the gradient of 'hidden' has not come back"):
        a.execute_gradient()
    for each in (b, a):
        each.execute_gradient()
        each.update()
    theirs = twin(batch)
    (theirs["loss"] + (theirs["hidden"] ** 2).mean()).backward()
    same_weights(graph, {name: weight - weight.grad for name, weight in twin.weights.items()})

    a.execute_forward({"x": batch["x"]})
    b.execute_forward({"y": batch["y"]})
    a.execute_forward({"x": -batch["x"]})
    b.execute_gradient()  # It is for the run before.
    c.execute()
    with pytest.raises(fr.CallOrderError, match="has not come back"):
        a.execute_gradient()


def test_the_parts_can_be_submitted(device):
    training, twin, seen = trainer(device), trainer(device), []
    for call, inputs in (("execute_forward", samples()), ("execute_gradient", None), ("update", None)):
        training.submit(inputs, lambda result, error, seconds: seen.append((result, error)), call=call)
    loss = in_halves(twin, samples())["loss"]
    twin.update()
    assert bits_of(training.graph.state_dict()) == bits_of(twin.graph.state_dict())
    assert (float(seen[0][0]), seen[1:]) == (float(loss), [(None, None)] * 2)
    assert isinstance(training.submit(call="update").exception(), fr.CallOrderError)
