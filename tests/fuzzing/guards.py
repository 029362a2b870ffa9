"""Puts every input, output, weight and temporary buffer next to a page that cannot be touched.

A kernel that strays then dies at once. Fresh memory is filled with junk, so that reading what was
never written shows in the answers.
"""

import ctypes
import dataclasses
import functools
import math
import mmap
import types

import numpy as np

from lanewise.compiler import assemble
from lanewise.compiler.program import Opcode, Slot
from lanewise.dtypes import INT64
from lanewise.formats import files
from lanewise.graph.dims import hint
from lanewise.jit import compiler, helpers, when
from lanewise.jit.foreign import evaluate, word_of
from lanewise.runtime import cpython, heap, linking, running
from lanewise.runtime.heap import Cell
from lanewise.runtime.plan_cache import PlanCache

PAGE = mmap.PAGESIZE
ROOM, ROOMS = 1 << 18, 256  # in the arena, each buffer has a room of its own, after a guard page
MOST_CELLS = 2000  # guarded at once; `state.cells` is cleared between models

# Which end of each buffer touches its guard, and whether rooms replace the real arena's layout.
state = types.SimpleNamespace(at_end=True, rooms=True, junk=0x7B, cells=[], loaded=[])


def _protect(address, size, rights):
    """Looked up late, since tests that only borrow a fuzzer's models also run on Windows."""
    return _system().mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), rights)


_system = functools.cache(lambda: ctypes.CDLL(None))


def _pages(size):
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)


def _empty(shape, dtype):
    size = math.prod(shape) * dtype.itemsize
    inner = size + -size % PAGE
    memory = _pages(inner + 2 * PAGE)
    for start in (0, PAGE + inner):
        assert _protect(memory.ctypes.data + start, PAGE, 0) == 0
    start = PAGE + (inner - size) * state.at_end
    memory[start : start + size] = state.junk
    return np.ndarray(shape, dtype, memory, start)


def guarded(array):
    """A copy between guard pages."""
    if not isinstance(array, np.ndarray) or array.dtype.kind in "OSU":
        return array
    copy = _empty(array.shape, array.dtype)
    copy[...] = array
    return copy


_word, _object = ctypes.c_ssize_t, ctypes.py_object


@ctypes.PYFUNCTYPE(_object, _word, _object, ctypes.c_int, ctypes.POINTER(_word), *[_word] * 4)
def _new_array(kind, dtype, rank, shape, *rest):
    return _empty(shape[:rank], dtype)


@ctypes.CFUNCTYPE(_word, _word)
def _new_elements(size):
    """For a tensor that outlives its block. Without rooms, it lies in its cell and may grow."""
    if not (state.rooms and 0 < size <= ROOM and len(state.cells) < MOST_CELLS):
        return 0
    state.cells.append(_empty((size,), np.dtype(np.uint8)))
    return state.cells[-1].ctypes.data


def _guard_outputs():
    load_fixed, allocate, can_grow = compiler.load_fixed, heap.allocate, heap.can_grow
    hooks = {"new_array": _new_array, "new_elements": _new_elements}

    def load(trace, symbols):
        if "new_array" not in symbols:
            return load_fixed(trace, symbols)
        hooked = {name: ctypes.cast(hook, ctypes.c_void_p).value for name, hook in hooks.items()}
        state.loaded.append(compiler.load(trace(), symbols | hooked))
        return state.loaded[-1].address

    def guarded_cell(memory, rank, size):
        cell = allocate(memory, rank, size)
        with when((address := evaluate(INT64, "new_elements", size)) != 0):
            cell[Cell.ADDRESS] = address
        return cell

    def is_inside(cell):
        distance = cell[Cell.ADDRESS] - word_of(cell)
        return (distance > 0) & (distance < 1 << cell[Cell.POWER])

    compiler.load_fixed, heap.allocate = load, guarded_cell
    heap.can_grow = lambda cell, size: can_grow(cell, size) & is_inside(cell)
    running.ALIGNED_BYTES = 1 << 62  # so every output comes from `new_array`
    cpython._method.cache_clear()
    helpers.compile_ahead = lambda _: None  # it would leave the hooked loops in the cache


def _guard_weights():
    link = linking.link

    def guarded_link(program, **how):
        copies = [
            (s, types.SimpleNamespace(memory=guarded(c.memory))) for s, c in program.constants
        ]
        return link(dataclasses.replace(program, constants=tuple(copies)), **how)

    linking.link = guarded_link


def _guard_arena():
    arena, plan_arena = _pages(ROOM * ROOMS + PAGE), assemble._plan_arena
    arena[:] = state.junk
    for start in range(0, len(arena), ROOM):
        assert _protect(arena.ctypes.data + start, PAGE, 0) == 0

    def plan_rooms(code, uses):
        sizes = {buffer: buffer.size * buffer.dtype.itemsize for buffer in uses}
        crowded = len(uses) > ROOMS or any(hint(size) > ROOM - PAGE for size in sizes.values())
        if crowded or not state.rooms:
            return plan_arena(code, uses)
        offsets = {}
        for room, (buffer, size) in enumerate(sizes.items()):
            fits = Opcode.REQUIRE_AT_LEAST, Slot.ZERO, code.number(ROOM - PAGE), code.size(size)
            code.code.append(fits)
            start = (room + 1) * ROOM - size if state.at_end else room * ROOM + PAGE
            offsets[buffer] = code.size(start)
        # A program that asks for no arena keeps the address that its slot starts with.
        code.slots[Slot.ARENA] = arena.ctypes.data
        return offsets, Slot.ZERO

    assemble._plan_arena = plan_rooms


def install():
    """For the rest of this process, which must run one model at a time."""
    # These programs hold addresses, so none may be stored, even for a model that the cache knows.
    PlanCache.can_store = lambda *_: False
    files._LEAST_CACHED_BYTES = math.inf
    _guard_outputs()
    _guard_weights()
    _guard_arena()
