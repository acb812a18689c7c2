"""Accuracy where a short formula would lose it: far from zero, at the ends of a range, and beside infinities."""

import math
from itertools import product

import numpy as np
import pytest
from harness import assert_close, evaluate

import ferrule as fr
from ferrule.layers import (
    Arithmetic,
    GroupNormalization,
    LayerNormalization,
    Loss,
    Padding,
    Pooling,
    Upsample,
    YOLOLoss,
)

SPECIAL = [0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 1e-45, 3.4e38, -3.4e38, math.inf, -math.inf, math.nan]
NEAR_QUARTER_TURNS = [16367173 * 2.0**72, 252.89821, 2.1999385e10, *(n * math.pi / 2 for n in range(1, 999))]
FUNCTIONS = [
    "sin",
    "cos",
    "tan",
    "arcsin",
    "arccos",
    "arctan",
    "sinh",
    "cosh",
    "arcsinh",
    "arccosh",
    "arctanh",
    "exp2",
    "log2",
]


def assert_within_units(actual, exact, units):
    """`actual` is within `units` in the last place of the float64 `exact`, and has its signs, NaNs and infinities."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float32)
    finite, numbers = np.isfinite(rounded), ~np.isnan(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(rounded[numbers]))
    spacing = np.spacing(np.minimum(abs(rounded[finite]), np.float32(3e38))).astype(np.float64)
    assert (abs(actual[finite] - exact[finite]) / spacing).max() <= units


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_is_accurate_for_every_kind_of_float(name, target):
    generator = np.random.default_rng(0)
    any_bits = generator.integers(0, 2**32, 50_000, np.uint32).view(np.float32)
    usual = [generator.uniform(-limit, limit, 20_000) for limit in (1, 4, 160)]
    near_one = 1 + np.arange(-99, 99) * 2.0**-24
    x = np.concatenate([any_bits, *usual, near_one, SPECIAL, NEAR_QUARTER_TURNS, [89.4, 89.5]], dtype=np.float32)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(np.float64))
    assert_within_units(evaluate(getattr(fr, name), x, device=target), exact, 4)


def test_power_is_accurate_and_has_the_special_cases_of_c(target):
    generator = np.random.default_rng(0)
    bases = np.concatenate([np.exp(generator.uniform(-99, 88, 20_000)), 1 + generator.normal(0, 0.1, 20_000)])
    exponents = generator.uniform(-105, 90, bases.size) / np.log(bases)
    pairs = [*product([*SPECIAL, 2**24 - 1], repeat=2), *zip(bases, exponents, strict=True)]
    x, y = np.array(pairs, np.float32).T
    with np.errstate(all="ignore"):
        exact = np.power(x.astype(np.float64), y.astype(np.float64))
    assert_within_units(evaluate(fr.power, x, y, device=target), exact, 3)


def test_powers_of_two_are_exact(device):
    exponents = np.arange(-149, 128, dtype=np.float32)
    powers, logarithms = evaluate(lambda n: (fr.exp2(n), fr.log2(fr.exp2(n))), exponents, device=device)
    np.testing.assert_array_equal(powers, np.exp2(exponents.astype(np.float64)))
    np.testing.assert_array_equal(logarithms, exponents)


@pytest.mark.parametrize(
    ("operation", "by_y"), [("multiply_no_nan", [0, 0, 3]), ("divide_no_nan", [0, 0, 0])], ids=["multiply", "divide"]
)
def test_no_nan_arithmetic_is_zero_where_y_is(operation, by_y, device):
    def with_gradients(x, y):
        result = Arithmetic(operation)(x, y)
        return result, *fr.gradient(result, [x, y])

    results = evaluate(with_gradients, [math.nan, math.inf, 3], [0, 0, 0], device=device)
    assert [result.tolist() for result in results] == [[0, 0, 0], [0, 0, 0], by_y]


@pytest.mark.parametrize("make", [LayerNormalization, lambda: GroupNormalization(1)], ids=["layer", "group"])
def test_variance_does_not_cancel(make, target):
    assert_close(evaluate(make(), [[30000, 30001, 30002]], device=target), [[-1.224736, 0, 1.224736]])
    assert evaluate(make(), [[777] * 96], device=target).tolist() == [[0] * 96]


def test_zero_padding_can_win_the_maximum_after_it(device):
    result = evaluate(lambda x: Pooling("max", 2)(Padding("zero", 1)(x)), [[[-5, -2, -7]]], device=device)
    assert result.tolist() == [[[0, -2]]]


def test_infinity_reaches_only_the_samples_that_it_has_a_share_in(device):
    result = evaluate(Upsample(5, mode="linear", align_corners=True), [[[1, 3, math.inf]]], device=device)
    assert result.tolist() == [[[1, 2, 3, math.inf, math.inf]]]


def test_a_small_sigmoid_cross_entropy_keeps_its_digits(device):
    logits, labels = np.float32([10, 16, 40, -10, -40]), np.float32([1, 1, 1, 0, 0])
    losses = evaluate(Loss("sigmoid_cross_entropy", reduction="none"), logits, labels, device=device)
    np.testing.assert_allclose(losses, np.log1p(np.exp(-np.abs(logits, dtype=np.float64))), rtol=1e-5)


def test_an_array_beside_a_float64_tensor_is_not_rounded(device):
    assert evaluate(lambda x: x * np.array([0.1]) + [0.3], np.ones(1), device=device) == 0.4


@pytest.mark.parametrize("loss", [Loss("mean_squared_error"), Loss("softmax_cross_entropy"), YOLOLoss([(1, 1)])])
def test_a_loss_promotes_its_prediction_and_labels(loss):
    x = fr.Graph().input("x", (1, 6, 2, 2), "float16")
    assert [loss(x, x.astype(dtype)).dtype for dtype in ("int32", "float32")] == ["float16", "float32"]
