"""Any function of 8-bit values, as a table."""

from lanewise.dtypes import INT8, INT32, UINT8, DType
from lanewise.jit import Pointer, Span, Value, call, concat, constant, split, target, where
from lanewise.jit.targets import Target

ENTRIES = 256
_REGISTER = 64


def entry_dtype(on: Target) -> DType:
    """Gathers of words exist where those of bytes do not."""
    return INT32 if on.has("avx2") and not on.has("avx512vbmi") else INT8


def look_up(x: Value, address: Value, stored: DType) -> Value:
    """The entry at each lane's bits, as int8, from a table of `stored`."""
    index, entries = x.view(UINT8), Pointer(address, stored, constant=True)
    if x.lanes == 1 or stored is not INT8 or not target().has("avx512vbmi"):
        return entries.gather(index.astype(INT32)).astype(INT8)
    quarters = [entries[Span(start, _REGISTER)] for start in range(0, ENTRIES, _REGISTER)]

    def in_registers(part: Value) -> Value:
        whole = concat([part, *[constant(0, UINT8, part.lanes)] * (_REGISTER // part.lanes - 1)])
        low, high = (
            call("llvm.x86.avx512.vpermi2var.qi.512", INT8, _REGISTER, first, whole, second)
            for first, second in (quarters[:2], quarters[2:])
        )
        return where(whole < 128, low, high)[: part.lanes]

    return concat([in_registers(part) for part in split(index, min(x.lanes, _REGISTER))])
