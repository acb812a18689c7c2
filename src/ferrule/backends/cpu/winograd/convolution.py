"""The convolution itself, and so the image's gradient.

The smaller of the image and the weights is transformed by a launch of its own. Each task transforms its share of the
larger one, whose points so never leave the cache.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ferrule.backends.cpu.contraction import TASKS, panel_width
from ferrule.backends.cpu.epilogue import finish_row, prefetch_row
from ferrule.backends.cpu.targets import Target
from ferrule.backends.cpu.tiles import Matrix, Stack, even_block, multiply
from ferrule.backends.cpu.winograd.patches import FLOAT, PAIRS, TAPS, VISIT_COST, Patches
from ferrule.codegen.frame import Frame
from ferrule.codegen.nest import LINE
from ferrule.codegen.written import WrittenSchedule
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.ir.elements import Scheduled
from ferrule.ir.layout import Place
from ferrule.ir.value import TensorType, Value
from ferrule.ir.windows import Slides, counts
from ferrule.lang.kernel import Pointer

IMAGE, WEIGHTS = 0, 1
RUN = 64  # Channels that are summed at a time.
MOST_PATCHES = 48  # In a block.
# What a point costs, in multiply-adds: of the image, of the weights and of the result within a task; in a launch of its
# own, which writes it to memory; and to fetch from there.
IMAGE_COST, WEIGHT_COST, RESULT_COST, LAUNCH_COST, FETCH_COST = 8, 5, 8, 28, 0.75


@dataclass(frozen=True)
class Plan:
    """A task takes a block of `patches`, and so many `panels` of `width` filters. It sums `run` channels at a time."""

    patches: Patches
    channels: int
    filters: int
    run: int
    width: int
    panels: int
    ahead: int
    """The operand that has a launch of its own."""

    @property
    def runs(self) -> int:
        return math.ceil(self.channels / self.run)

    @property
    def all_panels(self) -> int:
        return math.ceil(self.filters / self.width)

    @property
    def grid(self) -> tuple[Dim, int]:
        return self.patches.blocks, math.ceil(self.all_panels / self.panels)

    def apart(self, operand: int) -> int:
        """The distance between the points of a run. With a spare line, they do not share one set of the cache."""
        return self.run * (self.patches.block if operand == IMAGE else self.width) + LINE

    @property
    def cost(self) -> float:
        (blocks, shares), filters = map(dims.bound, self.grid), self.all_panels * self.width
        patches, weights = blocks * self.patches.block, self.channels * filters
        weight: float
        if self.ahead == IMAGE:
            image, weight = self.runs * (self.run * LAUNCH_COST + VISIT_COST), blocks * WEIGHT_COST
        else:
            image, weight = shares * self.runs * (self.run * IMAGE_COST + VISIT_COST), LAUNCH_COST + blocks * FETCH_COST
        result = filters * RESULT_COST + self.all_panels * VISIT_COST
        return self.patches.points * (patches * (weights + image + result) + weights * weight)


def _plans(target: Target, batch: Dim, slides: Slides, channels: int, filters: int) -> Iterator[Plan]:
    run, width = even_block(channels, RUN, target.lanes), panel_width(target, filters)
    for side in PAIRS:
        single, panels = Patches(batch, slides, side), math.ceil(filters / width)
        count = dims.bound(single.count)

        # The points of a block take up to half of the second-level cache.
        fitting = min(target.cache_bytes // (8 * single.points * channels), MOST_PATCHES, math.ceil(count / TASKS))
        patches = Patches(batch, slides, side, even_block(count, max(fitting, 2 * target.tile_rows), target.tile_rows))
        share = even_block(panels, panels * dims.bound(patches.blocks) // TASKS)
        yield Plan(patches, channels, filters, run, width, share, WEIGHTS)

        patches = Patches(batch, slides, side, even_block(count, MOST_PATCHES))
        is_wide = width > 2 * target.lanes and panels * dims.bound(patches.blocks) < TASKS
        yield Plan(patches, channels, filters, run, width // 2 if is_wide else width, 1, IMAGE)


def convolve_in_patches(target: Target, image: Value, weights: Value, slides: Slides) -> Value | None:
    """The channels-last convolution of a placed `image` with `weights` (3, 3, channels, filters), if it pays."""
    channels, filters = map(dims.bound, weights.shape[2:])
    plan = min(_plans(target, image.shape[0], slides, channels, filters), key=lambda plan: plan.cost)
    if not plan.patches.pays(plan.cost, channels, plan.all_panels * plan.width):
        return None
    operands = [image, Place(panel_width(target, filters))(weights)]
    operands[plan.ahead] = Points(plan)(operands[plan.ahead])
    return PointProducts(plan)(*operands)


@dataclass(frozen=True)
class Points(Scheduled):
    """The operand that is transformed ahead: (blocks or panels, runs, points, elements of a run)."""

    plan: Plan

    def infer(self, x: TensorType) -> TensorType:
        plan = self.plan
        outer = plan.patches.blocks if plan.ahead == IMAGE else plan.all_panels
        return TensorType((outer, plan.runs, plan.patches.points, plan.apart(plan.ahead)), FLOAT)

    def work(self, y: Value) -> Dim:
        return LAUNCH_COST * y.size


@dataclass(frozen=True)
class PointProducts(Scheduled):
    """The channels-last result, from the image and the weights, of which one is `Points`."""

    plan: Plan

    takes_epilogue = True

    def infer(self, image: TensorType, weights: TensorType) -> TensorType:
        return TensorType((self.plan.patches.batch, *counts(self.plan.patches.slides), self.plan.filters), FLOAT)

    def work(self, y: Value) -> Dim:
        return self.plan.patches.count * self.plan.patches.points * self.plan.channels * self.plan.filters


def _image_points(frame: Frame, plan: Plan, block: Dim, run: Dim, member: Dim, points: Pointer) -> None:
    to = frame.indexer.address(points, member * plan.run), plan.apart(IMAGE)
    plan.patches.spread(frame, 0, block * plan.patches.block + member, (run * plan.run, plan.run), to, image=True)


def _weight_points(frame: Frame, plan: Plan, operand: int, panel: Dim, first: Dim, count: int, points: Pointer) -> None:
    """Transform `count` channels from the `first` on, all of one run."""
    indexer, lanes = frame.indexer, frame.kernel.lanes
    with indexer.loop(dims.minimum(count, plan.channels - first)) as channel, indexer.loop(plan.width // lanes) as n:
        at = n * lanes + indexer.lane.dim
        column = panel * plan.width + at
        square = [
            [frame.operand(operand, (i, j, first + channel, column), (plan.filters - 1 - column,)) for j in range(TAPS)]
            for i in range(TAPS)
        ]
        for point, x in enumerate(plan.patches.evaluate(square)):
            indexer.store(points, point * plan.apart(WEIGHTS) + channel * plan.width + at, x)


class PointsSchedule(WrittenSchedule[Points]):
    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        plan = self.op.plan
        self.grid = (*self.result.shape[:2], plan.patches.block if plan.ahead == IMAGE else plan.run // self.k.lanes)

    def task(self) -> None:
        frame, indexer, plan = self.frame, self.indexer, self.op.plan
        outer, run, member = indexer.task(self.grid)
        points = indexer.address(frame.pointers[self.result], dims.ravel((outer, run, 0, 0), self.result.shape))
        if plan.ahead == WEIGHTS:
            skipped = member * self.k.lanes
            to = indexer.address(points, skipped * plan.width)
            _weight_points(frame, plan, 0, outer, run * plan.run + skipped, self.k.lanes, to)
        else:
            with indexer.when(plan.patches.members(outer) - 1 - member):
                _image_points(frame, plan, outer, run, member, points)


class ProductSchedule(WrittenSchedule[PointProducts]):
    """The last block may have fewer patches. Its other rows are multiplied as they are, and reach no result."""

    def __init__(self, frame: Frame, target: Target) -> None:
        super().__init__(frame)
        self.target, self.plan, self.patches = target, self.op.plan, self.op.plan.patches
        stack, indexer = Stack.of(target, self.patches.block, self.plan.width), self.indexer
        tiles = dims.bound(stack.stop)
        splits = frame.splits(min(tiles, math.ceil(TASKS / dims.bound(dims.product(self.plan.grid)))))
        self.grid = (*self.plan.grid, splits)
        self.block, self.share, split = indexer.task(self.grid)
        start, stop = (self.named(n * tiles // splits, tiles + 1) for n in (split, split + 1))
        self.stack = stack._replace(start=start, stop=stop)
        self.first = stack.top(start)
        self.members = dims.minimum(stack.top(stop), self.patches.members(self.block)) - self.first
        self.sums = self.k.scratch(FLOAT, self.patches.block * self.patches.points * self.plan.width)
        own = self.plan.runs * self.plan.apart(IMAGE) if self.plan.ahead == WEIGHTS else self.plan.apart(WEIGHTS)
        self.points = self.k.scratch(FLOAT, self.patches.points * own)

    def task(self) -> None:
        indexer, plan, members = self.indexer, self.plan, self.members
        if plan.ahead == WEIGHTS:
            with indexer.loop(members) as member, indexer.loop(plan.runs) as run:
                _image_points(self.frame, plan, self.block, run, self.first + member, self._image(run, 0))
        with indexer.loop(dims.minimum(plan.panels, plan.all_panels - self.share * plan.panels)) as step:
            panel = self.share * plan.panels + step
            with indexer.loop(plan.runs) as run:
                self._multiply(panel, run)
            with indexer.loop(members) as member:
                self._finish(panel, self.first + member)

    def _image(self, run: Dim, point: Dim) -> Pointer:
        if self.plan.ahead == IMAGE:
            return self.frame.address(IMAGE, (self.block, run, point, 0))
        return self.indexer.address(self.points, (run * self.patches.points + point) * self.plan.apart(IMAGE))

    def _weights(self, panel: Dim, run: Dim, point: Dim) -> Pointer:
        if self.plan.ahead == WEIGHTS:
            return self.frame.address(WEIGHTS, (panel, run, point, 0))
        return self.indexer.address(self.points, point * self.plan.apart(WEIGHTS))

    def _multiply(self, panel: Dim, run: Dim) -> None:
        indexer, plan, points = self.indexer, self.plan, self.patches.points
        if plan.ahead == IMAGE:
            _weight_points(self.frame, plan, WEIGHTS, panel, run * plan.run, plan.run, self.points)
        with indexer.loop(points) as point:
            if plan.ahead == IMAGE:
                self._prefetch_weights(panel, run, point)
            with indexer.when(run + 1 - plan.runs):
                self._prefetch_results(panel, point)
            multiply(
                indexer,
                self.target,
                Matrix(indexer.address(self.sums, point * plan.width), points * plan.width),
                Matrix(self._image(run, point), plan.run),
                Matrix(self._weights(panel, run, point), plan.width),
                (self.stack, dims.minimum(plan.run, plan.channels - run * plan.run), plan.width),
                adds=run - 1,
            )

    def _prefetch_weights(self, panel: Dim, run: Dim, point: Dim) -> None:
        """Each point fetches its share of the next run, which after the last is that of the next task."""
        plan = self.plan
        share, is_last = math.ceil(plan.run / self.patches.points), (run + 1) // plan.runs
        first, left = (run + 1 - is_last * plan.runs) * plan.run + point * share, (panel + is_last) * plan.width
        with self.indexer.loop(share) as channel:
            for tap in range(TAPS**2):
                address = self.frame.address(WEIGHTS, (*divmod(tap, TAPS), first + channel, left))
                for at in range(0, plan.width, LINE):
                    (address + at).prefetch()

    def _prefetch_results(self, panel: Dim, point: Dim) -> None:
        patches, side, width = self.patches, self.patches.side, self.plan.width
        share = math.ceil(patches.block * side / patches.points)
        with self.indexer.loop(dims.minimum(share, self.members * side - point * share)) as step:
            line = self.first * side + point * share + step
            sample, top, left = patches.corner(self.frame, self.block * patches.block + line // side)
            for column in range(side):
                prefetch_row(self.frame, (sample, top + line % side, left + column), panel * width, width)

    def _finish(self, panel: Dim, member: Dim) -> None:
        indexer, patches, side, width = self.indexer, self.patches, self.patches.side, self.plan.width
        pixels, vectors = self.k.scratch(FLOAT, side * side * width), width // self.k.lanes
        with indexer.loop(vectors) as vector:
            at, first = vector * self.k.lanes + indexer.lane.dim, member * patches.points
            points = [indexer.load(self.sums, (first + n) * width + at) for n in range(patches.points)]
            for pixel, x in enumerate(patches.collect(points, side)):
                indexer.store(pixels, pixel * width + at, x)
        sample, top, left = patches.corner(self.frame, self.block * patches.block + member)
        (rows, columns), count = counts(patches.slides), dims.minimum(width, self.plan.filters - panel * width)
        with indexer.loop(dims.minimum(side, rows - top)) as i, indexer.loop(dims.minimum(side, columns - left)) as j:
            sums = indexer.address(pixels, (i * side + j) * width)
            finish_row(self.frame, (sample, top + i, left + j), panel * width, count, sums, vectors)
