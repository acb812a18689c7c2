"""The heads of attention are views of wider rows, and a CPU reads and writes them in place."""

from functools import partial

from harness import Case, Named, check, normal
from torch.nn import functional

import ferrule as fr


def attend(attention, x, *weights):
    q, k, v = ((x @ weight).reshape(*x.shape[:2], 2, 64).swapaxes(1, 2) for weight in weights[:3])
    return attention(q, k, v).swapaxes(1, 2).reshape(*x.shape) @ weights[3]


def test_values_and_gradients(device):
    inputs = [normal(Named("batch", 3), Named("length", 7), 128), *[normal(128, 128, deviation=0.1)] * 4]
    ours, theirs = (partial(attend, f) for f in (fr.layers.Attention(), functional.scaled_dot_product_attention))
    check(Case("heads", ours, theirs, inputs), device)


def test_nothing_is_copied():
    g = fr.Graph()
    weights = [g.parameter(name, (128, 128)) for name in "qkvo"]
    g.output("y", attend(fr.layers.Attention(), g.input("x", ("batch", "length", 128)), *weights))
    inference = fr.InferenceGraph(g, device="cpu")
    inference.compile({"batch": 4, "length": 128})
    products, attention = 2, 1  # One product gives queries, keys and values.
    assert len(inference._main().executable._current.plan.program.step) == products + attention
