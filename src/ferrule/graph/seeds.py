"""Where a graph that is given no seed gets one."""

import random

from ferrule.core.arguments import integer

_seed: int | None = None
_source: random.Random = random.SystemRandom()


def set_seed(seed: int | None) -> None:
    """Make the graphs that are created from now on without a seed of their own the same in every run of a program.

    They still differ from each other. None makes them unpredictable again.
    """
    global _seed, _source
    _seed = None if seed is None else integer("seed", seed, least=0)
    _source = random.SystemRandom() if _seed is None else random.Random(_seed)


def get_seed() -> int | None:
    """What `set_seed` was last given, or None."""
    return _seed


def next_seed() -> int:
    return _source.getrandbits(63)
