"""The functions of C's maths library that LLVM calls where a processor lacks the instruction.

An object carries its own private copy of those that it needs. All are exact.
"""

import math
import re
from collections.abc import Callable

from lanewise.dtypes import FLOAT32, FLOAT64, DType, integer
from lanewise.jit import Value, Variable, leave, loop, when, where
from lanewise.jit.foreign import parameter
from lanewise.jit.maths import copysign
from lanewise.jit.module import tracing
from lanewise.jit.targets import Target
from lanewise.jit.values import type_text


def _roundeven(x: Value) -> Value:
    whole = 2.0**x.dtype.mantissa_bits  # from here up, floats have no fraction
    return where(abs(x) < whole, copysign(abs(x) + whole - whole, x), x)


def _floor(x: Value) -> Value:
    nearest = _roundeven(x)
    return where(nearest > x, nearest - 1, nearest)


def _ceil(x: Value) -> Value:
    return -_floor(-x)


def _sqrt(x: Value) -> Value:
    """Digit by digit, with one more than is kept. A root is never halfway between two floats."""
    bits, word = x.dtype.mantissa_bits, integer(x.dtype.bits)
    with when(~((x > 0) & (x < math.inf))):
        leave(where(x < 0, math.nan, x))
    tiny = x < 2.0 ** (1 - x.dtype.exponent_bias)
    code = where(tiny, x * 2.0**64, x).view(word)
    exponent = (code >> bits) - x.dtype.exponent_bias - (tiny.astype(word) << 6)
    rest = Variable(((code & ((1 << bits) - 1)) | (1 << bits)) << ((exponent & 1) + 1))
    root, digit = Variable(0, word), Variable(2 << bits, word)
    for _ in loop(bits + 2):
        trial = 2 * root + digit
        fits = trial <= rest
        root += where(fits, digit, 0)
        rest.set(2 * where(fits, rest - trial, rest))
        digit.set(digit >> 1)
    biased = (exponent >> 1) + (x.dtype.exponent_bias - 1)
    return ((biased << bits) + ((root + 1) >> 1)).view(x.dtype)


FUNCTIONS: dict[str, tuple[Callable[[Value], Value], DType]] = {
    function.__name__[1:] + suffix: (function, dtype)
    for function in (_roundeven, _floor, _ceil, _sqrt)
    for suffix, dtype in (("f", FLOAT32), ("", FLOAT64))
}


def called_in(assembly: str) -> list[str]:
    names = re.findall(r"^\s+(?:bl?|b\.w|callq?|tail|jmp)\s+_?(\w+)", assembly, re.MULTILINE)
    return sorted(FUNCTIONS.keys() & names)


def definitions(names: list[str], target: Target) -> str:
    """IR for these functions. Their calls only appear after dead code has been removed."""
    with tracing(target, "libm") as module:
        for name in names:
            function, dtype = FUNCTIONS[name]
            header = f"internal {type_text(dtype)} @{name}({type_text(dtype)} %x)"
            with module.define(header, "unreachable"):
                leave(function(parameter("x", dtype)))
    kept = f"[{len(names)} x ptr] [{', '.join(f'ptr @{name}' for name in names)}]"
    text = module.source().text.rpartition("\nattributes #0")[0]
    return f'{text}\n@llvm.compiler.used = appending global {kept}, section "llvm.metadata"\n'
