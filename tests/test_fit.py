"""`fit`, `evaluate` and `predict`."""

import numpy as np
import pytest
from harness import assert_close
from networks import bits_of, classifier, samples, trainer

import ferrule as fr
from ferrule.optimizers import SGD


def test_fit_learns_and_records_each_epoch(device, capsys):
    graph, loss = classifier()
    accuracy = (graph.outputs["logits"].argmax(1) == graph.inputs["y"]).mean()
    training = fr.TrainingGraph(graph, loss, fr.optimizers.Adam(0.03), device=device, outputs={"accuracy": accuracy})
    held_out = samples(96, seed=1)
    history = training.fit(samples(250), epochs=8, batch_size=32, validation=held_out)
    assert set(history) == {"loss", "accuracy", "val_loss", "val_accuracy"}
    assert len(history["loss"]) == 8
    assert history["val_accuracy"][-1] > 0.85
    assert history["val_loss"][-1] == training.evaluate(held_out, batch_size=32)["loss"]
    assert training.step_count == 8 * 8
    printed = capsys.readouterr()
    assert "epoch 8/8" in printed.err
    assert not printed.out
    with pytest.raises(fr.UnknownNameError, match="no series 'acc'"):
        history["acc"]


def recording(seed=0):
    """A training graph, and a list of the batches that `fit` gives it."""
    graph, seen = fr.Graph(seed=seed), []
    x = graph.input("x", ("batch",))
    training = fr.TrainingGraph(graph, (x * x).mean() * graph.input("scale", (2,))[0], SGD(0), device="cpu")
    execute = training.execute
    training.execute = lambda batch: seen.append(batch["x"].tolist()) or execute(batch)
    return training, seen


FIVE = {"x": np.arange(1, 6), "scale": [1, 0]}


def test_the_short_last_batch_counts_by_its_size(capsys):
    training, seen = recording()
    assert training.fit(FIVE, epochs=1, batch_size=4, shuffle=False, progress=False)["loss"] == [11]
    assert seen == [[1, 2, 3, 4], [5]]
    assert training.evaluate(FIVE, batch_size=2) == {"loss": 11}
    assert not capsys.readouterr().err


def test_each_epoch_has_its_own_order_which_follows_the_seed():
    def orders(seed):
        training, seen = recording(seed)
        training.fit(FIVE | {"x": np.arange(16)}, epochs=2, batch_size=16, progress=False)
        return seen

    first, second = orders(0)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(16))
    assert orders(0) == [first, second] != orders(1)


def test_predict_joins_its_batches_and_needs_no_labels(device):
    inference, data = fr.InferenceGraph(classifier()[0], device=device), {"x": samples(21)["x"]}
    assert_close(inference.predict(data, batch_size=8)["logits"], np.asarray(inference.execute(data)["logits"]))


def test_predict_refuses_a_result_that_is_not_by_sample():
    graph, loss = classifier()
    with pytest.raises(fr.ShapeError, match=r"output 'loss' has shape \(\)"):
        fr.InferenceGraph(graph, device="cpu", outputs={"loss": loss}).predict(samples())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": samples() | {"y": np.zeros(7, int)}}, "same number of samples.*'x': 8, 'y': 7"),
        ({"data": samples(0)}, "at least one"),
        ({"data": {"images": samples()["x"]}}, "no input 'images'"),
        ({"data": tuple(samples().values())}, "must map input names"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"progress": "no"}, "progress must be True or False"),
        ({"validation": {"x": samples()["x"]}}, "validation: input 'y' is missing"),
        ({"validation": samples() | {"y": np.zeros(8)}}, "validation: input 'y': expected int64"),
    ],
)
def test_bad_data_fails_before_the_first_step(arguments, message):
    training = trainer("cpu")
    before = bits_of(training.graph.state_dict())
    with pytest.raises(fr.FerruleError, match=message):
        training.fit(**{"data": samples(), "epochs": 1, "batch_size": 8} | arguments)
    assert bits_of(training.graph.state_dict()) == before


def test_samples_are_cut_and_joined_wherever_the_batch_axis_lies():
    graph = fr.Graph(seed=0)
    x, y = graph.input("x", ("time", "batch")), graph.input("y", ("batch",))
    pairs = graph.input("pairs", ("batch", "batch"))
    graph.output("doubled", 2 * x)
    graph.output("sliced", x[1:, None, ::1].T)
    own = (pairs * (graph.arange(y.shape[0]) == graph.arange(y.shape[0])[:, None])).sum(1)
    training = fr.TrainingGraph(graph, (abs(x[-1] - y) + abs(own - y)).mean(), SGD(0), device="cpu")
    xs = np.arange(15.0).reshape(3, 5)
    data = {"x": xs, "y": xs[-1], "pairs": np.diag(xs[-1])}
    assert training.fit(data, epochs=1, batch_size=3, progress=False)["loss"] == [0]
    assert training.step_count == 2
    predicted = fr.InferenceGraph(graph, device="cpu").predict({"x": xs}, batch_size=3)
    np.testing.assert_array_equal(predicted["doubled"], 2 * xs)
    np.testing.assert_array_equal(predicted["sliced"], xs[1:, None].T)


def test_predict_does_not_take_a_fixed_length_for_the_batch():
    graph = fr.Graph()
    graph.output("mean", graph.input("x", ("batch", 4)).mean(0))
    with pytest.raises(fr.ShapeError, match=r"output 'mean' has shape \(4,\)"):
        fr.InferenceGraph(graph, device="cpu").predict({"x": np.ones((8, 4))}, batch_size=4)


def test_a_fixed_batch_must_divide_the_samples():
    graph = fr.Graph()
    loss = (graph.input("x", (4,)) * graph.parameter("w", ())).sum()
    training = fr.TrainingGraph(graph, loss, SGD(1), device="cpu")
    with pytest.raises(fr.ShapeError, match="Declare its first axis as 'batch'"):
        training.fit({"x": np.ones(9)}, epochs=1, batch_size=4, progress=False)
    training.fit({"x": np.ones(8)}, epochs=1, batch_size=4, progress=False)
    assert training.step_count == 2
