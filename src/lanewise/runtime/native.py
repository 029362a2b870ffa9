"""The native loop that runs programs, generated as a CPython builtin.

One call matches the arguments against a list of programs, allocates the outputs of the first
whose guards hold, and launches its steps without the GIL.
"""

import ctypes
import sys
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from lanewise.compiler.program import Needs, Operation, Program, Slot
from lanewise.dtypes import ADDRESS, BOOL, BY_NAME, INT32, INT64, UINT8, Array, integer
from lanewise.errors import UnsupportedError
from lanewise.jit import (
    Int,
    Pointer,
    Value,
    Variable,
    as_value,
    compiler,
    constant,
    copy_elements,
    either,
    leave,
    loop,
    maximum,
    repeat,
    scratch,
    stacks,
    when,
    where,
)
from lanewise.jit.foreign import evaluate, invoke, parameter
from lanewise.jit.kernel import Context
from lanewise.jit.module import Source, tracing
from lanewise.jit.targets import host
from lanewise.jit.values import emit
from lanewise.model.constants import ALIGNMENT
from lanewise.runtime import layouts, output_pool

MOST_RANK = 64  # NumPy's own limit
OVER_MEMORY_LIMIT = -1  # in place of a step's number
# The head of a call's stack holds the next idle stack, the slots if few, and a small arena.
_STACK_SLOTS, _STACK_ARENA_BYTES = 1024, 8192
_SLOTS_AT = ALIGNMENT // 8  # in words
_ARENA_AT = _SLOTS_AT + _STACK_SLOTS
assert _ARENA_AT * 8 + _STACK_ARENA_BYTES <= stacks.HEAD_BYTES
_ALIGNED_BYTES = 1 << 14  # from this size, aligning an output saves more than it costs
_BRIEF_BYTES = 1 << 14  # a run this small is over sooner than the GIL could change hands


class State(IntEnum):
    """The tuple that the builtin is bound to."""

    SETTINGS = 0  # an int64 array, see `Setting`
    PROGRAMS = 1  # a list of `link`ed programs
    ARENAS = 2  # a list of the arenas that no call is using
    ON_MISS = 3  # takes over a call that no program matches; if None, that call returns None
    ON_FAILURE = 4  # given (linked program, step, status, *details); raises


class Setting(IntEnum):
    THREADS = 0
    MEMORY_LIMIT = 1
    FORK = 2
    OBSERVER = 3  # 0, or `void (object linked, int64 step, int64 *slots)`: before steps, and after
    IDLE_STACK = 4  # the address of the word that starts the list of idle stacks
    ARRAY_TYPE = 5
    INT_TYPE = 6
    FLOAT_TYPE = 7
    BYTE_DTYPE = 8
    NONE = 9
    TAKE_PAGES = 10
    NEW_STACK = 11


class _Table(IntEnum):
    """The head of a linked program's words. A section is a count and the position of its items."""

    SLOTS = 0
    INPUTS = 2
    CODE = 4
    OUTPUTS = 6
    STEPS = 8
    ARENA_BYTES = 10
    TOTAL_BYTES = 11
    MOST_ARGUMENTS = 12
    BRIEF = 13
    SIZE = 14


# The program's words, its tag, the program, and the memory and code that the words point to.
Linked: TypeAlias = tuple[Array, object, Program, list[object]]


def _bytes_moved(program: Program) -> int:
    """A slot that tells whether a run is brief, or -1 if no single one does."""
    slots = [step.bytes_moved for step in program.steps]
    if len(slots) == 1:
        return slots[0]
    fixed = {into for _, into, _, _ in program.code if into}.isdisjoint(slots)
    return Slot.ZERO if fixed and sum(program.slots[s] for s in slots) <= _BRIEF_BYTES else -1


def link(program: Program, tag: object = None) -> Linked:
    """Compile and load a program. A tag other than None is appended to each call's outputs."""
    slots, held = list(program.slots), [value.memory for _, value in program.constants]
    for (slot, _), memory in zip(program.constants, held, strict=True):
        slots[slot] = memory.ctypes.data
    libraries = [compiler.load(kernel) for kernel in program.kernels]
    addresses = [library.address for library in libraries]
    sections: list[list[Any]] = [
        [[slot] for slot in slots],
        [[id(BY_NAME[i.dtype].numpy), i.rank, i.needs, i.slot] for i in program.inputs],
        list(program.code),
        [
            [id(dtype := BY_NAME[o.dtype].numpy), o.slot, len(o.shape), dtype.itemsize, *o.shape]
            for o in program.outputs
        ],
        [[addresses[s.kernel], len(s.arguments), *sum(s.arguments, ())] for s in program.steps],
    ]
    head: list[int] = []
    words: list[int] = []
    for items in sections:
        head += [len(items), _Table.SIZE + len(words)]
        words += [word for item in items for word in item]
    most_arguments = max((len(step.arguments) for step in program.steps), default=0)
    head += [program.arena_bytes, program.total_bytes, most_arguments, _bytes_moved(program)]
    return np.array(head + words, np.int64), tag, program, [held, libraries]


def _python(name: str, *arguments: Int | Pointer) -> Pointer:
    return Pointer(evaluate(ADDRESS, name, *arguments), INT64)


def _call_python(function: Value | Pointer, items: list[Pointer]) -> Pointer:
    vector = scratch(ADDRESS, len(items))
    for position, item in enumerate(items):
        vector[position] = item.address
    return _python("PyObject_Vectorcall", function, vector, len(items), 0)


def _is_null(pointer: Pointer) -> Value:
    return pointer.address == 0


def _word(pointer: Pointer) -> Value:
    return pointer.address.converted("ptrtoint", INT64)


def _is_dtype(given: Pointer, wanted: Pointer) -> Value:
    """Not by identity: an unpickled array has a copy of its dtype."""
    letters = (given + layouts.DTYPE_LETTERS).view(UINT8)
    swapped = ord(">" if sys.byteorder == "little" else "<")
    is_plain = (letters[1] != ord("V")) & (letters[2] != swapped)
    return (given.address == wanted.address) | (
        (given[layouts.TYPE] == wanted[layouts.TYPE]) & is_plain
    )


def _aligned(array: Pointer) -> Value:
    return (array[layouts.DATA] + (ALIGNMENT - 1)) & -ALIGNMENT


def _checked(operation: str, a: Value, b: Value) -> tuple[Value, Value]:
    """A sum or product, and whether it overflowed."""
    pair = emit(INT64, 1, f"call {{i64, i1}} @llvm.{operation}.with.overflow({a.typed}, {b.typed})")
    parts = (f"extractvalue {{i64, i1}} {pair.name}, {n}" for n in range(2))
    return emit(INT64, 1, next(parts)), emit(BOOL, 1, next(parts))


class _Call:
    """Traces one attempt to run one program."""

    def __init__(self, state: Pointer, settings: Pointer, linked: Pointer) -> None:
        self.state, self.settings, self.linked = state, settings, linked
        self.table = _python("PyTuple_GetItem", linked, 0).follow(layouts.DATA, INT64)
        invoke("Py_IncRef", linked)  # another thread may drop it from the list meanwhile
        self.stack = self.take_stack()
        words = self.table[_Table.SLOTS] + self.table[_Table.MOST_ARGUMENTS]
        memory, self.on_heap = Variable((self.stack + _SLOTS_AT).address), words > _STACK_SLOTS
        with when(self.on_heap):
            memory.set(_python("PyMem_Malloc", words * 8).address)
            with when(memory == 0):
                self.return_stack()
                invoke("Py_DecRef", linked)
                leave(_python("PyErr_NoMemory").address)
        self.slots = Pointer(memory.get(), INT64)
        copy_elements(self.slots, self.section(_Table.SLOTS), self.table[_Table.SLOTS])
        self.slots[Slot.THREADS] = settings[Setting.THREADS]

    def take_stack(self) -> Pointer:
        idle = self.settings.follow(Setting.IDLE_STACK, INT64)
        top = Variable(idle.follow(0, INT64).address)
        for is_idle in either(top != 0):
            if is_idle:
                idle[0] = Pointer(top.get(), INT64)[0]
                continue
            made = _python("PyObject_CallNoArgs", self.settings[Setting.NEW_STACK])
            with when(_is_null(made)):
                invoke("Py_DecRef", self.linked)
                leave(made.address)
            top.set(_python("PyLong_AsVoidPtr", made).address)
            invoke("Py_DecRef", made)
        return Pointer(top.get(), INT64)

    def return_stack(self) -> None:
        idle = self.settings.follow(Setting.IDLE_STACK, INT64)
        self.stack[0] = idle[0]
        idle[0] = _word(self.stack)

    def section(self, field: _Table) -> Pointer:
        return self.table + self.table[field + 1]

    def release(self) -> None:
        with when(self.on_heap):
            invoke("PyMem_Free", self.slots)
        self.return_stack()
        invoke("Py_DecRef", self.linked)

    def finish(self, result: Pointer | None, *dropped: Pointer) -> None:
        for reference in dropped:
            invoke("Py_DecRef", reference)
        self.release()
        leave(constant(0, ADDRESS) if result is None else result.address)

    def read_input(self, given: Pointer, wanted: Pointer, reject: Callable[[], None]) -> None:
        rank, needs, slot = (wanted[field] for field in range(1, 4))
        into, kind = self.slots + slot, given[layouts.TYPE]
        for is_array in either(kind == self.settings[Setting.ARRAY_TYPE]):
            if is_array:
                flags = (given + layouts.FLAGS).view(INT32)[0].astype(INT64)
                same_rank = (given + layouts.RANK).view(INT32)[0].astype(INT64) == rank
                same_dtype = _is_dtype(given.follow(layouts.DTYPE, INT64), wanted.follow(0, INT64))
                with when(~(same_dtype & same_rank & ((flags & needs) == needs))):
                    reject()
                into[0] = given[layouts.DATA]
                for axis in loop(rank):
                    into[1 + axis] = given.follow(layouts.SHAPE, INT64)[axis]
                    into[1 + rank + axis] = given.follow(layouts.STRIDES, INT64)[axis]
                continue
            is_int = (kind == self.settings[Setting.INT_TYPE]) & (needs == Needs.PYTHON_INT)
            is_float = (kind == self.settings[Setting.FLOAT_TYPE]) & (needs == Needs.PYTHON_FLOAT)
            overflow = scratch(INT32, 1)
            overflow[0] = 0
            with when(is_int):
                into[1] = evaluate(INT64, "PyLong_AsLongLongAndOverflow", given, overflow)
            with when(~(is_int | is_float) | (overflow[0] != 0)):
                reject()
            into.view(ADDRESS)[0] = where(
                is_int, (into + 1).address, (given + layouts.HEAD).address
            )

    def run_code(self, reject: Callable[[], None]) -> None:
        slots, code = self.slots, self.section(_Table.CODE)
        for at in loop(0, self.table[_Table.CODE] * 4, 4):
            operation, into = code[at], code[at + 1]
            a, b = slots[code[at + 2]], slots[code[at + 3]]
            for is_guard in either(operation >= Operation.REQUIRE_EQUAL):
                if is_guard:
                    holds = where(operation == Operation.REQUIRE_UNEQUAL, a != b, a >= b)
                    with when(~where(operation == Operation.REQUIRE_EQUAL, a == b, holds)):
                        reject()
                    continue
                (total, too_large), (product, too_wide) = (
                    _checked("sadd", a, b),
                    _checked("smul", a, b),
                )
                is_sum, is_product = operation == Operation.ADD, operation == Operation.MULTIPLY
                with when((is_sum & too_large) | (is_product & too_wide)):
                    reject()
                slots[into] = where(is_sum, total, where(is_product, product, maximum(a, b)))
                with when(operation == Operation.FLOOR_DIVIDE):
                    with when(b <= 0):
                        reject()
                    slots[into] = a // b - (a % b < 0).astype(INT64)
                with when(operation == Operation.LOAD):
                    for width in (1, 2, 4, 8):
                        with when(b == width):
                            slots[into] = slots.follow(code[at + 2], integer(8 * width))[0]

    def new_array(self, dtype: Pointer, rank: Int, shape: Pointer, data: Int = 0) -> Pointer:
        invoke("Py_IncRef", dtype)
        kind, rank = self.settings[Setting.ARRAY_TYPE], as_value(rank).astype(INT32)
        flags = constant(0 if isinstance(data, int) else Needs.WRITEABLE, INT32)
        return _python("new_array", kind, dtype, rank, shape, 0, data, flags, 0)

    def new_bytes(self, size: Value) -> Pointer:
        shape = scratch(INT64, 1)
        shape[0] = size
        return self.new_array(self.settings.follow(Setting.BYTE_DTYPE, INT64), 1, shape)

    def new_output(self, dtype: Pointer, rank: Value, shape: Pointer, size: Value) -> Pointer:
        """One of `size` bytes. NumPy aligns too little: each vector would straddle two lines."""
        made = Variable(constant(0, ADDRESS))
        for is_small in either(size < _ALIGNED_BYTES):
            if is_small:
                made.set(self.new_array(dtype, rank, shape).address)
                continue
            total = self.slots[self.table[_Table.TOTAL_BYTES]]
            total -= self.slots[self.table[_Table.ARENA_BYTES]]
            least = where(size < total, output_pool.LEAST_AMONG_OTHERS, output_pool.LEAST_ALONE)
            for is_reused in either(size >= least):
                if is_reused:
                    sizes = [_python("PyLong_FromLongLong", n) for n in (size + ALIGNMENT, total)]
                    made.set(_call_python(self.settings[Setting.TAKE_PAGES], sizes).address)
                    for number in sizes:
                        invoke("Py_DecRef", number)
                else:
                    made.set(self.new_bytes(size + ALIGNMENT).address)
            memory = Pointer(made.get(), INT64)
            with when(~_is_null(memory)):
                made.set(self.new_array(dtype, rank, shape, _aligned(memory)).address)
                for failed in either(made == 0):
                    invoke(*(("Py_DecRef", memory) if failed else ("set_base", made, memory)))
        return Pointer(made.get(), INT64)

    def allocate_outputs(self) -> Pointer:
        count = self.table[_Table.OUTPUTS]
        results, shape = _python("PyList_New", count), scratch(INT64, MOST_RANK)
        with when(_is_null(results)):
            self.finish(None)
        cursor = Variable(self.section(_Table.OUTPUTS).address)
        for number in loop(count):
            output = Pointer(cursor.get(), INT64)
            size = Variable(output[3])
            for axis in loop(output[2]):
                shape[axis] = self.slots[output[4 + axis]]
                size.set(size * shape[axis])
            array = self.new_output(output.follow(0, INT64), output[2], shape, size.get())
            with when(_is_null(array)):
                self.finish(None, results)
            self.slots[output[1]] = array[layouts.DATA]
            invoke("PyList_SetItem", results, number, array)
            cursor.set((output + (4 + output[2])).address)
        return results

    def take_arena(self, results: Pointer) -> Pointer:
        """A byte array that is large enough, or null if the stack has room."""
        held = Variable(constant(0, ADDRESS))
        size = Variable(self.slots[self.table[_Table.ARENA_BYTES]] + ALIGNMENT)
        arena = Pointer(held, INT64)
        with when(size > ALIGNMENT):
            self.slots[Slot.ARENA] = _word(self.stack + _ARENA_AT)
        with when(size > _STACK_ARENA_BYTES):
            idle = _python("PyTuple_GetItem", self.state, State.ARENAS)
            count = evaluate(INT64, "PyList_Size", idle)
            with when(count > 0):
                held.set(_python("PyList_GetItem", idle, count - 1).address)
                invoke("Py_IncRef", arena)
                invoke("PyList_SetSlice", idle, count - 1, count, 0)
                with when(arena.follow(layouts.SHAPE, INT64)[0] < size):
                    invoke("Py_DecRef", arena)
                    held.set(0)
                    size += size >> 2  # sizes that grew once tend to grow again
            with when(held == 0):
                held.set(self.new_bytes(size).address)
                with when(held == 0):
                    self.finish(None, results)
            self.slots[Slot.ARENA] = _aligned(arena)
        return Pointer(held.get(), INT64)

    def run_steps(self, context: Pointer) -> Value:
        """Launch the steps until one fails, and tell how many were launched."""
        slots, count = self.slots, self.table[_Table.STEPS]
        arguments, observer = (
            slots + self.table[_Table.SLOTS],
            self.settings.follow(Setting.OBSERVER, UINT8),
        )
        cursor, done = Variable(self.section(_Table.STEPS).address), Variable(0)
        with repeat() as stop:
            with when(~_is_null(observer)):
                invoke(observer.address, self.linked, done, slots)
            with when((done == count) | (context[Context.STATUS] != 0)):
                stop()
            step = Pointer(cursor.get(), INT64)
            for number in loop(step[1]):
                arguments[number] = slots[step[2 + 2 * number]] + slots[step[3 + 2 * number]]
            stacks.invoke_on(self.stack, step.follow(0, UINT8).address, arguments, context)
            cursor.set((step + (2 + 2 * step[1])).address)
            done += 1
        return done.get()

    def fail(self, step: Int, context: Pointer, *dropped: Pointer) -> None:
        words = [context[word] for word in range(Context.STATUS, Context.SIZE)]
        handler = _python("PyTuple_GetItem", self.state, State.ON_FAILURE)
        items = [self.linked, *(_python("PyLong_FromLongLong", word) for word in (step, *words))]
        self.finish(_call_python(handler, items), *items[1:], *dropped)

    def run(self) -> None:
        settings, context = self.settings, scratch(INT64, Context.SIZE)
        context[Context.FORK], context[Context.THREADS] = (
            settings[Setting.FORK],
            self.slots[Slot.THREADS],
        )
        context[Context.STATUS], total = 0, self.slots[self.table[_Table.TOTAL_BYTES]]
        with when(total > settings[Setting.MEMORY_LIMIT]):
            context[Context.DETAILS] = total
            self.fail(OVER_MEMORY_LIMIT, context)
        results = self.allocate_outputs()
        arena = self.take_arena(results)
        brief, thread = self.table[_Table.BRIEF], Variable(constant(0, ADDRESS))
        with when((brief < 0) | (self.slots[maximum(brief, 0)] > _BRIEF_BYTES)):
            thread.set(_python("PyEval_SaveThread").address)
        launched = self.run_steps(context)
        with when(thread != 0):
            invoke("PyEval_RestoreThread", thread)
        with when(~_is_null(arena)):
            idle = _python("PyTuple_GetItem", self.state, State.ARENAS)
            with when(evaluate(INT32, "PyList_Append", idle, arena) < 0):
                self.finish(None, results, arena)
            invoke("Py_DecRef", arena)
        with when(context[Context.STATUS] != 0):
            self.fail(launched - 1, context, results)
        tag = _python("PyTuple_GetItem", self.linked, 1)
        with when(_word(tag) != settings[Setting.NONE]):
            with when(evaluate(INT32, "PyList_Append", results, tag) < 0):
                self.finish(None, results)
        self.finish(results)


def _trace() -> Source:
    header = "ptr @lanewise_run(ptr %state, ptr %arguments, i64 %count)"
    with tracing(host(), "lanewise_run") as module, module.define(header, "unreachable"):
        stacks.define_switch()
        state, arguments = (Pointer(parameter(n, ADDRESS), INT64) for n in ("state", "arguments"))
        count = parameter("count", INT64)
        settings = _python("PyTuple_GetItem", state, State.SETTINGS).follow(layouts.DATA, INT64)
        programs = _python("PyTuple_GetItem", state, State.PROGRAMS)
        for number in loop(evaluate(INT64, "PyList_Size", programs)):
            call = _Call(state, settings, _python("PyList_GetItem", programs, number))
            with repeat() as reject:  # never repeats: `run` returns
                with when(call.table[_Table.INPUTS] != count):
                    reject()
                for position in loop(count):
                    wanted = call.section(_Table.INPUTS) + 4 * position
                    call.read_input(arguments.follow(position, INT64), wanted, reject)
                call.run_code(reject)
                call.run()
            call.release()
        handler = _python("PyTuple_GetItem", state, State.ON_MISS)
        with when(_word(handler) == settings[Setting.NONE]):
            invoke("Py_IncRef", handler)
            leave(handler.address)
        leave(_python("PyObject_Vectorcall", handler, arguments, count, 0).address)
    return module.source()


def _api(name: str, returns: Any, *takes: Any) -> Any:
    return ctypes.PYFUNCTYPE(returns, *takes)((name, ctypes.pythonapi))


@cache
def _method() -> int:
    """The address of the builtin's `PyMethodDef`, which is never freed."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():  # it guards the lists in a `State`
        raise UnsupportedError("Lanewise needs the GIL: start Python with PYTHON_GIL=1")
    layouts.check()
    pointer, fast_call = ctypes.c_void_p, 0x80
    entries = {"new_array": 94, "set_base": 282}  # PyArray_NewFromDescr, PyArray_SetBaseObject
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    numpy_api = _api("PyCapsule_GetPointer", ctypes.POINTER(pointer), ctypes.py_object, pointer)
    symbols = {name: numpy_api(capsule, None)[entry] for name, entry in entries.items()}
    name = ctypes.create_string_buffer(b"run")
    definition = (pointer * 4)(
        ctypes.addressof(name), compiler.load_fixed(_trace, symbols), fast_call, None
    )
    _api("Py_IncRef", None, ctypes.py_object)((name, definition))
    return ctypes.addressof(definition)


def builtin(state: tuple[Any, ...]) -> Callable[..., Any]:
    """The native loop, bound to a `State`."""
    new = _api(
        "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    return new(_method(), state, None)  # type: ignore[no-any-return]
