"""Saving and loading graphs and training runs."""

import json
import os

import ml_dtypes
import numpy as np
import pytest
from harness import Trial, all_cases
from networks import bits_of, classifier, losses, output_of, samples, start_python, trainer
from safetensors.numpy import save_file

import ferrule as fr
from ferrule.graph.files import container
from ferrule.optimizers import L1, SGD, Adam, AdamW, ByGlobalNorm, Group, RMSProp


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


def listing(graph):
    return str(fr.InferenceGraph(graph, device="cpu")._main().executable.function)


def test_every_case_loads_as_the_same_function(path):
    for case in all_cases():
        graph = Trial(case).graph
        graph.save(path)
        loaded = fr.Graph.load(path)
        assert listing(loaded) == listing(graph), case
        assert bits_of(loaded.state_dict()) == bits_of(graph.state_dict()), case


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_a_loaded_graph_gives_the_same_results(dtype, path, device):
    graph, _ = classifier(dtype=dtype)
    graph.parameters.select("first.*").freeze()
    graph.save(path)
    loaded = fr.Graph.load(str(path))
    results = [bits_of(fr.InferenceGraph(x, device=device).execute(samples())) for x in (graph, loaded)]
    assert results[0] == results[1]
    assert [x.trainable for x in loaded.parameters.values()] == [x.trainable for x in graph.parameters.values()]


def test_a_loaded_graph_can_grow(path):
    graph = fr.Graph()
    graph.output("y", fr.layers.FullyConnected(2)(graph.input("x", (2,))))
    graph.save(path)
    loaded = fr.Graph.load(path)
    fr.layers.FullyConnected(2)(loaded.outputs["y"])
    assert len(loaded.parameters) == 4


def test_states_and_their_assignments_are_saved(path, device):
    graph = fr.Graph()
    count, pair = graph.state("count", (2,), "int32", init=5), graph.state("pair", (2,), init=[1, 2])
    graph.assign(count, count + 1)
    graph.output("y", count * pair)
    graph.save(path)
    inference = fr.InferenceGraph(fr.Graph.load(path), device=device)
    assert [list(inference.execute({})["y"]) for _ in range(2)] == [[5, 10], [6, 12]]


OPTIMIZERS = [
    Adam(0.05),
    SGD(fr.schedules.cosine(0.1, 10, warmup=4), momentum=0.9, nesterov=True, regularization=L1(0.01)),
    AdamW(0.05, amsgrad=True, clipping=ByGlobalNorm(0.5), groups=[Group("*.bias", rate_scale=2, weight_decay=0)]),
    RMSProp(centered=True, momentum=0.5, gradient_rescale=0.5),
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda optimizer: type(optimizer).__name__)
def test_a_run_resumes_bit_for_bit(optimizer, path, device):
    training = trainer(device, optimizer)
    losses(training)
    training.save(path)
    expected, weights = losses(training), bits_of(training.graph.state_dict())
    other = trainer(device, optimizer, seed=1)
    for restored in (training, other):
        restored.restore(path)
    for resumed in (fr.TrainingGraph.load(path, device=device), training, other):
        assert resumed.step_count == 3
        assert losses(resumed) == expected
        assert bits_of(resumed.graph.state_dict()) == weights


def test_fit_resumes_with_the_same_order_of_samples(path):
    def epoch(training):
        return training.fit(samples(24), epochs=1, batch_size=8, progress=False)["loss"]

    training, other = trainer("cpu"), trainer("cpu", seed=1)
    epoch(training)
    training.save(path)
    other.restore(path)
    assert epoch(training) == epoch(fr.TrainingGraph.load(path, device="cpu")) == epoch(other)


def test_a_run_resumes_in_a_new_process(path, device):
    graph = fr.Graph()
    training = fr.TrainingGraph(graph, graph.parameter("w", (), 1) * graph.input("x", ()), Adam(0.1), device=device)
    for _ in range(2):
        training.execute({"x": 1})
    training.save(path)
    code = """
import ferrule as fr
training = fr.TrainingGraph.load(sys.argv[1], device="cpu")
training.execute({"x": -1})
print(training.graph.parameters["w"].numpy())
"""
    assert float(output_of(start_python(code, path))) == pytest.approx(0.7738, abs=1e-4)


def test_a_changed_rate_and_a_selection_are_saved(path):
    training = trainer("cpu", parameters="last.*")
    training.learning_rate = 0.5
    training.save(path)
    loaded = fr.TrainingGraph.load(path, device="cpu")
    assert loaded.learning_rate == 0.5
    assert set(loaded.gradients(samples())) == {"last.weight", "last.bias"}


def test_a_users_code_must_be_passed_again(path):
    def halving(step):
        return 0.5**step

    training = trainer("cpu", SGD(halving))
    losses(training)
    training.save(path)
    with pytest.raises(fr.ArgumentError, match="'halving', which is your own code"):
        fr.TrainingGraph.load(path, device="cpu")
    assert losses(fr.TrainingGraph.load(path, device="cpu", optimizer=SGD(halving))) == losses(training)


def test_restoring_another_run_changes_nothing(path):
    training = trainer("cpu")
    before = bits_of(training.graph.state_dict())
    trainer("cpu", SGD(0.1), seed=1).save(path)
    with pytest.raises(fr.ArgumentError, match="Adam keeps 'mean', 'square'"):
        training.restore(path)
    graph = fr.Graph()
    fr.TrainingGraph(graph, graph.parameter("w", ()), Adam(), device="cpu").save(path)
    with pytest.raises(fr.UnknownNameError, match="another network"):
        training.restore(path)
    graph.save(path)
    with pytest.raises(fr.FileFormatError, match="no training run"):
        training.restore(path)
    assert bits_of(training.graph.state_dict()) == before


def damaged_copies(whole):
    generator = np.random.default_rng(0)
    yield from (whole[:length] for length in (0, 7, 8, 100, len(whole) // 2, len(whole) - 1))
    yield whole + b"\0"
    for place in [*range(40), *generator.integers(0, len(whole), 400)]:
        yield whole[:place] + bytes([whole[place] ^ 1 << generator.integers(8)]) + whole[place + 1 :]


def test_any_damage_is_noticed_and_changes_nothing(path):
    trainer("cpu", seed=1).save(path)
    training = trainer("cpu")
    before = bits_of(training.graph.state_dict())
    for contents in damaged_copies(path.read_bytes()):
        path.write_bytes(contents)
        for read in (fr.Graph.load, fr.TrainingGraph.load, training.restore):
            with pytest.raises(fr.FileFormatError, match=path.name):
                read(path)
    assert bits_of(training.graph.state_dict()) == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 99', "format version 99.*Upgrade"),
        ('"operation": "dropout"', '"operation": "novelty"', "'novelty', which this release lacks"),
        ('"rate"', '"speed"', "not valid"),
        ('"nodes"', '"knots"', "not valid"),
    ],
)
def test_a_description_from_another_release(old, new, message, path):
    classifier()[0].save(path)
    description, arrays = container.read(path)
    container.write(path, json.loads(json.dumps(description).replace(old, new)), arrays)
    with pytest.raises(fr.FileFormatError, match=message):
        fr.Graph.load(path)


def test_paths_that_cannot_be_used(tmp_path):
    graph, missing = classifier()[0], tmp_path / "missing" / "file"
    for use in (graph.save, fr.Graph.load, graph.load_state_dict):
        with pytest.raises(FileNotFoundError, match="missing") as raised:
            use(missing)
        assert isinstance(raised.value, fr.FerruleError)
        with pytest.raises(fr.FileAccessError, match=tmp_path.name):
            use(tmp_path)
        with pytest.raises(fr.DataTypeError, match="path"):
            use(3)


def test_a_save_that_fails_leaves_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    classifier()[0].save(path)
    old = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(fr.FileAccessError, match="No space"):
        classifier(seed=1)[0].save(path)
    assert path.read_bytes() == old
    assert list(path.parent.iterdir()) == [path]


def test_saving_over_the_file_that_was_loaded(path):
    graph = fr.Graph()
    graph.parameter("w", (3,), [4, 5, 6])
    graph.save(path)
    loaded = fr.Graph.load(path)
    loaded.save(path)
    assert list(loaded.state_dict()["w"]) == list(fr.Graph.load(path).state_dict()["w"]) == [4, 5, 6]


@pytest.mark.parametrize("kind", [float, np.float32, np.float64])
def test_an_infinite_setting_is_saved(kind, path):
    graph = fr.Graph()
    graph.output("y", fr.layers.Activation("clamp", 0, kind("inf"))(graph.input("x", (2,))))
    graph.save(path)
    assert listing(fr.Graph.load(path)) == listing(graph)


def test_a_loaded_graph_knows_the_names_of_its_outer_blocks(path):
    def block(x):
        return fr.layers.Sequential(fr.layers.Sequential(fr.layers.Sequential(fr.layers.FullyConnected(3))))(x)

    graph = fr.Graph()
    block(block(graph.input("x", (3,))))
    graph.save(path)
    loaded = fr.Graph.load(path)
    for each in (graph, loaded):
        block(each.inputs["x"])
    assert list(loaded.parameters) == list(graph.parameters)


def test_a_users_group_counts_as_their_code(path):
    class Biases(Group):
        def __init__(self):
            super().__init__("*.bias", rate_scale=2)

    optimizer = SGD(0.1, groups=[Biases()])
    trainer("cpu", optimizer).save(path)
    with pytest.raises(fr.ArgumentError, match="'Biases', which is your own code"):
        fr.TrainingGraph.load(path, device="cpu")
    assert fr.TrainingGraph.load(path, device="cpu", optimizer=optimizer).optimizer is optimizer


def test_a_type_or_a_name_that_cannot_pass(path):
    graph = fr.Graph()
    graph.parameter("w\ud800", (2,))
    with pytest.raises(fr.ArgumentError, match="not valid Unicode"):
        graph.save(path)
    save_file({"w": np.ones(2, ml_dtypes.float8_e4m3fn)}, path)
    with pytest.raises(fr.FileFormatError, match="'w' has the type F8_E4M3"):
        graph.load_state_dict(path)
