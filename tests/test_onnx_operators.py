"""What the node tests leave out: older opsets, named axes, functions, and gradients."""

import re
from pathlib import Path

import numpy as np
import pytest
from harness import assert_close
from onnx_text import compare, model, normal, run

import ferrule as fr
from ferrule.onnx.support import operator_table

SIZES = ({"n": 5, "m": 6}, {"n": 7, "m": 8})
IMAGE = "(float[2, 2, n, m] x) => (y)"
MATRIX = "(float[n, m] x) => (y)"
SHAPE = "s = Shape(x) n = Gather(s, zero) m = Gather(s, one)"
NUMBERS = {"zero": 0, "one": 1, "two": 2, "first": [0], "second": [1]}
FAR = 2**63 - 1


def gates(count, directions):
    shapes = {"w": (3 * count, 4), "r": (3 * count, 3), "b": (6 * count,)}
    return {name: normal(directions, *shape) / 2 for name, shape in shapes.items()}


def resize(attributes, scales=(1.5, 0.6), opset=19):
    return f"{IMAGE} {{ y = Resize<{attributes}>(x, roi, s) }}", opset, {"s": [1.0, 1, *scales], "roi": np.zeros(0)}


def placed(mode):
    return f'coordinate_transformation_mode="{mode}"'


CASES = {
    "softmax-11": (f"{IMAGE} {{ y = LogSoftmax<axis=2>(x) }}", 11, {}),
    "hardmax-11": (f"{IMAGE} {{ y = Hardmax(x) }}", 11, {}),
    "clip-9": (f"{MATRIX} {{ y = Clip<min=-0.5>(x) }}", 9, {}),
    "slice-9": (f"{MATRIX} {{ y = Slice<starts=[1, -3], ends=[-1, 1000]>(x) }}", 9, {}),
    "pad-10": (f"{MATRIX} {{ y = Pad<pads=[1, -1, 0, 2], value=3.0>(x) }}", 10, {}),
    "axes-11": (
        f"{MATRIX} {{ a = Unsqueeze<axes=[0, 3]>(x) b = Squeeze<axes=[0]>(a) y = ReduceSum<axes=[1]>(b) }}",
        11,
        {},
    ),
    "split-11": ("(float[n, 5] x) => (y, z) { y, z = Split<axis=1, split=[2, 3]>(x) }", 11, {}),
    "split-uneven": ("(float[n, m] x) => (y, z) { y, z = Split<num_outputs=2>(x) }", 18, {}),
    "top-9": ("(float[n, m] x) => (y, z) { y, z = TopK<k=3>(x) }", 9, {}),
    "top-many": ("(float[n, 40] x) => (y, z) { r = Round(x) y, z = TopK<largest=0>(r, k) }", 11, {"k": [20]}),
    "top-all": ("(float[n, m] x) => (y, z) { k = Shape<end=1>(x) y, z = TopK<axis=0>(x, k) }", 15, {}),
    "upsample-9": (f'{IMAGE} {{ y = Upsample<mode="linear">(x, s) }}', 9, {"s": [1, 1, 2, 1.5]}),
    "resize-10": (f"{IMAGE} {{ y = Resize(x, s) }}", 10, {"s": [1, 1, 2, 0.6]}),
    "resize-nearest": resize('mode="nearest"', opset=11),
    "resize-floor": resize(f'nearest_mode="floor", {placed("asymmetric")}', (2, 3)),
    "resize-linear": resize('mode="linear"'),
    "resize-doubled": resize(f'mode="linear", {placed("pytorch_half_pixel")}', (2, 2)),
    "resize-corners": resize(f'mode="cubic", {placed("align_corners")}'),
    "resize-antialias": resize('mode="linear", antialias=1', (0.5, 0.75)),
    "resize-by-float-sizes": (
        f"{IMAGE} {{ s = Shape(x) f = Cast<to=1>(s) g = Mul(f, factors) h = Floor(g) t = Cast<to=7>(h) "
        'y = Resize<mode="linear">(x, , , t) }',
        13,
        {"factors": [1, 1, 2, 0.5]},
    ),
    "convolution-lower": (
        f'{IMAGE} {{ y = Conv<auto_pad="SAME_LOWER", strides=[2, 3]>(x, w) }}',
        11,
        {"w": normal(3, 2, 2, 4)},
    ),
    "transposed-upper": (
        f'{IMAGE} {{ y = ConvTranspose<auto_pad="SAME_UPPER", strides=[2, 2]>(x, w, b) }}',
        11,
        {"w": normal(2, 3, 3, 4), "b": normal(3)},
    ),
    "transposed-lower": (
        f'{IMAGE} {{ y = ConvTranspose<auto_pad="SAME_LOWER", strides=[2, 1], group=2>(x, w) }}',
        11,
        {"w": normal(2, 3, 3, 2)},
    ),
    "pool-indices": (
        (
            "(float[2, 2, n, m] x) => (y, z) "
            "{ y, z = MaxPool<kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1>(x) }"
        ),
        12,
        {},
    ),
    "pool-overhang": (
        f"{IMAGE} {{ y = AveragePool<kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1>(x) }}",
        19,
        {},
    ),
    "pad-modes": (
        (
            '(float[n, m] x) => (a, b, c) { a = Pad<mode="edge">(x, p) b = Pad<mode="reflect">(x, p) '
            'c = Pad<mode="wrap">(x, p) }'
        ),
        19,
        {"p": [1, 2, 3, 0]},
    ),
    "pad-to-multiple": (
        (
            f"{MATRIX} {{ s = Shape(x) r = Mod(s, four) d = Sub(four, r) e = Mod(d, four) "
            f"p = Concat<axis=0>(zeros, e) y = Pad(x, p) }}"
        ),
        13,
        {"four": 4, "zeros": [0, 0]},
    ),
    "slice-to-the-ends": (
        f"{MATRIX} {{ y = Slice(x, starts, ends, , steps) }}",
        13,
        {"starts": [1, FAR], "ends": [FAR, -FAR], "steps": [2, -2]},
    ),
    "slice-back-from-before": (
        f"{MATRIX} {{ y = Slice(x, starts, ends, , steps) }}",
        13,
        {"starts": [-7], "ends": [-FAR], "steps": [-1]},
    ),
    "expand-as-pytorch": (
        f"{MATRIX} {{ s = Shape(x) t = Concat<axis=0>(more, s) minus = Constant<value_int=-1>() e = Equal(t, minus) "
        "u = Where(e, one, t) y = Expand(x, u) }",
        13,
        {"more": [-1, 2], "one": 1},
    ),
    "sizes-as-data": (
        f"(float[n, m] x) => (y, z, r) {{ {SHAPE} d = Sub(one, m) y = Div(d, two) f = Cast<to=1>(n) z = Sqrt(f) "
        "back = Neg(two) r = Range(n, d, back) }",
        13,
        NUMBERS,
    ),
    "product-of-sizes": (
        f"{IMAGE} {{ s = Shape<start=1>(x) p = ReduceProd(s) t = Concat<axis=0>(p, rest) y = Reshape(x, t) }}",
        15,
        {"rest": [-1]},
    ),
    "if-on-rank-and-size": (
        f"(float[n, 3] x) => (y) {{ {SHAPE} c = Greater(m, two) y = If(c) <then_branch = a () => (t) {{ t = Neg(x) }}, "
        "else_branch = b () => (e) { e = Abs(x) }> }",
        13,
        NUMBERS,
    ),
    "functions": (
        f"{MATRIX} {{ a = own.Outer<slope=0.5>(x, x) y = own.Outer(a) }}\n"
        '<domain: "own", opset_import: ["" : 18, "own" : 1]> Outer <slope: float = 0.25> (p, low) => (q) '
        "{ r = own.Inner<alpha: float = @slope>(p) q = Neg(r) }\n"
        '<domain: "own", opset_import: ["" : 18]> Inner <alpha> (p) => (q) { q = LeakyRelu<alpha: float = @alpha>(p) }',
        18,
        {},
    ),
    "standard-body": ("(float[n, 4, m] x) => (y) { y = MeanVarianceNormalization<axes=[0, 2]>(x) }", 18, {}),
    "scatter-rows": (
        '(float[n, 3] x, float[6, 3] u) => (y) { y = ScatterND<reduction="max">(x, i, u) }',
        18,
        {"i": [[0], [-1], [2], [0], [2], [2]]},
    ),
    "rnn": (
        (
            "(float[n, m, 4] x) => (y, h) "
            ""
            '{ y, h = RNN<hidden_size=3, direction="reverse", activations=["LeakyRelu"], '
            "activation_alpha=[0.3]>(x, w, r, b) }"
        ),
        14,
        gates(1, 1),
    ),
    "gru": (
        '(float[n, 2, 4] x) => (y, h) { y, h = GRU<hidden_size=3, direction="bidirectional">(x, w, r, b, lengths) }',
        14,
        gates(3, 2) | {"lengths": np.array([2, 5], np.int32)},
    ),
    "lstm": (
        "(float[n, 2, 4] x, float[2, 2, 3] h0, float[2, 2, 3] c0) => (y, h, c) "
        '{ y, h, c = LSTM<hidden_size=3, direction="bidirectional">(x, w, r, b, lengths, h0, c0, p) }',
        14,
        gates(4, 2) | {"lengths": np.array([4, 1], np.int32), "p": normal(2, 9)},
    ),
    "attention": (
        "(float[2, n, 16] q, float[2, n, 8] k, float[2, 2, m, 4] past) => (y, keys, values) "
        "{ y, keys, values = Attention<is_causal=1, q_num_heads=4, kv_num_heads=2>(q, k, k, , past, past) }",
        23,
        {},
    ),
    "rotary": (
        "(float[1, 2, n, 8] x) => (y) { s = Shape(x) n = Gather(s, two) r = Range(zero, n, one) "
        "p = Unsqueeze(r, first) "
        "y = RotaryEmbedding<interleaved=1, rotary_embedding_dim=6>(x, c, d, p) }",
        23,
        NUMBERS | {"c": normal(9, 3), "d": normal(9, 3, seed=1)},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_operator_matches_onnx_runtime(name, device):
    text, opset, initializers = CASES[name]
    compare(model(text, opset, **initializers), device, SIZES)


ROW = "(float[1, 1, n] x) => (y)"
KNOWN_ANSWERS = [
    ('Conv<auto_pad="SAME_UPPER">(x, w)', [1, 2, 3, 4], [1, 10], [21, 32, 43, 4]),
    ('Conv<auto_pad="SAME_LOWER">(x, w)', [1, 2, 3, 4], [1, 10], [10, 21, 32, 43]),
    ('Conv<auto_pad="SAME_UPPER", strides=[2]>(x, w)', [1, 2, 3, 4, 5, 6], [1, 1, 1], [6, 12, 11]),
    ("MaxPool<kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1>(x)", [1, 2, 3, 4, 5], [0], [1, 3, 5]),
    ("AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1>(x)", [2, 4, 9], [0], [3, 9]),
]


@pytest.mark.parametrize(("node", "x", "w", "expected"), KNOWN_ANSWERS)
def test_windows_at_the_edges(node, x, w, expected, device):
    (y,) = run(model(f"{ROW} {{ y = {node} }}", w=np.array([[w]], float)), device, x=np.array([[x]], np.float32))
    assert y.ravel().tolist() == expected


@pytest.mark.parametrize(("opset", "expected"), [(11, 0.125), (13, 0.25)])
def test_softmax_has_the_axis_of_its_opset(opset, expected):
    (y,) = run(model("(float[1, 2, 4] x) => (y) { y = Softmax(x) }", opset), x=np.zeros((1, 2, 4)))
    assert (y == expected).all()


def test_reshape_copies_a_length_for_zero_and_division_rounds_toward_zero(device):
    text = "(float[2, 3, 4] x, int64[4] a) => (y, q, known) { y = Reshape(x, s) q = Div(a, b) known = Div(c, b) }"
    proto = model(text, s=[0, -1], b=[2, 2, -2, -2], c=[-7, 7, -7, 7])
    y, quotient, known = run(proto, device, x=normal(2, 3, 4), a=[-7, 7, -7, 7])
    assert (y.shape, quotient.tolist(), known.tolist()) == ((2, 12), [-3, 3, 3, -3], [-3, 3, 3, -3])


def test_a_shape_chain_leaves_no_node_behind():
    text = (
        f"(float[n, m, 6] x) => (y) {{ {SHAPE} a = Mul(n, m) b = Unsqueeze(a, first) "
        f"t = Concat<axis=0>(b, rest) y = Reshape(x, t) }}"
    )
    graph = fr.onnx.load(model(text, **NUMBERS, rest=[2, -1]))
    n, m, _ = graph.inputs["x"].shape
    assert graph.outputs["y"].shape == (n * m, 2, 3)
    assert [node.operation for node in graph._nodes] == ["input", "reshape"]


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("count", [6, 18])
def test_top_elements_with_ties_infinities_and_nan(count, largest, device):
    x = np.array([np.inf, 1, np.nan, -np.inf, 1, -np.inf, np.nan, np.inf, 0] * 2, np.float32)
    keys = np.nan_to_num(x, nan=9, posinf=8, neginf=-8)
    proto = model(f"(float[18] x) => (y, at) {{ y, at = TopK<largest={largest}>(x, k) }}", k=[count])
    y, at = run(proto, device, x=x)
    assert at.tolist() == np.argsort(-keys if largest else keys, kind="stable")[:count].tolist()
    assert_close(y, x[at])


@pytest.mark.parametrize(
    ("text", "feed", "message"),
    [
        ("(float[3, 2] x, int64[1] i) => (y) { y = Gather(x, i) }", {"i": [3]}, "index"),
        ("(float[3, 2] x, int64[1, 2] i) => (y) { y = ScatterND(x, i, u) }", {"i": [[0, 2]]}, "index"),
        (
            "(float[3, 2] x, int64[1, 1] i) => (y) { v = Unsqueeze(u, first) y = ScatterElements(x, i, v) }",
            {"i": [[-4]]},
            "index",
        ),
        ("(float[n, 2] x) => (y, z) { y, z = TopK<axis=0>(x, four) }", {}, "shape"),
    ],
)
def test_a_run_out_of_range_fails(text, feed, message, device):
    with pytest.raises(fr.FerruleError, match=message):
        run(model(text, u=[1.0], first=[0], four=[4]), device, x=normal(3, 2), **feed)


def test_random_operators_have_their_distributions(device):
    text = (
        "(float[20000] x) => (u, g, b) { u = RandomUniformLike<low=2.0, high=4.0>(x) "
        "g = RandomNormal<shape=[20000], mean=1.0, scale=3.0>() b = Bernoulli(x) }"
    )
    uniform, gaussian, coins = run(fr.onnx.load(model(text), seed=0), device, x=np.full(20000, 0.3))
    assert 2 <= uniform.min() < 2.01 and 3.99 < uniform.max() <= 4
    np.testing.assert_allclose([gaussian.mean(), gaussian.std()], [1, 3], atol=0.08)
    assert set(coins) == {0, 1}
    np.testing.assert_allclose(min(coins.mean(), 1 - coins.mean()), 0.3, atol=0.015)


@pytest.mark.parametrize(("opset", "node"), [(10, "Dropout<ratio=0.25>(x)"), (13, "Dropout(x, rate, on)")])
def test_dropout_follows_the_mode_of_the_executable(opset, node, device):
    graph = fr.onnx.load(model(f"(float[4000] x) => (y) {{ y = {node} }}", opset, rate=0.25, on=True), seed=0)
    feed = {"x": np.ones(4000, np.float32)}
    assert (run(graph, device, **feed)[0] == 1).all()
    training = fr.TrainingGraph(graph, graph.constant(0.0), fr.optimizers.SGD(0), device=device, outputs=graph.outputs)
    y = training.execute(feed)["y"].numpy()
    np.testing.assert_allclose([(y == 0).mean(), y.max()], [0.25, 4 / 3], atol=0.03)


def test_the_docs_list_the_operators():
    """After a change, paste in the new table. Its last row is longer with a newer `onnx` package."""
    page = (Path(__file__).parent.parent / "docs" / "onnx.md").read_text(encoding="utf-8")
    ours, _, bodies = operator_table().rpartition("\n")
    assert ours in page
    assert all(name in page.partition(ours)[2] for name in re.findall(r"`.+?`", bodies))


def test_a_float16_softmax_rounds_once(device):
    x = (3 * normal(4, 50)).astype(np.float16)
    (y,) = run(model("(float16[4, 50] x) => (y) { y = Softmax(x) }"), device, x=x)
    powers = np.exp(x.astype(float))
    np.testing.assert_allclose(y, powers / powers.sum(1, keepdims=True), rtol=2**-11 * 1.01, atol=2**-24)
