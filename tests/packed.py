"""Quantized matrices of every kind, with their values worked out in NumPy."""

from typing import NamedTuple

import numpy as np

from ferrule.ir.quantized import Parts
from ferrule.quantization.array import assemble, pack_codes


class Kind(NamedTuple):
    bits: int
    group_size: int
    extra: str = ""
    scales: str = "float16"

    def __str__(self):
        return "-".join(filter(None, map(str, self)))

    def draw(self, rows, length, seed=0):
        """A quantized matrix with random codes and scales, and its values in float64."""
        generator = np.random.default_rng(seed)
        groups, count = -(-length // self.group_size), 2**self.bits
        codes = generator.integers(0, count, (rows, length), np.uint8)
        scales = (generator.normal(size=(rows, groups)) / count).astype(self.scales)
        extras = {
            "zero_points": generator.integers(0, count, (rows, groups), np.uint8),
            "minima": generator.normal(size=(rows, groups)).astype(self.scales),
            "table": (generator.normal(size=count) * count).astype(np.float32),
        }
        extras = {name: part for name, part in extras.items() if name in self.extra}
        zero = 0 if extras else count // 2

        def spread(part):
            return part.astype(np.float64).repeat(self.group_size, 1)[:, :length]

        values = extras["table"][codes] if "table" in extras else codes.astype(np.float64) - zero
        values = (values - spread(extras["zero_points"]) if "zero_points" in extras else values) * spread(scales)
        values += spread(extras["minima"]) if "minima" in extras else 0
        parts = Parts(pack_codes(codes, self.bits), scales, **extras)
        return assemble((rows, length), self.bits, self.group_size, parts, zero=zero), values


KINDS = [
    Kind(4, 32),
    Kind(4, 128, "minima", "float32"),
    Kind(4, 16, "zero_points", "bfloat16"),
    Kind(4, 64, "table"),
    Kind(8, 32),
    Kind(8, 16, "zero_points minima", "float32"),
    Kind(8, 32, "table"),
    Kind(2, 32, "minima"),
    Kind(2, 16, "table"),
    Kind(4, 8),
    Kind(4, 7, "minima"),
]
