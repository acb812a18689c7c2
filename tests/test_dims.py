"""The algebra of symbolic sizes, against the arithmetic of integers."""

import json
import operator
import random
from itertools import product

import numpy as np
import pytest

import ferrule as fr
from ferrule.core import dims
from ferrule.core.dims import Symbol

RANGES = {"a": range(6), "b": range(3, 9), "c": range(1, 4)}
SYMBOLS = {name: Symbol(name, values[0], values[-1]) for name, values in RANGES.items()}
POINTS = [dict(zip(RANGES, values, strict=True)) for values in product(*RANGES.values())]
COLUMNS = {name: np.array([point[name] for point in POINTS]) for name in RANGES}
OPERATIONS = [
    *((function, function) for function in (operator.add, operator.add, operator.sub, operator.mul)),
    (dims.minimum, np.minimum),
    (dims.maximum, np.maximum),
]


def expression(generator, depth):
    """A random size, and its value at each of `POINTS`."""
    if depth == 0 or generator.random() < 0.1:
        name, number = generator.choice(list(RANGES)), generator.randint(-4, 8)
        return generator.choice([(SYMBOLS[name].dim, COLUMNS[name])] * 2 + [(number, np.full(len(POINTS), number))])
    (a, left), (b, right) = expression(generator, depth - 1), expression(generator, depth - 1)
    if generator.random() < 0.6:
        ours, theirs = generator.choice(OPERATIONS)
        return ours(a, b), theirs(left, right)
    if right.min() < 1 or generator.random() < 0.5:
        b = right = generator.choice([2, 3, 4, 6, 8, 12, -3])
    function = generator.choice([operator.floordiv, operator.mod])
    return function(a, b), function(left, right)


def values_of(dim):
    return [dims.evaluate(dim, point) for point in POINTS]


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_every_value(seed):
    generator = random.Random(seed)
    for _ in range(100):
        (dim, values), (other, others) = expression(generator, 3), expression(generator, 2)
        assert values_of(dim) == values.tolist(), dim
        low, high = dims.interval_of(dim)
        assert low <= values.min() <= values.max() <= high, dim
        assert not dims.at_most(dim, other) or (values <= others).all(), (dim, other)
        assert values_of(dims.from_json(json.loads(json.dumps(dims.to_json(dim))))) == values.tolist(), dim
        shifted = dims.substitute(dim, {SYMBOLS["a"]: SYMBOLS["b"].dim - 3})
        assert values_of(shifted) == [dims.evaluate(dim, point | {"a": point["b"] - 3}) for point in POINTS], dim


def test_an_index_taken_apart_and_put_together_is_itself():
    for shape in [(3, 4, 5), (SYMBOLS["b"].dim, 4, SYMBOLS["c"].dim), (2, SYMBOLS["b"].dim // 2, 1, 7)]:
        position = dims.counter("position", dims.product(shape))
        assert dims.ravel(dims.unravel(position, shape), shape) == position
        index = tuple(dims.counter(f"i{axis}", extent) for axis, extent in enumerate(shape))
        assert dims.unravel(dims.ravel(index, shape), shape) == index


def test_the_length_of_a_slice_is_pythons():
    x, ends = fr.Graph().input("x", ("n",)), [None, -4, -1, 0, 2, 5]
    for item in (slice(*settings) for settings in product(ends, ends, [1, 2, -1, -3])):
        (length,) = x[item].shape
        assert [dims.evaluate(length, {"n": n}) for n in range(8)] == [len(range(n)[item]) for n in range(8)], item


def test_a_size_takes_numpys_integers():
    n, two = Symbol("n").dim, np.int64(2)
    assert [n * two, two * n, n - two, two - n, n // two, two % n] == [2 * n, 2 * n, n - 2, 2 - n, n // 2, 2 % n]
    assert n**two == n * n


@pytest.mark.parametrize(
    "use",
    [
        int,
        float,
        range,
        lambda n: n**0.5,
        lambda n: 1 / n,
        lambda n: 0.5 * n,
        lambda n: n > 3,
    ],
)
def test_a_size_says_when_its_value_is_needed(use):
    with pytest.raises(fr.DataTypeError, match=r"the size n is not known.*Graph.constant"):
        use(Symbol("n").dim)
