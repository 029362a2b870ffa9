"""Buffers that share memory share their middle, and none overlaps one that is alive with it."""

import itertools

from lanewise.graph import arena


def test_drawn_lifetimes(rng):
    firsts = rng.integers(0, 40, 60)
    lives = [
        arena.Lifetime(int(n), int(n + rng.integers(6)), 16 * int(rng.integers(1, 900)))
        for n in firsts
    ]
    offsets, total = arena.centred(lives)
    for (a, at), (b, other) in itertools.permutations(zip(lives, offsets, strict=True), 2):
        assert at % 64 == 0 <= at <= total - a.size
        if at < other + b.size and other < at + a.size:
            assert a.last < b.first or b.last < a.first
            assert abs((at + a.size / 2) - (other + b.size / 2)) <= 64
