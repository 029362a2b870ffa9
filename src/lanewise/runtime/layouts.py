"""Where the native loop finds the fields of CPython's and NumPy's objects, in 64-bit words."""

import builtins
import ctypes
import sys

import numpy as np

from lanewise.errors import UnsupportedError

HEAD = object.__basicsize__ // 8  # a float's value comes next, as do an array's fields
TYPE = HEAD - 1
DATA, RANK, SHAPE, STRIDES, _BASE, DTYPE, FLAGS = range(HEAD, HEAD + 7)
LENGTH, LIST_ITEMS = HEAD, HEAD + 1  # of a tuple or a list; the address of a list's items
TUPLE_ITEMS = tuple.__basicsize__ // 8
METHOD, BOUND = HEAD, HEAD + 1  # of a builtin function
DTYPE_LETTERS = HEAD + 1  # a byte each for its kind, its type and its byte order
DTYPE_BYTES = HEAD + 3


def _holds(thing: object, word: int, expected: bytes) -> bool:
    return ctypes.string_at(id(thing) + 8 * word, len(expected)) == expected


def _as_expected() -> bool:
    array = np.zeros((3, 5), np.dtype(np.int16).newbyteorder()).T
    pair, listed = (None, array), [None, array]
    fields: list[tuple[object, int, np.generic]] = [
        (array, TYPE, np.uint64(id(np.ndarray))),
        (array, DATA, np.uint64(array.ctypes.data)),
        (array, RANK, np.int32(array.ndim)),
        (array, DTYPE, np.uint64(id(array.dtype))),
        (array, FLAGS, np.int32(array.flags.num)),
        (array.dtype, DTYPE_LETTERS, np.bytes_(f"ih{array.dtype.byteorder}")),
        (array.dtype, DTYPE_BYTES, np.int64(array.itemsize)),
        (0.1, HEAD, np.float64(0.1)),
        (len, BOUND, np.uint64(id(builtins))),
        (pair, LENGTH, np.int64(2)),
        (pair, TUPLE_ITEMS + 1, np.uint64(id(array))),
        (listed, LENGTH, np.int64(2)),
    ]
    if not all(_holds(thing, word, value.tobytes()) for thing, word, value in fields):
        return False
    # Only now is it safe to follow a pointer.
    kind = ctypes.POINTER(ctypes.POINTER(ctypes.c_int64))
    words, items = ctypes.cast(id(array), kind), ctypes.cast(id(listed), kind)[LIST_ITEMS]
    found = *words[SHAPE][:2], *words[STRIDES][:2], items[1]
    return found == (*array.shape, *array.strides, id(array))


def check() -> None:
    """Refuse a Python or NumPy whose objects the native loop would misread."""
    if sys.implementation.name != "cpython" or sys.maxsize < 1 << 32 or not _as_expected():
        raise UnsupportedError(
            f"Lanewise needs 64-bit CPython and the objects of NumPy 2, but those of "
            f"{sys.implementation.name} {sys.version.split()[0]} with NumPy {np.__version__} differ"
        )
