"""A graph's own methods, its descriptions for people, and tensors' descriptors, types and quantization."""

import operator
import shutil
import subprocess
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from harness import Case, assert_close, booleans, check, evaluate, integers, normal

import ferrule as fr
from ferrule import layers
from ferrule.core.errors import CompilerError
from ferrule.graph.operations import operation
from ferrule.layers import LSTM, BatchNormalization, FullyConnected, Loss, Sequential

X = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


def test_node_can_freeze_a_layer_and_give_a_loss_its_labels():
    g = fr.Graph(seed=0)
    x = g.input("x", (5, 4)) * g.parameter("gain", (), 1)
    hidden = g.node(Sequential(FullyConnected(3), BatchNormalization(), name="fixed"), x, disable_update=True)
    loss = g.node(Loss("mean_squared_error"), g.node(FullyConnected(4), hidden), loss_labels=g.input("y", (5, 4)))
    before = g.state_dict()
    fr.TrainingGraph(g, loss, fr.optimizers.SGD(0.1), device="cpu").execute({"x": X, "y": X})
    for name, values in g.state_dict().items():
        assert (values == before[name]).all() == name.startswith("fixed."), name


def test_disable_update_spares_a_parameter_that_is_a_source():
    g = fr.Graph()
    g.node(FullyConnected(2, name="fc"), g.parameter("latent", (3,)), disable_update=True)
    assert [name for name, x in g.parameters.items() if x.trainable] == ["latent"]


def own_methods(x, y, indices, condition):
    g = x.graph
    return (
        *g.split(x, 2, 1),
        *g.split(x, [1, 2]),
        g.concatenate([x, y], 1),
        g.reshape((5, -1), x),
        g.transpose((1, 0), x),
        g.select([x, y], condition),
        g.gather(1, x, indices),
        g.scatter(1, x, indices, y, "sum"),
    )


def torch_methods(x, y, indices, condition):
    parts = *x.chunk(2, 1), *x.split([1, 2]), torch.cat([x, y], 1), x.reshape(5, -1), x.T
    return *parts, torch.where(condition, x, y), x.gather(1, indices), y.scatter_add(1, indices, x)


def test_a_graphs_own_methods_match_pytorch(device):
    inputs = [normal(3, 5), normal(3, 5), integers(3, 5, high=5), booleans(3, 5)]
    check(Case("methods", own_methods, torch_methods, inputs), device)


def test_eval_computes_in_inference_mode(device):
    g = fr.Graph()
    y = layers.Dropout(0.5)(g.input("x", ("batch", 4))) + g.state("offset", (), init=2)
    g.input("unused", ())
    assert_close(y.eval({"x": X}, device=device), X + 2)
    assert g.arange(3).eval(device=device).numpy().tolist() == [0, 1, 2]


def test_summary_lists_layers_with_shapes_and_counts():
    g, shared = fr.Graph(), FullyConnected(100, name="wide")
    x = g.input("x", ("batch", 100))
    g.output("y", Sequential(fr.tanh, BatchNormalization(), name="block")(shared(shared(x))))
    g.parameters.select("wide.bias").freeze()
    rows = [line.split() for line in g.summary().replace(", ", ",").splitlines() if not line.startswith("-")]
    assert rows == [
        ["Name", "Kind", "Result", "Parameters"],
        ["x", "input", "float32[batch,100]"],
        ["wide", "FullyConnected", "float32[batch,100]", "10,100"],
        ["wide", "FullyConnected", "float32[batch,100]"],
        ["block", "tanh", "float32[batch,100]"],
        ["block.1", "BatchNormalization", "float32[batch,100]", "400"],
        ["Output", "y:", "float32[batch,100]"],
        ["10,500", "parameters,of", "which", "10,200", "train"],
    ]


ODD = 'a"]; b -> {c} \\N &lt; <b>é\\'


def odd_graph():
    g = fr.Graph()
    x = g.input(ODD, (2,))
    g.output("two\nlines", x.detach() * x)
    return g


def test_dot_dashes_stopped_gradients_and_escapes_text():
    lines = odd_graph().to_dot().splitlines()
    assert [line for line in lines if "dashed" in line] == ["  n0 -> n1 [style=dashed];"]
    assert {"  n0 -> n2;", "  n1 -> n2;", "  n2 -> o0;"} < set(lines)
    assert r'label="a\"]; b -> {c} \\N &amp;lt; <b>é\\\ninput\nfloat32[2]"' in lines[2]


def test_a_notebook_shows_the_summary_with_names_as_text():
    g = odd_graph()
    g.output("<script>", FullyConnected(3, name="</td>")(g.inputs[ODD]))
    page = ElementTree.fromstring(g._repr_html_())
    rows = [[cell.text or "" for cell in row] for row in page.iter("tr")]
    assert (rows[1], rows[-1]) == ([ODD, "input", "float32[2]", ""], ["</td>", "FullyConnected", "float32[3]", "9"])
    assert list(page.find("p").itertext()) == g.summary().splitlines()[-3:]


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_shows_names_as_they_are():
    svg = subprocess.run(["dot", "-Tsvg"], input=odd_graph().to_dot().encode(), capture_output=True, check=True).stdout
    texts = [element.text for element in ElementTree.fromstring(svg).findall(".//{*}text")]
    assert [text.replace("\xa0", " ") for text in texts[:3]] == [ODD, "input", "float32[2]"]


def test_global_seed_repeats_a_programs_graphs():
    def weights():
        return [fr.Graph().parameter("w", (3,)).numpy().tolist() for _ in range(2)]

    fr.set_seed(7)
    first = weights()
    fr.set_seed(7)
    assert fr.get_seed() == 7 and weights() == first and first[0] != first[1]
    assert fr.Graph(seed=1).seed == 1
    fr.set_seed(None)
    assert fr.get_seed() is None and weights() != first


def test_devices_lists_what_works(device):
    found = fr.devices()
    assert found[0] == fr.Device.cpu() and fr.Device(device) in found
    assert len(set(found)) == len(found) and (len(found) > 1) == (fr.Device.gpu() is not None)
    assert fr.Device.ane() is None


def test_descriptor_matches_numpy_and_packed_sequences():
    descriptor = fr.TensorDescriptor((3, 5, 2), "float16", sequence_lengths=[2, 4, 1])
    array = np.zeros((3, 5, 2), np.float16)
    assert (descriptor.ndim, descriptor.strides, descriptor.nbytes) == (3, array.strides, array.nbytes)
    packed = torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(array), [2, 4, 1], True, enforce_sorted=False)
    assert list(descriptor.batch_size_per_sequence_step) == packed.batch_sizes.tolist()
    assert not descriptor.sorted_sequences and fr.TensorDescriptor((2, 3), sequence_lengths=[3, 3]).sorted_sequences
    x = fr.Graph().input("x", descriptor)
    assert x.descriptor == descriptor and (-x).descriptor == fr.TensorDescriptor(x.shape, x.dtype)


def test_lstm_reads_lengths_from_the_descriptor(tmp_path):
    g = fr.Graph(seed=0)
    g.input("x", fr.TensorDescriptor((2, 5, 2), sequence_lengths=[3, 1]))
    g.save(tmp_path / "graph")
    x, lstm, feed = fr.Graph.load(tmp_path / "graph").copy().inputs["x"], LSTM(3), {"x": X.reshape(2, 5, 2)}
    described, given = fr.stack([lstm(x), lstm(x + 0, lengths=[3, 1])]).eval(feed, device="cpu")
    assert (described == given).all() and described[1, 0].all() and not described[1, 1:].any()


def test_lengths_that_would_be_lost_on_the_way_to_an_lstm_are_an_error():
    x = fr.Graph().input("x", fr.TensorDescriptor((2, 5, 2), sequence_lengths=[3, 1]))
    for source, batch_first in [(LSTM(2)(x), True), (x.swapaxes(0, 1), False)]:
        with pytest.raises(fr.ArgumentError, match="from the input 'x', whose sequence lengths"):
            LSTM(3, batch_first=batch_first)(source)
    assert LSTM(3)(x.graph.input("other", x.shape)).shape == (2, 5, 3)


def test_shapes_take_the_names_of_axes():
    g = fr.Graph()
    x = g.input("x", ("batch", 4))
    assert x.reshape("batch", 2, 2).shape == g.random_normal(("batch", 2, 2)).shape == (x.shape[0], 2, 2)
    with pytest.raises(fr.UnknownNameError, match="no input has the axis 'bach'"):
        g.random_uniform(("bach", 2))


def test_a_state_can_be_assigned_a_number():
    g = fr.Graph()
    is_first = g.output("is_first", g.state("is_first", (), init=1))
    g.assign(is_first, 0)
    inference = fr.InferenceGraph(g, device="cpu")
    assert [inference.execute({})["is_first"].item() for _ in range(2)] == [1, 0]


def test_members_of_enumerations_describe_themselves():
    assert fr.DeviceType("cpu").debug_description == "DeviceType.CPU"


def test_an_array_may_be_the_left_operand():
    g, left, right = fr.Graph(), np.int32([[5, 2], [3, 7]]), np.int32([[1, 2], [4, 3]])
    names = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne"
    functions, x = [getattr(operator, name) for name in names.split()], g.constant(right)
    results = [function(left, x).astype("float32") for function in functions] + [left.astype("f") @ x.astype("float32")]
    assert_close(fr.stack(results).eval(device="cpu"), np.stack([*(f(left, right) for f in functions), left @ right]))
    assert (np.float64(2) * x.astype("float16")).dtype == "float16" and len(x) == np.ndim(x) == 2


@pytest.mark.parametrize("function", [np.exp, np.sum, np.mean, np.maximum.reduce, len, float, int, round])
def test_what_needs_values_is_refused(function):
    with pytest.raises(fr.DataTypeError, match=r"until it|fixed length"):
        function(fr.Graph().input("x", ("batch",)))


def test_the_cpu_reads_wrapped_memory_in_place():
    memory, g = np.ones(2**20, np.float32).tobytes(), fr.Graph()
    g.output("sum", g.input("x", (2**20,)).sum())
    inference = fr.InferenceGraph(g, device="cpu")
    inference.compile()
    tracemalloc.start()
    try:
        assert inference.execute({"x": np.frombuffer(memory, np.float32)})["sum"].item() == 2**20
        assert tracemalloc.get_traced_memory()[1] + inference.device_memory_size < len(memory) / 4
    finally:
        tracemalloc.stop()


def test_has_valid_numerics(device):
    g = fr.Graph(dtype="bfloat16")
    weight = g.parameter("w", (2,), [1.0, 0.0])
    assert weight.has_valid_numerics and weight.eval(device=device).has_valid_numerics
    assert not (1 / weight).eval(device=device).has_valid_numerics
    assert weight.astype("int8").eval(device=device).has_valid_numerics
    weight.write([np.nan, 0])
    assert not weight.has_valid_numerics


INDICES = np.zeros((2, 4, 4), np.int64)
TWO_SOURCES = ("add", "subtract", "multiply", "divide", "pow", "min", "max", "multiply_no_nan", "divide_no_nan")
FORMS = {
    layers.Activation: lambda make, x: [make(kind)(x) for kind in layers.ActivationType],
    layers.Arithmetic: lambda make, x: [make(f)(*[x] * (1 + (f in TWO_SOURCES))) for f in layers.ArithmeticOperation],
    layers.Attention: lambda make, x: make()(x[None], x[None], x[None]),
    layers.Comparison: lambda make, x: [make(f)(*[x] * (2 - (f == "logical_not"))) for f in layers.ComparisonOperation],
    layers.Concatenation: lambda make, x: make()(x, x),
    layers.Convolution: lambda make, x: make(2, 1)(x),
    layers.Dropout: lambda make, x: make(0.5)(x),
    layers.Embedding: lambda make, x: make(3, 2)(x),
    layers.Gather: lambda make, x: make(0)(x, INDICES),
    layers.GroupNormalization: lambda make, x: make(2)(x),
    layers.Loss: lambda make, x: make("huber")(x, x),
    layers.MatMul: lambda make, x: make(alpha=0.5)(x, x),
    layers.Padding: lambda make, x: [make(kind, [(1, 1)])(x) for kind in layers.PaddingType],
    layers.Pooling: lambda make, x: [make(kind, 2)(x) for kind in layers.PoolingType],
    layers.Reduction: lambda make, x: [make(kind)(x) for kind in layers.ReductionType],
    layers.Reshape: lambda make, x: make([-1])(x),
    layers.RotaryEmbedding: lambda make, x: make()(x[None], np.arange(4)),
    layers.Scatter: lambda make, x: [make(0, kind)(x, INDICES, x) for kind in layers.ScatterReduction],
    layers.Selection: lambda make, x: make()(x, x, x),
    layers.Slice: lambda make, x: make([0] * 3, [1] * 3)(x),
    layers.Transpose: lambda make, x: make([2, 1, 0])(x),
    layers.Upsample: lambda make, x: [make(scale=2, mode=mode)(x) for mode in layers.SampleMode],
    layers.YOLOLoss: lambda make, x: make([(1, 1)])(*[fr.tile(x[None], (1, 3, 1, 1))] * 2),
} | dict.fromkeys([FullyConnected, LSTM, layers.MultiheadAttention, layers.Split], lambda make, x: make(2)(x))
CLASSES = [x for x in vars(layers).values() if isinstance(x, type) and issubclass(x, fr.Layer) and x is not Sequential]


@pytest.mark.parametrize("layer", CLASSES, ids=lambda layer: layer.__name__)
def test_supports_data_type_tells_what_a_layer_takes(layer):
    def takes(dtype):
        try:
            FORMS.get(layer, lambda make, x: make()(x))(layer, fr.Graph().input("x", (2, 4, 4), dtype))
        except fr.DataTypeError:
            return False
        return True

    assert [x for x in fr.DataType if layer.supports_data_type(x, "cpu")] == [x for x in fr.DataType if takes(x)]


CODES = {"int8": torch.qint8, "uint8": torch.quint8, "int32": torch.qint32}


@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
@pytest.mark.parametrize("dtype", CODES)
def test_quantize_matches_pytorch(dtype, device):
    values = np.concatenate([X * 20, [[0.125, 0.375, -0.125, 1e6], [-1e6, 0, 31.9, -32.1]]], dtype=np.float32)
    scales, biases = np.array([0.25, 0.5, 0.03, 2], np.float32), np.array([4, 0, 100, 7])

    def both_ways(x, scales):
        whole, each = x.quantize(dtype, 0.25, 4), x.quantize(dtype, scales, biases, axis=-1)
        return whole, each, whole.dequantize("float32", 0.25, 4), each.dequantize("float32", scales, biases, axis=1)

    x = torch.tensor(values)
    whole = torch.quantize_per_tensor(x, 0.25, 4, CODES[dtype])
    each = torch.quantize_per_channel(x, torch.tensor(scales), torch.tensor(biases), 1, CODES[dtype])
    actual = evaluate(both_ways, values, scales, device=device)
    assert actual[0].dtype == dtype
    assert_close(actual[0], whole.int_repr())
    small = np.abs(values) < 1e5  # Beyond 2^24, PyTorch's product with the reciprocal differs from the quotient.
    assert_close(actual[1][small], each.int_repr().numpy()[small])
    np.testing.assert_allclose(actual[2], whole.dequantize(), rtol=1e-6)
    np.testing.assert_allclose(actual[3], each.dequantize(), rtol=1e-6)


def test_ties_are_rounded_before_the_bias_is_added(device):
    """So does ONNX. PyTorch's vectorized kernel differs for an odd bias."""
    assert evaluate(lambda x: x.quantize("int8", 2, 3), [1, 3, -1], device=device).tolist() == [3, 5, 3]


def test_int32_codes_saturate_and_keep_a_large_bias_exact(device):
    codes = evaluate(lambda x: x.quantize("int32", 1, 2**30 + 1), [np.inf, -np.inf, 2, np.nan], device=device)
    assert codes.tolist() == [2**31 - 1, -(2**31), 2**30 + 3, 0]


REFUSALS = {
    "labels": (lambda g, x: g.node(FullyConnected(2), x, loss_labels=x), "unexpected keyword argument 'labels'"),
    "flag": (lambda g, x: g.node(FullyConnected(2), x, "no"), "disable_update must be True or False"),
    "foreign": (lambda g, x: fr.Graph().reshape((-1,), x), "another graph"),
    "select": (lambda g, x: g.select([x], x), "2 sources, but got 1"),
    "list": (lambda g, x: g.concatenate(x), "expected a list"),
    "split": (lambda g, x: g.split(x, 0), "sections must be at least 1"),
    "reduction": (lambda g, x: g.scatter(0, x, [[0] * 4], x, "mean"), "Choose one of 'none', 'sum'"),
    "eval": (lambda g, x: x.eval(), "input 'x' is missing"),
    "codes": (lambda g, x: x.quantize("int16", 1), "one of 'int8', 'uint8', 'int32'"),
    "floats": (lambda g, x: x.dequantize("float32", 1), "they are float32 and float32"),
    "scale": (lambda g, x: x.quantize("int8", 0), "scale must be above 0"),
    "tiny-scale": (lambda g, x: x.quantize("int8", 1e-60), "scale must be above 0"),
    "bias": (lambda g, x: x.quantize("uint8", 1, -1), "bias must be from 0 to 255"),
    "float-bias": (lambda g, x: x.quantize("int8", 1, 0.5), "bias is the integer"),
    "no-axis": (lambda g, x: x.quantize("int8", [1] * 4), "without axis="),
    "scales": (lambda g, x: x.quantize("int8", [1] * 4, axis=0), r"axis 0 of \(5, 4\) needs \(5,\)"),
    "lengths": (lambda g, x: fr.TensorDescriptor((2, 3), sequence_lengths=[1]), "one length for each sample"),
    "long": (lambda g, x: fr.TensorDescriptor((1, 3), sequence_lengths=[4]), "only 3 steps"),
    "two-types": (lambda g, x: g.input("y", x.descriptor, "int8"), "input 'y': dtype is int8"),
    "seed": (lambda g, x: fr.set_seed(-1), "seed must be at least 0"),
    "ane": (lambda g, x: fr.Device(fr.DeviceType.ANE), "neural engine"),
    "device": (lambda g, x: LSTM.supports_data_type("float32", "tpu"), "device must be"),
    "debugging": (lambda g, x: setattr(LSTM(1), "is_debugging_enabled", "yes"), "must be True or False"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals_add_nothing(name):
    attempt, message = REFUSALS[name]
    g = fr.Graph()
    x = g.input("x", (5, 4))
    with pytest.raises(fr.FerruleError, match=message):
        attempt(g, x)
    assert not g.parameters and not g.layers and list(g.inputs) == ["x"]


def test_an_operations_name_cannot_be_taken_twice():
    with pytest.raises(CompilerError, match="'matmul' already"):
        operation("matmul")


@pytest.mark.parametrize(
    "mistake",
    [lambda x: fr.split(x, 2**70), lambda x: fr.layers.Split(2**70)(x), lambda x: fr.layers.Dropout(10**400)(x)],
)
def test_an_absurdly_large_number_is_refused_at_once(mistake):
    with pytest.raises(fr.ArgumentError, match="must be at"):
        mistake(fr.Graph().input("x", (4,)))
