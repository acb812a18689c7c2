"""A user's mistake is a `FerruleError` that names the culprit, and it changes nothing."""

import numpy as np
import pytest
from networks import bits_of, classifier, function_of, losses, samples, trainer

import ferrule as fr
from ferrule.graph.files import checkpoints
from ferrule.layers import Activation, Convolution, Dropout, FullyConnected, Loss, Pooling, Sequential, Softmax
from ferrule.optimizers import SGD, Adam, ByNorm, ByValue

GOOD = samples()
BAD_CALLS = {
    "width": ({"x": np.zeros((8, 5))}, ValueError, r"input 'x' must have shape \(batch, 4\), but has \(8, 5\)"),
    "rank": ({"x": np.zeros(4)}, ValueError, r"input 'x' must have shape \(batch, 4\), but has \(4,\)"),
    "batch": ({"y": np.zeros(7, int)}, ValueError, r"'y'.*'batch' 7 long.*'x' it is 8"),
    "one-sample": (samples(1), ValueError, "norm: .*needs more than one value"),
    "floats": ({"y": np.zeros(8)}, TypeError, "input 'y': expected int64 values, but got float64"),
    "complex": ({"x": np.zeros((8, 4), complex)}, TypeError, "input 'x': .*complex128"),
    "text": ({"x": "image.png"}, TypeError, "input 'x': .*str"),
    "none": ({"x": None}, TypeError, "input 'x': .*NoneType"),
    "ragged": ({"x": [[1], [1, 2]]}, TypeError, "input 'x': expected an array"),
    "tensor": ({"x": fr.Graph().input("x", (8, 4))}, TypeError, "input 'x': .*no values until"),
    "overflow": ({"y": np.full(8, 2**63, np.uint64)}, ValueError, f"input 'y': .*{2**63} does not fit in int64"),
    "unknown": ({"z": 0}, KeyError, "no input 'z'. Its inputs are 'x', 'y'"),
    "label": (
        {"y": [0] * 7 + [3]},
        IndexError,
        r"criterion: label 3 \(from input 'y'\) .* from 0 to 2",
    ),
    "negative-label": ({"y": [-1] + [0] * 7}, IndexError, "label -1 "),
    "label-that-wraps": ({"y": [2**32] * 8}, IndexError, f"label {2**32} "),
}


def everything(training):
    """The weights, statistics, slots and counters."""
    private = checkpoints._private_storages(training)
    return bits_of(training.graph.state_dict() | {name: storage.read() for name, storage in private.items()})


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_failed_step_changes_nothing(name, device):
    changes, builtin, message = BAD_CALLS[name]
    training, twin = trainer(device), trainer(device)
    assert losses(training) == losses(twin)
    before = everything(training)
    with pytest.raises(builtin, match=message) as raised:
        training.execute(GOOD | changes)
    assert isinstance(raised.value, fr.FerruleError)
    assert everything(training) == before
    assert losses(training) == losses(twin)


@pytest.mark.parametrize("disabled", ["", "simplify", "fuse", "prepare,reuse"])
def test_a_check_that_comes_last_still_undoes_the_step(disabled, device, monkeypatch):
    monkeypatch.setenv("FERRULE_DISABLE", disabled)
    graph, loss = classifier()
    total, logits = graph.state("total", (3,)), graph.outputs["logits"]
    graph.assign(total, total + logits.sum(0))
    derived = fr.gradient(loss, graph.inputs["x"]).argmax(1) * graph.input("factor", (), "int64")
    outputs = {"late": Loss("softmax_cross_entropy", name="late")(logits + total, derived)}
    training = fr.TrainingGraph(graph, loss, Adam(), device=device, outputs=outputs)
    training.execute(GOOD | {"factor": 0})
    before = everything(training)
    with pytest.raises(fr.OutOfRangeError, match="late: label"):
        training.execute(GOOD | {"factor": 9})
    assert everything(training) == before


@pytest.mark.parametrize("method", ["execute", "gradients", "evaluate"])
def test_every_way_to_run_checks_names_and_labels(method, device):
    run = getattr(trainer(device), method)
    with pytest.raises(fr.UnknownNameError, match="input 'y' is missing"):
        run({"x": GOOD["x"]})
    with pytest.raises(fr.UnknownNameError, match="no input 'labels'"):
        run({"x": GOOD["x"], "labels": GOOD["y"]})
    with pytest.raises(fr.DataTypeError, match="must map"):
        run(GOOD["x"])
    with pytest.raises(fr.OutOfRangeError, match="label 5"):
        run(GOOD | {"y": np.full(8, 5)})


def test_sizes_that_only_a_call_can_check(device):
    with pytest.raises(fr.ShapeError, match=r"pool: a window that covers 3 does not fit.*length is 2"):
        function_of(Pooling("max", 3, name="pool"), (1, 1, "length"), device)(np.zeros((1, 1, 2)))
    with pytest.raises(fr.ShapeError, match=r"cannot reshape.*length is 5"):
        function_of(lambda x: x.reshape(-1, 2), ("length",), device)(np.zeros(5))
    with pytest.raises(fr.ShapeError, match=r"index 5 is outside.*length is 5"):
        function_of(lambda x: x[5], ("length",), device)(np.zeros(5))


def on(shape, function, dtype="float32"):
    return lambda: function(fr.Graph().input("x", shape, dtype))


BAD_GRAPHS = [
    (on((2, 3), lambda x: x + x.T), r"\(2, 3\) and \(3, 2\) do not broadcast"),
    (on((2, 3), lambda x: x @ x), r"cannot multiply matrices of shapes \(2, 3\) and \(2, 3\)"),
    (on((2, 3), lambda x: x.reshape(4, -1)), r"cannot reshape \(2, 3\)"),
    (on((2, 3), lambda x: x.sum(2)), "axis 2 does not exist"),
    (on((2, 3), lambda x: x[2]), "index 2 is outside axis 0"),
    (on((2, 3), lambda x: x & x), "takes integers or Booleans, but got float32"),
    (on((2, 3), lambda x: x.astype("complex64")), "no tensor can have it"),
    (on((), bool), "no truth value"),
    (on((), lambda x: x + 300, "uint8"), "300 does not fit in uint8"),
    (on((), lambda x: x + fr.Graph().input("x", ())), "different graphs"),
    (on((), lambda x: x.graph.input("x", ())), "input 'x': the graph has an input of that name"),
    (on((), lambda x: x.graph.output("y", 1.0)), "output 'y': expected a tensor"),
    (on((), lambda x: x.graph.input("z", (-1, 3))), "input 'z': a length must be at least 0"),
    (on((), lambda x: x.graph.input("z", (None, 3))), "(?s)input 'z': a length must be an integer.*such as 'batch'"),
    (on(("n",), lambda x: x.graph.parameter("w", x.shape)), "w: .*named axis"),
    (on((), lambda x: x.graph.parameter("w", (2,), np.zeros(3))), r"w: expected values of shape \(2,\)"),
    (on((), lambda x: x.graph.parameter("w", (2,), "he")), "w: 'he' is not .*'xavier'"),
    (on((), lambda x: x.graph.parameters["w"]), "no parameter 'w'"),
    (on((2, "n"), FullyConnected(3, name="fc")), "fc: .*must be fixed"),
    (on((2, 3), FullyConnected(3, name="fc"), "int32"), "fc: the input must hold floats"),
    (on((2, 3), Softmax(axis=2, name="soft")), "soft: axis 2"),
    (on((2, 3), Convolution(3, 1, name="conv")), r"conv: .*\(batch, channels, ...\), but has \(2, 3\)"),
    (on((2, 3, 2), Convolution(3, 3, name="conv")), "conv: a window that covers 3 does not fit"),
    (on((2, 3, 5), Convolution(4, 3, groups=2, name="conv")), "conv: 2 groups cannot share the 3 channels"),
    (on((2, 3, 5), Convolution(4, (3, 3), name="conv")), "conv: kernel_size is .*1 spatial"),
    (on((2, 3, 5), Convolution(4, 3, type="depthwise", name="conv")), "conv: .*multiple"),
    (on((2, 3, 5), Convolution(4, 3, type="transposed", output_padding=1, name="up")), "up: output_padding"),
    (on((2, 3, 5), Pooling("max", 2, padding=2, name="pool")), "pool: padding 2"),
    (on((4, 1), lambda x: Loss("huber", name="loss")(x, x[:, 0])), r"loss: the labels have shape \(4,\)"),
    (on((4, 3), lambda x: Loss("softmax_cross_entropy")(x, x[:, 0])), "class indices must be integers"),
    (on((4, 3), lambda x: Loss("softmax_cross_entropy", class_weights=[1, 2])(x, x)), "2 class weights"),
    (on((4, 3), lambda x: Loss("huber", name="loss")(x)), "loss: .*missing.*'labels'"),
    (on((4, 3), lambda x: Softmax(name="soft")(x, axis=0)), "soft: .*'axis'"),
    (on((4,), lambda x: fr.TrainingGraph(x.graph, x, SGD(1))), r"must be a scalar, but has shape \(4,\)"),
    (on((), lambda x: fr.TrainingGraph(x.graph, x, SGD)), "expected an optimizer"),
    (on((), lambda x: fr.TrainingGraph(fr.Graph(), x, SGD(1))), "belongs to another graph"),
    (on((), lambda x: fr.InferenceGraph(x.graph)), "nothing to compute"),
    (on((), lambda x: fr.InferenceGraph(x.graph, outputs=[x])), "outputs must map names"),
    (on((), lambda x: fr.InferenceGraph(x.graph, threads=0)), "threads must be at least 1"),
    (lambda: FullyConnected(3)(np.zeros(3)), "FullyConnected: expected a tensor, but got ndarray"),
    (lambda: FullyConnected(2.5), "features must be an integer"),
    (lambda: Activation("swish"), "'swish' is not .*'silu'"),
    (lambda: Activation("sigmoid", 2), "has no setting a"),
    (lambda: Activation("clamp", np.zeros(2)), "a must be a number"),
    (lambda: Dropout(1), "rate must be at least 0 and below 1"),
    (lambda: Convolution(3, 3, padding="full"), "padding must be"),
    (lambda: Convolution(3, 3, stride=0), "stride must be at least 1"),
    (lambda: Loss("hinge", delta=2), "delta has no effect on hinge"),
    (lambda: Sequential([Softmax()]), "separate arguments"),
    (lambda: Sequential(Softmax())[1], "Sequential has 1 layers"),
    (lambda: SGD(-1), "learning_rate must be at least 0"),
    (lambda: SGD(1, nesterov=True), "needs a momentum"),
    (lambda: SGD(1, clipping=1.0), "clipping must be"),
    (lambda: Adam(weight_decay=0.1), "Adam: it has no setting 'weight_decay'"),
    (lambda: Adam(beta2=1), "beta2 must be"),
    (lambda: ByValue(1, -1), "high must be at least 1"),
    (lambda: ByNorm(0), "limit must be above 0"),
    (lambda: fr.schedules.cosine(1, 10, warmup=10), "warmup must be fewer"),
    (lambda: fr.Graph(dtype="int32"), "must be floats"),
    (lambda: classifier()[0].parameters.select("*", exclude=1), "a glob"),
    (lambda: trainer("cpu").compile({"bach": 4}), "needs a size for each of the axes 'batch'"),
]


@pytest.mark.parametrize(("build", "message"), BAD_GRAPHS, ids=[message for _, message in BAD_GRAPHS])
def test_a_mistake_shows_while_building(build, message):
    with pytest.raises(fr.FerruleError, match=message):
        build()


def test_a_layer_that_fails_leaves_the_graph_and_itself_usable():
    graph = fr.Graph()
    block = Sequential(FullyConnected(3), Pooling("max", 2))
    flat, image = graph.input("flat", (2, 4)), graph.input("image", (2, 2, 5))
    with pytest.raises(fr.ShapeError, match="1: the input must have shape"):
        block(flat)
    assert not graph.parameters
    assert block(image).shape == (2, 2, 1)
    assert {name: x.shape for name, x in graph.parameters.items()} == {"0.weight": (3, 5), "0.bias": (3,)}


@pytest.mark.parametrize(
    ("write", "name", "advice"),
    [
        (lambda path: np.savez(path, w=np.ones(2)), "weights.npz", "zip archive.*np.load or torch.load"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "x.safetensors", "git lfs pull"),
        (lambda path: fr.onnx.save(classifier()[0], path), "model.ONNX", "fr.onnx.load"),
    ],
)
def test_a_file_of_another_kind_is_named_as_that(write, name, advice, tmp_path):
    write(tmp_path / name)
    for read in (fr.Graph.load, classifier()[0].load_state_dict):
        with pytest.raises(fr.FileFormatError, match=advice):
            read(tmp_path / name)


def test_a_name_does_not_make_a_file_onnx(tmp_path, caplog):
    classifier()[0].save(tmp_path / "model.onnx")
    assert "fr.onnx.save writes ONNX" in caplog.text
    assert "logits" in fr.Graph.load(tmp_path / "model.onnx").outputs


def test_a_schedule_is_checked_when_it_is_given():
    with pytest.raises(fr.DataTypeError, match="Adam: a schedule must take one argument"):
        Adam(lambda: 0.1)


def test_layers_show_as_they_are_written():
    network = Sequential(FullyConnected(2, name="fc"), Activation("relu", 0.1))
    assert repr(eval(repr(network))) == repr(network) and "type='relu'" in repr(network)
