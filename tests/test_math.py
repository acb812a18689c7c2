"""The accuracy of the float32 functions, and the exactness of conversions to and from 16 bits."""

import math

import numpy as np
import pytest
import torch
from harness import evaluate

import ferrule as fr

SPECIAL = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 88.72, 88.73, -103.9, -104, 2**-149, 2**-126, 3.4e38]
LIMITS = {"exp": 1.2, "log": 0.9, "tanh": 2.7, "erf": 1.4, "expm1": 2.1, "log1p": 2.6}  # As `lang.math` states them.


def floats(count=200_000):
    """Values of every size, and more where the functions change their method."""
    generator = np.random.default_rng(0)
    patterns = generator.integers(0, 2**32, count, np.uint32).view(np.float32)
    dense = [generator.uniform(-limit, limit, count) for limit in (1, 4, 105)]
    return np.concatenate([patterns, *dense, SPECIAL], dtype=np.float32)


def assert_identical(actual, expected):
    """Bit for bit, except that all NaNs are alike."""
    known = ~np.isnan(expected)
    assert np.array_equal(np.isnan(actual), ~known)
    np.testing.assert_array_equal(*(x[known].view(f"u{x.itemsize}") for x in (actual, expected)), strict=True)


@pytest.mark.parametrize("name", LIMITS)
def test_error_in_units_of_the_last_place(name, target):
    x = floats()
    actual, exact = evaluate(getattr(fr, name), x, device=target), getattr(torch, name)(torch.tensor(x).double())
    rounded = exact.float().numpy()
    ordinary = np.isfinite(rounded) & (exact.numpy() != 0)
    assert_identical(actual[~ordinary], rounded[~ordinary])
    errors = np.abs(actual[ordinary] - exact.numpy()[ordinary]) / np.spacing(np.abs(rounded[ordinary]))
    assert errors.max() <= LIMITS[name], x[ordinary][errors.argmax()]


def test_sigmoid_keeps_the_digits_of_every_normal_result(target):
    x = floats()
    actual, exact = evaluate(fr.layers.Activation("sigmoid"), x, device=target), torch.tensor(x).double().sigmoid()
    np.testing.assert_allclose(actual, exact, rtol=3e-7, atol=2.0**-127)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on the NaNs and overflows that are being tested.
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_conversions_are_exact(dtype, target):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = every.astype(np.float32)
    assert_identical(evaluate(lambda x: x.astype("float32"), every, device=target), wide)
    ties = wide[:-1] / 2 + wide[1:] / 2
    x = np.concatenate(
        [wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), floats(50_000), np.float32([65520])]
    )
    assert_identical(evaluate(lambda x: x.astype(dtype), x, device=target), x.astype(dtype))


def test_gelu_and_its_slope_keep_their_digits(device):
    def gelu(x):
        y = fr.layers.Activation("gelu")(x)
        return y, fr.gradient(y, x)

    x = np.concatenate([np.linspace(-12, 12, 20001), [0, 1e-30, -1e-30, 1e30, -1e30]]).astype(np.float32)
    y, slope = evaluate(gelu, x, device=device)
    wide = x.astype(np.float64)
    gate = np.vectorize(math.erfc)(-wide / math.sqrt(2)) / 2
    assert (np.abs(y - wide * gate) <= 3e-7 * np.abs(wide)).all()
    assert np.abs(slope - gate - wide * np.exp(-wide * wide / 2) / math.sqrt(2 * math.pi)).max() < 4e-7
