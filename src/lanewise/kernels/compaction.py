"""Lists the lanes of vectors that pass a test."""

from collections.abc import Iterator

from lanewise.dtypes import UINT64
from lanewise.jit import (
    Pointer,
    Span,
    Value,
    Variable,
    as_value,
    call,
    constant,
    intrinsic,
    mask_bits,
    repeat,
    scratch,
    split,
    target,
)


def set_bits(bits: Value) -> Iterator[Value]:
    """A loop over the positions of the ones in a uint64, from the lowest."""
    left = Variable(bits)
    with repeat(lambda: left != 0):
        yield call("llvm.cttz", UINT64, 1, left, as_value(True)).astype(target().index)
        left.set(left & (left - 1))


def append(listed: Pointer, count: Variable, values: Value, passes: Value) -> None:
    """Add to a list of `count` elements. As many as there are lanes may be overwritten after it."""
    if values.lanes == 1:
        listed[count.get()] = values
        count += passes.astype(count.dtype)
    elif target().has("avx512f"):
        lanes = min(values.lanes, target().lanes(values.dtype))
        for part, mask in zip(split(values, lanes), split(passes, lanes), strict=True):
            name, rest = "llvm.experimental.vector.compress", constant(0, values.dtype, lanes)
            listed[Span(count.get(), lanes)] = call(name, values.dtype, lanes, part, mask, rest)
            count += intrinsic("ctpop", mask_bits(mask)).astype(count.dtype)
    else:
        staged = scratch(values.dtype, values.lanes)
        staged[Span(0, values.lanes)] = values
        for lane in set_bits(mask_bits(passes)):
            listed[count.get()] = staged[lane]
            count += 1
