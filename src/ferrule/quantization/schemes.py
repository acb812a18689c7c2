"""Choosing codes and scales for floats."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.core.arguments import flag, integer
from ferrule.core.dtypes import DataType, HostArray
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError, blaming
from ferrule.ir.quantized import Parts
from ferrule.quantization.array import WIDTHS, QuantizedArray, assemble, pack_codes
from ferrule.runtime.feeding import host_array

# fmt: off
NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)
# fmt: on
BAND = 2**18  # Values that are worked on at a time, so that a large matrix is never copied whole.
COARSEST = 1.01  # How much longer a step may get for its scale to take half the memory.
BINS, ROUNDS = 8192, 200  # Of the histogram that k-means runs on, and of k-means.


class _Groups:
    """A matrix as (rows, groups, members), in bands of rows. A short last group is filled with its last value."""

    def __init__(self, matrix: HostArray, size: int) -> None:
        self._matrix, self.size = matrix, size
        extremes = [(band.min(2), band.max(2)) for _, band in self]
        self.low, self.high = (np.concatenate(bands).astype(np.float64) for bands in zip(*extremes, strict=True))
        if len(bad := np.argwhere(~np.isfinite(self.high - self.low))):
            raise ArgumentError(f"cannot quantize NaN or infinity, which row {bad[0][0]} holds in float32.")

    def __iter__(self) -> Iterator[tuple[slice, HostArray]]:
        count, length = self._matrix.shape
        height = max(BAND // length, 1)
        for rows in (slice(top, top + height) for top in range(0, count, height)):
            band = np.pad(self._matrix[rows].astype(np.float32), [(0, 0), (0, -length % self.size)], "edge")
            yield rows, band.reshape(len(band), -1, self.size)

    @property
    def peaks(self) -> HostArray:
        """Each group's value of the largest magnitude."""
        return np.where(self.high > -self.low, self.high, self.low)

    def scaled(self, scales: HostArray, minima: HostArray | None = None) -> Iterator[HostArray]:
        """Each band as rows again, in units of its groups' scales."""
        for rows, band in self:
            shifted = band if minima is None else band - minima[rows, :, None].astype(np.float32)
            units = np.where(scales[rows] == 0, np.inf, scales[rows].astype(np.float32))[..., None]
            yield (shifted / units).reshape(len(band), -1)[:, : self._matrix.shape[1]]


def _rounded(x: HostArray, dtype: type, toward: Any) -> HostArray:
    """`x` in `dtype`, rounded in the direction of `toward`."""
    near: HostArray = x.astype(dtype)
    short = (near - x) * np.sign(toward) < 0
    return np.where(short, np.nextafter(near, np.copysign(np.inf, toward).astype(dtype)), near)


def _compact(scales: HostArray) -> HostArray:
    """`scales`, rounded away from zero: to float16 if none loses much by that, and otherwise to float32."""
    half = _rounded(scales, np.float16, scales)
    return half if np.all(abs(half) <= COARSEST * abs(scales)) else _rounded(scales, np.float32, scales)


@dataclass(frozen=True)
class _Scheme:
    bits: int = 4
    group_size: int | None = 32

    def __post_init__(self) -> None:
        with blaming(type(self).__name__):
            if integer("bits", self.bits) not in WIDTHS:
                raise ArgumentError(f"bits must be 2, 4 or 8, but is {self.bits}.")
            if self.group_size is not None:
                integer("group_size", self.group_size, least=1)
            self._check()

    def _check(self) -> None:
        raise NotImplementedError

    def _encode(self, groups: _Groups) -> tuple[Parts[HostArray], int]:
        """The parts, and the code of level 0."""
        raise NotImplementedError

    def _packed(self, bands: Iterator[HostArray]) -> HostArray:
        top = 2**self.bits - 1
        return np.concatenate([pack_codes(band.clip(0, top).astype(np.uint8), self.bits) for band in bands])


@dataclass(frozen=True)
class AffineQuantization(_Scheme):
    """Evenly spaced levels for each `group_size` values along the last axis, or with None for each row.

    value = scale * code + minimum, from the group's lowest value to its highest. With `symmetric`, value =
    scale * (code - 2^(bits - 1)), which needs no minimum and keeps zeros exact, but is a little less accurate.
    """

    symmetric: bool = False

    def _check(self) -> None:
        flag("symmetric", self.symmetric)

    def _encode(self, groups: _Groups) -> tuple[Parts[HostArray], int]:
        steps = 2**self.bits - 1
        if self.symmetric:  # There is one level more below zero than above, and the scale's sign gives it to the peak.
            zero = 2 ** (self.bits - 1)
            scales = _compact(groups.peaks / -zero)
            return Parts(self._packed(np.rint(band) + zero for band in groups.scaled(scales)), scales), zero
        if len(bad := np.argwhere(groups.high - groups.low > np.finfo(np.float32).max)):
            raise ArgumentError(f"the values of row {bad[0][0]} are too far apart for float32. Use symmetric=True.")
        for dtype in (np.float16, np.float32):
            minima = _rounded(groups.low, dtype, -1)
            scales = _rounded((groups.high - minima) / steps, dtype, 1)
            if np.all(scales <= COARSEST * (groups.high - groups.low) / steps):
                break
        return Parts(self._packed(map(np.rint, groups.scaled(scales, minima))), scales, minima=minima), 0


@dataclass(frozen=True)
class LUTQuantization(_Scheme):
    """value = scale * table[code], with a scale for each `group_size` values along the last axis, or with None
    for each row. A group's scale maps its largest magnitude to the table's.

    `table` is `"kmeans"`, which fits one to each array; `"nf4"`, for 4 bits; or 2^bits numbers.
    """

    table: Any = "kmeans"

    def _check(self) -> None:
        if isinstance(self.table, str):
            if self.table not in ("kmeans", "nf4"):
                raise ArgumentError(f"table must be 'kmeans', 'nf4' or numbers, but is {self.table!r}.")
            if self.table == "nf4" and self.bits != 4:
                raise ArgumentError(f"the table 'nf4' is for 4 bits, but bits is {self.bits}.")
            return
        levels = host_array(self.table).astype(np.float32)
        if levels.shape != (2**self.bits,) or not (np.isfinite(levels).all() and levels.any()):
            raise ArgumentError(f"table must be {2**self.bits} finite numbers, not all 0, but is {self.table!r}.")
        object.__setattr__(self, "table", tuple(levels.tolist()))

    def _encode(self, groups: _Groups) -> tuple[Parts[HostArray], int]:
        if self.table == "kmeans":  # With its sign in the scale, every peak is 1, and one level serves them all.
            scales = _compact(groups.peaks)
            table = _k_means(groups, scales, 2**self.bits)
        else:
            table = np.sort(np.array(NF4 if self.table == "nf4" else self.table, np.float32))
            scales = _compact(abs(groups.peaks) / abs(table).max())
        borders = (table[1:] + table[:-1]) / 2
        return Parts(self._packed(borders.searchsorted(band) for band in groups.scaled(scales)), scales, table=table), 0


def _k_means(groups: _Groups, scales: HostArray, count: int) -> HostArray:
    """The `count` levels between -1 and 1 that leave the least squared error, by Lloyd's method on a histogram."""
    mass, moment = np.zeros(BINS), np.zeros(BINS)
    for (rows, _), band in zip(groups, groups.scaled(scales), strict=True):
        weights = np.square(scales[rows].astype(np.float64)).repeat(groups.size, 1)[:, : band.shape[1]].ravel()
        bins = ((band.ravel() + 1) * (BINS / 2)).astype(np.intp).clip(0, BINS - 1)
        mass += np.bincount(bins, weights, BINS)
        moment += np.bincount(bins, weights * band.ravel(), BINS)
    if not mass.any():
        return np.zeros(count, np.float32)
    mass, points = mass[mass > 0], moment[mass > 0] / mass[mass > 0]
    if len(points) <= count:
        return np.pad(points, (0, count - len(points)), "edge").astype(np.float32)
    # With many levels, the best ones are as dense as the cube root of the values' density.
    spread = np.cbrt(mass).cumsum()
    levels = np.interp((np.arange(count) + 0.5) / count * spread[-1], spread, points)
    for _ in range(ROUNDS):
        nearest = ((levels[1:] + levels[:-1]) / 2).searchsorted(points)
        totals = np.bincount(nearest, mass, count)
        np.divide(np.bincount(nearest, mass * points, count), totals, out=levels, where=totals > 0)
    return np.sort(levels).astype(np.float32)


Scheme = AffineQuantization | LUTQuantization


def checked_scheme(scheme: object) -> Scheme:
    if not isinstance(scheme, Scheme):
        raise DataTypeError(f"expected an AffineQuantization or a LUTQuantization, but got {scheme!r}.")
    return scheme


def quantize(values: Any, scheme: Scheme) -> QuantizedArray:
    """An array of floats with each rounded to the nearest level of `scheme`. Groups run along the last axis.

    Scales and minima are float16 if that lengthens no group's step by more than 1%, and otherwise float32.
    """
    scheme, array = checked_scheme(scheme), host_array(values)
    if not DataType(array.dtype).is_float:
        raise DataTypeError(f"only floats can be quantized, but the array holds {array.dtype}.")
    if array.ndim == 0 or array.size == 0:
        raise ShapeError(f"an array to quantize needs an axis and some values, but has shape {array.shape}.")
    length = array.shape[-1]
    with np.errstate(over="ignore", invalid="ignore"):
        groups = _Groups(array.reshape(-1, length), min(int(scheme.group_size or length), length))
        parts, zero = scheme._encode(groups)
    return assemble(array.shape, int(scheme.bits), groups.size, parts, zero=zero)
