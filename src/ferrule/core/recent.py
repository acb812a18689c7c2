"""Dictionaries that keep only their newest entries."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def remember(recent: dict[K, V], key: K, value: V, most: int) -> V | None:
    """Make `value` the newest of at `most` entries. Returns the oldest, if it had to make room.

    Threads need no lock for this, if all that a missing entry costs them is to work it out again.
    """
    recent.pop(key, None)
    recent[key] = value
    return recent.pop(next(iter(recent.copy())), None) if len(recent) > most else None
