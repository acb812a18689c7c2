"""Quantizing arrays and parameters, and keeping them packed."""

import pickle

import numpy as np
import pytest
from harness import assert_close
from packed import KINDS

import ferrule as fr
from ferrule.layers import Embedding, FullyConnected, LayerNormalization, Sequential
from ferrule.quantization.schemes import NF4


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def in_groups(x, size):
    return [x[..., start : start + size] for start in range(0, x.shape[-1], size)]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_dequantize(kind):
    q, values = kind.draw(5, 133)
    assert_close(q.dequantize(), values, 1e-6)
    assert q.T.shape == (133, 5)
    np.testing.assert_array_equal(q.T, np.asarray(q).T)


@pytest.mark.parametrize("magnitude", [1, 1e-12, 1e12])
@pytest.mark.parametrize(("bits", "group_size"), [(2, 32), (4, 32), (4, 5), (8, None)])
def test_affine_codes_are_within_half_a_step(bits, group_size, magnitude):
    x = (normal(2, 3, 70) + np.arange(3)[:, None] * 2) * magnitude
    y = np.asarray(fr.quantize(x, fr.AffineQuantization(bits, group_size)))
    for before, after in zip(in_groups(x, group_size or 70), in_groups(y, group_size or 70), strict=True):
        assert (abs(after - before).max(-1) <= 0.506 * np.ptp(before, axis=-1) / (2**bits - 1)).all()


def test_symmetric_codes_keep_zeros_and_peaks():
    x = normal(9, 64) * (normal(9, 64, 1)[..., 0] > 0)
    y = np.asarray(fr.quantize(x, fr.AffineQuantization(4, 64, symmetric=True)))
    assert not y[x == 0].any()
    np.testing.assert_allclose(abs(y).max(1), abs(x).max(1), rtol=1e-3)
    assert (abs(y - x).max(1) <= abs(x).max(1) / 8).all()


SCHEMES = [
    fr.AffineQuantization(),
    fr.AffineQuantization(symmetric=True),
    fr.LUTQuantization(),
    fr.LUTQuantization(table="nf4"),
]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_groups_of_zeros_stay_zeros(scheme):
    x = normal(4, 96)
    x[1], x[2, 32:64] = 0, 0
    y = np.asarray(fr.quantize(x, scheme))
    assert np.isfinite(y).all() and not y[x == 0].any()
    assert not np.asarray(fr.quantize(np.zeros((2, 40)), scheme)).any()


def test_a_table_gives_each_value_its_nearest_level():
    x = normal(6, 64)
    y = np.asarray(fr.quantize(x, fr.LUTQuantization(table="nf4", group_size=64)))
    levels = (abs(y).max(1, keepdims=True) * np.float32(NF4))[:, None]
    np.testing.assert_allclose(abs(y - x), abs(levels - x[..., None]).min(2), atol=1e-6)
    own = fr.quantize([[3.0, -1.4, 0.2, 2.1]], fr.LUTQuantization(2, table=[1, 0, -0.5, 0.5]))
    np.testing.assert_array_equal(own, [[3, -1.5, 0, 1.5]])


def test_k_means_fits_the_values():
    clustered = np.random.default_rng(0).choice(np.float32([1, 0.9, -0.3, 0.05]), (50, 64))
    np.testing.assert_allclose(fr.quantize(clustered, fr.LUTQuantization(2, None)), clustered, atol=1e-6)
    x = normal(300, 1024) ** 3  # More rows than are worked on at a time.
    errors = [np.square(np.asarray(fr.quantize(x, scheme)) - x).mean() for scheme in SCHEMES[1:]]
    assert errors[1] < 0.9 * min(errors[0], errors[2])


def test_a_quantized_array_can_be_pickled():
    q = fr.quantize(normal(3, 70), fr.LUTQuantization(4, None)).T
    twin = pickle.loads(pickle.dumps(q))
    assert (twin.nbytes, twin.group_size) == (q.nbytes, 70)
    np.testing.assert_array_equal(twin, q)


def test_size_and_forms_of_input():
    x = normal(64, 128)
    q = fr.quantize(x, fr.AffineQuantization(bits=4, group_size=32))
    assert (q.shape, q.bits, q.group_size, q.nbytes) == ((64, 128), 4, 32, 64 * 128 * 5 // 8)
    for other in (np.asfortranarray(x), x.astype(">f4"), x.astype(np.float64), x.tolist()):
        np.testing.assert_array_equal(fr.quantize(other, fr.AffineQuantization()), q)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fr.quantize([[1.0], [np.nan]], SCHEMES[0]), "NaN or infinity, which row 1"),
        (lambda: fr.quantize([1e300], SCHEMES[2]), "NaN or infinity"),
        (lambda: fr.quantize([3e38, -3e38], SCHEMES[0]), "row 0 are too far apart"),
        (lambda: fr.quantize([1, 2], SCHEMES[0]), "only floats"),
        (lambda: fr.quantize(np.zeros((0, 3)), SCHEMES[0]), "needs an axis and some values"),
        (lambda: fr.quantize([1.0], "int4"), "expected an AffineQuantization"),
        (lambda: fr.AffineQuantization(3), "AffineQuantization: bits must be 2, 4 or 8"),
        (lambda: fr.AffineQuantization(4, 0), "group_size must be at least 1"),
        (lambda: fr.LUTQuantization(8, table="nf4"), "is for 4 bits"),
        (lambda: fr.LUTQuantization(2, table=[1, 2, 3]), "4 finite numbers"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(fr.FerruleError, match=message):
        make()


def network(dtype="float32"):
    graph = fr.Graph(seed=0, dtype=dtype)
    body = Sequential(Embedding(50, 64), LayerNormalization(), FullyConnected(40), name="body")
    graph.output("y", FullyConnected(3, name="head")(body(graph.input("x", ("batch",), "int64"))))
    return graph


FEED = {"x": np.arange(0, 50, 9)}


def run(graph, device="cpu"):
    return np.asarray(fr.InferenceGraph(graph, device=device).execute(FEED)["y"])


def test_running_executables_follow_quantization(device):
    graph, twin = network(), network()
    inference = fr.InferenceGraph(graph, device=device)
    training = fr.TrainingGraph(graph, graph.outputs["y"].sum(), fr.optimizers.SGD(0.1), device=device)
    inference.execute(FEED)
    training.execute(FEED)
    floats = graph.state_dict()
    graph.parameters.select("body.*").quantize(fr.AffineQuantization(2))
    assert [name for name, x in graph.parameters.items() if x.quantized] == ["body.0.weight", "body.2.weight"]
    assert set(training.gradients(FEED)) == {"head.weight", "head.bias"}
    twin.load_state_dict({name: parameter.numpy() for name, parameter in graph.parameters.items()})
    assert_close(inference.execute(FEED)["y"], run(twin))

    with pytest.raises(fr.ArgumentError, match=r"'body\.0\.weight' is quantized, so it cannot train"):
        graph.parameters.unfreeze()
    for each in (graph, twin):
        each.load_state_dict(floats)
    assert_close(inference.execute(FEED)["y"], run(twin))
    graph.parameters.unfreeze()
    assert set(training.gradients(FEED)) == set(floats)


def test_a_failed_quantization_changes_nothing():
    graph = network()
    graph.parameters["head.weight"].write(np.full((3, 40), np.nan))
    with pytest.raises(fr.ArgumentError, match=r"head\.weight: cannot quantize NaN"):
        graph.parameters.quantize(SCHEMES[0])
    with pytest.raises(fr.ArgumentError, match="only matrices"):
        graph.parameters.select("*.bias").quantize(SCHEMES[0])
    assert all(parameter.trainable for parameter in graph.parameters.values())


def test_a_table_that_its_layer_changes_is_refused():
    graph = fr.Graph()
    graph.output("y", Embedding(5, 8, max_norm=1, name="words")(graph.input("x", ("batch",), "int64")))
    graph.parameters.quantize(SCHEMES[0])
    with pytest.raises(fr.ArgumentError, match="words: the layer changes its weight"):
        fr.InferenceGraph(graph)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_stay_packed_in_files_and_copies(dtype, tmp_path):
    graph, path = network(dtype), tmp_path / "packed.safetensors"
    graph.parameters.select("body.0.*").quantize(fr.LUTQuantization(2))
    graph.parameters.select("body.2.*").quantize(fr.AffineQuantization())
    training = fr.TrainingGraph(graph, graph.outputs["y"].sum(), fr.optimizers.Adam(), device="cpu")
    training.execute(FEED)
    training.save(path)
    by_path, by_mapping, restored = (network(dtype) for _ in range(3))
    by_path.load_state_dict(path)
    by_mapping.load_state_dict(graph.state_dict())
    fr.TrainingGraph(restored, restored.outputs["y"].sum(), fr.optimizers.Adam(), device="cpu").restore(path)
    loaded = fr.Graph.load(path), fr.TrainingGraph.load(path, device="cpu").graph
    for other in (by_path, by_mapping, restored, graph.copy(), *loaded):
        assert [x.quantized and x.quantized.nbytes for x in other.parameters.values()] == [
            x.quantized and x.quantized.nbytes for x in graph.parameters.values()
        ]
        np.testing.assert_array_equal(run(other), run(graph))


def test_a_packed_file_is_small(tmp_path):
    graph, q = fr.Graph(), fr.quantize(normal(512, 512), SCHEMES[0])
    graph.parameter("w", q.shape, q.T)
    graph.save(tmp_path / "w")
    assert (tmp_path / "w").stat().st_size < q.nbytes + 2000
    np.testing.assert_array_equal(fr.Graph.load(tmp_path / "w").parameters["w"].numpy(), q.T)
