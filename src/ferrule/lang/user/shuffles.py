"""Moving values between the 32 lanes of a task. Every type moves bit for bit, and all lanes take part."""

from ferrule.core.errors import OutOfRangeError
from ferrule.lang.user.functions import where
from ferrule.lang.user.recording import current
from ferrule.lang.user.script import LANES
from ferrule.lang.user.values import Operand, Value, as_index, as_value, step


def shuffle(value: Operand, lane: Value | int) -> Value:
    """What `value` is in lane number `lane % 32`. If `lane` is uniform, so is the result."""
    moved, source = as_value(value), as_index("a lane", lane)
    return step("shuffle", [moved, source], moved.dtype, per_lane=source._per_lane) if moved._per_lane else moved


def shuffle_down(value: Operand, delta: Value | int) -> Value:
    """Lane `l` receives the value of lane `l + delta`. The highest `delta` lanes keep their own."""
    source = Value(current().lane.dim) + _distance(delta)
    return where((source >= 0) & (source < LANES), shuffle(value, source), value)


def shuffle_up(value: Operand, delta: Value | int) -> Value:
    """Lane `l` receives the value of lane `l - delta`. The lowest `delta` lanes keep their own."""
    source = Value(current().lane.dim) - _distance(delta)
    return where((source >= 0) & (source < LANES), shuffle(value, source), value)


def shuffle_and_fill_up(value: Operand, fill: Operand, delta: Value | int) -> Value:
    """Lane `l` receives the value of lane `l - delta`. The lowest `delta` lanes take the highest ones of `fill`."""
    source = Value(current().lane.dim) - _distance(delta)
    below = shuffle(fill, source) if isinstance(fill, Value) else fill
    return where(source >= 0, shuffle(value, source), below)


def _distance(delta: Value | int) -> Value:
    distance = as_index("delta", delta)
    if isinstance(distance._form, int) and not 0 <= distance._form <= LANES:
        raise OutOfRangeError(f"delta must be from 0 to {LANES}, but is {delta}.")
    return distance
