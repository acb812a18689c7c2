"""The memory planner."""

import random
from itertools import combinations

import pytest

from ferrule.passes.arena import Lifetime, plan_arena
from ferrule.target.program import ALIGNMENT, aligned


@pytest.mark.parametrize("reuse", [True, False])
def test_buffers_that_live_together_never_overlap(reuse):
    generator = random.Random(0)
    for _ in range(200):
        starts = [generator.randrange(20) for _ in range(generator.randrange(25))]
        lives = [Lifetime(generator.choice([0, 1, 256, 257, 3000]), at, at + generator.randrange(8)) for at in starts]
        offsets, size = plan_arena(lives, reuse=reuse)
        placed = list(zip(offsets, lives, strict=True))
        assert all(offset % ALIGNMENT == 0 and 0 <= offset <= size - life.nbytes for offset, life in placed)
        assert size <= sum(aligned(life.nbytes) for life in lives)
        for (here, a), (there, b) in combinations(placed, 2):
            if not reuse or max(a.first, b.first) <= min(a.last, b.last):
                assert max(here, there) >= min(here + a.nbytes, there + b.nbytes)


def test_a_chain_needs_two_buffers():
    assert plan_arena([Lifetime(1024, n, n + 1) for n in range(50)], reuse=True)[1] == 2048


def test_a_small_buffer_does_not_strand_a_large_gap():
    lives = [Lifetime(1024, 0, 1), Lifetime(256, 1, 3), Lifetime(2048, 2, 3)]
    assert plan_arena(lives, reuse=True)[1] == 2048 + 256


def test_neighbouring_gaps_merge():
    small = [Lifetime(256, 0, last) for last in (1, 2, 1)]
    assert plan_arena([*small, Lifetime(256, 0, 3), Lifetime(768, 3, 3)], reuse=True)[1] == 1024
