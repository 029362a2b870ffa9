"""The memory of a run with blocks, which generated code manages without the GIL.

A register holds a cell: a counted reference to a tensor, with the elements behind it unless it is a
view. Cells come in powers of two and wait in lists once free, so an iteration allocates nothing
from the system, and a tensor that grows has room to.
"""

import ctypes
import weakref
from collections.abc import Callable
from enum import IntEnum

import numpy as np
from numpy.lib.stride_tricks import as_strided

from lanewise.compiler.program import Held, Needs
from lanewise.dtypes import ADDRESS, INT64, Array
from lanewise.jit import Int, Pointer, Value, Variable, as_value, call, either, leave, repeat, when
from lanewise.jit.foreign import evaluate, invoke, parameter, word_of
from lanewise.jit.module import current
from lanewise.model.constants import ALIGNMENT
from lanewise.runtime.cpython import api, is_null, python
from lanewise.runtime.running import Described, aligned

MOST_IDLE_BYTES = 1 << 26  # more goes back to the system


class Area(IntEnum):
    """What a heap has one of, which only grows: its address, and then its bytes."""

    REGISTERS = 0
    SLOTS = 2
    ARENA = 4


class Heap(IntEnum):
    HELD = 6  # the bytes of the tensors that are alive
    IDLE = 7  # the bytes in the lists
    LISTS = 8  # the first free cell of each power of two
    SIZE = LISTS + 64


class Cell(IntEnum):
    REFERENCES = 0  # in a list, the next cell
    POWER = 1
    BYTES = 2  # of the elements behind it
    OWNER = 3  # for a view, the cell that has the elements, if one does
    ADDRESS = 4
    DTYPE = 5
    RANK = 6
    FLAGS = 7
    SHAPE = 8  # and then the strides


def described(cell: Pointer) -> Described:
    rank, shape = cell[Cell.RANK], cell + Cell.SHAPE
    dtype = cell.follow(Cell.DTYPE, INT64)
    return Described(cell[Cell.ADDRESS], dtype, rank, cell[Cell.FLAGS], shape, shape + rank)


def _own(name: str) -> Pointer:
    return Pointer(parameter(name, ADDRESS), INT64)


def _define_allocate() -> None:
    header = "internal ptr @allocate(ptr %heap, i64 %rank, i64 %size)"
    with current().define(header, "unreachable"):
        heap, rank, size = _own("heap"), parameter("rank", INT64), parameter("size", INT64)
        head = 8 * (2 * rank + Cell.SHAPE)
        power = 64 - call("llvm.ctlz", INT64, 1, head + ALIGNMENT + size - 1, as_value(False))
        first = heap + (power + Heap.LISTS)
        found = Variable(first.follow(0, INT64).address)
        for is_idle in either(found != 0):
            if is_idle:
                first[0] = Pointer(found, INT64)[Cell.REFERENCES]
                heap[Heap.IDLE] = heap[Heap.IDLE] - (1 << power)
                continue
            found.set(python("PyMem_RawMalloc", 1 << power).address)
            with when(found == 0):
                leave(found)
        cell = Pointer(found.get(), INT64)
        cell[Cell.REFERENCES], cell[Cell.POWER], cell[Cell.BYTES] = 1, power, size
        cell[Cell.OWNER], cell[Cell.ADDRESS], cell[Cell.RANK] = (
            0,
            aligned(word_of(cell) + head),
            rank,
        )
        heap[Heap.HELD] = heap[Heap.HELD] + size
        leave(cell.address)


def _define_release() -> None:
    with current().define("internal void @release(ptr %heap, ptr %cell)"):
        heap, held = _own("heap"), Variable(_own("cell").address)
        with repeat(lambda: held != 0):
            cell = Pointer(held.get(), INT64)
            cell[Cell.REFERENCES] = references = cell[Cell.REFERENCES] - 1
            with when(references > 0):
                leave()
            held.set(cell.follow(Cell.OWNER, INT64).address)
            heap[Heap.HELD] = heap[Heap.HELD] - cell[Cell.BYTES]
            idle, first = (
                heap[Heap.IDLE] + (1 << cell[Cell.POWER]),
                heap + (cell[Cell.POWER] + Heap.LISTS),
            )
            for is_kept in either(idle <= MOST_IDLE_BYTES):
                if is_kept:
                    cell[Cell.REFERENCES], heap[Heap.IDLE] = first[0], idle
                    first[0] = word_of(cell)
                else:
                    invoke("PyMem_RawFree", cell)


def define_functions() -> None:
    _define_allocate()
    _define_release()


def allocate(heap: Pointer, rank: Int, size: Int) -> Pointer:
    """A cell with room for `size` bytes at its address, or null. The caller describes it."""
    return Pointer(evaluate(ADDRESS, Value(ADDRESS, 1, "@allocate", None), heap, rank, size), INT64)


def release(heap: Pointer, cell: Pointer) -> None:
    """Drop a reference. The cell may be null."""
    invoke(Value(ADDRESS, 1, "@release", None), heap, cell)


def retain(cell: Pointer) -> None:
    cell[Cell.REFERENCES] = cell[Cell.REFERENCES] + 1


def can_grow(cell: Pointer, size: Value) -> Value:
    """Whether nothing else sees the cell's elements, and there is room for `size` bytes of them."""
    room = word_of(cell) + (1 << cell[Cell.POWER]) - cell[Cell.ADDRESS]
    return (cell[Cell.REFERENCES] == 1) & (cell[Cell.BYTES] > 0) & (size <= room)


def reserve(heap: Pointer, area: Area, size: Value, fail: Callable[[], None]) -> Pointer:
    """At least `size` bytes, with arbitrary contents."""
    with when(heap[area + 1] < size):
        # Sizes that grew once tend to grow again.
        wanted = size + (size >> 2) * (heap[area] != 0).astype(INT64)
        invoke("PyMem_RawFree", heap.follow(area, INT64))
        memory = python("PyMem_RawMalloc", wanted)
        heap[area], heap[area + 1] = word_of(memory), wanted * (~is_null(memory)).astype(INT64)
        with when(is_null(memory)):
            fail()
    return heap.follow(area, INT64)


def _words_at(address: int, count: int) -> Array:
    return np.ctypeslib.as_array((ctypes.c_int64 * count).from_address(address))


def _give_back(words: Array) -> None:
    free = api("PyMem_RawFree", None, ctypes.c_void_p)
    for area in Area:
        free(int(words[area]))
    for cell in words[Heap.LISTS :].tolist():
        while cell:
            following = int(_words_at(cell, 1)[Cell.REFERENCES])
            free(cell)
            cell = following


def new_heap() -> Array:
    words = np.zeros(Heap.SIZE, np.int64)
    heap = words[:]
    weakref.finalize(heap, _give_back, words).atexit = False  # a thread may be using it
    return heap


def held_in(heap: Array, register: int) -> Held | None:
    """A view that is valid until the run goes on."""
    address = int(_words_at(int(heap[Area.REGISTERS]) + 8 * register, 1)[0])
    if not address:
        return None
    cell = _words_at(address, Cell.SHAPE).tolist()
    shape, strides = (
        _words_at(address + 8 * Cell.SHAPE, 2 * cell[Cell.RANK]).reshape(2, -1).tolist()
    )
    dtype = ctypes.cast(cell[Cell.DTYPE], ctypes.py_object).value
    first = np.frombuffer(
        (ctypes.c_char * dtype.itemsize).from_address(cell[Cell.ADDRESS]), f"u{dtype.itemsize}"
    )
    array = as_strided(first, shape, strides, writeable=False).view(dtype)
    return Held(array, bool(cell[Cell.FLAGS] & Needs.CONTIGUOUS))
