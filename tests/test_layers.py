"""What holds for every built-in layer: a name, a descriptor that makes a twin, named axes, and saving."""

import math
from typing import NamedTuple

import numpy as np
import pytest
from harness import Named, booleans, integers, normal, uniform

import ferrule as fr
from ferrule import layers

BATCH = Named("batch", 3)
ROWS, SEQUENCES, IMAGES = normal(BATCH, 6), normal(BATCH, 5, 8), normal(BATCH, 4, 5, 6)
INDICES = integers(BATCH, 6, high=6)


class Example(NamedTuple):
    """Settings, as many of them off their defaults as can be, and the sources to call the layer with."""

    settings: dict
    sources: list


def example(*sources, **settings):
    return Example(settings, list(sources))


EXAMPLES = {
    layers.Activation: example(ROWS, type="clamp", a=-math.inf, b=0.5),
    layers.Arithmetic: example(ROWS, ROWS, operation="divide_no_nan"),
    layers.Attention: example(IMAGES, IMAGES, IMAGES, causal=True, scale=0.3),
    layers.BatchNormalization: example(IMAGES, epsilon=0.1, momentum=0.2),
    layers.Comparison: example(ROWS, ROWS, operation="greater"),
    layers.Concatenation: example(ROWS, ROWS, axis=-1),
    layers.Convolution: example(IMAGES, channels=6, kernel_size=[3, 2], stride=2, padding="same", groups=2),
    layers.Dropout: example(ROWS, rate=0.25, seed=3),
    layers.Embedding: example(INDICES, count=6, features=5, padding_index=-1, max_norm=1, p_norm=math.inf),
    layers.FullyConnected: example(ROWS, features=5, bias=False, init="xavier"),
    layers.Gather: example(ROWS, INDICES, axis=1),
    layers.GramMatrix: example(IMAGES, scale=0.5),
    layers.GroupNormalization: example(IMAGES, groups=2, epsilon=0.1),
    layers.InstanceNormalization: example(IMAGES, momentum=0.2, affine=True, track_statistics=True),
    layers.LayerNormalization: example(IMAGES, axis=-2, epsilon=0.1),
    layers.Loss: example(
        SEQUENCES, integers(BATCH, 8, high=5), type="softmax_cross_entropy", axis=1, class_weights=[1, 2, 3, 4, 5]
    ),
    layers.LSTM: example(SEQUENCES, hidden_size=3, bidirectional=True, peepholes=True, result_mode="output_and_states"),
    layers.MatMul: example(SEQUENCES, SEQUENCES, alpha=2, transpose_y=True),
    layers.MultiheadAttention: example(SEQUENCES, heads=2, attention_biases=True, zero_attention=True),
    layers.Padding: example(IMAGES, type="constant", padding=[[1, 0], 2], value=-math.inf),
    layers.Pooling: example(IMAGES, type="average", kernel_size=2, padding=1, ceil_mode=True),
    layers.Reduction: example(IMAGES, type="l1_norm", axis=[0, -1], keepdims=True),
    layers.Reshape: example(IMAGES, shape=["batch", -1, 2]),
    layers.RMSNormalization: example(ROWS, epsilon=0.1),
    layers.RotaryEmbedding: example(IMAGES, integers(5, high=9), base=100, interleaved=True),
    layers.Scatter: example(ROWS, INDICES, ROWS, axis=1, reduction="sum"),
    layers.Selection: example(booleans(BATCH, 1), ROWS, ROWS),
    layers.Slice: example(ROWS, start=[1, None], end=[None, -1], stride=[1, 2]),
    layers.Softmax: example(ROWS, axis=0, operation="log_softmax"),
    layers.Split: example(ROWS, sections=2),
    layers.Transpose: example(SEQUENCES, axes=[1, -1, 0]),
    layers.Upsample: example(IMAGES, scale=[1.5, 2], mode="linear", align_corners=True),
    layers.YOLOLoss: example(
        normal(BATCH, 6, 2, 2), uniform(BATCH, 6, 2, 2), anchors=np.array([[1, 2]]), should_rescore=False
    ),
}
each_layer = pytest.mark.parametrize("kind", EXAMPLES, ids=lambda kind: kind.__name__)


def build(layer, sources):
    graph = fr.Graph(seed=0)
    results = layer(*(source.declare(graph, f"x{number}") for number, source in enumerate(sources)))
    for number, result in enumerate(results if isinstance(results, tuple | list) else [results]):
        graph.output(f"y{number}", result)
    return graph


def run(graph, sources):
    generator = np.random.default_rng(0)
    feed = {f"x{number}": source.array(generator) for number, source in enumerate(sources)}
    return {name: np.asarray(y) for name, y in fr.InferenceGraph(graph, device="cpu").execute(feed).items()}


def test_every_layer_has_an_example():
    public = {getattr(layers, name) for name in layers.__all__}
    # A `Sequential` has children rather than settings.
    assert {kind for kind in public if issubclass(kind, fr.Layer)} == {*EXAMPLES, layers.Sequential}


@each_layer
def test_descriptor_makes_a_twin_with_its_own_weights(kind):
    settings, sources = EXAMPLES[kind]
    layer = kind(**settings, name="it")
    twin = kind(**layer.descriptor, name="it")
    assert set(settings) <= set(layer.descriptor)
    assert twin.descriptor == layer.descriptor
    with pytest.raises(TypeError):
        layer.descriptor["setting"] = 1

    graph, other = build(layer, sources), build(twin, sources)
    np.testing.assert_equal(run(other, sources), run(graph, sources))
    for name, parameter in graph.parameters.items():
        assert name.startswith("it.")
        parameter.write(np.full(parameter.shape, 7.0))
        assert not (other.parameters[name].numpy() == 7).any()


@each_layer
def test_saved_layer_loads_with_the_same_results(kind, tmp_path):
    settings, sources = EXAMPLES[kind]
    graph = build(kind(**settings), sources)
    for parameter in graph.parameters.values():
        parameter.write(parameter.numpy() + 0.25)
    graph.save(tmp_path / "layer.safetensors")
    loaded = fr.Graph.load(tmp_path / "layer.safetensors")
    assert [y.shape for y in loaded.outputs.values()] == [y.shape for y in graph.outputs.values()]
    np.testing.assert_equal(run(loaded, sources), run(graph, sources))


def test_saved_functions_load_with_the_same_results(tmp_path):
    def functions(x, indices):
        batch = x.shape[0]
        return [
            fr.einsum("...i,...j", x, x),
            fr.stack([x, fr.roll(x, 1, 0)]),
            fr.pad(x, [(0, batch), (1, 1)], "symmetric"),
            fr.repeat(fr.tile(x, (batch, 1)), batch, 0),
            fr.take_along_axis(x, indices) + x[[-1], indices],
            fr.tril(fr.full_like(x, math.inf), batch - 2),
            fr.logsumexp(x, 1) + x.std(1),
        ]

    graph = build(functions, [ROWS, INDICES])
    graph.save(tmp_path / "functions.safetensors")
    loaded = fr.Graph.load(tmp_path / "functions.safetensors")
    np.testing.assert_equal(run(loaded, [ROWS, INDICES]), run(graph, [ROWS, INDICES]))
