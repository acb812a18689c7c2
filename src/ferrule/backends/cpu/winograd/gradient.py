"""The weights' gradient. Here each point's product sums over patches, and it is the taps that are transformed back."""

import math
from dataclasses import dataclass

from ferrule.backends.cpu.contraction import TASKS, panel_width
from ferrule.backends.cpu.epilogue import finish_row, prefetch_row
from ferrule.backends.cpu.targets import Target
from ferrule.backends.cpu.tiles import Matrix, even_block, multiply
from ferrule.backends.cpu.winograd.patches import FLOAT, PAIRS, TAPS, VISIT_COST, Patches
from ferrule.codegen.frame import Frame
from ferrule.codegen.nest import LINE
from ferrule.codegen.written import WrittenSchedule
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.ir.elements import Scheduled
from ferrule.ir.reductions import total
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import reshape
from ferrule.ir.windows import Slides

IMAGE, RESULT = 0, 1
MOST_PATCHES, MOST_CHANNELS, MOST_FILTERS = 48, 32, 128  # Their points and sums about fill a second-level cache.
FEWEST_FILTERS = 32
IMAGE_COST, RESULT_COST, TAP_COST = 8, 6, 4  # What the transform of a point costs, in multiply-adds.


@dataclass(frozen=True)
class PatchGradient(Scheduled):
    """(parts, 3, 3, channels, filters), from the channels-last image and gradient of the result.

    A task takes so many `channels` and `filters`, in panels of `width`. Each part sums so many `blocks` of `patches`.
    """

    patches: Patches
    channels: int
    filters: int
    width: int
    blocks: int

    takes_epilogue = True

    def infer(self, image: TensorType, dy: TensorType) -> TensorType:
        whole = dims.at_most(self.patches.blocks, self.blocks)
        parts = 1 if whole else dims.ceildiv(self.patches.blocks, self.blocks)
        return TensorType((parts, TAPS, TAPS, image.shape[3], dy.shape[3]), FLOAT)

    def work(self, y: Value) -> Dim:
        return self.patches.count * self.patches.points * y.shape[3] * y.shape[4]

    @property
    def cost(self) -> float:
        """For each channel and filter."""
        transforms = IMAGE_COST / self.filters + RESULT_COST / self.channels + TAP_COST / self.patches.block
        visits = VISIT_COST * (1 / self.filters + 1 / self.width) / self.channels
        return self.patches.points * dims.bound(self.patches.count) * (1 + transforms + visits)


def gradient_in_patches(target: Target, image: Value, dy: Value, slides: Slides) -> Value | None:
    """The gradient (3, 3, channels, filters) from placed channels-last tensors, if this way pays."""
    all_channels, all_filters = dims.bound(image.shape[3]), dims.bound(dy.shape[3])
    channels = even_block(all_channels, MOST_CHANNELS, target.lanes)
    down, width = math.ceil(all_channels / channels), panel_width(target, all_filters)

    def plan(side: int) -> PatchGradient:
        # Tasks come first from parts of the patches, which costs least, and then from fewer filters.
        count = dims.bound(Patches(image.shape[0], slides, side).count)
        parts = math.ceil(TASKS / (down * math.ceil(all_filters / MOST_FILTERS)))
        part = even_block(count, max(math.ceil(count / parts), MOST_PATCHES * 2 // 3))
        across = math.ceil(TASKS / (down * max(math.ceil(count / part), 1)))
        filters = even_block(all_filters, min(max(all_filters // across, FEWEST_FILTERS), MOST_FILTERS), width)
        block = even_block(part, MOST_PATCHES)
        patches = Patches(image.shape[0], slides, side, block)
        return PatchGradient(patches, channels, filters, width, math.ceil(part / block))

    op = min(map(plan, PAIRS), key=lambda op: op.cost)
    if not op.patches.pays(op.cost * down * channels, all_channels, 1):
        return None
    sums = op(image, dy)
    return reshape(total(sums, [0], window=True), sums.shape[1:])


class GradientSchedule(WrittenSchedule[PatchGradient]):
    def __init__(self, frame: Frame, target: Target) -> None:
        super().__init__(frame)
        op, (parts, _, _, self.channels, self.filters) = self.op, self.result.shape
        self.target, self.width, points = target, op.width, op.patches.points
        self.grid = (parts, dims.ceildiv(self.filters, op.filters), dims.ceildiv(self.channels, op.channels))
        self.part, across, down = self.indexer.task(self.grid)
        self.left, self.top = across * op.filters, down * op.channels
        self.panels = dims.ceildiv(dims.minimum(op.filters, self.filters - self.left), self.width)
        # With a spare line, the points of a patch do not share one set of the cache.
        self.apart = [op.patches.block * count + LINE for count in (op.channels, self.width)]
        self.points = [self.k.scratch(FLOAT, points * apart) for apart in self.apart]
        self.products = self.k.scratch(FLOAT, op.channels * points * self.width)
        self.shape = (op.filters // self.width, TAPS**2, op.channels, self.width)
        self.sums = self.k.scratch(FLOAT, math.prod(self.shape))

    def task(self) -> None:
        op, indexer = self.op, self.indexer
        first = self.part * op.blocks
        # Without patches there is still one block, which sums nothing, so that the epilogue runs.
        blocks = dims.maximum(dims.minimum(op.blocks, op.patches.blocks - first), 1)
        with indexer.loop(blocks, certain=True) as step:
            self._spread(IMAGE, first + step, self.top, op.channels)
            with indexer.loop(self.panels) as panel:
                self._spread(RESULT, first + step, self.left + panel * self.width, self.width)
                with indexer.loop(op.patches.points) as point:
                    with indexer.when(step + 1 - blocks):
                        self._prefetch_results(panel, point)
                    self._multiply(point, op.patches.members(first + step))
                self._collect(panel, adds=step - 1)
                with indexer.when(step + 1 - blocks):
                    self._finish(panel)

    def _spread(self, operand: int, block: Dim, first: Dim, count: int) -> None:
        patches = self.op.patches
        with self.indexer.loop(patches.members(block)) as member:
            to = self.indexer.address(self.points[operand], member * count), self.apart[operand]
            patch = block * patches.block + member
            patches.spread(self.frame, operand, patch, (first, count), to, image=operand == IMAGE)

    def _multiply(self, point: Dim, members: Dim) -> None:
        indexer, channels, width = self.indexer, self.op.channels, self.width
        x, dy = (indexer.address(self.points[n], point * self.apart[n]) for n in (IMAGE, RESULT))
        products = Matrix(indexer.address(self.products, point * width), self.op.patches.points * width)
        multiply(indexer, self.target, products, Matrix(x, 1, channels), Matrix(dy, width), (channels, members, width))

    def _prefetch_results(self, panel: Dim, point: Dim) -> None:
        share = math.ceil(self.op.channels / self.op.patches.points)
        with self.indexer.loop(dims.minimum(share, self.op.channels - point * share)) as step:
            for tap in range(TAPS**2):
                outer = (self.part, *divmod(tap, TAPS), self.top + point * share + step)
                prefetch_row(self.frame, outer, self.left + panel * self.width, self.width)

    def _collect(self, panel: Dim, adds: Dim) -> None:
        indexer, patches, lanes = self.indexer, self.op.patches, self.k.lanes
        with indexer.loop(self.op.channels) as channel, indexer.loop(self.width // lanes) as vector:
            at, first = vector * lanes + indexer.lane.dim, channel * patches.points
            points = [indexer.load(self.products, (first + n) * self.width + at) for n in range(patches.points)]
            for tap, x in enumerate(patches.collect(points, TAPS)):
                offset = dims.ravel((panel, tap, channel, at), self.shape)
                indexer.store(self.sums, offset, x if adds == -1 else x + indexer.load(self.sums, offset, (adds,)))

    def _finish(self, panel: Dim) -> None:
        indexer, left = self.indexer, self.left + panel * self.width
        channels, count = dims.minimum(self.op.channels, self.channels - self.top), self.filters - left
        with indexer.loop(TAPS) as i, indexer.loop(TAPS) as j, indexer.loop(channels) as channel:
            sums = indexer.address(self.sums, dims.ravel((panel, i * TAPS + j, channel, 0), self.shape))
            outer, vectors = (self.part, i, j, self.top + channel), self.width // self.k.lanes
            finish_row(self.frame, outer, left, dims.minimum(self.width, count), sums, vectors)
