"""`lanewise demo`."""

import math
import time
import timeit
from typing import Annotated

import numpy as np
from rich.console import Console
from typer import Option

from lanewise.cli import output
from lanewise.demo import MODEL, SIDE, scribble
from lanewise.dtypes import Array
from lanewise.jit.targets import host
from lanewise.profiling.report import duration
from lanewise.session import InferenceSession

_ACROSS = 4
_RUNS = 1000


def _drawn(picture: Array) -> list[str]:
    """Two rows of pixels to a line of text."""
    blocks = " ▀▄█" if Console().encoding.startswith("utf") else ' ",#'
    ink = picture > 0.4
    return ["".join(blocks[code] for code in row) for row in ink[::2] + 2 * ink[1::2]]


def demo(
    seed: Annotated[int, Option(min=0, help="Another seed scribbles other digits.")] = 0,
) -> None:
    """Read scribbled digits with a model that ships with Lanewise."""
    rng = np.random.default_rng(seed)
    digits = rng.permutation(10)[: 2 * _ACROSS]
    feeds = {"pictures": np.stack([scribble(digit, rng) for digit in digits])}
    with output.working():
        start = time.perf_counter()
        session = InferenceSession(MODEL)
        log_probabilities, guesses = session.run(None, feeds)
        first = time.perf_counter() - start
    later = timeit.timeit(lambda: session.run(None, feeds), number=_RUNS) / _RUNS

    def card(n: int) -> list[str]:
        pairs = zip(guesses[n, :2], log_probabilities[n, :2], strict=True)
        return [*_drawn(feeds["pictures"][n]), *(f"{d}: {math.exp(p):7.2%}" for d, p in pairs)]

    output.show(f"{MODEL.name} reads {len(digits)} new scribbles. Its two best guesses for each:")
    for start_at in range(0, len(digits), _ACROSS):
        for line in zip(*map(card, range(start_at, start_at + _ACROSS)), strict=True):
            output.show("   ".join(part.center(SIDE) for part in line).rstrip())
        output.show()
    output.show(f"{np.sum(guesses[:, 0] == digits)} of {len(digits)} are right.")
    output.show(
        f"First answer: {duration(first)}, to load the model and compile it for {host().cpu}."
    )
    output.show(f"After that: {duration(later)} for all {len(digits)}.")
    output.show(f"Next, try: lanewise inspect {MODEL}")
