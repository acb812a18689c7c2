"""`fit`, `evaluate` and `predict`."""

import queue
import re
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import assert_close
from networks import bits_of, classifier, samples, trainer
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ferrule as fr
from ferrule.core import progress
from ferrule.graph.fitting import prefetching
from ferrule.graph.fitting.batches import batches_of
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
        ({"data": tuple(samples().values())}, "must map input names.*tuple of arrays"),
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


def accuracy_of(graph):
    return (graph.outputs["logits"].argmax(1) == graph.inputs["y"]).mean()


def test_metrics_are_measured_but_do_not_stay(device):
    training, data = trainer(device, SGD(0)), samples(20)
    metrics = {"accuracy": accuracy_of(training.graph), "mean": training.graph.inputs["x"].mean()}
    history = training.fit(data, epochs=1, batch_size=8, validation=data, metrics=metrics, progress=False)
    guesses = np.asarray(fr.InferenceGraph(training.graph, device=device).execute(data)["logits"]).argmax(1)
    assert list(history) == ["loss", "accuracy", "mean", "val_loss", "val_accuracy", "val_mean"]
    assert history["val_accuracy"] == pytest.approx([(guesses == data["y"]).mean()])
    assert history["mean"] == pytest.approx([data["x"].mean()], rel=1e-4)
    assert training.evaluate(data, batch_size=8, metrics=metrics)["accuracy"] == history["val_accuracy"][0]
    assert list(training.execute(samples())) == list(training.evaluate(samples())) == ["loss"]


def test_bad_metrics_are_named():
    training = trainer("cpu")
    logits, arguments = training.graph.outputs["logits"], {"epochs": 1, "batch_size": 8, "validation": samples()}
    for metrics, message in [
        ({"all": logits}, "metric 'all' must be a scalar"),
        ({"loss": logits.sum()}, "name of another result"),
        ({"val_loss": logits.sum()}, "name of a validation series"),
        ({"other": classifier()[1]}, "metric 'other'.*graph"),
        (["accuracy"], "metrics must map names to tensors"),
    ]:
        with pytest.raises(fr.FerruleError, match=message):
            training.fit(samples(), metrics=metrics, **arguments)


def cut(data, size=8):
    return [{name: array[start : start + size] for name, array in data.items()} for start in range(0, 20, size)]


def mapped(data, folder):
    for name, array in data.items():
        np.save(folder / name, array.astype(array.dtype.newbyteorder()))
    return {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in data}


SOURCES = {
    "memory-mapped": mapped,
    "dicts": lambda data, _: cut(data),
    "tuples": lambda data, _: [tuple(batch.values()) for batch in cut(data)],
    "function": lambda data, _: lambda epoch: iter(cut(data)),
    "loader": lambda data, _: DataLoader(TensorDataset(*map(torch.from_numpy, data.values())), batch_size=8),
    "loader-of-dicts": lambda data, _: DataLoader([{k: x[n] for k, x in data.items()} for n in range(20)], 8),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_kind_of_data_gives_the_same_run(source, device, tmp_path):
    def run(data):
        training = trainer(device, options="deterministic")
        history = training.fit(data, epochs=2, batch_size=8, validation=data, shuffle=False, progress=False)
        predicted = fr.InferenceGraph(training.graph, device=device).predict(data, batch_size=8)
        return dict(history), bits_of(training.graph.state_dict()), bits_of(predicted)

    assert run(SOURCES[source](samples(20), tmp_path)) == run(samples(20))


def test_a_memory_mapped_array_is_read_a_batch_at_a_time(tmp_path):
    graph = fr.Graph()
    training = fr.TrainingGraph(graph, graph.input("x", ("batch", 512)).mean(), SGD(0), device="cpu")
    data = mapped({"x": np.ones((2048, 512))}, tmp_path)
    training.execute({"x": data["x"][:16]})
    tracemalloc.start()
    try:
        assert training.fit(data, epochs=1, batch_size=16, progress=False)["loss"] == [1]
        assert tracemalloc.get_traced_memory()[1] < data["x"].nbytes / 8
    finally:
        tracemalloc.stop()


def test_a_sampler_is_told_the_epoch():
    training, seen = recording()
    training.bind_and_write_data({"scale": [1, 0]})
    sampler = DistributedSampler(range(8), num_replicas=1, rank=0)
    training.fit(DataLoader(torch.arange(8.0), 8, sampler=sampler), epochs=2, progress=False)
    assert seen[0] != seen[1] == list(sampler)


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (samples(), {}, "batch_size is needed"),
        (samples()["x"], {}, "must map input names.*ndarray"),
        ("data.npz", {}, "must map input names.*str"),
        (iter([samples()]), {"epochs": 2}, "an iterator runs only once"),
        ([samples()], {"epochs": 2, "validation": iter([samples()])}, "validation: an iterator runs only once"),
        ([], {}, "gave no batch"),
        ([samples(0)], {}, "batch 1: it has no samples"),
        ([(1, 2, 3)], {}, "batch 1: it has 3 arrays, but the inputs are 'x', 'y'"),
        ([samples()], {"batch_size": 4}, "8 samples, but batch_size is 4"),
        (lambda: [samples()], {}, "must take one argument, the number of the epoch"),
        (TensorDataset(*map(torch.as_tensor, samples().values())), {}, "batch 1: input 'x'.*as a DataLoader does"),
        ([samples()], {"callbacks": [lambda epoch, logs: None]}, "a callback must take one argument"),
        (lambda epoch: samples(), {}, "must return an iterable of batches"),
        ([samples() | {"y": np.full(8, 3)}], {}, r"(?s)from input 'y'.*batch 1 of epoch 1"),
        ([samples()], {"callbacks": [fr.EarlyStopping]}, "instances of fr.Callback"),
        ([samples()], {"callbacks": [fr.EarlyStopping()]}, "monitors 'val_loss', but fit measures 'loss'"),
        ([samples()], {"callbacks": [fr.SaveBest("no/folder", "loss")]}, "no/folder: No such file"),
        ([samples()], {"checkpoint": "no/folder"}, "no/folder: No such file"),
        ([samples()], {"checkpoint": "."}, "it is a directory"),
        ([samples()], {"checkpoint_every": 2}, "Pass checkpoint="),
    ],
)
def test_bad_batches_and_settings_change_nothing(data, arguments, message):
    training = trainer("cpu")
    with pytest.raises(fr.FerruleError, match=message):
        training.fit(data, **{"epochs": 1} | arguments)
    assert training.step_count == 0


def test_predict_says_why_batches_cannot_be_joined():
    graph = fr.Graph()
    graph.output("y", -graph.input("x", ("batch", "time")))
    with pytest.raises(fr.ShapeError, match=r"output 'y' has batches of shapes \(2, 3\), \(2, 4\)"):
        fr.InferenceGraph(graph, device="cpu").predict([np.ones((2, 3)), np.ones((2, 4))])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_batches_that_are_uploaded_ahead_are_the_right_ones(dtype, monkeypatch):
    monkeypatch.setattr(prefetching, "SMALLEST", 0)
    monkeypatch.setattr(prefetching, "PATIENCE", 1)
    graph = fr.Graph(seed=0)
    x, number = graph.input("x", ("batch", 2**17)), graph.input("number", ("batch",), "int64")
    graph.output("mean", x.mean(1))
    loss = abs(x - number[:, None]).mean() + 0 * graph.parameter("w", ())
    training = fr.TrainingGraph(graph, loss, SGD(0), device="gpu")
    data = {"x": np.arange(61, dtype=dtype)[:, None].repeat(2**17, 1), "number": np.arange(61)}
    history = training.fit(data, epochs=2, batch_size=8, validation=data, metrics={"mean": number.mean()})
    assert history["loss"] == history["val_loss"] == [0, 0]
    assert history["mean"] == pytest.approx([30, 30])

    def reusing():
        buffer = torch.empty(4, 2**17)
        for start in range(0, 40, 4):
            yield buffer.copy_(torch.from_numpy(data["x"][start : start + 4]))

    assert_close(fr.InferenceGraph(graph, device="gpu").predict(reusing())["mean"], np.arange(40, dtype="float32"))
    with pytest.raises(fr.DataTypeError, match="input 'number': expected int64"):
        training.fit(data | {"number": np.zeros(61)}, epochs=1, batch_size=8)


def test_the_next_batch_is_sent_during_a_run_and_to_other_memory(monkeypatch):
    sent = queue.Queue()

    class Stage:
        def __init__(self):
            self.host, self.device = np.empty(4, np.float32), np.empty(4, np.float32)

        def room(self, shape, dtype):
            return self.host[: shape[0]]

        def send(self, array):
            self.device[: len(array)] = array
            sent.put(np.shares_memory(array, self.host))
            return self.device[: len(array)]

    monkeypatch.setattr(prefetching, "SMALLEST", 0)
    monkeypatch.setattr(prefetching, "PATIENCE", 0)
    inputs = {"x": fr.Graph().input("x", ("batch",))}
    batches = batches_of({"x": np.arange(14, dtype=np.float32)}, inputs, 4)
    ready = prefetching.Prefetcher(SimpleNamespace(gpu=0, stage=Stage), inputs).each(batches.each(seed=[0]))
    for number, batch in enumerate(batches.each(seed=[0])):
        arrays, count = next(ready)
        if number == 0:
            sent.get_nowait()
        assert number == 3 or sent.get(timeout=60), "the next is gathered in place and sent before it is asked for"
        assert (arrays["x"].tolist(), count) == (batch.read(None)["x"].tolist(), batch.samples)
    assert next(ready, None) is None


def test_a_terminal_gets_a_bar_and_a_log_only_lines(capsys, monkeypatch):
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0)
    training, _ = recording()
    training.fit(FIVE, epochs=1, batch_size=4)
    assert re.fullmatch(r"epoch 1/1  loss 11.0000  \([\d.]+ .?s\)\n", capsys.readouterr().err)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    training.fit(FIVE, epochs=1, batch_size=4, shuffle=False)
    assert re.search(r"\repoch 1/1 .* 1/2 .* loss 7.5000.*\repoch 1/1  loss 11.0000 ", capsys.readouterr().err)
    inference = fr.InferenceGraph(classifier()[0], device="cpu")
    inference.predict(samples(16), batch_size=8)
    assert re.search("predicting .* 2/2", capsys.readouterr().err)
    inference.predict(samples(16), batch_size=8, progress=False)
    assert not capsys.readouterr().err


def test_a_history_plots_each_quantity_in_a_panel(tmp_path):
    history = fr.History([{"loss": 3, "$\\x$": 0, "val_loss": 4}, {"loss": 2, "$\\x$": 1, "val_loss": 5}])
    loss, other = history.plot(tmp_path / "history.PNG").axes
    assert [list(line.get_ydata()) for line in loss.lines] == [[3, 2], [4, 5]]
    assert (other.get_title("left"), len(other.lines)) == ("$\\x$", 1)
    assert (tmp_path / "history.PNG").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(fr.ArgumentError, match="suffix must name a format"):
        history.plot(tmp_path / "history.txt")
    with pytest.raises(fr.ArgumentError, match="nothing to plot"):
        fr.History([]).plot()
