"""Callbacks, checkpoints and Ctrl-C in `fit`."""

import math
import signal

import numpy as np
import pytest
import torch
from networks import bits_of, samples, trainer
from torch.utils.data import DataLoader, TensorDataset

import ferrule as fr


class AtStep(fr.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_step(self, progress):
        if progress.training.step_count == self.step:
            self.action(progress)


class Crash(Exception):
    pass


def crash(progress):
    raise Crash


def loader(generator=None):
    pairs = TensorDataset(*map(torch.from_numpy, samples(24).values()))
    return DataLoader(pairs, batch_size=8, shuffle=True, generator=generator)


DATA = {"arrays": lambda: samples(24), "loader": loader, "seeded": lambda: loader(torch.Generator().manual_seed(3))}


def run(device, kind="arrays", seed=0, **arguments):
    """Three epochs of three steps, as a new process would make them: the history and the weights."""
    torch.manual_seed(seed)
    optimizer = fr.optimizers.Adam(fr.schedules.cosine(0.05, 9))
    training = trainer(device, optimizer, seed, options="deterministic")
    arguments = {"epochs": 3, "batch_size": np.int64(8), "validation": DATA[kind](), "progress": False} | arguments
    metrics = {"largest": training.graph.inputs["x"].max()}  # It tells which samples share a batch.
    return dict(training.fit(DATA[kind](), metrics=metrics, **arguments)), bits_of(training.graph.state_dict())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("kind", DATA)
def test_a_run_that_is_stopped_again_and_again_ends_with_the_same_bits(kind, device, path):
    for seed, step in enumerate([1, 3, 5]):
        run(device, kind, seed, checkpoint=path, callbacks=[AtStep(step, fr.Progress.stop)])
        assert fr.TrainingGraph.load(path, device="cpu").step_count == step
    assert run(device, kind, 7, checkpoint=path) == run(device, kind)


@pytest.mark.parametrize(("kind", "every", "saved"), [("arrays", None, 3), ("loader", None, 3), ("arrays", 2, 5)])
def test_a_crash_loses_only_the_steps_since_the_last_checkpoint(kind, every, saved, path):
    with pytest.raises(Crash):
        run("cpu", kind, checkpoint=path, checkpoint_every=every, callbacks=[AtStep(6, crash)])
    assert fr.TrainingGraph.load(path, device="cpu").step_count == saved
    assert run("cpu", kind, 1, checkpoint=path) == run("cpu", kind)


def test_a_finished_run_does_nothing_more_until_it_is_given_more_epochs(path, caplog):
    short = run("cpu", checkpoint=path, epochs=2)
    assert run("cpu", seed=1, checkpoint=path, epochs=2, progress=True) == short
    assert "after epoch 2. That is all that epochs=2 asks for." in caplog.text
    assert run("cpu", seed=1, checkpoint=path) == run("cpu")
    history, _ = run("cpu", checkpoint=path, epochs=4, batch_size=12, validation=None)
    assert np.isnan(history["val_loss"]).tolist() == [False, False, False, True]


def interrupted(path, presses):
    """A training graph whose fifth step has met Ctrl-C so many times."""

    def rate(step):
        for _ in range(presses * (step == 4)):
            signal.raise_signal(signal.SIGINT)
        return 0.05

    training = trainer("cpu", fr.optimizers.Adam(rate))
    with pytest.raises(KeyboardInterrupt):
        training.fit(samples(24), epochs=3, batch_size=8, checkpoint=path)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return training


@pytest.mark.parametrize(("presses", "steps", "saved"), [(1, 5, 5), (2, 4, 3)])
def test_ctrl_c_waits_for_the_step_unless_it_is_pressed_twice(presses, steps, saved, path):
    assert interrupted(path, presses).step_count == steps
    assert fr.TrainingGraph.load(path, device="cpu", optimizer=fr.optimizers.Adam()).step_count == saved
    resumed, whole = (trainer("cpu", fr.optimizers.Adam(lambda step: 0.05)) for _ in range(2))
    history = resumed.fit(samples(24), epochs=3, batch_size=8, checkpoint=path)
    assert history == whole.fit(samples(24), epochs=3, batch_size=8)
    assert bits_of(resumed.graph.state_dict()) == bits_of(whole.graph.state_dict())


def test_a_checkpoint_that_does_not_fit_is_refused_and_kept(path):
    run("cpu", checkpoint=path, callbacks=[AtStep(1, fr.Progress.stop)])
    before = path.read_bytes()
    with pytest.raises(fr.ArgumentError, match="within an epoch, with batch_size 8, and cannot go on with 12"):
        run("cpu", checkpoint=path, batch_size=12)
    assert path.read_bytes() == before
    trainer("cpu").save(path)
    with pytest.raises(fr.FileFormatError, match="not a checkpoint of fit"):
        run("cpu", checkpoint=path)


def test_callbacks_see_each_step_and_epoch():
    seen = []

    class Recorder(fr.Callback):
        def before_fit(self, progress):
            seen.append(progress.series)

        def after_step(self, progress):
            seen.append((progress.epoch, progress.batch, list(progress.results)))

    def after_epoch(progress):
        seen.append(len(progress.history["val_loss"]))
        progress.training.learning_rate = 0

    history, _ = run("cpu", epochs=2, batch_size=16, callbacks=[Recorder(), after_epoch])
    steps = [[(epoch, batch, ["loss", "largest"]) for batch in range(2)] for epoch in range(2)]
    assert seen == [("loss", "largest", "val_loss", "val_largest"), *steps[0], 1, *steps[1], 2]
    assert len(history["loss"]) == 2


def scripted(values, **arguments):
    """The losses and the training graph of a run whose epochs have `values` for their loss."""
    graph = fr.Graph()
    training = fr.TrainingGraph(graph, graph.input("x", ()), fr.optimizers.SGD(0), device="cpu")
    return training.fit(lambda epoch: [{"x": values[epoch]}], epochs=len(values), **arguments)["loss"], training


@pytest.mark.parametrize(
    ("values", "settings", "epochs"),
    [
        ([5, 4, 4, 3, 3, 6, 1, 0], {}, 6),
        ([5, 4.75, 4.5, 1], {"min_delta": 0.5}, 3),
        ([1, 2, 3, 2, 2, 9], {"mode": "max"}, 5),
        ([5, math.nan, math.nan, 1], {}, 3),
    ],
)
def test_early_stopping_stops_and_stays_stopped(values, settings, epochs, path):
    for _ in range(2):
        losses, _ = scripted(values, checkpoint=path, callbacks=[fr.EarlyStopping("loss", patience=2, **settings)])
        np.testing.assert_array_equal(losses, values[:epochs])


def test_the_best_epoch_is_saved(path):
    _, training = scripted([5, 3, 4, 2, 2, 6], callbacks=[fr.SaveBest(path, "loss")])
    training.restore(path)
    assert training.step_count == 4
