"""Every activation, on random values and on its kinks; and softmax."""

import numpy as np
import torch
import torch.nn.functional as F
from harness import Case, Input, Named, given, normal

from ferrule.layers import Activation, ActivationType, Softmax

KINKS = [0, 0.5, -0.5, 1, -1, 2, -2, 3, -3, 6, 100, -100]

# The settings a and b, and the same function in PyTorch.
FUNCTIONS = {
    "none": {(): lambda x: x},
    "relu": {(): F.relu, (0.1,): lambda x: F.leaky_relu(x, 0.1)},
    "linear": {(): lambda x: x, (2, -1): lambda x: 2 * x - 1},
    "sigmoid": {(): torch.sigmoid},
    "hard_sigmoid": {(): lambda x: F.hardtanh(0.2 * x + 0.5, 0, 1), (0.25, 0.25): lambda x: F.hardtanh((x + 1) / 4, 0)},
    "tanh": {(): torch.tanh, (2, 0.3): lambda x: 2 * torch.tanh(0.3 * x)},
    "absolute": {(): torch.abs},
    "soft_plus": {(): F.softplus, (0.5, 2): lambda x: F.softplus(x, 2)},
    "soft_sign": {(): F.softsign},
    "elu": {(): F.elu, (0.3,): lambda x: F.elu(x, 0.3)},
    "relun": {(0, 6): F.relu6, (0.1, 2): lambda x: F.hardtanh(F.leaky_relu(x, 0.1), -np.inf, 2)},
    "log_sigmoid": {(): F.logsigmoid},
    "selu": {(): F.selu},
    "celu": {(): F.celu, (2,): lambda x: F.celu(x, 2)},
    "hard_shrink": {(): F.hardshrink, (1,): lambda x: F.hardshrink(x, 1)},
    "soft_shrink": {(): F.softshrink, (1,): lambda x: F.softshrink(x, 1)},
    "tanh_shrink": {(): F.tanhshrink},
    "threshold": {(0.5, -2): lambda x: F.threshold(x, 0.5, -2)},
    "gelu": {(): F.gelu},
    "gelu_tanh": {(): lambda x: F.gelu(x, approximate="tanh")},
    "hard_swish": {(): F.hardswish},
    "clamp": {(-1, 2): lambda x: x.clamp(-1, 2), (0.5, np.inf): lambda x: x.clamp(0.5)},
    "silu": {(): F.silu},
}


def activation(kind):
    return Case(
        kind.value,
        lambda x: [Activation(kind, *settings)(x) for settings in FUNCTIONS[kind]],
        lambda x: [function(x) for function in FUNCTIONS[kind].values()],
        [Input((35,), "float32", lambda generator, _: [*KINKS, *generator.normal(0, 2, 35 - len(KINKS))])],
    )


def softmax(name, x, axis):
    return Case(
        f"softmax-{name}",
        lambda x: (Softmax(axis=axis)(x), Softmax(axis=axis, operation="log_softmax")(x)),
        lambda x: (x.softmax(axis), x.log_softmax(axis)),
        [x],
    )


CASES = [
    *map(activation, ActivationType),
    Case(
        "nan-passes",
        lambda x: [Activation(kind, *settings)(x) for kind in FUNCTIONS for settings in FUNCTIONS[kind]],
        lambda x: [x for kind in FUNCTIONS for _ in FUNCTIONS[kind]],
        [given([np.nan]).constant()],
    ),
    Case("gelu-bfloat16", Activation("gelu"), F.gelu, [normal(35, dtype="bfloat16")]),
    softmax("rows", normal(3, 67, deviation=3), -1),
    softmax("channels", normal(2, 5, 3, 7), 1),
    softmax("named", normal(Named("n", 3), Named("classes", 10)), 1),
    softmax("large-values", normal(3, 9, mean=1000), 1),
    softmax("float16", normal(3, 19, dtype="float16"), 1),
]
