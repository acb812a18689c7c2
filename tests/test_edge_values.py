"""Small inputs on which a graph compiler is prone to go wrong, with and without its rewrites."""

from functools import partial

import numpy as np
import pytest
from harness import evaluate
from networks import function_of
from numpy import inf, nan

import ferrule as fr
from ferrule.layers import Activation, BatchNormalization, Convolution, FullyConnected, Loss, Pooling, Softmax


@pytest.fixture(params=["", "simplify,split,fuse,prepare,reuse"], ids=["optimized", "plain"])
def run(request, device, monkeypatch):
    monkeypatch.setenv("FERRULE_DISABLE", request.param)
    return partial(evaluate, device=device)


def assert_is(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, rtol=5e-5, atol=1e-30)


def with_gradient(function):
    def both(x, *others):
        y = function(x, *others)
        return y, fr.gradient(y, x)

    return both


def line(*values):
    return [[values]]


def test_strides_of_inputs_and_of_views(run):
    grid = np.arange(12, dtype=np.float32)
    assert_is(run(lambda a, b: a @ b, grid.reshape(3, 4)[::-1, ::-2], [1, 10]), [101, 57, 13])
    assert_is(run(lambda a, b: a.reshape(3, 4)[::-1, ::-2] @ b, grid, [1, 10]), [101, 57, 13])
    assert_is(run(lambda x: x.sum((2, 3)), grid.reshape(1, 2, 3, 2).transpose(0, 3, 1, 2)), [[30, 36]])


def test_positions_beyond_32_bits(device):
    def last_place(x):
        return (x.graph.arange(2**31 + 8) == x).argmax()

    assert evaluate(last_place, np.int64(2**31 + 7), device=device) == 2**31 + 7


def test_more_rows_than_a_grid_has(run):
    assert_is(run(Softmax(), np.zeros((70_000, 2), np.float32)), np.full((70_000, 2), 0.5))


def test_a_linear_layer_without_inputs_gives_its_bias(run):
    def linear(x):
        layer = FullyConnected(3)
        y = layer(x)
        layer.bias.write([1, 2, 3])
        return y

    assert_is(run(linear, np.zeros((2, 0), np.float32)), [[1, 2, 3], [1, 2, 3]])


def test_an_empty_axis_has_a_sum_but_no_maximum(run, device):
    empty = np.zeros((0, 3), np.float32)
    assert_is(run(lambda x: x.sum(0), empty), [0, 0, 0])
    with pytest.raises(fr.ShapeError, match="empty axis"):
        run(lambda x: x.max(0), empty)
    with pytest.raises(fr.ShapeError, match=r"empty axis.*rows is 0"):
        function_of(lambda x: x.max(0), ("rows", 3), device)(empty)


def test_a_sum_over_one_row_does_not_join_a_sum_over_columns(device, monkeypatch):
    monkeypatch.setenv("FERRULE_DISABLE", "simplify")
    graph = fr.Graph()
    x = graph.input("x", ("rows", 4))
    inference = fr.InferenceGraph(graph, device=device, outputs={"down": x.sum(0), "across": x.sum(1)})
    results = inference.execute({"x": [[0, 1, 2, 3]]})
    assert_is(results["down"], [0, 1, 2, 3])
    assert_is(results["across"], [6])


def test_an_empty_tensor_can_be_several_outputs(device):
    graph = fr.Graph()
    x = graph.input("x", (0, "n", 5))
    y = x.sum(2).reshape(x.shape[1], 0)
    results = fr.InferenceGraph(graph, device=device, outputs={"a": y, "b": y}).execute({"x": np.zeros((0, 3, 5))})
    assert [result.shape for result in results.values()] == [(3, 0), (3, 0)]


def test_a_mean_divides_by_the_real_batch_size(device):
    loss = function_of(lambda x: Loss("mean_squared_error")(x, x * 0), ("batch",), device)
    assert [float(loss(x)) for x in ([1, 2, 3, 4], [5], [3, 3, 3], [2] * 9)] == [7.5, 25, 9, 4]


def test_nan_is_passed_on(run):
    largest, place, rectified, pooled = run(
        lambda x: (x.max(), x.argmax(), Activation("relu")(x), Pooling("max", 2)(x)), line(2, nan, 7, 1)
    )
    assert_is([largest, place], [nan, 1])
    assert_is(rectified, line(2, nan, 7, 1))
    assert_is(pooled, line(nan, 7))


def test_nothing_overflows_inside_a_function(run):
    assert_is(run(Softmax(), [1000, 1001, -inf]), [0.26894, 0.73106, 0])
    assert_is(run(with_gradient(Activation("gelu_tanh")), [-40, 12, 200]), [[0, 12, 200], [0, 1, 1]])
    loss = with_gradient(Loss("sigmoid_cross_entropy", reduction="none"))
    assert_is(run(loss, [-150, 150], [1, 1]), [[150, 0], [-1, 0]])


def test_batch_statistics_need_two_values_and_are_unbiased(device):
    graph = fr.Graph()
    y = BatchNormalization(name="norm")(graph.input("x", ("batch", 1)))
    training = fr.TrainingGraph(graph, y.sum(), fr.optimizers.SGD(0), device=device, outputs={"y": y})
    with pytest.raises(fr.ShapeError, match=r"norm: .*needs more than one value"):
        training.execute({"x": [[1]]})
    assert_is(training.execute({"x": [[1], [5]]})["y"], [[-1], [1]])
    assert_is([graph.state_dict()[f"norm.running_{name}"] for name in ("mean", "var")], [[0.3], [1.7]])


def test_the_denominator_of_cross_entropy(run):
    labels = np.array([0, 1])
    loss, gradient = run(with_gradient(Loss("softmax_cross_entropy", ignore_index=1)), [[0, 0], [5, 1]], labels)
    assert_is(loss, np.log(2))
    assert_is(gradient, [[-0.5, 0.5], [0, 0]])
    assert_is(run(Loss("softmax_cross_entropy", class_weights=[1, 3]), [[0, 0], [2, 0]], labels), 1.7685)


def test_cross_entropy_of_masked_classes_and_of_a_sure_one(run):
    loss = with_gradient(Loss("softmax_cross_entropy", reduction="none", ignore_index=2))
    losses, gradient = run(loss, [[0, 0, -inf], [-inf, 0, 0], [0, 0, -inf], [30, 0, -inf]], np.array([0, 0, 2, 0]))
    assert_is(losses, [np.log(2), inf, 0, np.exp(-30)])
    assert_is(gradient[:3], [[-0.5, 0.5, 0], [-1, 0.5, 0.5], [0, 0, 0]])


def test_odd_padding_goes_after(run):
    def same(*weights, stride=1):
        return Convolution(1, len(weights), stride=stride, padding="same", bias=False, init=line(*weights))

    assert_is(run(same(1, 10), line(1, 2, 3, 4)), line(21, 32, 43, 4))
    assert_is(run(same(1, 1, 1, stride=2), line(1, 2, 3, 4, 5, 6)), line(6, 12, 11))


def test_the_last_window_of_a_pool(run):
    assert_is(run(Pooling("max", 2, padding=1, ceil_mode=True), line(1, 2, 3, 4, 5)), line(1, 3, 5))
    assert_is(run(Pooling("average", 2, ceil_mode=True), line(2, 4, 9)), line(3, 9))


def test_sums_are_at_least_float32(run):
    assert run(lambda x: x.mean(), np.full(1000, 300, np.float16)) == 300
    assert run(lambda x: x.sum(), np.ones(1024, "bfloat16")) == 1024
    almost_ones = np.full((64, 64), 1 + 2**-12, np.float32)
    np.testing.assert_array_equal(run(lambda a, b: a @ b, almost_ones, np.eye(64, dtype=np.float32)), almost_ones)


def test_a_product_that_is_cut_off_again_is_not_computed(run):
    def function(x, other, alike):
        return fr.concatenate([x @ x, x])[4:] * 3, alike * (other @ other).sum()

    tripled, scaled = run(function, *(np.ones(shape, np.float32) for shape in [(4, 4), (5, 5), (1, 4, 4)]))
    assert_is(tripled, np.full((4, 4), 3))
    assert_is(scaled, np.full((1, 4, 4), 125))


def test_an_output_is_never_reused(run):
    def outputs(x):
        shifted = x - 1
        return shifted, Activation("relu")(shifted), shifted, x

    assert_is(run(outputs, [0, 3]), [[-1, 2], [0, 2], [-1, 2], [0, 3]])


def test_rewrites_respect_infinity_and_the_sign_of_zero(run):
    assert_is(run(lambda x: (x * 0, x - x), [inf, 1]), [[nan, 0], [nan, 0]])
    assert_is(run(lambda x: (1 / (x + 0), 1 / (x - 0), 1 / (0 - x)), [-0.0]), [[inf], [-inf], [inf]])


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("float16", "bfloat16", "float32"),
        ("int64", "float16", "float16"),
        ("uint8", "int8", "int16"),
        ("bool", "int32", "int32"),
        ("float32", "float64", "float64"),
    ],
)
def test_types_promote_as_in_pytorch(a, b, result):
    graph = fr.Graph()
    x, y = graph.input("x", (), a), graph.input("y", (), b)
    assert (x * y).dtype == (y + x).dtype == result
    assert (y + 1).dtype == b
