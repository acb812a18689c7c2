"""Impossible settings and shapes fail early, and say what is wrong."""

import re

import numpy as np
import pytest

import ferrule as fr
from ferrule import layers

SETTINGS = [
    (lambda: layers.Arithmetic("modulo"), "Choose one of 'add'"),
    (lambda: layers.Comparison("same"), "Choose one of 'equal'"),
    (lambda: layers.Embedding(0, 3), "count must be at least 1"),
    (lambda: layers.Embedding(5, 3, padding_index=5), "the table has only 5 rows"),
    (lambda: layers.Embedding(5, 3, max_norm=0), "max_norm must be above 0"),
    (lambda: layers.Embedding(5, 3, p_norm=1), "no effect without max_norm"),
    (lambda: layers.Gather(1.5), "axis must be an integer"),
    (lambda: layers.GroupNormalization(0), "groups must be at least 1"),
    (lambda: layers.InstanceNormalization(momentum=0.5), "no effect without track_statistics"),
    (lambda: layers.LayerNormalization(epsilon=-1), "epsilon must be at least 0"),
    (lambda: layers.Loss("softmax_cross_entropy", class_weights=[[1, 2]]), "one for each class"),
    (lambda: layers.LSTM(2, output_activation=()), "missing 1 required"),
    (lambda: layers.MatMul(transpose_x=1), "must be True or False"),
    (lambda: layers.Padding("zero", -1), "padding must be at least 0"),
    (lambda: layers.Padding("zero", "same"), "padding must be sizes"),
    (lambda: layers.Padding("zero", [(1, 2, 3)]), "(before, after)"),
    (lambda: layers.Padding("reflect", 1, value=2), "value has no effect"),
    (lambda: layers.Reduction("arg_max", (0, 1)), "works along one axis"),
    (lambda: layers.Reduction("none", 1), "have no effect"),
    (lambda: layers.Reshape((2, -2)), "must be at least -1"),
    (lambda: layers.Scatter(0, "mean"), "Choose one of 'none', 'sum'"),
    (lambda: layers.Slice([0], [1, 2]), "an entry for every axis"),
    (lambda: layers.Slice([0], [1], [0]), "stride must be at least 1"),
    (lambda: layers.Split(0), "sections must be at least 1"),
    (lambda: layers.Transpose(1), "must be a list"),
    (lambda: layers.Upsample(), "either size or scale"),
    (lambda: layers.Upsample(4, scale=2), "either size or scale"),
    (lambda: layers.Upsample(scale=0), "scale must be at least"),
    (lambda: layers.Upsample(4, align_corners=True), "It is for mode='linear'"),
    (lambda: layers.YOLOLoss([1, 2]), "a list of (width, height)"),
    (lambda: layers.YOLOLoss([(1, 0)]), "must be above 0"),
    (lambda: layers.YOLOLoss([(1, 1)], minimum_iou_for_object_presence=2), "at most 1"),
]


class Integers(tuple):
    """The shape of an int64 source."""


def integers(*shape):
    return Integers(shape)


def declare(graph, shapes):
    types = ["int64" if isinstance(shape, Integers) else "float32" for shape in shapes]
    return [graph.input(f"x{n}", shape, dtype) for n, (shape, dtype) in enumerate(zip(shapes, types, strict=True))]


LAYER_SHAPES = [
    (layers.Arithmetic("add"), [(2,)], "add takes two sources, but got 1"),
    (layers.Arithmetic("add"), [(2,), (3,)], "(2,) and (3,) do not broadcast"),
    (layers.Comparison("logical_not"), [(2,), (2,)], "takes one source"),
    (layers.Concatenation(1), [(2, 3), (4, 3)], "cannot join shapes (2, 3) and (4, 3) along axis 1"),
    (layers.Concatenation(), [(2, 3), (3,)], "cannot join shapes (2, 3) and (3,)"),
    (layers.Embedding(5, 3), [(2,)], "indices must be integers, but are float32[2]"),
    (layers.Gather(1), [(2, 3), integers(2)], "as many axes as the input (2, 3)"),
    (layers.Gather(1), [(2, 3), integers(4, 1)], "(4, 1), but can be at most (2, 3)"),
    (layers.Gather(2), [(2, 3), integers(2, 1)], "axis 2 does not exist"),
    (layers.GramMatrix(), [(2, 3)], "but has (2, 3)"),
    (layers.GroupNormalization(4), [(2, 6, 5)], "Set groups to a divisor of 6"),
    (layers.InstanceNormalization(), [(2, 3)], "but has (2, 3)"),
    (layers.InstanceNormalization(), [(2, 3, 1)], "more than one value for each channel"),
    (layers.LayerNormalization(axis=1), [(2, "length", 3)], "must be fixed, not a named axis"),
    (layers.LayerNormalization(), [integers(2, 3)], "must hold floats"),
    (layers.MatMul(), [(3,), (3, 2)], "Use @ for vectors"),
    (layers.MatMul(transpose_y=True), [(2, 3), (3, 2)], "cannot multiply matrices of shapes (2, 3) and (2, 3)"),
    (layers.Padding("reflect", 3), [(1, 1, 3)], "reflecting 3 elements needs 4 along axis 2"),
    (layers.Padding("symmetric", 4), [(1, 1, 3)], "reflecting 4 elements needs 4 along axis 2"),
    (layers.Padding("zero", [1, 1, 1]), [(2, 3)], "has only 2 axes"),
    (layers.Padding("constant", [1], value=0.5), [integers(2)], "not a whole number"),
    (layers.Reduction("max", 0), [(0, 3)], "empty axis of shape (0, 3)"),
    (layers.Reshape((4, -1)), [(2, 3)], "cannot reshape (2, 3)"),
    (layers.Reshape(("btach", -1)), [("batch", 3)], "no input has the axis 'btach'. The named axes are 'batch'"),
    (layers.RMSNormalization(), [()], "but has ()"),
    (layers.Scatter(0), [(2,), integers(3), (5,)], "(3,), but can be at most (2,), like the source"),
    (layers.Scatter(0), [(2, 4), integers(2, 4), (5, 3)], "at most (5, 3), like the copied tensor"),
    (layers.Slice([0], [1]), [(2, 3)], "Give an entry for each axis"),
    (layers.Split([1, 1], 1), [(2, 3)], "cannot split axis 1 of shape (2, 3) into lengths (1, 1)"),
    (layers.Transpose([0]), [(2, 3)], "not an order of the 2 axes"),
    (layers.Upsample(4), [(2, 3)], "1 to 3 spatial axes"),
    (layers.Upsample((4, 4)), [(2, 3, 5)], "has 1 spatial axes"),
    (layers.Upsample(scale=0.1), [(2, 3, 5)], "axis 2 of shape (2, 3, 5) would be empty"),
    (layers.YOLOLoss([(1, 1)] * 2), [(1, 11, 2, 2)] * 2, "with 2 anchors"),
    (layers.YOLOLoss([(1, 1)]), [(1, 6, 2, 2), (1, 6, 2, 3)], "the labels have shape (1, 6, 2, 3)"),
]

CALLS = [
    (lambda x: x[x > 0], "a Boolean mask cannot index a tensor"),
    (lambda x: x[[True, False]], "a Boolean mask cannot index a tensor"),
    (lambda x: x[:, [0, 3]], "index 3 is outside axis 1 of shape (2, 3)"),
    (lambda x: x[None, np.array([-3])], "index -3 is outside axis 0"),
    (lambda x: x[[0.5]], "indices must be integers"),
    (lambda x: x[[0, 1], [0, 1, 2]], "do not broadcast"),
    (lambda x: x["first"], "but got a str"),
    (lambda x: x[[[0], [0, 1]]], "array"),
    (lambda x: x.__setitem__(0, 1), "a tensor cannot be changed"),
    (lambda x: x.graph.inputs["y"], "there is no input 'y'. There are 'x'"),
    (lambda x: x.graph.outputs["y"], "there is no output 'y'"),
    (lambda x: x.graph.node(layers.Softmax, x), "expected a layer"),
    (lambda x: x.graph.load_state_dict({}, "no"), "strict must be True or False"),
    (lambda x: layers.LayerNormalization()([x]), "but got list"),
    (lambda x: layers.Padding("zero", 1)([x]), "but got list"),
    (lambda x: np.concatenate([x, x]), "the functions in fr rather than NumPy's"),
    (lambda x: x.graph.parameter("w", (2,), "normal", dtype="int32"), "draws floats, but dtype is int32"),
    (lambda x: x.graph.parameter("w", (2,), 1e9, dtype="float16"), "does not fit in float16"),
    (lambda x: x.graph.state("s", (2,), "int32", 2**70), "does not fit in int32"),
    (lambda x: x.squeeze(0), "its length is not 1"),
    (lambda x: fr.broadcast_to(x, (2, 4)), "does not broadcast to (2, 4)"),
    (lambda x: fr.concatenate([]), "expected a tensor"),
    (lambda x: fr.concatenate(x), "expected a list of tensors"),
    (lambda x: fr.einsum("ij,jk", x), "names 2 operands, but 1 were given"),
    (lambda x: fr.einsum("i1", x), "must consist of letters"),
    (lambda x: fr.einsum("i", x), "a label for each axis of (2, 3)"),
    (lambda x: fr.einsum("ii", x), "must have one length"),
    (lambda x: fr.einsum("ij,jk", x, x), "the shapes are (2, 3) and (2, 3)"),
    (lambda x: fr.einsum("ij->ik", x), "and in an operand"),
    (lambda x: fr.einsum("ij->ii", x), "must occur there once"),
    (lambda x: fr.expand_dims(x, 3), "axis 3 does not exist"),
    (lambda x: fr.moveaxis(x, (0, 1), 0), "must have as many axes"),
    (lambda x: fr.pad(x, [(1, 1)] * 3), "a pair for each axis of (2, 3)"),
    (lambda x: fr.pad(x, 1, "wrap"), "mode must be"),
    (lambda x: fr.repeat(x, [1, 2], 0), "repeats must be an integer"),
    (lambda x: fr.roll(x, (1, 2, 3), (0, 1)), "one for each of the axes"),
    (lambda x: fr.split(x, 2, 1), "must add up"),
    (lambda x: fr.stack([x, x.T]), "cannot stack shapes (2, 3) and (3, 2)"),
    (lambda x: fr.sum(np.ones(3)), "expected a tensor"),
    (lambda x: fr.take_along_axis(x, [0], 1), "as many axes as the input"),
    (lambda x: fr.tril(x[0]), "at least two axes"),
]

NAMED_SHAPES = [
    (layers.Concatenation(1, name="it"), [("a", 3), ("b", 3)], [(2, 3), (4, 3)], "cannot join"),
    (layers.Gather(1, name="it"), [("a", 3), integers("b", 1)], [(2, 3), (4, 1)], "can be at most"),
    (layers.Padding("reflect", 2, name="it"), [(1, 1, "a")], [(1, 1, 2)], "reflecting 2 elements"),
    (layers.Split([1, 2], name="it"), [("a",)], [(4,)], "cannot split"),
    (layers.Upsample(4, name="it"), [(1, 1, "a")], [(1, 1, 0)], "would be empty"),
]


def last(row):
    return row[-1]


@pytest.mark.parametrize(("make", "message"), SETTINGS, ids=map(last, SETTINGS))
def test_bad_setting(make, message):
    with pytest.raises(fr.FerruleError, match=re.escape(message)):
        make()


@pytest.mark.parametrize(("layer", "shapes", "message"), LAYER_SHAPES, ids=map(last, LAYER_SHAPES))
def test_bad_shape_names_the_layer_and_leaves_no_parameter(layer, shapes, message):
    graph = fr.Graph()
    with pytest.raises(fr.FerruleError, match=f"^it: .*{re.escape(message)}"):
        type(layer)(**layer.descriptor, name="it")(*declare(graph, shapes))
    assert not graph.parameters


@pytest.mark.parametrize(("call", "message"), CALLS, ids=map(last, CALLS))
def test_bad_call(call, message):
    with pytest.raises(fr.FerruleError, match=re.escape(message)):
        call(fr.Graph().input("x", (2, 3)))


@pytest.mark.parametrize(("layer", "declared", "fed", "message"), NAMED_SHAPES, ids=map(last, NAMED_SHAPES))
def test_bad_length_of_a_named_axis_fails_the_call(layer, declared, fed, message):
    graph = fr.Graph()
    result = layer(*declare(graph, declared))
    graph.output("y", result[0] if isinstance(result, list) else result)
    feed = {name: np.zeros(shape, x.dtype.numpy) for (name, x), shape in zip(graph.inputs.items(), fed, strict=True)}
    with pytest.raises(fr.ShapeError, match=f"^it: .*{message}"):
        fr.InferenceGraph(graph, device="cpu").execute(feed)
