"""A float32 scale as the simple fraction that it stands for: 10 elements times 0.7 are 7.

That is the first convergent of its continued fraction that rounds to it.
"""

from collections.abc import Sequence

import numpy as np

from lanewise.dtypes import FLOAT32, FLOAT64, INT64
from lanewise.graph import known
from lanewise.graph.dims import Size, hint
from lanewise.graph.operands import result, source
from lanewise.graph.plan import empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.jit import Variable, loop, repeat, require, when, where
from lanewise.kernels.views import Fused
from lanewise.ops.checks import expect, floating

Fraction = tuple[Size, Size]  # above and below

_LIMIT = 1 << 31
_RULE = "scales must be positive, between 2**-31 and 2**31"


def _of_number(scale: float) -> Fraction:
    expect(1 / _LIMIT < scale < _LIMIT, f"{_RULE}, but one is {scale}")
    scale = float(np.float32(scale))
    (dividend, divisor), older, newer = scale.as_integer_ratio(), (0, 1), (1, 0)
    while not newer[1] or np.float32(newer[0] / newer[1]) != scale:
        whole, dividend, divisor = dividend // divisor, divisor, dividend % divisor
        older, newer = newer, (whole * newer[0] + older[0], whole * newer[1] + older[1])
    return newer


def _of_data(scales: Fused, out: Fused) -> None:
    """The same in a kernel. `out` is [scale, 2]."""
    for number in loop(scales.shape[0]):
        scale = scales[number].astype(FLOAT32)
        require(
            (scale > 1 / _LIMIT) & (scale < _LIMIT), f"{_RULE}, but number {{}} does not", number
        )
        unit = where(scale < 1, 1 << 55, 1 << 24).astype(INT64)  # makes any such scale whole
        dividend = Variable((scale.astype(FLOAT64) * unit.astype(FLOAT64)).astype(INT64))
        divisor = Variable(unit)
        older, newer = ([Variable(n, INT64) for n in pair] for pair in ((0, 1), (1, 0)))
        with repeat() as stop:
            whole, rest = dividend // divisor, dividend % divisor
            dividend.set(divisor)
            divisor.set(rest)
            for old, new in zip(older, newer, strict=True):
                following = whole * new + old
                old.set(new)
                new.set(following)
            value = newer[0].astype(FLOAT64) / newer[1].astype(FLOAT64)
            with when((value.astype(FLOAT32) == scale) | (rest == 0)):
                stop()
        out[number, 0], out[number, 1] = newer[0].get(), newer[1].get()


def fractions(scales: Tensor | Sequence[float] | None) -> list[Fraction]:
    """Scales that are data give symbolic fractions, so that another value needs no new plan."""
    if not isinstance(scales, Tensor):
        return [_of_number(scale) for scale in scales or ()]
    if scales.is_empty or known.is_constant(scales):
        return [_of_number(float(scale)) for scale in known.read(scales).flat]
    floating(scales)
    expect(scales.rank == 1, f"scales must be a vector, but they are {scales}")
    pairs = empty(INT64, (scales.shape[0], 2))
    launch(_of_data, source(scales), result(pairs))
    found = [(above, below) for above, below in known.read(pairs)]
    expect(all(above > 0 and below > 0 for above, below in found), _RULE)
    # Most axes never change, and are worth a guard. One that does may also have a scale of 1.
    return [(1, 1) if hint(a) == hint(b) and a == b else (a, b) for a, b in found]
