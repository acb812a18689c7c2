"""What the table of cases cannot show of attention and the LSTM: memory, caches, dropout and bad input."""

import cProfile

import numpy as np
import pytest
from harness import assert_close, evaluate

import ferrule as fr
from ferrule.layers import LSTM, Attention, MultiheadAttention, RotaryEmbedding


def column(*values):
    """One head of size 1."""
    return np.array(values, np.float32).reshape(1, 1, -1, 1)


def test_a_query_that_sees_no_key_gives_zeros_and_finite_gradients(device):
    def attend(q, k, v, mask):
        y = Attention()(q, k, v, mask=mask)
        return y, *fr.gradient(y, [q, k, v])

    mask = np.array([[True, True], [False, False]])
    results = evaluate(attend, column(1, 1), column(1, 1), column(2, 4), mask, device=device)
    assert_close(np.reshape(results, (4, 2)), [[3, 0], [0, 0], [-0.5, 0.5], [0.5, 0.5]])


def test_causal_attention_lines_up_the_first_query_with_the_first_key(device):
    y = evaluate(Attention(causal=True), column(0, 0), column(0, 0, 0), column(3, 6, 9), device=device)
    assert_close(y, column(3, 4.5))


def test_keys_after_the_last_query_may_hold_anything(device):
    def attend(q, k, v, offset):
        y = Attention(causal=True)(q, k, v, offset=offset)
        return y, fr.gradient(y, q)

    k, v = column(0, 0, np.nan, np.inf), column(2, 4, np.inf, np.nan)
    y, gradient = evaluate(attend, column(1), k, v, np.array(1), device=device)
    assert (y.item(), gradient.item()) == (3, 0)


def test_attention_in_tiles_may_have_no_queries(device):
    graph = fr.Graph()
    x = graph.input("x", (1, 1, "length", 4))
    graph.output("y", Attention()(x[:, :, 600:], x, x))
    assert fr.InferenceGraph(graph, device=device).execute({"x": np.ones((1, 1, 550, 4))})["y"].shape == (1, 1, 0, 4)


def test_the_memory_of_training_attention_grows_with_the_length_not_its_square(device):
    def memory(length):
        graph = fr.Graph(seed=0)
        y = MultiheadAttention(2, causal=True, dropout=0.1)(graph.input("x", (8, length, 32)))
        training = fr.TrainingGraph(graph, (y * y).mean(), fr.optimizers.SGD(0.1), device=device)
        training.compile()
        return training.device_memory_size

    assert memory(8192) <= 4.4 * memory(2048)


@pytest.mark.parametrize("length", [40, 300])
def test_attention_dropout_drops_weights_and_its_gradient_uses_the_same_mask(device, length):
    graph = fr.Graph(seed=0)
    query, value = graph.input("query", (2, length, 64)), graph.input("value", (2, 64, 64))
    y = MultiheadAttention(1, dropout=0.25, bias=False, name="attention")(query, value)
    identity = np.eye(64, dtype=np.float32)
    # Queries of zero weigh all keys alike, and each value is a unit vector, so the result shows the weights.
    graph.parameters["attention.in_proj_weight"].write(np.concatenate([0 * identity, identity, identity]))
    graph.parameters["attention.out_proj.weight"].write(identity)
    outputs = {"y": y, "gradient": fr.gradient(y, value)}
    training = fr.TrainingGraph(graph, y.sum(), fr.optimizers.SGD(0), device=device, outputs=outputs)
    inputs = {"query": np.ones((2, length, 64)), "value": np.stack([identity] * 2)}

    first, second = training.execute(inputs), training.execute(inputs)
    weights = np.asarray(first["y"]) * 64 * 0.75
    assert_close(weights, weights.round().clip(0, 1))
    assert weights.mean() == pytest.approx(0.75, abs=0.03)
    assert len(np.unique(weights.round().reshape(-1, 64), axis=0)) > 2 * length - 3
    assert not np.array_equal(first["y"], second["y"])
    assert_close(first["gradient"], np.asarray(first["y"]).sum(1)[:, :, None] * np.ones(64))
    inference = fr.InferenceGraph(graph, device=device, outputs={"y": y})
    assert_close(inference.execute(inputs)["y"], np.full((2, length, 64), 1 / 64))


def test_a_two_way_lstm_starts_each_direction_from_its_own_state(device):
    layer = LSTM(1, bidirectional=True, bias=False, init=0.5, result_mode="output_and_states")
    h, c = np.reshape([[0.1, 0.2], [0.3, 0.4]], (2, 2, 1, 1)).tolist()
    output, last, _ = evaluate(lambda x, h, c: layer(x, (h, c)), [[[1], [2]]], h, c, device=device)
    assert_close(output, [[[0.2968, 0.5360], [0.5801, 0.5377]]], 1e-4)
    assert_close(last.ravel(), [0.5801, 0.5360], 1e-4)


def lstm_with_lengths(device):
    graph = fr.Graph(seed=0)
    x, lengths = graph.input("x", ("batch", "length", 3)), graph.input("lengths", ("batch",), "int32")
    y = LSTM(4, bidirectional=True, name="memory")(x, lengths=lengths)
    return fr.TrainingGraph(graph, y.sum(), fr.optimizers.SGD(0.1), device=device, outputs={"y": y})


def test_an_lstm_ignores_padding_whatever_it_holds_and_however_long_it_is(device):
    training = lstm_with_lengths(device)
    x = np.random.default_rng(0).normal(size=(2, 7, 3))
    short = training.gradients({"x": x[:, :5], "lengths": [5, 0]})
    x[0, 5:] = x[1] = np.nan
    for name, gradient in training.gradients({"x": x, "lengths": [5, 0]}).items():
        assert_close(gradient, np.asarray(short[name]))


@pytest.mark.parametrize("length", [1, 2, 5])
def test_an_lstm_that_is_timed_launch_by_launch_gives_the_same(length, device, monkeypatch):
    def both_ways(x):
        y = LSTM(3, bidirectional=True)(x)
        return y, fr.gradient(y, x)

    x = np.random.default_rng(0).standard_normal((2, length, 4), np.float32)
    expected = evaluate(both_ways, x, device=device)
    monkeypatch.setenv("FERRULE_DEBUG", "1")
    for actual, wanted in zip(evaluate(both_ways, x, device=device), expected, strict=True):
        assert_close(actual, wanted)


def test_a_new_length_takes_no_python_for_each_step_of_an_lstm():
    graph = fr.Graph(seed=0)
    graph.output("y", LSTM(3)(graph.input("x", (2, "length", 4))))
    inference = fr.InferenceGraph(graph, device="cpu")

    def calls(length):
        profile = cProfile.Profile()
        profile.runcall(inference.execute, {"x": np.ones((2, length, 4), np.float32)})
        return sum(entry.callcount for entry in profile.getstats())

    calls(1000)
    assert calls(1024) < calls(600) + 100


def test_a_length_beyond_the_sequence_is_an_error_that_changes_nothing(device):
    training = lstm_with_lengths(device)
    before, x = training.graph.state_dict(), np.ones((2, 4, 3))
    with pytest.raises(fr.OutOfRangeError, match=r"memory: length 5 .*'lengths'.* 0 to 4"):
        training.execute({"x": x, "lengths": [2, 5]})
    with pytest.raises(fr.ShapeError, match=r"memory: .*at least one step.*length is 0"):
        training.execute({"x": x[:, :0], "lengths": [0, 0]})
    np.testing.assert_equal(training.graph.state_dict(), before)
    assert not np.asarray(training.execute({"x": x, "lengths": [2, 4]})["y"])[0, 2:].any()


def test_lstm_dropout_acts_between_layers_and_only_in_training(device):
    graph = fr.Graph(seed=0)
    y, h, _ = LSTM(16, layer_count=2, dropout=0.5, result_mode="output_and_states")(graph.input("x", (2, 3, 4)))
    outputs, inputs = {"y": y, "h": h}, {"x": np.ones((2, 3, 4))}
    plain = fr.InferenceGraph(graph, device=device, outputs=outputs).execute(inputs)
    dropped = fr.TrainingGraph(graph, y.sum(), fr.optimizers.SGD(0), device=device, outputs=outputs).execute(inputs)
    assert_close(dropped["h"][0], plain["h"][0])
    assert_close(plain["y"][0], plain["y"][1])
    assert np.asarray(dropped["y"]).all()
    assert np.abs(dropped["y"][0] - dropped["y"][1]).max() > 1e-3


HEADS, SEQUENCE = (2, 4, 5, 8), (2, 5, 100)


@pytest.mark.parametrize(
    ("build", "shapes", "message"),
    [
        (MultiheadAttention(12), [SEQUENCE], r"\(2, 5, 100\) has 100 features, which 12 heads .* divisor of 100"),
        (MultiheadAttention(2), [(5, 8)], r"\(batch, length, features\), but has \(5, 8\)"),
        (MultiheadAttention(2), [SEQUENCE, SEQUENCE, (2, 6, 100)], r"one length, but have .* \(2, 6\)"),
        (lambda x, m: MultiheadAttention(2)(x, key_mask=m), [SEQUENCE, (5, 2)], r"\(2, 5\), but has \(5, 2\)"),
        (lambda x, m: MultiheadAttention(2)(x, mask=m), [SEQUENCE, (2, 5, 5)], r"\(4, 5, 5\).* Add an axis"),
        (Attention(), [HEADS, (2, 3, 5, 8), (2, 3, 5, 8)], "4 heads of q .* multiple of the 3"),
        (Attention(), [HEADS, (2, 4, 5, 7), HEADS], r"k \(2, 4, 5, 7\).* of one size"),
        (lambda q, m: Attention()(q, q, q, mask=m), [HEADS, (5, 6)], r"\(5, 6\), which does not broadcast"),
        (lambda q, m: Attention()(q, q, q, mask=m.astype("int64")), [HEADS, (5, 5)], "Booleans.* int64"),
        (lambda q: Attention()(q, q, q, offset=1), [HEADS], "only has an effect with causal"),
        (lambda q: Attention(causal=True)(q, q, q, offset=0.5), [HEADS], "offset must be one integer"),
        (RotaryEmbedding(), [(2, 4, 5, 7)], "even size"),
        (RotaryEmbedding(), [HEADS, (6,)], r"positions must have shape .* \(6,\)"),
        (LSTM(3), [(5, 8)], r"\(batch, length, features\), but has \(5, 8\)"),
        (lambda x, h: LSTM(3)(x, (h, h)), [SEQUENCE, (2, 3)], r"\(1, 2, 3\), but is \(2, 3\)"),
        (lambda x, h: LSTM(3)(x, (h, h)), [SEQUENCE, (1, 4, 3)], "the input's batch, of 2"),
        (lambda x, n: LSTM(3)(x, lengths=n), [SEQUENCE, (2,)], "lengths must be integers"),
        (lambda x: LSTM(3, dropout=0.1), [SEQUENCE], "no effect with layer_count=1"),
        (lambda x: LSTM(3, gate_activations=("tanh",)), [SEQUENCE], "each of the four gates"),
    ],
)
def test_impossible_shapes_and_settings_fail_while_the_graph_is_built(build, shapes, message):
    graph = fr.Graph()
    with pytest.raises(fr.FerruleError, match=message):
        build(*(graph.input(f"x{number}", shape) for number, shape in enumerate(shapes)))
    assert not graph.parameters


def test_an_lstm_describes_its_settings_as_they_were_given():
    settings = {"peepholes": False, "gate_activations": ("sigmoid", ("relu", 0.1, None), "tanh", "hard_sigmoid")}
    assert LSTM(3, **settings).descriptor.items() >= (settings | {"output_activation": "tanh"}).items()
    assert LSTM(3, output_activation=fr.layers.Activation("elu", 2)).descriptor["output_activation"] == ("elu", 2, None)
