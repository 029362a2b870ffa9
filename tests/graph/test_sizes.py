"""Symbolic sizes against Python's integers, and the arena's order against overlap."""

import itertools
import math
import operator

import numpy as np
import pytest

from lanewise.graph import arena
from lanewise.graph.dims import LARGEST_SIZE, Dim, Symbols, larger, same

OPERATIONS = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.floordiv,
    operator.mod,
    max,
    larger,
]


def value_of(size, given):
    if not isinstance(size, Dim):
        return size

    def atom(number):
        found = size.symbols.atoms[number]
        if found.operation == "slot":
            return given[found.operands[0]]
        a, b = (value_of(operand, given) for operand in found.operands)
        return max(a, b) if found.operation == "max" else a // b

    return sum(factor * math.prod(map(atom, monomial)) for monomial, factor in size.terms)


def guards_hold(symbols, given):
    tests = {"zero": operator.eq, "nonzero": operator.ne, "nonnegative": operator.ge}
    return all(tests[kind](value_of(d, given), 0) for (kind, _), d in symbols.guards.items())


def computed(recipe, sizes):
    sizes = [*sizes, 2, 3, 4, -2]
    for operation, a, b in recipe:
        sizes.append(operation(sizes[a % len(sizes)], sizes[b % len(sizes)]))
    return sizes


@pytest.mark.parametrize("seed", range(8))
def test_a_plan_is_right_wherever_its_guards_hold(seed):
    rng, checked = np.random.default_rng(seed), 0
    for _ in range(60):
        recipe = [(rng.choice(OPERATIONS), *rng.integers(99, size=2).tolist()) for _ in range(7)]
        symbols, hints = Symbols(), rng.integers(30, size=2).tolist()
        dims = [symbols.atom("slot", (n,), h, 0, LARGEST_SIZE) for n, h in enumerate(hints)]
        try:
            sizes = computed(recipe, dims)
        except ZeroDivisionError:
            continue
        for given in [hints, *rng.integers(30, size=(10, 2)).tolist()]:
            if guards_hold(symbols, given):
                assert [value_of(size, given) for size in sizes] == computed(recipe, given)
                checked += 1
    assert checked > 100


def test_two_ways_to_halve_twice_agree_without_a_guard():
    symbols = Symbols()
    n = symbols.atom("slot", (0,), 37, 0, LARGEST_SIZE)
    assert same(((n + 1) // 2 + 1) // 2, (n + 3) // 4)
    assert same(n * n * 6 // (n * 2), n * 3)
    assert not symbols.guards.keys() - {("nonzero", (n * 2).terms), ("nonnegative", (n * 2).terms)}


@pytest.mark.parametrize(("count", "longest", "share"), [(60, 8, 0.5), (500, 30, 0.8)])
def test_the_arena_order_keeps_live_buffers_apart_at_any_sizes(count, longest, share, rng):
    starts = rng.integers(40, size=count)
    lives = [arena.Lifetime(s, s + rng.integers(longest), rng.integers(1, 100)) for s in starts]
    order = arena.stack(lives)
    for sizes in ([life.size for life in lives], rng.integers(1, 100, count)):
        at = {}
        for buffer, below in order:
            at[buffer] = max((at[other] + sizes[other] for other in below), default=0)
        for a, b in itertools.combinations(range(count), 2):
            if lives[a].first <= lives[b].last and lives[b].first <= lives[a].last:
                assert at[a] + sizes[a] <= at[b] or at[b] + sizes[b] <= at[a]
        assert max(at[n] + sizes[n] for n in at) < sum(sizes) * share
