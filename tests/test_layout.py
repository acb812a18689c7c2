"""A layout's offsets, which kernels use, agree with its packing, which uploads use."""

import math
import random

import numpy as np

from ferrule.core.dtypes import DataType
from ferrule.ir.layout import Layout
from ferrule.ir.value import TensorType


def test_offsets_find_what_packing_stored():
    generator = random.Random(0)
    for _ in range(200):
        shape = tuple(generator.choice([0, 1, 1, 2, 3, 4, 9]) for _ in range(generator.randint(1, 4)))
        layout = Layout(tuple(generator.sample(range(len(shape)), len(shape))), generator.choice([None, 2, 4, 16]))
        array = np.arange(1, math.prod(shape) + 1, dtype=np.int32).reshape(shape)
        packed = np.ascontiguousarray(layout.pack(array))
        assert packed.shape == layout.physical_shape(shape)
        assert packed.nbytes == layout.nbytes(TensorType(shape, DataType.INT32))
        assert [packed.flat[layout.offset(index, shape)] for index in np.ndindex(shape)] == list(array.flat)
        assert np.array_equal(layout.unpack(packed, shape), array)
