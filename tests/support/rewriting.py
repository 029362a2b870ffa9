"""Runs a model under the property tests, and tells which rules rewrote it."""

from dataclasses import replace

import numpy as np
import pytest

from lanewise.compiler.rewrite import TRACED, listing
from lanewise.formats import files
from lanewise.profiling.recorder import recording
from lanewise.runtime.settings import Settings
from lanewise.session.loaded import LoadedModel
from support.helpers import peer
from support.plans import assert_plans_agree, assert_same_answer
from support.tflite_helpers import litert


def loaded(content, **settings):
    return LoadedModel(replace(files.load(content), key=""), Settings(specialise=False, **settings))


def rewritten(model, feeds):
    """The names of the rules that changed the graph, and the outputs."""
    with listing() as listings:
        outputs = model.run(None, feeds)
    return {found.after for found in listings} - {TRACED}, outputs


def spoiled(feeds, rng):
    """The feeds with a region of zeros, a huge value, NaN or an infinity in one float input."""
    for name, array in feeds.items():
        for value in (0, 1e15, np.nan, np.inf, -np.inf) if array.dtype == np.float32 else ():
            changed = array.copy()
            place = tuple(rng.integers(size) for size in array.shape)
            changed[place[:-1] if value == 0 else place] = value
            yield f"{value} in {name}", feeds | {name: changed}


# Each case runs once among the quick tests, and under the property tests among the slow ones.
quick_and_thorough = pytest.mark.parametrize(
    "thorough",
    [pytest.param(False, id="once"), pytest.param(True, id="all", marks=pytest.mark.slow)],
)


def each_case(cases):
    """`cases` has for each rule the graphs that it takes, and those that it must leave."""
    listed = [
        pytest.param(rule, body, not is_miss, id=f"{rule}-{'miss' * is_miss}{number}")
        for rule, lists in cases.items()
        for is_miss, bodies in enumerate(lists)
        for number, body in enumerate(bodies)
    ]
    return pytest.mark.parametrize(("rule", "body", "applies"), listed)


def check_rewrite(
    content,
    feeds,
    rule,
    *,
    thorough,
    applies=True,
    expected=None,
    lengths=(0, 1, 2),
    tolerance=1e-5,
):
    """The rule applies or, for a near miss, does not. Either way the answer is as `expected`.

    By default that is onnxruntime's or, for TFLite, LiteRT's.
    """
    fast, plain = loaded(content), loaded(content, optimise=False)
    rules, outputs = rewritten(fast, feeds)
    assert (rule in rules) == applies, rules
    if expected is None and content[4:8] == b"TFL3":
        expected = litert(content)([*feeds.values()])
    elif expected is None:
        expected = peer(content, optimise=False).run(None, feeds)
    assert_same_answer(outputs, expected, tolerance, 0, "as given")
    if thorough and applies:
        assert_plans_agree(content, feeds, lengths=lengths, tolerance=tolerance)
        for what, given in spoiled(feeds, np.random.default_rng(0)):
            assert_same_answer(fast.run(None, given), plain.run(None, given), tolerance, 0, what)


def _events(content, feeds):
    model = loaded(content)
    model.run(None, feeds)
    with recording(model.settings) as events:
        model.run(None, feeds)
    return events


def steps(content, feeds):
    return len(_events(content, feeds))


def flops(content, feeds):
    return sum(event.flops for event in _events(content, feeds))


def weight_bytes(content, feeds):
    constants = {c for event in _events(content, feeds) for _, c in event.program.constants}
    return sum(constant.nbytes for constant in constants)
