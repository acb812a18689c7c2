"""3x3 convolutions by Winograd's minimal filtering, which takes up to a quarter of the multiplications.

The result is cut into square patches. The image under a patch and each filter are transformed into a few points,
the channels are summed by one matrix product for each point, and the sums are transformed back.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ferrule.backends.cpu.contraction import TASKS, contract
from ferrule.backends.cpu.gemm import finish_row
from ferrule.backends.cpu.targets import Target
from ferrule.codegen.frame import Frame
from ferrule.codegen.written import WrittenSchedule
from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType
from ferrule.ir.elements import Scheduled
from ferrule.ir.layout import Place
from ferrule.ir.leaves import constant
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import broadcast, reshape, transpose
from ferrule.ir.windows import Slides, counts
from ferrule.lang import kernel as lang
from ferrule.lang.math import fma

Matrix = Sequence[Sequence[float]]
FLOAT = DataType.FLOAT32


class Transforms(NamedTuple):
    """Along one axis: from pixels to points, from taps to points, and from points to results."""

    image: Matrix
    taps: Matrix
    back: Matrix


# fmt: off
TRANSFORMS = {  # By the side of a patch. They evaluate polynomials at 0, 1, -1, 2, -2 and infinity.
    2: Transforms(
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
    4: Transforms(
        [[4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
         [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]],
        [[1 / 4, 0, 0], [-1 / 6, -1 / 6, -1 / 6], [-1 / 6, 1 / 6, -1 / 6],
         [1 / 24, 1 / 12, 1 / 6], [1 / 24, -1 / 12, 1 / 6], [0, 0, 1]],
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    ),
}
# fmt: on
RUN = 16  # Channels whose points lie together: a cache line.
# What a point costs beside its products, in multiply-adds: to be transformed, and to make or fetch its weight.
TRANSFORM_COST, WEIGHT_COST = 32, 24
MOST_STACKS = 4  # In a task. Each weight that it fetches serves them all.
AHEAD = 64  # Channels by which the prefetches of weights run ahead.
MOST_SHARE = 0.8  # Of a direct convolution's cost. Saving less is not worth the larger error.


@dataclass(frozen=True)
class Patched(Scheduled):
    """A step of the convolution whose result is `pixels` (batch, height, width), in patches of `side` by `side`.

    Patches are taken in `stacks` as high as a register tile.
    """

    pixels: Shape
    side: int
    stack: int

    @property
    def points(self) -> int:
        return (self.side + 2) ** 2

    @property
    def patches(self) -> Shape:
        return self.pixels[0], *(dims.ceildiv(extent, self.side) for extent in self.pixels[1:])

    @property
    def stacks(self) -> Dim:
        return dims.ceildiv(dims.product(self.patches), self.stack)


@dataclass(frozen=True)
class ImagePoints(Patched):
    """From a padded channels-last image to (stacks, points, channels in runs, each run for each patch of a stack).

    A stack ends in a spare run, so that the points of a patch do not all fall into one set of the cache.
    """

    def infer(self, image: TensorType) -> TensorType:
        return TensorType((self.stacks, self.points, image.shape[3] * self.stack + RUN), FLOAT)

    def work(self, y: Value) -> Dim:
        return TRANSFORM_COST * y.size


@dataclass(frozen=True)
class PointProducts(Patched):
    """The channels-last result, from `ImagePoints` and the weights' (panels, points, channels, filters of a panel)."""

    takes_epilogue = True

    def infer(self, image: TensorType, weights: TensorType) -> TensorType:
        return TensorType((*self.pixels, weights.shape[0] * weights.shape[3]), FLOAT)

    def work(self, y: Value) -> Dim:
        return y.operands[0].size * y.shape[3]


def best_side(target: Target, image: Value, weights: Value, slides: Slides) -> int | None:
    """The side of the patches in which this convolution is cheapest, if any beats the direct way."""
    groups, *_, channels, filters = weights.shape
    if [(slide.size, slide.stride, slide.dilation) for slide in slides] != [(3, 1, 1)] * 2 or groups != 1:
        return None
    if image.dtype is not FLOAT or channels % RUN != 0 or filters % (target.tile_vectors * target.lanes) != 0:
        return None
    pixels = tuple(map(dims.bound, (image.shape[0], *counts(slides))))
    transforming = TRANSFORM_COST * (1 / dims.bound(channels) + 1 / dims.bound(filters))

    def cost(side: int) -> float:
        op = Patched(pixels, side, target.tile_rows)
        return op.points * (dims.bound(op.stacks) * op.stack * (1 + transforming) + WEIGHT_COST)

    side = min(TRANSFORMS, key=cost)
    return side if cost(side) < MOST_SHARE * 9 * math.prod(pixels) else None


def convolve_in_patches(target: Target, image: Value, weights: Value, slides: Slides, side: int) -> Value:
    """The channels-last convolution of a padded `image` in memory with `weights` (1, 3, 3, channels, filters)."""
    (channels, filters), width = weights.shape[3:], target.tile_vectors * target.lanes
    panels, settings = filters // width, ((image.shape[0], *counts(slides)), side, target.tile_rows)
    taps = transpose(reshape(Place(width)(weights), (9, channels, panels, width)), (2, 0, 1, 3))
    to_points = Place()(constant(np.kron(*[TRANSFORMS[side].taps] * 2).astype(np.float32)))
    spread = broadcast(to_points, (panels, *to_points.shape))
    points = contract(target, spread, reshape(taps, (panels, 9, channels * width)), 1, 1)
    by_point = Place()(reshape(points, (panels, to_points.shape[0], channels, width)))
    return PointProducts(*settings)(ImagePoints(*settings)(image), by_point)


def _transformed(matrix: Matrix, square: Sequence[Sequence[lang.Value]]) -> list[list[lang.Value]]:
    """matrix @ square @ matrix.T, of vectors."""

    def combination(factors: Sequence[float], vectors: Sequence[lang.Value]) -> lang.Value:
        (_, total), *rest = sorted(zip(factors, vectors, strict=True), key=lambda term: term[0] != 1)
        for factor, x in (term for term in rest if term[0]):
            total = total + x if factor == 1 else total - x if factor == -1 else fma(factor, x, total)
        return total

    half = [[combination(factors, row) for factors in matrix] for row in square]
    return [[combination(factors, column) for column in zip(*half, strict=True)] for factors in matrix]


def _corner(frame: Frame, op: Patched, patch: Dim) -> tuple[Dim, Dim, Dim]:
    """The sample, row and column at which a patch starts."""
    indexer = frame.indexer
    number = indexer.bind(indexer.value(patch), dims.product(op.patches))
    places = zip(dims.unravel(number, op.patches), op.patches, strict=True)
    sample, row, column = (indexer.bind(indexer.value(at), extent) for at, extent in places)
    return sample, row * op.side, column * op.side


def trace_image_points(frame: Frame) -> tuple[Dim, Dim]:
    """Trace the kernel of the frame's group. Returns its number of tasks, and its work."""
    indexer, y, lanes = frame.indexer, frame.group.scheduled, frame.kernel.lanes
    assert y is not None and isinstance(y.op, ImagePoints)
    op, (_, height, width, channels), reach = y.op, y.operands[0].shape, range(y.op.side + 2)
    runs = dims.bound(channels) // RUN
    share = max(runs // math.ceil(TASKS / dims.bound(op.stacks)), 1)
    grid = op.stacks, dims.ceildiv(runs, share)
    stack, part = indexer.task(grid)
    with frame.guarded(), indexer.loop(op.stack) as member:
        # Patches beyond the last repeat it, and pixels beyond the image are 0. Neither reaches a result.
        sample, top, left = _corner(frame, op, dims.minimum(stack * op.stack + member, dims.product(op.patches) - 1))
        with indexer.loop(dims.minimum(share, runs - part * share)) as step, indexer.loop(RUN // lanes) as vector:
            run, at = part * share + step, vector * lanes + indexer.lane.dim

            def pixel(row: Dim, column: Dim) -> lang.Value:
                return frame.operand(0, (sample, row, column, run * RUN + at), (height - 1 - row, width - 1 - column))

            square = _transformed(TRANSFORMS[op.side].image, [[pixel(top + i, left + j) for j in reach] for i in reach])
            for point, x in enumerate(x for line in square for x in line):
                indexer.store(
                    frame.pointers[y], dims.ravel((stack, point, (run * op.stack + member) * RUN + at), y.shape), x
                )
    return dims.product(grid), op.work(y)


class ProductSchedule(WrittenSchedule[PointProducts]):
    """A task takes a panel of filters and `stacks` stacks, whose sums at all points stay in its scratch."""

    def __init__(self, frame: Frame, target: Target) -> None:
        super().__init__(frame)
        y, self.unroll = self.result, target.unroll
        panels, _, channels, width = map(dims.bound, y.operands[1].shape)
        self.width, self.runs = width, channels // RUN
        all_stacks = dims.bound(self.op.stacks)
        self.stacks = math.ceil(all_stacks / math.ceil(all_stacks / MOST_STACKS))
        blocks = dims.ceildiv(self.op.stacks, self.stacks)
        # Neighbouring tasks share the larger operand.
        turn = -1 if dims.bound(y.operands[1].size) > dims.bound(y.operands[0].size) else 1
        self.grid = (blocks, panels)[::turn]
        block, self.panel = self.indexer.task(self.grid)[::turn]
        self.first = block * self.stacks
        self.shape = (self.stacks * self.op.stack, self.op.points, width)
        self.sums = self.k.scratch(FLOAT, math.prod(self.shape))
        self.lanes = [at + self.indexer.lane.dim for at in range(0, width, self.k.lanes)]

    def task(self) -> None:
        op, indexer = self.op, self.indexer
        count = dims.minimum(self.stacks, op.stacks - self.first)
        with indexer.loop(op.points) as point, indexer.loop(count, certain=True) as stack:
            self._multiply(point, stack)
        first = self.first * op.stack
        with indexer.loop(dims.minimum(self.stacks * op.stack, dims.product(op.patches) - first)) as patch:
            self._finish(patch, *_corner(self.frame, op, first + patch))

    def _multiply(self, point: Dim, stack: Dim) -> None:
        frame, indexer, members = self.frame, self.indexer, range(self.op.stack)
        tile = [[lang.Variable(self.k.constant(0, FLOAT, vector=True)) for _ in self.lanes] for _ in members]
        with indexer.loop(self.runs) as run, indexer.loop(RUN // self.unroll) as step:
            for at in (step * self.unroll + number for number in range(self.unroll)):
                weights = [frame.operand(1, (self.panel, point, run * RUN + at, column)) for column in self.lanes]
                frame.address(1, (self.panel, point, run * RUN + at + AHEAD, 0)).prefetch()
                for member, line in zip(members, tile, strict=True):
                    x = frame.operand(0, (self.first + stack, point, (run * self.op.stack + member) * RUN + at))
                    for total, weight in zip(line, weights, strict=True):
                        total.value = fma(x, weight, total.value)
        for member, line in zip(members, tile, strict=True):
            for column, total in zip(self.lanes, line, strict=True):
                offset = dims.ravel((stack * self.op.stack + member, point, column), self.shape)
                indexer.store(self.sums, offset, total.value)

    def _finish(self, patch: Dim, sample: Dim, top: Dim, left: Dim) -> None:
        indexer, side, width = self.indexer, self.op.side, self.width
        pixels, reach = self.k.scratch(FLOAT, side * side * width), range(side + 2)
        with indexer.loop(len(self.lanes)) as vector:
            at = vector * self.k.lanes + indexer.lane.dim
            offsets = ([dims.ravel((patch, i * len(reach) + j, at), self.shape) for j in reach] for i in reach)
            square = [[indexer.load(self.sums, offset) for offset in line] for line in offsets]
            for pixel, x in enumerate(x for line in _transformed(TRANSFORMS[side].back, square) for x in line):
                indexer.store(pixels, pixel * width + at, x)
        _, rows, columns = self.op.pixels
        with indexer.loop(dims.minimum(side, rows - top)) as i, indexer.loop(dims.minimum(side, columns - left)) as j:
            sums = indexer.address(pixels, (i * side + j) * width)
            finish_row(self.frame, (sample, top + i, left + j), self.panel * width, width, sums, len(self.lanes))
