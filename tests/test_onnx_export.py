"""What an exported file holds, how it is written, and what is refused."""

import importlib
import pkgutil

import numpy as np
import onnx
import pytest
from exported import Exported
from harness import assert_close
from networks import classifier, samples

import ferrule as fr
from ferrule import ir
from ferrule.ir.composite import Composite
from ferrule.ir.elementwise import Elementwise
from ferrule.ir.value import OPERATORS, Primitive
from ferrule.layers import (
    LSTM,
    Activation,
    Attention,
    BatchNormalization,
    Convolution,
    Dropout,
    Embedding,
    FullyConnected,
    GroupNormalization,
    InstanceNormalization,
    LayerNormalization,
    Padding,
    Pooling,
    RMSNormalization,
    RotaryEmbedding,
    Sequential,
    Softmax,
    Upsample,
)
from ferrule.onnx.exporting import saving
from ferrule.onnx.exporting.translation import FINAL, RULES

IMAGE, ROWS, SEQUENCE, HEADS = ("batch", 4, "height", "width"), ("batch", 4), ("batch", "length", 4), ("b", 2, "n", 4)
SPELLED = [
    (FullyConnected(3), ROWS, "Gemm"),
    (FullyConnected(3), SEQUENCE, "Transpose MatMul Add"),
    (Convolution(6, 3, stride=2, padding=1, groups=2), IMAGE, "Conv"),
    (Convolution(6, 4, padding="same"), IMAGE, "Conv"),
    (Convolution(6, 3, stride=2, padding=1, type="transposed", output_padding=1), IMAGE, "ConvTranspose"),
    (Pooling("max", 3, stride=2, padding=1), IMAGE, "MaxPool"),
    (Pooling("average", 3, stride=2, ceil_mode=True), IMAGE, "AveragePool"),
    (Pooling("l2_norm", 2), IMAGE, "LpPool"),
    (lambda x: x.mean((2, 3), keepdims=True), IMAGE, "GlobalAveragePool"),
    (Upsample(scale=2), IMAGE, "Resize"),
    (Upsample(scale=1.5, mode="linear"), IMAGE, "Resize"),
    (Padding("reflect", 1), IMAGE, "Pad"),
    (Padding("constant", 1, value=2), IMAGE, "Pad"),
    (BatchNormalization(), IMAGE, "BatchNormalization"),
    (InstanceNormalization(affine=True), IMAGE, "InstanceNormalization"),
    (GroupNormalization(2), IMAGE, "GroupNormalization"),
    (LayerNormalization(), SEQUENCE, "LayerNormalization"),
    (RMSNormalization(), SEQUENCE, "RMSNormalization"),
    (Softmax(operation="log_softmax"), ROWS, "LogSoftmax"),
    (
        Sequential(*map(Activation, ["gelu", "elu", "selu", "hard_swish", "soft_plus"])),
        ROWS,
        "Gelu Elu Selu HardSwish Softplus",
    ),
    (Sequential(Activation("relu", 0.1), Dropout(0.5), Activation("relun", 0, 6)), ROWS, "LeakyRelu Clip"),
    (lambda x: Attention(causal=True)(x, x, x), HEADS, "Attention"),
    (lambda x: Embedding(5, 3)(x.argmax(2)), SEQUENCE, "ArgMax Gather"),
    (lambda x: x[:, -1], SEQUENCE, "Slice Squeeze"),
    (lambda x: x.reshape(*x.shape[:2], 2, 2).transpose(0, 2, 1, 3) * 2, SEQUENCE, "Reshape Transpose Mul"),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def graph_of(function, shape, dtype="float32"):
    graph = fr.Graph(seed=0, dtype=dtype)
    graph.output("y", function(graph.input("x", shape, dtype)))
    return graph


def shape_of(value):
    return tuple(extent.dim_param or extent.dim_value for extent in value.type.tensor_type.shape.dim)


@pytest.mark.parametrize(("function", "shape", "operators"), SPELLED, ids=[row[2] for row in SPELLED])
def test_a_layer_is_the_operator_that_onnx_has_for_it(function, shape, operators, path):
    assert Exported(graph_of(function, shape), path).operators == operators.split()


@pytest.mark.parametrize(("layer", "shape"), [(LSTM(3, bidirectional=True), SEQUENCE), (RotaryEmbedding(), HEADS)])
def test_so_is_a_layer_whose_operands_need_arranging(layer, shape, path):
    assert type(layer).__name__ in Exported(graph_of(layer, shape), path).operators


def test_a_float16_network_stays_in_float16(path):
    network = Sequential(Convolution(4, 1), BatchNormalization(), Activation("relu"), FullyConnected(3), Softmax())
    operators = Exported(graph_of(network, ("batch", 4, 5), "float16"), path).operators
    assert operators == ["Conv", "BatchNormalization", "Relu", "Transpose", "MatMul", "Add", "Softmax"]


def test_a_product_with_two_uses_is_computed_once(path):
    def twice(x):
        y = Convolution(4, 1, bias=False)(x)
        return (y + x.graph.parameter("shift", (4, 1, 1))) * y

    assert Exported(graph_of(twice, IMAGE), path).operators.count("Conv") == 1


def test_names_and_axes_are_kept_and_only_needed_inputs_are_asked_for(path):
    graph, _ = classifier()
    graph.output("flat", graph.outputs["logits"].reshape(-1))
    model = Exported(graph, path).model
    assert [(x.name, shape_of(x)) for x in model.graph.input] == [("x", ("batch", 4))]
    assert [(y.name, shape_of(y)) for y in model.graph.output] == [("logits", ("batch", 3)), ("flat", ("3*batch",))]
    assert [node.name for node in model.graph.node][:2] == ["first/Gemm", "norm/BatchNormalization"]
    np.testing.assert_equal(
        {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}, graph.state_dict()
    )


def test_the_opset_is_no_newer_than_the_operators_need(path):
    layers = LayerNormalization(), RMSNormalization()
    assert [Exported(graph_of(x, ROWS), path).model.opset_import[0].version for x in layers] == [21, 23]


def test_outputs_may_be_inputs_parameters_constants_and_each_other(path):
    graph = fr.Graph()
    x, w = graph.input("x", ("n",)), graph.parameter("w", (2,), init=3)
    doubled = x * 2
    for name, y in {"x": x, "copy": x, "w": w, "a": doubled, "b": doubled, "one": graph.constant(1.0)}.items():
        graph.output(name, y)
    results = Exported(graph, path)({"x": np.float32([5])})
    np.testing.assert_equal(results, {"x": [5], "copy": [5], "w": [3, 3], "a": [10], "b": [10], "one": 1})


def test_an_input_may_give_only_a_length(path):
    graph = fr.Graph()
    graph.output("y", graph.arange((graph.input("x", ("n",)).shape[0] - 5) // 2 + 3))
    np.testing.assert_equal(Exported(graph, path)({"x": np.zeros(2, np.float32)})["y"], [0])


def test_tied_weights_are_stored_once(path):
    table = Embedding(1000, 64, name="table")
    model = Exported(graph_of(lambda x: table(x.argmax(1)) @ table.weight.T, ROWS), path).model
    assert [x.name for x in model.graph.initializer] == ["table.weight"]
    assert path.stat().st_size < 1000 * 64 * 4 + 1000


@pytest.mark.parametrize("name", ["a b/c:0", 'é"\n\\', "Constant", "x/Add", "0", "😀" * 300])
def test_names_of_any_spelling(name, path):
    graph = fr.Graph()
    x = graph.input(name, (name,))
    graph.output(f"{name}_1", x + graph.parameter(f"{name}_2", (), init=2) + 1 + x.shape[0])
    model = Exported(graph, path)
    np.testing.assert_equal(model({name: np.float32([4])}), {f"{name}_1": [8]})
    assert shape_of(model.model.graph.output[0]) == (name,)


def test_a_long_chain_meets_no_recursion_limit(path):
    def chain(x):
        for _ in range(2000):
            x = x.T + 1
        return x

    fr.onnx.save(graph_of(chain, (2, 3)), path)
    assert sum(node.op_type == "Add" for node in onnx.load(path).graph.node) == 2000


def test_a_file_loads_again_with_the_same_parameters_trainable(path):
    graph, _ = classifier()
    graph.output("scaled", graph.outputs["logits"] * graph.parameter("temperature", (), init=2) + [1.0, 2, 3])
    graph.parameters.select("first.*").freeze()
    expected = Exported(graph, path)(samples())
    loaded = fr.onnx.load(path)
    assert {n: x.trainable for n, x in loaded.parameters.items()} == {
        n: x.trainable for n, x in graph.parameters.items()
    }
    size = path.stat().st_size
    for name, actual in Exported(loaded, path)(samples()).items():
        assert_close(actual, expected[name])
    assert path.stat().st_size < 1.1 * size


def test_a_loop_over_a_named_axis_loads_again(path, device):
    graph = graph_of(LSTM(3, bidirectional=True, output_activation="soft_sign", name="cell"), SEQUENCE)
    graph.output("gradient", fr.gradient(graph.outputs["y"], graph.parameters["cell.weight_hh_l0"]))
    model = Exported(graph, path)
    assert "Scan" in model.operators
    loaded = fr.onnx.load(path)
    loaded.output("again", fr.gradient(loaded.outputs["y"], loaded.parameters["cell.weight_hh_l0"]))
    loaded.save(path.with_suffix(".safetensors"))
    inference = fr.InferenceGraph(fr.Graph.load(path.with_suffix(".safetensors")), device=device)
    for length in (5, 7):
        feed = {"x": np.random.default_rng(0).standard_normal((2, length, 4), np.float32)}
        expected, actual = model(feed), inference.execute(feed)
        for ours, theirs in {"y": "y", "gradient": "gradient", "again": "gradient"}.items():
            assert_close(actual[ours], expected[theirs])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("new = Gather(table, element)", "check indices"),
        ("noise = RandomUniform<shape=[1]>() new = Add(old, noise)", "random numbers"),
        ("new = Concat<axis=0>(old, old)", "shape or type of its states"),
    ],
)
def test_what_such_a_loop_cannot_do_is_refused(step, message):
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21]>
        g (float[1] first, float[3] table, int64[n, 1] x) => (float[1] y) {{
            y = Scan<num_scan_inputs=1, body=b (float[1] old, int64[1] element) => (float[1] new) {{
                {step}
            }}>(first, x)
        }}"""
    )
    with pytest.raises(fr.UnsupportedError, match=rf"Scan.*{message}"):
        fr.onnx.load(model)


def test_a_loop_without_states_is_exported_again(path):
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21]> g (float[n, 2] x) => (float[2, n] y) {
            y = Scan<num_scan_inputs=1, scan_output_axes=[1], scan_input_directions=[1],
                body=b (float[2] element) => (float[2] out) { out = Neg(element) }>(x)
        }"""
    )
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.testing.assert_equal(Exported(fr.onnx.load(model), path)({"x": x})["y"], -x[::-1].T)


def test_a_custom_kernel_is_refused_by_name(path):
    class Twice(fr.kernels.UserKernel):
        def code(self, k, x, y):
            y[k.lane] = 2 * x[k.lane]

    with pytest.raises(fr.UnsupportedError, match=r"Twice.*custom kernel"):
        fr.onnx.save(graph_of(Twice(), (4,)), path)
    assert not path.exists()


@pytest.fixture
def large(monkeypatch):
    """A graph whose weights pass the limit on the size of a file."""
    monkeypatch.setattr(saving, "LARGEST_FILE", 20_000)
    return graph_of(Sequential(FullyConnected(100, name="a"), FullyConnected(101, name="b")), ROWS)


def files_beside(path):
    return sorted(file.name for file in path.parent.iterdir())


def test_weights_that_do_not_fit_go_into_a_second_file(large, path):
    x, weights = samples()["x"], list(large.state_dict().values())
    large.output("shifted", large.inputs["x"][:, :1] + np.arange(1000, dtype=np.float32))
    results = Exported(large, path)({"x": x})
    assert_close(results["y"], (x @ weights[0].T + weights[1]) @ weights[2].T + weights[3])
    assert_close(results["shifted"], x[:, :1] + np.arange(1000))
    assert files_beside(path) == ["model.onnx", "model.onnx.data"]
    assert path.stat().st_size < 2500


def test_a_model_can_be_saved_over_the_files_that_it_was_loaded_from(large, path):
    expected = Exported(large, path)(samples())
    loaded = fr.onnx.load(path)
    for data in ("model.onnx.1.data", "model.onnx.data"):
        np.testing.assert_equal(Exported(loaded, path)(samples()), expected)
        assert files_beside(path) == ["model.onnx", data]
    np.testing.assert_equal(loaded.state_dict(), large.state_dict())
    fr.onnx.save(classifier()[0], path)
    assert files_beside(path) == ["model.onnx"]


def test_weights_of_another_model_are_left_alone(large, path):
    path.with_name("model.onnx.data").write_text("another model's")
    for _ in range(2):
        Exported(large, path)
    assert path.with_name("model.onnx.data").read_text() == "another model's"


@pytest.mark.parametrize("shape", [(2,), (1000,)], ids=["inside", "outside"])
def test_a_failed_save_leaves_the_old_model(large, path, shape):
    def fail(generator, shape):
        raise OSError(28, "No space left on device")

    fr.onnx.save(large, path)
    before = {name: path.with_name(name).read_bytes() for name in files_beside(path)}
    large.output("late", large.parameter("late", shape, init=fail))
    with pytest.raises(fr.FileAccessError, match="No space"):
        fr.onnx.save(large, path)
    assert {name: path.with_name(name).read_bytes() for name in files_beside(path)} == before


def test_refusals(path):
    with pytest.raises(fr.DataTypeError, match="expected a Graph"):
        fr.onnx.save(path, classifier()[0])
    with pytest.raises(fr.DataTypeError, match="expected the path"):
        fr.onnx.save(classifier()[0], None)
    with pytest.raises(fr.ArgumentError, match="nothing to export"):
        fr.onnx.save(fr.Graph(), path)
    with pytest.raises(FileNotFoundError, match="absent"):
        fr.onnx.save(classifier()[0], path / "absent")
    with pytest.raises(fr.FileAccessError, match="directory"):
        fr.onnx.save(classifier()[0], path.parent)
    for name, message in {"x": "two of .* are called 'x'", "\udc80": "not valid Unicode"}.items():
        graph = fr.Graph()
        graph.output(name, graph.input("x", (2,)) + 1)
        with pytest.raises(fr.ArgumentError, match=message):
            fr.onnx.save(graph, path)
    assert files_beside(path) == []


NEVER_LOWERED = {
    *("Inline", "Scheduled", "Bundle", "OneOfSeveral", "View", "Elementwise", "Where", "_Marked"),  # Bases.
    *("State", "_Placeholder"),  # Replaced before any rule.
    *("Covering", "ScatterRows", "AttendOneByOne", "WriteSlice"),  # Made only for a back end.
    *("Strided", "Argument", "Bitcast"),  # Made only for arrays.
    "AllReduce",  # Made only for training.
}


def test_every_primitive_has_a_rule_or_a_decomposition():
    modules = [importlib.import_module(f"ferrule.ir.{module.name}") for module in pkgutil.iter_modules(ir.__path__)]
    kinds = {x for module in modules for x in vars(module).values() if isinstance(x, type) and issubclass(x, Primitive)}
    covered = (Composite, *FINAL, *(kind for kind in RULES if isinstance(kind, type)))
    assert {kind.__name__ for kind in kinds - {Primitive} if not issubclass(kind, covered)} == NEVER_LOWERED
    assert [op for op in OPERATORS.values() if isinstance(op, Elementwise) and op not in RULES] == []


@pytest.mark.slow
def test_more_than_two_gibibytes_of_weights(path):
    graph, row = fr.Graph(), np.arange(2**14, dtype=np.float32)
    tables = [graph.parameter(name, (2**14 + 1, 2**14), lambda _, shape: np.broadcast_to(row, shape)) for name in "ab"]
    index = graph.input("i", (), "int64")
    graph.output("y", tables[0][index] + tables[1][index])
    fr.onnx.save(graph, path)
    assert path.with_name("model.onnx.data").stat().st_size > 2**31
    del graph, tables, index
    (y,) = pytest.importorskip("onnxruntime").InferenceSession(path).run(None, {"i": np.array(2**14)})
    assert np.array_equal(y, 2 * row) and np.array_equal(fr.onnx.load(path).parameters["b"].numpy()[-1], row)
