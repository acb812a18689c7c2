"""Tensors' operators and element-wise functions, in every data type."""

import numpy as np
import torch
from harness import Case, Input, Named, booleans, given, integers, normal, uniform

import ferrule as fr

INTEGER_TYPES = [dtype.value for dtype in fr.DataType if dtype.is_integer]
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 2.5, -2.5]


def both(name, function, *inputs):
    """A case whose function takes the library that it is to use as its first argument."""
    return Case(name, lambda *xs: function(fr, *xs), lambda *xs: function(torch, *xs), inputs)


def by_numpy(name, function, *inputs):
    def reference(*tensors):
        with np.errstate(all="ignore"):
            return function(np, *(x.numpy() for x in tensors))

    return Case(name, lambda *xs: function(fr, *xs), reference, [x.constant() for x in inputs])


def whole_range(dtype, *, small=False):
    """67 integers that begin with the ends of their type's range, and those that trap a division."""

    def draw(generator, shape):
        info = np.iinfo(dtype)
        values = generator.integers(*((max(info.min, -9), 70) if small else (info.min, info.max)), shape, dtype)
        values[:4] = [-1 if info.min else 1, 0, 0, info.min] if small else [info.min, info.max, 0, info.min]
        return values

    return Input((67,), dtype, draw)


def arithmetic(lib, a, b):
    return a + b, a - b, a * b, a / b, -a, abs(a), 2 - a, 3 / b


def comparisons(lib, a, b):
    return a < b, a <= b, a > b, a >= b, a == b, a != b, 1 < a  # noqa: SIM300


def functions(lib, x, positive):
    return (
        *(function(x) for function in (lib.exp, lib.expm1, lib.tanh, lib.erf, lib.sin, lib.cos, lib.sign)),
        *(function(positive) for function in (lib.log, lib.log1p, lib.sqrt)),
    )


def integer_operators(lib, a, b):
    bits = a & b, a | b, a ^ b, ~a, a << b, a >> b
    return a + b, a - b, a * b, a // b, a % b, -a, abs(a), a ** (b & 7), a < b, lib.maximum(a, b), *bits


def conversions(x):
    names = ["bool", "int8", "uint8", "int32", "int64"]
    if isinstance(x, fr.Tensor):
        return [x.astype(name) for name in names]
    return [x.to(getattr(torch, name)) for name in names]


CASES = [
    Case(
        "narrowing-with-a-tail-of-one",
        lambda x: [x.astype(dtype) for dtype in ("int8", "int16", "int32")] + [x > 3],
        lambda x: [x.to(dtype) for dtype in (torch.int8, torch.int16, torch.int32)] + [x > 3],
        [integers(17, high=99)],
    ),
    # NVIDIA's assembler can shift first and negate afterwards.
    Case("shift-of-negation", *[lambda x: (-x >> 1) + 2] * 2, [integers(37, high=99, dtype="int32")]),
    *(
        both(f"arithmetic-{t}", arithmetic, normal(2, 35, dtype=t), uniform(2, 35, low=0.5, high=2, dtype=t))
        for t in ("float16", "bfloat16", "float32", "float64")
    ),
    *(
        both(f"functions-{t}", functions, normal(37, dtype=t), uniform(37, low=0.2, high=9, dtype=t))
        for t in ("bfloat16", "float32", "float64")
    ),
    *(by_numpy(t, integer_operators, whole_range(t), whole_range(t, small=True)) for t in INTEGER_TYPES),
    both("broadcast", lambda _, a, b, c: a * b + c, normal(3, 1, 17), normal(5, 1), normal()),
    both("broadcast-named", lambda _, a, b: a * b, normal(Named("n", 3), 1), normal(Named("m", 19))),
    both("many-tasks", lambda _, a, b: a * b + 1, normal(131, 257), normal(257)),
    both("empty", lambda _, a, b: a * b, normal(0, 3), normal(3)),
    both("named-size", lambda _, x: x / x.shape[0] + x.shape[0] * 2, normal(Named("n", 5), 3)),
    both("mixed-types", lambda _, a, b, c: a * b + c, normal(17), integers(17, high=9), normal(17, dtype="float16")),
    both("powers", lambda _, x: [x**n for n in (0, 1, 2, 3, 5, 0.5, -0.5, -1, -2, 1.7)], uniform(19, low=0.7, high=2)),
    both("power-of-tensors", lambda _, a, b: (a**b, 2**b), uniform(19, low=0.2, high=3), normal(19)),
    both("power-at-zero", lambda _, a, b: a**b, given([0, 0, 0, 2]), given([0, 1, 2, 0])),
    both("remainder", lambda _, a, b: (a % b, a % -b), normal(33, deviation=5), uniform(33, low=0.5, high=2)),
    by_numpy(
        "floor-divide", lambda _, a, b: a // b, given([7, -7, 7, 1, 1, 0, 5]), given([2, 2, -2, 0.1, 0, 0, np.inf])
    ),
    both(
        "ties-and-kinks",
        lambda lib, a, b: (lib.maximum(a, b), lib.minimum(a, b), abs(a)),
        *[integers(35, low=-1, high=2, dtype="float32")] * 2,
    ),
    both(
        "where", lambda lib, c, a, b: (lib.where(c, a, b), lib.where(c, 1.5, b)), booleans(3, 1), normal(17), normal()
    ),
    both("detach", lambda _, x: x * x.detach(), normal(9)),
    both("comparisons", comparisons, given(np.c_[SPECIAL]), given(SPECIAL)),
    by_numpy(
        "special-values",
        lambda lib, a, b: (a + b, a * b, a / b, a % b, a // b, a**b, lib.maximum(a, b), lib.minimum(a, b)),
        given(np.c_[SPECIAL]),
        given(SPECIAL),
    ),
    by_numpy("bool", lambda _, a, b: (a & b, a | b, a ^ b, ~a, a + b, a * b, a < b, a == b), *[booleans(35)] * 2),
    Case("conversions", conversions, conversions, [uniform(35, low=-0.9, high=127)]),
    Case(
        "conversions-saturate",
        lambda x: (x.astype("int8"), x.astype("uint8"), x.astype("int64")),
        lambda x: (
            np.array([0, 127, -128, 127, -2], np.int8),
            np.array([0, 255, 0, 200, 0], np.uint8),
            np.array([0, 2**63 - 1, -(2**63), 200, -2], np.int64),
        ),
        [given([np.nan, np.inf, -1e30, 200.7, -2.7])],
    ),
]
