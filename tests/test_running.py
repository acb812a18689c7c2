"""What both executables can do beside a plain call: options, bound inputs, submitted work, links and checks."""

import threading
import time

import numpy as np
import pytest
import torch
from networks import bits_of, classifier, losses, samples, trainer

import ferrule as fr
from ferrule.layers import Activation, FullyConnected
from ferrule.runtime.storage import Storage

PATIENCE = 60  # Seconds after which a test gives up on another thread.


def scaled(name="y", source="x", factor=2):
    graph = fr.Graph()
    graph.output(name, graph.input(source, ("n",)) * graph.parameter("factor", (), factor))
    return graph


def program_of(runner):
    return runner._main().executable._current.plan.program


def blocked(runner, inputs):
    """Keeps the queue of `runner` busy, in a handler, until the event that it returns is set."""
    release, entered = threading.Event(), threading.Event()
    runner.submit(inputs, lambda *outcome: (entered.set(), release.wait(PATIENCE)))
    assert entered.wait(PATIENCE)
    return release


def test_bound_inputs_are_copies_that_calls_may_leave_out(device):
    graph = fr.Graph()
    graph.output("y", graph.input("a", ("n",)) - graph.input("b", ("n",)))
    inference, a = fr.InferenceGraph(graph, device=device), np.array([5, 7], np.float32)
    on_device = inference.execute({"a": [1, 2], "b": [0, 0]})["y"]
    inference.bind_and_write_data({"a": a})
    a[:] = 0
    assert list(inference.execute({"b": [1, 1]})["y"]) == [4, 6]
    assert list(inference.execute({"a": [2], "b": [1]})["y"]) == [1]
    for inputs, message in [
        ({"b": [1, 1], "c": 1}, "no input 'c'"),
        ({"b": [1, 1], "a": [[1]]}, "'a' must have shape"),
    ]:
        with pytest.raises(fr.FerruleError, match=message):
            inference.bind_and_write_data(inputs)
    skip = "skip_writing_input_data_to_device"
    with pytest.raises(fr.CallOrderError, match="input 'b' is not on the device"):
        inference.execute({"b": [1, 1]}, options=skip)
    inference.bind_and_write_data({"b": on_device})
    assert list(inference.execute()["y"]) == list(inference.execute({"a": a, "b": a}, options=skip)["y"]) == [4, 5]
    inference.bind_and_write_data({"a": None})
    with pytest.raises(fr.UnknownNameError, match="input 'a' is missing"):
        inference.execute()


def test_work_on_constant_inputs_is_done_once(device):
    graph = fr.Graph()
    x, table, ramp = graph.input("x", ("n", 3)), graph.input("table", (5, 3)), graph.input("ramp", ("n", 1))
    graph.output("y", x * fr.exp(table).sum(0) + ramp)
    inference, values = fr.InferenceGraph(graph, device=device), np.random.default_rng(0).random((5, 3), np.float32)
    with pytest.raises(fr.UnknownNameError, match="needs a size for each of the axes 'n'"):
        inference.compile(constants={"table": values})
    inputs = {"x": values[:3], "table": values, "ramp": values[:3, :1]}
    expected = values[:3] * np.exp(values).sum(0) + values[:3, :1]
    np.testing.assert_allclose(inference.execute(inputs)["y"], expected, 1e-5)
    assert not program_of(inference).prepare

    inference.compile(constants={name: inputs.pop(name) for name in ("table", "ramp")})
    np.testing.assert_allclose(inference.execute(inputs)["y"], expected, 1e-5)
    assert program_of(inference).prepare
    with pytest.raises(fr.ArgumentError, match="input 'table' is constant"):
        inference.execute(inputs | {"table": values})
    with pytest.raises(fr.ShapeError, match="axis 'n'"):
        inference.execute({"x": values[:4]})


def test_results_are_copied_into_buffers_that_fit(device):
    training, buffer, tensor = trainer(device), np.zeros((), np.float32), torch.zeros(2, 2)
    frozen = np.zeros((), np.float32)
    frozen.flags.writeable = False
    for out, message in [
        ({"loss": np.zeros(2, np.float32)}, r"the buffer for 'loss': it must have shape \(\)"),
        ({"loss": np.zeros(())}, "must hold float32"),
        ({"loss": frozen}, "read-only"),
        ({"loss": [0.0]}, "must be an array, but is a list"),
        ({"logits": buffer}, "a buffer for 'logits', but the results are 'loss'"),
    ]:
        with pytest.raises(fr.FerruleError, match=message):
            training.execute(samples(), out=out)
    assert training.step_count == 0
    assert float(training.execute(samples(), out={"loss": buffer})["loss"]) == buffer > 0
    fr.InferenceGraph(scaled(), device=device).execute({"x": [1, 2]}, out={"y": tensor[:, 1]})
    assert tensor.tolist() == [[0, 2], [0, 4]]


@pytest.mark.gpu
def test_results_are_copied_into_buffers_on_the_gpu():
    inference, tensor = fr.InferenceGraph(scaled(), device="gpu"), torch.zeros(3, 2, device="cuda")
    inference.execute({"x": [1, 2]}, out={"y": tensor[1]})
    inference.submit({"x": [3, 4]}, out={"y": tensor[2]}).result(PATIENCE)
    for runner, buffer, message in [
        (inference, tensor[:2, 0], "must be contiguous"),
        (inference, tensor[0].double(), "must hold float32"),
        (fr.InferenceGraph(scaled(), device="cpu"), tensor[0], "another device than the CPU"),
    ]:
        with pytest.raises(fr.FerruleError, match=message):
            runner.execute({"x": [1, 2]}, out={"y": buffer})
    assert tensor.tolist() == [[0, 0], [2, 4], [6, 8]]


def test_submitted_steps_keep_their_order_and_their_inputs(device):
    training, twin, seen = trainer(device), trainer(device), []
    release, buffer = blocked(training, samples(seed=9)), samples()
    futures = []
    for step in range(3):
        for name, array in samples(seed=step).items():
            buffer[name][...] = array
        futures.append(training.submit(buffer, lambda loss, *rest: seen.append((float(loss), training.step_count))))
    assert training.submit(buffer).cancel() and not any(future.done() for future in futures)
    threading.Timer(0.05, release.set).start()
    weights = training.graph.state_dict()  # It waits.
    twin.execute(samples(seed=9))
    expected = losses(twin)
    assert bits_of(weights) == bits_of(twin.graph.state_dict())
    assert [float(future.result(0)["loss"]) for future in futures] == expected
    assert seen == list(zip(expected, (2, 3, 4), strict=True))


def test_whatever_shares_the_weights_waits_for_submitted_work(device):
    layer, graphs = FullyConnected(1, bias=False, init=0), [fr.Graph(), fr.Graph()]
    trained, _ = (graph.output("y", layer(graph.input("x", (1, 1)))) for graph in graphs)
    training = fr.TrainingGraph(graphs[0], -trained.sum(), fr.optimizers.SGD(1), device=device)
    inference, inputs = fr.InferenceGraph(graphs[1], device=device), {"x": [[1]]}
    release = blocked(training, inputs)
    training.submit(inputs)
    between = inference.submit(inputs)
    training.submit(inputs)
    threading.Timer(0.05, release.set).start()
    graphs[0].parameters.freeze()
    assert (inference.execute(inputs)["y"].item(), between.result(0)["y"].item()) == (3, 2)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [({"y": np.full(8, 3)}, "label 3"), ({"x": "text"}, "input 'x': expected an array"), ({"z": 1}, "no input 'z'")],
)
def test_a_fault_reaches_the_future_and_the_handler(inputs, message, device):
    training, seen = trainer(device), []
    future = training.submit(samples() | inputs, lambda *outcome: seen.append(outcome))
    with pytest.raises(fr.FerruleError, match=message) as raised:
        future.result(PATIENCE)
    assert seen[0][:2] == (None, raised.value)
    assert losses(training) == losses(trainer(device))


def test_a_handler_waits_for_earlier_work_on_other_weights(device):
    training, inference, seen = trainer(device), fr.InferenceGraph(scaled(), device=device), []
    inference.execute({"x": [1]})
    release = blocked(training, samples())
    training.submit(samples())
    future = inference.submit({"x": [1]}, lambda *outcome: seen.append(training.step_count))
    threading.Timer(0.1, release.set).start()
    future.result(PATIENCE)
    assert seen == [2]


def test_a_handler_may_submit_but_cannot_wait_for_what_waits_for_it(device):
    inference, other = (fr.InferenceGraph(scaled(), device=device) for _ in range(2))
    later = []

    def handler(*outcome):
        future = inference.submit({"x": [2]})
        with pytest.raises(fr.CallOrderError, match="a handler cannot wait"):
            future.result()
        later.extend([future, other.submit({"x": [3]}).result(), inference.execute({"x": [4]})])

    inference.submit({"x": [1]}, handler).result(PATIENCE)
    assert [x["y"].item() for x in (later[0].result(PATIENCE), *later[1:])] == [4, 6, 8]


def test_a_failing_handler_loses_no_result(device, caplog):
    inference = fr.InferenceGraph(scaled(), device=device)
    assert inference.submit({"x": [4]}, lambda *outcome: 1 / 0).result(PATIENCE)["y"].item() == 8
    assert "ZeroDivisionError" in caplog.text
    with pytest.raises(fr.DataTypeError, match="completion_handler must be a function"):
        inference.submit({"x": [4]}, "handler")


def test_a_synchronous_submit_has_ended_when_it_returns(device):
    inference = fr.InferenceGraph(scaled(), device=device, options="synchronous")
    future = inference.submit({"x": [4]}, lambda *outcome: time.sleep(0.02))
    assert future.done() and future.result()["y"].item() == 8


def test_profiling_gives_the_handler_the_time_of_the_kernels(device):
    training, times = trainer(device), []
    training.execute(samples())
    assert training.layer_profile == {}
    for options in (["per_layer_profiling"], ["per_layer_profiling", "profiling"]):
        training.submit(samples(), lambda *outcome: times.append(outcome[2]), options=options).result(PATIENCE)
        assert {"first", "norm", "last"} <= set(training.layer_profile)
        assert (times[-1] == pytest.approx(sum(training.layer_profile.values()))) == ("profiling" in options)
    assert training.step_count == 3


def test_a_profile_names_the_layers_and_changes_nothing(device):
    training = trainer(device)
    seconds = training.profile(samples())
    assert {"first", "norm", "last"} <= set(seconds) and min(seconds.values()) > 0
    assert losses(training) == losses(trainer(device))


def test_a_profile_does_not_move_a_state(device):
    graph = fr.Graph()
    position = graph.state("position", (), "int64")
    graph.assign(position, position + 1)
    graph.output("y", graph.input("x", (2,))[position])
    inference = fr.InferenceGraph(graph, device=device)
    for expected in (5, 7):
        assert inference.profile({"x": [5, 7]})
        assert inference.execute({"x": [5, 7]})["y"].item() == expected


def test_forward_for_inference(device):
    graph, loss = classifier()
    training = fr.TrainingGraph(graph, loss, fr.optimizers.Adam(), device=device, outputs=graph.outputs)
    before, expected = bits_of(graph.state_dict()), fr.InferenceGraph(graph, device=device).execute(samples())["logits"]
    for run in (training.execute, training.execute_forward):
        np.testing.assert_allclose(run(samples(), options="forward_for_inference")["logits"], expected, 1e-5)
    assert bits_of(graph.state_dict()) == before
    with pytest.raises(fr.CallOrderError, match="in training mode"):
        training.execute_gradient()
    with pytest.raises(fr.ArgumentError, match="accumulate cannot run with the option"):
        training.accumulate(samples(), options=fr.ExecutionOption.FORWARD_FOR_INFERENCE)


def test_layers_can_be_kept_apart_and_debugged(device):
    graph, squash, inputs = fr.Graph(), Activation("tanh", name="squash"), {"x": np.linspace(-1, 1, 5)}
    graph.output("y", Activation("relu", name="cut")(squash(graph.input("x", (5,)))))
    runners = [fr.InferenceGraph(graph, device=device, options=x) for x in ((), "disable_layer_fusion", "debug_layers")]
    assert [len(runner.profile(inputs)) for runner in runners] == [1, 2, 2]
    for runner in runners:
        runner.execute(inputs)
    squash.is_debugging_enabled = True
    with pytest.raises(fr.ArgumentError, match="pass options='debug_layers'"):
        runners[1].result_data(squash)
    with pytest.raises(fr.CallOrderError, match="no run has computed"):
        runners[2].result_data(squash)
    with pytest.raises(fr.ArgumentError, match="is not in this graph"):
        runners[2].result_data(Activation("relu"))
    assert list(runners[2].execute(inputs)) == ["y"]
    np.testing.assert_allclose(runners[2].result_data(squash)[0], np.tanh(inputs["x"]), 1e-5)


def test_options_are_checked():
    inference = fr.InferenceGraph(scaled(), device="cpu")
    for call, message in [
        (lambda: fr.InferenceGraph(scaled(), options=["fast"]), "'fast' is not an option. Choose from 'debug_layers'"),
        (lambda: fr.InferenceGraph(scaled(), options=4), "options must be a name or a list"),
        (lambda: fr.InferenceGraph(scaled(), options="compute_all_gradients"), "has no gradient pass"),
        (lambda: inference.execute({"x": [1]}, options="debug_layers"), "is a compilation option"),
        (lambda: inference.execute({"x": [1]}, check_numerics="yes"), "must be True or False"),
    ]:
        with pytest.raises(fr.FerruleError, match=message):
            call()


@pytest.mark.parametrize("precision", [None, "float16"])
def test_check_numerics_names_the_first_layer_to_make_a_nan(precision, device):
    graph = fr.Graph(seed=0)
    root = fr.layers.Arithmetic("sqrt", name="root")(graph.input("x", ("n", 1)) * graph.parameter("w", (), 1))
    loss = (FullyConnected(2, name="after")(root) * graph.input("gate", ())).sum()
    training = fr.TrainingGraph(graph, loss, fr.optimizers.SGD(0.1), device=device, precision=precision)
    before = bits_of(graph.state_dict())
    for x, gate, message in [
        (-1, 1, "root: its result is the first"),
        (0, 0, "root: its gradient is the first"),
        (np.nan, 1, "input 'x': it holds a NaN"),
    ]:
        with pytest.raises(fr.NumericsError, match=message):
            training.execute({"x": [[1], [x]], "gate": gate}, check_numerics=True)
    with pytest.raises(FloatingPointError, match="root: its result"):
        training.execute_forward({"x": [[1], [-1]], "gate": 1}, check_numerics=True)
    training.execute_forward({"x": [[1], [0]], "gate": 0}, check_numerics=True)
    with pytest.raises(fr.NumericsError, match="root: its gradient"):
        training.execute_gradient(check_numerics=True)
    with pytest.raises(fr.NumericsError, match="'gradient of loss': it holds a NaN"):
        training.execute_gradient({"loss": np.nan}, check_numerics=True)
    assert bits_of(graph.state_dict()) == before and training.gradient_data("w") is None
    assert list(training.execute({"x": [[1], [4]], "gate": 0.25}, check_numerics=True)) == ["loss"]
    assert training.step_count == 1

    graph.parameters["after.bias"].write([0, np.nan])
    inference = fr.InferenceGraph(graph, device=device, outputs={"loss": loss})
    assert np.isnan(float(inference.execute({"x": [[1]], "gate": 1})["loss"]))
    with pytest.raises(fr.NumericsError, match=r"after\.bias: it holds a NaN before the run"):
        inference.execute({"x": [[1]], "gate": 1}, check_numerics=True)


def test_a_check_that_passes_leaves_the_step_as_it_would_be(device):
    checked, plain = trainer(device), trainer(device)
    for training, check in ((checked, True), (plain, False)):
        training.execute_forward(samples(), check_numerics=check)
        training.execute_gradient(check_numerics=check)
        training.update()
        training.execute_forward(samples())
    assert bits_of(checked.graph.state_dict()) == bits_of(plain.graph.state_dict())
    for arguments in ({"inputs": np.ones(2)}, {"check_numerics": True}, {"out": {"loss": np.ones(())}}):
        with pytest.raises(fr.FerruleError):
            plain.submit(call="update", **arguments)


def test_linked_graphs_hand_on_their_latest_results(device):
    a, b, c = (fr.InferenceGraph(scaled(*names), device=device) for names in ("yx", "zy", "wz"))
    a.link([b, c])
    for x in (1, 5):
        a.submit({"x": [x]})
        b.submit()
        assert c.execute()["w"].item() == 8 * x
    assert c.execute({"z": [1]})["w"].item() == 2


def test_the_link_option_keeps_results_for_a_later_link(device):
    kept, plain = (fr.InferenceGraph(scaled(), device=device, options=x) for x in ("link_graphs", ()))
    reader = fr.InferenceGraph(scaled("z", "y"), device=device)
    kept.execute({"x": [1]})
    plain.execute({"x": [1]})
    kept.link(reader)
    assert reader.execute()["z"].item() == 4
    plain.link(reader)
    with pytest.raises(fr.CallOrderError, match="has not run yet"):
        reader.execute()


def test_a_link_that_does_not_fit_joins_nothing():
    def reading(shape, dtype="float32"):
        graph = fr.Graph()
        return fr.InferenceGraph(graph, device="cpu", outputs={"z": graph.input("y", shape, dtype) + 1})

    first, good = fr.InferenceGraph(scaled(), device="cpu"), reading((1,))
    for other, message in [
        (reading((1, 2)), r"linked graph 2: its input 'y' is float32\[1, 2\]"),
        (reading((1,), "int32"), r"is int32\[1\]"),
        (fr.InferenceGraph(scaled(), device="cpu"), "none of its inputs 'x' is among the outputs"),
        (trainer("cpu"), "must be of the kind InferenceGraph"),
        (first, "in the list already"),
    ]:
        with pytest.raises(fr.FerruleError, match=message):
            first.link([good, other])
    with pytest.raises(fr.UnknownNameError, match="input 'y' is missing"):
        good.execute()


def test_taking_turns_on_shared_weights_never_goes_through_the_host(device, monkeypatch):
    """Each inference graph wants the weight in a layout of its own, and one prepares values from it."""
    graph = fr.Graph(seed=0)
    w, x = graph.parameter("w", (70, 5)), graph.input("x", ("n", 5))
    training = fr.TrainingGraph(graph, (x @ w.T).sum(), fr.optimizers.SGD(0.5), device=device)
    outputs = [{"y": w * 1}, {"y": x[0, 0] * fr.tanh(w).sum(0)}]
    readers = [fr.InferenceGraph(graph, device=device, outputs=each) for each in outputs]
    expected, inputs = w.numpy(), {"x": np.ones((2, 5), np.float32)}
    for turn in range(4):
        training.execute(inputs)
        expected -= 1
        np.testing.assert_allclose(readers[0].execute(inputs)["y"], expected, 1e-5)
        np.testing.assert_allclose(readers[1].execute(inputs)["y"], np.tanh(expected).sum(0), 1e-5)
        if turn == 0:
            monkeypatch.delattr(Storage, "upload")
        if turn == 1:
            monkeypatch.delattr(Storage, "replica")  # From here on, nobody looks at the storages at all.
    assert device != "cpu" or len(w._weight.storage._replicas) == 2


def test_blend_is_a_moving_average_on_the_device(device, monkeypatch):
    training = trainer(device)
    source, (average, _) = training.graph, classifier(seed=1)
    expected = {name: torch.tensor(array) for name, array in average.state_dict().items()}
    inference = fr.InferenceGraph(average, device=device)
    for step, rate in enumerate((0.25, 0.75, 0)):
        training.execute(samples())
        average.parameters.blend(source, rate)
        for name, array in source.state_dict().items():
            np.testing.assert_allclose(
                average.parameters[name].numpy(), expected[name].lerp_(torch.tensor(array), rate), 1e-5, 1e-7
            )
        inference.execute(samples())
        if step == 0:
            monkeypatch.delattr(Storage, "upload")
    monkeypatch.undo()
    average.parameters.select().blend(source.parameters, 1)
    assert bits_of(inference.execute(samples())) == bits_of(fr.InferenceGraph(source, device=device).execute(samples()))


def test_blend_pairs_names_within_one_graph():
    graph = fr.Graph()
    for name, shape, value in [("online.a", 2, 4), ("online.b", 1, 8), ("target.b", 1, 0), ("target.a", 2, 0)]:
        graph.parameter(name, (shape,), value)
    graph.parameter("other.a", (3,), 0)
    graph.parameter("packed.a", (2, 32), fr.quantize(np.ones((2, 32), np.float32), fr.AffineQuantization(bits=4)))
    select = graph.parameters.select
    for target, source, rate, message in [
        ("target.*", select("online.*"), 1.5, "rate must be at least 0 and at most 1"),
        ("target.*", select("other.*"), 0.5, "no parameter for 'target.b'"),
        ("other.*", select("online.*"), 0.5, r"other\.a: it has shape \(3,\), but its source 'online.a'"),
        ("target.*", graph.state_dict(), 0.5, "source must be a graph or a selection"),
        ("packed.*", select("online.*"), 0.5, "it is quantized"),
    ]:
        with pytest.raises(fr.FerruleError, match=message):
            select(target).blend(source, rate)
    select("target.*").blend(select("online.*"), 0.25)
    assert [x.numpy().tolist() for x in select("target.*").values()] == [[2], [1, 1]]
