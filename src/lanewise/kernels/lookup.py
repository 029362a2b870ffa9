"""Any function of 8-bit values, as a table."""

import numpy as np

from lanewise.dtypes import INT8, INT32, UINT8, Array, from_numpy
from lanewise.jit import Span, Value, call, concat, split, table, target, where

_REGISTER = 64


def look_up(entries: Array, x: Value) -> Value:
    """The entry, one of 256 bytes, at each lane's bits."""
    index, dtype = x.view(UINT8), from_numpy(entries.dtype)
    if x.lanes == 1:
        return table(entries)[index.astype(INT32)]
    if not target().has("avx512vbmi"):  # gathers of words exist where those of bytes do not
        return table(entries.astype(np.int32)).gather(index.astype(INT32)).astype(dtype)
    memory = table(entries.view(np.int8))
    quarters = [memory[Span(start, _REGISTER)] for start in range(0, 256, _REGISTER)]

    def in_registers(part: Value) -> Value:
        whole = concat([part] * (_REGISTER // part.lanes))
        low, high = (
            call("llvm.x86.avx512.vpermi2var.qi.512", INT8, _REGISTER, first, whole, second)
            for first, second in (quarters[:2], quarters[2:])
        )
        return where(whole < 128, low, high)[: part.lanes].view(dtype)

    return concat([in_registers(part) for part in split(index, min(x.lanes, _REGISTER))])
