"""Loads and stores the first lanes of a vector, where no instruction does.

Each bit of the count stands for a piece of that many lanes, which is shifted in or out.
"""

from collections.abc import Callable

from lanewise.dtypes import DType, integer
from lanewise.jit.lanes import concat
from lanewise.jit.module import current
from lanewise.jit.values import Int, Value, constant, emit, shuffle

# Reads (position, dtype, lanes), and writes (position, value). Positions count the lanes' type.
Read = Callable[[Int, DType, int], Value]
Write = Callable[[Int, Value], None]
_WORD_BITS = 64


def _changed_if(condition: Value | bool, old: Value, change: Callable[[], Value]) -> Value:
    if not isinstance(condition, Value):
        return change() if condition else old
    before, taken, done, after = (current().fresh("block") for _ in range(4))
    current().emit(f"br label %{before}\n{before}:")
    current().emit(f"br {condition.typed}, label %{taken}, label %{after}\n{taken}:")
    new = change()
    current().emit(f"br label %{done}\n{done}:\nbr label %{after}\n{after}:")
    choices = f"[{old.name}, %{before}], [{new.name}, %{done}]"
    return emit(old.dtype, old.lanes, f"phi {old.type} {choices}")


def _sizes(width: int) -> list[int]:
    """Those of the pieces, up to the power of two that holds `width`."""
    return [1 << bit for bit in range((width - 1).bit_length() + 1)]


def _piece(dtype: DType, size: int) -> tuple[DType, int]:
    """A short one moves as an integer: LLVM would widen each lane of so short a vector."""
    bits = size * dtype.bits
    return (integer(bits), 1) if size > 1 and bits <= _WORD_BITS else (dtype, size)


def load(read: Read, dtype: DType, width: int, count: Int) -> Value:
    """With zeros from lane `count` on."""
    *sizes, whole = _sizes(width)
    vector = constant(0, dtype, whole)
    for size in sizes:

        def shifted_in() -> Value:
            piece, copies = read(count & -2 * size, *_piece(dtype, size)), whole // size
            wide = piece.broadcast(copies) if piece.lanes == 1 else concat([piece] * copies)
            wide = wide if wide.dtype is dtype else wide.view(dtype)
            return shuffle(wide, vector, range(whole - size, 2 * whole - size))

        vector = _changed_if(count & size != 0, vector, shifted_in)
    if whole > width:
        return vector[:width]
    return _changed_if(count >= width, vector, lambda: read(0, dtype, width))


def store(write: Write, vector: Value, count: Int) -> None:
    dtype, sizes = vector.dtype, _sizes(vector.lanes)
    whole = sizes[-1] if sizes[-1] == vector.lanes else sizes.pop()
    vector = shuffle(vector, vector, range(whole))
    for size in reversed(sizes):

        def shifted_out() -> Value:
            moved_as, lanes = _piece(dtype, size)
            write(
                count & -2 * size, (vector if moved_as is dtype else vector.view(moved_as))[:lanes]
            )
            return shuffle(vector, vector, range(size, whole + size))

        vector = _changed_if(count & size != 0, vector, shifted_out)
