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

from dataclasses import dataclass
from typing import NamedTuple

from lanewise.dtypes import FLOAT32, INT8, INT32, UINT8
from lanewise.jit import (
    Int,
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
    rows: Rows, place: list[Int], values: View, step: Value, method: Method, factor: int
) -> None:
    assert rows.digits and rows.sums
    per_word, per_byte = 32 // method.bits, 8 // method.bits
    order = sorted(range(GROUP), key=lambda k: (k // per_word, k % per_byte))
    totals = [Variable(0, INT32, GROUP) for _ in range(method.digits)]
    for span in spans(0, values.shape[0], GROUP):
        rest = maths.rint(values[span] / step).astype(INT32)
        rest = shuffle(rest, rest, order)
        for number, total in enumerate(totals):
            digit = rest if number == method.digits - 1 else rest << 24 >> 24
            rows.digits[*place, number, span] = digit
            total += digit
            rest = (rest - digit) >> 8
    for number, total in enumerate(totals):
        rows.sums[*place, number] = fold_lanes(total.get(), Value.__add__) * -factor


@open_sizes(lambda *_, **__: {0: [0, 1], 1: [0, 1]})
def prepare_rows(
    rows: Rows, a: Fused, unevenness: View | None, *, method: Method, is_symmetric: bool
) -> None:
    count, blocks, size = a.shape
    assert isinstance(size, int)
    for (row,) in parallel([count], 2 * blocks * size * max(method.digits, 1)):
        tile, line = row // TILE_ROWS, row % TILE_ROWS
        all_steps, fits = Variable(0, FLOAT32), Variable(True)
        for block in loop(blocks):
            place = [tile, block, line]
            kept = View(
                (size,), (1,), rows.floats.at(place) if rows.floats else scratch(FLOAT32, size)
            )
            # As integers, the magnitudes keep their order, and NaN is above them all.
            peaks = Variable(0, INT32, GROUP)
            for span in spans(0, size, GROUP):
                kept[span] = values = a[row, block, span]
                peaks.set(maximum(peaks.get(), abs(values).view(INT32)))
            if rows.steps is None:
                continue
            peak = fold_lanes(peaks.get(), maximum).view(FLOAT32)
            if method.digits == FINE:  # a power of two, so that whole numbers stay exact
                step = ((peak * _HEADROOM).view(INT32) & _EXPONENT).view(FLOAT32) * 2.0**-22
                fits.set(fits & ((peak == 0) | (step >= _LEAST_STEP) & (step <= _LARGEST_STEP)))
                all_steps += step
            else:
                step = peak / 127
            rows.steps[place] = step
            factor = method.middle if is_symmetric else 1
            _write_digits(rows, place, kept, where(step == 0, 1, step), method, factor)
        if rows.are_even and rows.floats and unevenness:
            level, mass = (
                all_steps * unevenness[()] * (0.5 / _ALLOWED_ERROR),
                Variable(0, FLOAT32, GROUP),
            )
            for block in loop(blocks):
                for span in spans(0, size, GROUP):
                    mass += minimum(abs(rows.floats[tile, block, line, span]), level)
            needed = level * (SHARE * size) * as_value(blocks).astype(FLOAT32)
            rows.are_even[tile, 0, line] = fits & (fold_lanes(mass.get(), Value.__add__) >= needed)
