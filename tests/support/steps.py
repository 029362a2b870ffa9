"""Ways to make products take each of their steps, on any processor."""

from dataclasses import replace

import numpy as np
import pytest

from lanewise.jit.targets import Target, host
from lanewise.jit.tuning import GENERIC, Caches
from lanewise.kernels.product.dots import pair_lanes

in_int16 = pytest.mark.skipif(not pair_lanes(host()), reason="needs a faster step in int16")


def tune(monkeypatch, **figures):
    """Every step runs on every processor; the tuning only says where it is fast."""
    tuning = replace(GENERIC, caches=Caches(1 << 17), **figures)
    monkeypatch.setattr(Target, "tuning", property(lambda _: tuning))


def arithmetic_of(compiled):
    kernels = (kernel for linked in compiled.programs for kernel in linked.program.kernels)
    return {kernel.arithmetic for kernel in kernels} - {""}


def as_float16(x):
    """Rounded to its precision, at any size."""
    fractions, exponents = np.frexp(x.astype(float))
    return np.ldexp(fractions.astype(np.float16).astype(float), exponents)
