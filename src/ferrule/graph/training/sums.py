"""The sums over ranks in a training graph's programs, after which every rank holds the same bits."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from ferrule.core.dtypes import DataType, working_type
from ferrule.core.errors import ShapeError
from ferrule.graph.lowering import Lowering
from ferrule.graph.running.routine import Draft
from ferrule.graph.training.samples import Samples
from ferrule.graph.training.whole_batch import Scalars
from ferrule.graph.weight import Weight
from ferrule.ir import elementwise as each
from ferrule.ir.checks import CheckRange
from ferrule.ir.collectives import CheckRanks, all_reduce
from ferrule.ir.composite import Composite
from ferrule.ir.convolution import Convolving
from ferrule.ir.elementwise import Cast, cast, where
from ferrule.ir.leaves import literal, size_of
from ferrule.ir.parts import Part
from ferrule.ir.reductions import Reduce, any_of
from ferrule.ir.value import Value, ancestry, originating, rebuild
from ferrule.ir.views import Identity, Slice, Transpose, inverse, reshape, transpose
from ferrule.passes.status import offenders
from ferrule.target.backend import Grid

ORIGIN = "ranks"
BUCKET_BYTES = 25 * 2**20  # Enough to make a sum's latency small beside its transfer.
WIDE = DataType.FLOAT64


def of_forward(draft: Draft, counts: Value, ranks: int) -> None:
    """Make the scalar results, the running statistics and the verdict of the checks those of the whole batch, with one
    sum. The rank's samples are left out unless it `counts`."""
    lowering = draft.lowering
    lowering.find_axes()
    own = Samples(lowering)
    moved = {state: new for state, new in lowering.updates.items() if draft.changing and state in lowering.weights}
    statistics = {state: new for state, new in moved.items() if lowering.weights[state].statistic}
    edited = {state: new for state, new in moved.items() if state not in statistics}
    named = {name: x for name, x in draft.outputs.items() if isinstance(name, str) and x.size == 1}
    scalars = Scalars(named.values(), own)
    if ranks > 1:
        _refuse_undivided(named, scalars)
    checks = [
        x for x in ancestry([*draft.outputs.values(), *lowering.updates.values()]) if isinstance(x.op, CheckRange)
    ]

    with originating(ORIGIN):
        samples = where(counts, cast(size_of(own.number), WIDE), 0)
        verdicts = (reshape(any_of(offenders(x), range(x.ndim)), ()) for x in checks)
        failed = sum((cast(verdict, WIDE) for verdict in verdicts), literal(0, WIDE))
        kinds = [
            [failed, samples],
            scalars.contributions(samples),
            [cast(new, WIDE) * samples for new in statistics.values()],
            [cast(each.not_equal(new, old), WIDE) for old, new in edited.items()],
            [where(each.not_equal(new, old), cast(new, WIDE), 0) for old, new in edited.items()],
        ]
        sums = iter(all_reduce(f"the results {list(named)}", [term for kind in kinds for term in kind]))
        (failures, samples), terms, weighted, editors, edits = ([next(sums) for _ in kind] for kind in kinds)

        whole = scalars.combined(terms, samples)
        draft.outputs |= {name: whole[x] for name, x in named.items()}
        draft.pooled = {x: whole[x] for x in named.values()}
        draft.outputs[CheckRanks] = CheckRanks("failures", 0, 1)(cast(failures, DataType.INT64))
        for state, total in zip(statistics, weighted, strict=True):
            lowering.updates[state] = cast(total / samples, state.dtype)
        # Ranks that change an element of a weight as they run, as `max_norm` does, all give it the same value.
        for state, number, total in zip(edited, editors, edits, strict=True):
            lowering.updates[state] = where(number > 0, cast(total / number, state.dtype), state)


def _refuse_undivided(results: Mapping[str, Value], scalars: Scalars) -> None:
    """Along an axis without a name, `(x * 0.125).sum()` is the sum of some terms or the mean of eight."""
    for name, x in results.items():
        if x.dtype.is_float and x in scalars.undivided:
            raise ShapeError(
                f"result {name!r} has a sum over the samples (from {scalars.undivided[x].origin!r}), but their axis "
                "has no name, so the ranks cannot tell whether to add it up or to average it. Declare the first axis "
                "of the inputs as 'batch', or take a mean."
            )


def of_gradients(gradients: Mapping[Weight, Value]) -> dict[Weight, Value]:
    """The sums of `gradients`, in buckets that follow their order."""
    pooled: dict[Weight, Value] = {}
    with originating(ORIGIN):
        wide = {weight: cast(x, working_type(x.dtype)) for weight, x in gradients.items() if x.size != 0}
        for bucket in _buckets(wide):
            subject = f"the gradients of {[weight.name for weight in bucket]}"
            pooled.update(zip(bucket, all_reduce(subject, [wide[x] for x in bucket], overlaps=True), strict=True))
    return pooled | {weight: x for weight, x in gradients.items() if weight not in pooled}


def _buckets(gradients: Mapping[Weight, Value]) -> Iterator[list[Weight]]:
    filling: dict[DataType, list[Weight]] = defaultdict(list)
    for weight, gradient in gradients.items():
        filling[gradient.dtype].append(weight)
        if sum(gradients[x].type.nbytes for x in filling[gradient.dtype]) >= BUCKET_BYTES:
            yield filling.pop(gradient.dtype)
    yield from filling.values()


def of_backward(draft: Draft, gradients: Mapping[Weight, Value], grid: Grid) -> dict[Weight, Value]:
    """`of_gradients`, in the order in which the backward pass completes them: the reverse of their weights' first
    uses. The axes of each are in the order that the device is likely to have it in, which saves transposing it."""
    weights, first_use, factors = dict(draft.lowering.weights), dict[Weight, int](), set[Weight]()
    for value in ancestry(draft.outputs.values()):
        for weight in (weights[x] for x in value.operands if x in weights):
            first_use.setdefault(weight, value.serial)
            if isinstance(value.op, Identity | Slice | Cast):
                weights[value] = weight
            elif isinstance(value.op, Transpose | Convolving):
                factors.add(weight)

    def order(weight: Weight) -> list[int]:
        axes = list(range(gradients[weight].ndim))
        if weight not in factors:
            return axes
        outputs, inputs, window = axes[:1], axes[1:2], axes[2:]
        return window + inputs + outputs if grid.outputs_fastest else outputs + window + inputs

    with originating(ORIGIN):
        latest_first = sorted(gradients, key=lambda weight: -first_use.get(weight, 0))
        sums = of_gradients({weight: transpose(gradients[weight], order(weight)) for weight in latest_first})
        return {weight: transpose(x, inverse(order(weight))) for weight, x in sums.items()}


def of_update(lowering: Lowering, known: Iterable[Value], ranks: int) -> None:
    """Replace each sum that the updates compute from the `known` values by its mean over the ranks.

    Ranks have the same terms for it, as for the norm that clipping takes, but their programs may add those up in
    different orders. Everything else in an update is computed element by element, and so comes out the same.
    """
    settled = set(ancestry(known))
    while True:
        sums, behind = [], set[Value]()
        for value in ancestry(lowering.updates.values(), settled):
            if not behind.isdisjoint(value.operands):
                behind.add(value)
            elif isinstance(value.op, Reduce | Composite | Part) and value.dtype.is_float and value.size != 0:
                behind.add(value)
                sums.append(value)
        if not sums:
            return
        with originating(ORIGIN):
            totals = all_reduce(f"{len(sums)} sums of the update", [cast(x, WIDE) for x in sums])
            means = {x: cast(total / ranks, x.dtype) for x, total in zip(sums, totals, strict=True)}
        settled.update(ancestry(means.values(), settled))
        lowering.updates = dict(zip(lowering.updates, rebuild(list(lowering.updates.values()), means), strict=True))


def on_all_ranks(condition: Value) -> Value:
    with originating(ORIGIN):
        return each.equal(all_reduce("a condition", [cast(~condition, WIDE)])[0], 0)
