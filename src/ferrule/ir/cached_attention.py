"""Causal attention from a position that is known only at run time, which reads no later key."""

from dataclasses import dataclass, replace

from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.core.dtypes import DataType
from ferrule.ir import elementwise as each
from ferrule.ir.attention import Attention, SoftmaxOrZeros
from ferrule.ir.elements import Scheduled
from ferrule.ir.elementwise import Cast, cast
from ferrule.ir.joining import section
from ferrule.ir.layout import Place
from ferrule.ir.leaves import literal
from ferrule.ir.reductions import total
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import reshape

WIDEST = 256  # Features of a head that a task can keep at hand.
SHORTEST_PART = 32
HALVES = (DataType.FLOAT16, DataType.BFLOAT16)  # A cache of these is read as it is stored.


@dataclass(frozen=True)
class AttendOneByOne(Scheduled):
    """Each query by itself, and over each of `parts` shares of the keys that it sees by itself.

    Its operands are those of `Attention` without the random key, and with an int32 position.
    The result has an axis of parts before its last. If there are several, each ends in the logarithm of its sum
    of powers.
    """

    scale: float
    parts: int

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *others: TensorType) -> TensorType:
        return replace(q, shape=(*q.shape[:4], self.parts, v.shape[3] + (self.parts > 1)))

    def work(self, y: Value) -> Dim:
        q, k, v = y.operands[:3]
        return 2 * dims.product(q.shape[:4]) * k.shape[2] * (k.shape[3] + v.shape[3])


def cached_operands(value: Value) -> list[Value] | None:
    """The operands for `AttendOneByOne`, if `value` is an `Attention` that it can compute."""
    op = value.op
    if not (isinstance(op, Attention) and op == Attention(op.scale, causal=True, unmasked=0, dropout=0)):
        return None
    q, k, v, offset, _, *masks = value.operands
    if offset.op == literal(0, offset.dtype).op or not fits_a_task(k, v):
        return None
    return [Place()(x) for x in (q, as_stored(k), as_stored(v), first_position(offset, q, k), *masks)]


def fits_a_task(k: Value, v: Value) -> bool:
    """Whether a written schedule can take these keys and values."""
    return all(x.dtype is DataType.FLOAT32 and isinstance(x.shape[3], int) and x.shape[3] <= WIDEST for x in (k, v))


def as_stored(x: Value) -> Value:
    return x.operands[0] if isinstance(x.op, Cast) and x.operands[0].dtype in HALVES else x


def first_position(offset: Value, q: Value, k: Value) -> Value:
    """`offset` as an int32, limited to the range in which it makes a difference."""
    return cast(each.minimum(each.maximum(offset, -q.shape[3]), k.shape[2]), DataType.INT32)


def attend_one_by_one(scale: float, operands: list[Value], tasks: int) -> Value:
    """Attention in about as many `tasks`, if there are keys enough."""
    (q, k, v), rows = operands[:3], dims.bound(dims.product(operands[0].shape[:4]))
    parts = max(min(tasks // rows, dims.bound(k.shape[2]) // SHORTEST_PART), 1)
    y, width = AttendOneByOne(scale, parts)(*operands), v.shape[3]
    if parts > 1:
        y = total(section(y, 5, 0, width) * SoftmaxOrZeros(4)(section(y, 5, width, 1)), [4])
    return reshape(y, (*q.shape[:4], width))
