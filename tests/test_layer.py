"""Subclassing `Layer`: names, descriptors and sharing."""

import copy
import inspect
import pickle

import pytest
from harness import all_cases

import ferrule as fr
from ferrule.layers import Activation, Convolution, FullyConnected, Sequential


class Block(fr.Layer):
    def __init__(self, name=None):
        super().__init__(name=name)
        self.blocks = [FullyConnected(3, bias=False), Sequential(Activation("relu"), FullyConnected(3, bias=False))]
        self.heads = {"main": FullyConnected(3, bias=False)}
        self.other = FullyConnected(3, bias=False, name="own")

    def forward(self, x):
        for layer in (*self.blocks, self.heads["main"], self.other):
            x = layer(x)
        return x * self.parameter("gain", (), 1)


NAMES = ["blocks.0.weight", "blocks.1.1.weight", "heads.main.weight", "own.weight", "gain"]


@pytest.fixture
def x():
    return fr.Graph().input("x", ("batch", 3))


def test_children_take_the_names_of_their_attributes(x):
    Block(name="encoder")(x)
    assert list(x.graph.parameters) == [f"encoder.{name}" for name in NAMES]


def test_only_the_first_unnamed_block_is_the_root(x):
    first, second = Block(), Block()
    second(first(first(x)))
    assert list(x.graph.parameters) == [*NAMES, *(f"block_0.{name}" for name in NAMES)]
    assert first.blocks[0].weight is x.graph.parameters["blocks.0.weight"]


def test_unnamed_layers_are_numbered(x):
    x.graph.node(FullyConnected(3, bias=False), FullyConnected(3, bias=False)(x))
    assert list(x.graph.parameters) == ["fully_connected_0.weight", "fully_connected_1.weight"]


def test_a_new_layer_keeps_clear_of_the_names_of_one_from_another_graph(x):
    shared = FullyConnected(3, bias=False)
    shared(fr.Graph().input("x", (3,)))
    FullyConnected(3, bias=False)(shared(x))
    assert len(x.graph.parameters) == 2


def test_two_parameters_with_one_name_are_an_error(x):
    FullyConnected(3, name="fc")(x)
    with pytest.raises(fr.ArgumentError, match=r"another parameter called 'fc\.weight'"):
        FullyConnected(3, name="fc")(x)


def test_a_second_call_must_fit_the_weights(x):
    layer = FullyConnected(5, name="fc")
    with pytest.raises(fr.ShapeError, match=r"fc: .*\(5, 5\), but the first call made it \(5, 3\)"):
        layer(layer(x))


def test_a_layer_made_inside_forward_is_new_on_each_call(x):
    class Growing(fr.Layer):
        def forward(self, x):
            return FullyConnected(3, bias=False)(x)

    layer = Growing(name="outer")
    layer(layer(x))
    assert list(x.graph.parameters) == ["outer.fully_connected_0.weight", "outer.fully_connected_1.weight"]


def test_a_descriptor_makes_a_twin():
    layers = [case.function for case in all_cases() if isinstance(case.function, fr.Layer)]
    for layer in [layer for layer in layers if layer.descriptor]:
        assert type(layer)(**layer.descriptor).descriptor == layer.descriptor
    with pytest.raises(TypeError):
        Convolution(3, 3).descriptor["channels"] = 4


def test_mistakes_in_a_subclass(x):
    class Forgetful(fr.Layer):
        def __init__(self):
            pass

    class Eager(fr.Layer):
        def __init__(self):
            super().__init__()
            self.parameter("w", ())

    class Faulty(fr.Layer):
        def forward(self, x):
            return len(3)

    with pytest.raises(fr.ArgumentError, match=r"Forgetful.__init__ must call super"):
        Forgetful()(x)
    with pytest.raises(fr.ArgumentError, match="Eager must make its parameters and states in forward"):
        Eager()
    with pytest.raises(fr.ArgumentError, match="must define forward"):
        fr.Layer()(x)
    with pytest.raises(TypeError, match="has no len") as raised:
        Faulty()(x)
    assert not isinstance(raised.value, fr.FerruleError)
    with pytest.raises(AttributeError, match="made by a layer's first call"):
        _ = FullyConnected(3).weight


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FullyConnected(0, name="fc"), "fc: features must be at least 1"),
        (lambda: FullyConnected(0), "FullyConnected: features must be at least 1"),
        (lambda: Convolution(3, 3, strides=2), "Convolution: .*unexpected keyword argument 'strides'"),
        (lambda: Block(3, 4), "Block: .*positional arguments"),
        (lambda: fr.optimizers.SGD(), "SGD: .*'learning_rate'"),
        (lambda: fr.optimizers.ByNorm(-1), "ByNorm: limit must be above 0"),
    ],
)
def test_an_error_in_a_constructor_names_its_object(make, message):
    with pytest.raises(fr.FerruleError, match=f"^{message}"):
        make()


def test_a_constructor_keeps_its_signature():
    assert list(inspect.signature(FullyConnected).parameters) == ["features", "bias", "init", "name"]


@pytest.mark.parametrize("order", [("state", "parameter"), ("parameter", "state")])
def test_a_parameter_and_a_state_cannot_share_a_name(order, x):
    class Confused(fr.Layer):
        def forward(self, x):
            return x + sum(getattr(self, kind)("w", ()) for kind in order)

    with pytest.raises(fr.ArgumentError, match="'w' cannot be both a parameter and a state"):
        Confused()(x)


def test_a_second_call_of_attention_cannot_make_other_projections(x):
    layer = fr.layers.MultiheadAttention(1)
    layer(x[None])
    with pytest.raises(fr.ShapeError, match=r"\[3, 2, 2\] features, unlike in the first call"):
        layer(x[None], x[None, :, :2])


def test_a_layer_can_be_copied_only_before_its_first_call(x):
    layer = Block()
    copy.deepcopy(layer)(layer(x))
    assert len(x.graph.parameters) == 2 * len(NAMES)
    for duplicate in (copy.deepcopy, pickle.dumps):
        with pytest.raises(fr.DataTypeError, match="Use save and load"):
            duplicate(layer)
