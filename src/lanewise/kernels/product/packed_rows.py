"""Prepares the rows for a product with packed weights: as floats, or as int8 digits by block.

One digit is the coarse form that a model may allow. Three hold a block to 23 bits of its largest
value, and take three quarters of the instructions of floats. A value far below its block's largest
loses bits then, so a row is multiplied in digits only where the error is sure to be small against
its terms:

- The error is at most half the sum of the blocks' steps, times the largest mass that a block of
  the column has. A mass is a sum of magnitudes.
- If the row's magnitudes, cut off at some level, come to `SHARE` of their count times that level,
  the terms are at least the level times the mass of the smallest `SHARE` of the column.

So a matrix has an `unevenness`, the largest ratio of those two masses, which says what level a row
must reach.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from lanewise.dtypes import FLOAT32, INT8, INT32, UINT8
from lanewise.jit import (
    Int,
    Pointer,
    Value,
    Variable,
    as_value,
    fold_lanes,
    loop,
    maths,
    maximum,
    minimum,
    parallel,
    scratch,
    shuffle,
    spans,
    where,
)
from lanewise.jit.targets import Target
from lanewise.kernels.product import dots
from lanewise.kernels.sizes import open_sizes
from lanewise.kernels.views import Fused, View

GROUP = 16  # values that fill whole words at every width; a block has a whole number of groups
TILE_ROWS = 4
FINE = 3  # digits
SHARE = 0.75
_ALLOWED_ERROR = 0.9e-4  # of the terms' magnitudes; the rest of 1e-4 is for the sum's rounding
_STAGED_VALUES = 512
_EXPONENT = 0x7F800000
_HEADROOM = 1.01  # the lower digits may carry into the highest
# Within these limits, no product of a step and a scale leaves the range of floats.
_LEAST_STEP, _LARGEST_STEP = 2.0**-80, 2.0**40
LEAST_SCALE, LARGEST_SCALE = 2.0**-40, 2.0**40


def byte_step(target: Target) -> dots.Dot | None:
    """The instruction for four products of bytes a lane, if there is one."""
    dot = dots.fastest(target, UINT8, INT8, INT32).fitted(4)
    return dot if type(dot) is dots.Quads else None


@dataclass(frozen=True)
class Method:
    bits: int
    digits: int  # of each value of a row; 0 for floats
    levels: tuple[float, ...] = ()  # what each code stands for, if not itself less a zero point

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)


class Rows(NamedTuple):
    """Each starts with [tile, block, row of the tile]. What a method does not need is None."""

    floats: View | None  # [..., block size]
    digits: View | None  # [..., digit, block size], from the lowest, in the order of the fields
    sums: View | None  # [..., digit], negated, and for symmetric weights times the middle code
    steps: View | None
    are_even: View | None  # for one block only: whether three digits are good enough for the row


def _write_digits(
    rows: Rows, place: list[Int], values: Pointer, method: Method, factor: int
) -> None:
    assert rows.digits and rows.sums and rows.steps
    per_word, per_byte = 32 // method.bits, 8 // method.bits
    order = sorted(range(GROUP), key=lambda k: (k // per_word, k % per_byte))
    totals = [Variable(0, INT32, GROUP) for _ in range(method.digits)]
    step = where(rows.steps[place] == 0, 1, rows.steps[place])
    for span in spans(0, rows.digits.shape[-1], GROUP):
        exact = values[span] * (1 / step) if method.digits == FINE else values[span] / step
        rest = maths.rint(shuffle(exact, exact, order)).astype(INT32)
        for number, total in enumerate(totals):
            digit = rest if number == method.digits - 1 else rest << 24 >> 24
            rows.digits[*place, number, span] = digit
            total += digit
            rest = (rest + 128) >> 8
    for number, total in enumerate(totals):
        rows.sums[*place, number] = fold_lanes(total.get(), Value.__add__) * -factor


def _step(peak: Value, method: Method) -> Value:
    """What 1 in the lowest digit is worth. Of three, a power of two: whole numbers stay exact."""
    if method.digits != FINE:
        return peak / 127
    step = ((peak * _HEADROOM).view(INT32) & _EXPONENT).view(FLOAT32) * 2.0**-22
    return where((peak == 0) | (step >= _LEAST_STEP) & (step <= _LARGEST_STEP), step, math.nan)


def _is_even(rows: Rows, tile: Int, line: Int, unevenness: Value) -> Value:
    assert rows.floats and rows.steps
    _, blocks, _, size = rows.floats.shape
    steps, mass = Variable(0, FLOAT32), Variable(0, FLOAT32, GROUP)
    for block in loop(blocks):
        steps += rows.steps[tile, block, line]
    level = steps * unevenness * (0.5 / _ALLOWED_ERROR)
    for block in loop(blocks):
        for span in spans(0, size, GROUP):
            mass += minimum(abs(rows.floats[tile, block, line, span]), level)
    count = as_value(blocks * size).astype(FLOAT32)
    return fold_lanes(mass.get(), Value.__add__) >= level * count * SHARE


@open_sizes(lambda *_, **__: {0: [0, 1], 1: [0, 1]})
def prepare_rows(
    rows: Rows, a: Fused, unevenness: View | None, *, method: Method, is_symmetric: bool
) -> None:
    count, blocks, size = a.shape
    assert isinstance(size, int)
    # Each block is one long chain of instructions, so several go through each stage together.
    together = max(_STAGED_VALUES // size, 1)
    for (row,) in parallel([count], 2 * blocks * size * max(method.digits, 1)):
        tile, line = row // TILE_ROWS, row % TILE_ROWS
        staged = scratch(FLOAT32, together * size)
        for first in loop(0, blocks, together):

            def each_block() -> Iterator[tuple[Int, Pointer]]:
                for block in loop(first, minimum(first + together, blocks)):
                    own = rows.floats.at([tile, block, line]) if rows.floats else None
                    yield block, own or staged + (block - first) * size

            for block, kept in each_block():
                # As integers, the magnitudes keep their order, and NaN is above them all.
                peaks = Variable(0, INT32, GROUP)
                for span in spans(0, size, GROUP):
                    kept[span] = values = a[row, block, span]
                    peaks.set(maximum(peaks.get(), abs(values).view(INT32)))
                if rows.steps:
                    peak = fold_lanes(peaks.get(), maximum).view(FLOAT32)
                    rows.steps[tile, block, line] = _step(peak, method)
            for block, kept in each_block() if method.digits else ():
                factor = method.middle if is_symmetric else 1
                _write_digits(rows, [tile, block, line], kept, method, factor)
        if rows.are_even and unevenness:
            rows.are_even[tile, 0, line] = _is_even(rows, tile, line, unevenness[()])
