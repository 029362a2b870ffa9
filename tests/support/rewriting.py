"""Runs a model under the property tests, and tells which rules rewrote it."""

from dataclasses import replace

import numpy as np

from lanewise.compiler.rewrite import TRACED, listing
from lanewise.formats import files
from lanewise.profiling.recorder import recording
from lanewise.runtime.settings import Settings
from lanewise.session.loaded import LoadedModel
from support.plans import assert_plans_agree, assert_same_answer


def loaded(content, **settings):
    return LoadedModel(replace(files.load(content), key=""), Settings(specialise=False, **settings))


def rewritten(content, feeds):
    """The names of the rules that changed the graph, and its operators in the end."""
    with listing() as listings:
        loaded(content).run(None, feeds)
    rules = {found.after for found in listings} - {TRACED}
    return rules, [line.operator for line in listings[-1].lines]


def spoiled(feeds, rng):
    """The feeds with a region of zeros, a huge value, NaN or an infinity in one float input."""
    for name, array in feeds.items():
        for value in (0, 1e15, np.nan, np.inf, -np.inf) if array.dtype == np.float32 else ():
            changed = array.copy()
            place = tuple(rng.integers(size) for size in array.shape)
            changed[place[:-1] if value == 0 else place] = value
            yield f"{value} in {name}", feeds | {name: changed}


def check_rewrite(content, feeds, rule, *, applies=True, lengths=(0, 1, 2), **how):
    """The rule applies or, for a near miss, does not. Either way the answer is the plain one."""
    rules, operators = rewritten(content, feeds)
    assert (rule in rules) == applies, rules
    fast, plain = loaded(content), loaded(content, optimise=False)
    tolerance, steps = how.get("tolerance", 1e-5), how.get("steps", 0)
    if applies:
        assert_plans_agree(content, feeds, lengths=lengths, **how)
    for what, given in [("", feeds), *spoiled(feeds, np.random.default_rng(0))]:
        assert_same_answer(fast.run(None, given), plain.run(None, given), tolerance, steps, what)
    return operators


def _events(content, feeds):
    model = loaded(content)
    model.run(None, feeds)
    with recording(model.settings) as events:
        model.run(None, feeds)
    return events


def flops(content, feeds):
    return sum(event.flops for event in _events(content, feeds))


def weight_bytes(content, feeds):
    constants = {c for event in _events(content, feeds) for _, c in event.program.constants}
    return sum(constant.nbytes for constant in constants)
