"""The native loop that takes a call, generated as a CPython builtin.

It matches the arguments against a list of programs, allocates the outputs of the first whose
guards hold, and launches its steps, without the GIL unless they are brief.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

from lanewise.compiler.program import Needs, Slot
from lanewise.dtypes import ADDRESS, INT32, INT64, Array
from lanewise.jit import (
    Pointer,
    Value,
    Variable,
    either,
    helpers,
    leave,
    loop,
    pool,
    repeat,
    scratch,
    stacks,
    when,
    where,
)
from lanewise.jit.foreign import evaluate, invoke, word_of
from lanewise.jit.module import Source, tracing
from lanewise.jit.targets import portable
from lanewise.model.constants import ALIGNMENT
from lanewise.runtime import cpython, layouts
from lanewise.runtime.cpython import BARE, is_null, length_of, list_item, python, tuple_item
from lanewise.runtime.failures import Failure
from lanewise.runtime.linking import InputWord, Linked, Table
from lanewise.runtime.loans import Loan
from lanewise.runtime.running import Described, Run, Stop, aligned, null_pointer
from lanewise.runtime.settings import Setting, Settings

# The head of a call's stack holds the next idle stack, the slots if few, and a small arena.
_STACK_SLOTS, _STACK_ARENA_BYTES = 1024, 8192
_SLOTS_AT = ALIGNMENT // 8  # in words
_ARENA_AT = _SLOTS_AT + _STACK_SLOTS
assert _ARENA_AT * 8 + _STACK_ARENA_BYTES <= stacks.HEAD_BYTES


class _State(IntEnum):
    """The tuple that the builtin is bound to."""

    SETTINGS = 0
    PROGRAMS = 1
    ARENAS = 2
    ON_MISS = 3
    LOAN_TYPE = 4


def _read_argument(run: Run, given: Pointer, wanted: Pointer, is_bare: Value, reject: Stop) -> None:
    kind, needs = given[layouts.TYPE], wanted[InputWord.NEEDS]
    has_layout = Variable(kind == run.settings[Setting.ARRAY_TYPE])
    with when(~has_layout & is_bare & (needs < Needs.PYTHON_INT)):
        has_layout.set(
            evaluate(INT32, "PyType_IsSubtype", kind, run.settings[Setting.ARRAY_TYPE]) != 0
        )
    for is_array in either(has_layout.get()):
        if is_array:
            run.read_tensor(Described.of_array(given), wanted, reject)
            continue
        is_int = (kind == run.settings[Setting.INT_TYPE]) & (needs == Needs.PYTHON_INT)
        is_float = (kind == run.settings[Setting.FLOAT_TYPE]) & (needs == Needs.PYTHON_FLOAT)
        is_absent = (word_of(given) == run.settings[Setting.NONE]) & (needs == Needs.ABSENT)
        into, overflow = run.slots + wanted[InputWord.SLOT], scratch(INT32, 1)
        overflow[0] = 0
        with when(is_int):
            into[1] = evaluate(INT64, "PyLong_AsLongLongAndOverflow", given, overflow)
        with when(~(is_int | is_float | is_absent) | (overflow[0] != 0)):
            reject()
        into.view(ADDRESS)[0] = where(is_int, (into + 1).address, (given + layouts.HEAD).address)


def _take_arena(run: Run, idle: Callable[[], Pointer], held: Variable, stop: Stop) -> None:
    """`held` gets a byte array that is large enough, unless the stack has room."""
    size, arena = Variable(run.slot(Table.ARENA_BYTES) + ALIGNMENT), Pointer(held, INT64)
    with when(size > ALIGNMENT):
        run.slots[Slot.ARENA] = word_of(run.stack + _ARENA_AT)
    with when(size > _STACK_ARENA_BYTES):
        count = length_of(arenas := idle())
        with when(count > 0):
            held.set(list_item(arenas, count - 1).address)
            invoke("Py_IncRef", arena)
            invoke("PyList_SetSlice", arenas, count - 1, count, 0)
            with when(arena.follow(layouts.SHAPE, INT64)[0] < size):
                invoke("Py_DecRef", arena)
                held.set(0)
                size += size >> 2  # sizes that grew once tend to grow again
        with when(held == 0):
            held.set(run.new_bytes(size).address)
            with when(held == 0):
                run.fail(Failure.RAISED, stop)
        run.slots[Slot.ARENA] = aligned(arena[layouts.DATA])


def _run_matched(run: Run, state: Pointer, arguments: Pointer, is_bare: Value) -> Pointer:
    def owned(position: Value) -> Value:
        return arguments.follow(position, INT64)[layouts.DATA]

    def idle() -> Pointer:
        return tuple_item(state, _State.ARENAS)

    held, arena = null_pointer()
    with repeat() as stop:
        run.check_memory(0, stop)
        run.allocate_results(owned, stop, is_bare)
        _take_arena(run, idle, held, stop)
        run.run_steps(stop)
        stop()
    run.hold_gil()
    with when(~is_null(arena)):
        with when(run.failure != Failure.RAISED):
            with when(evaluate(INT32, "PyList_Append", idle(), arena) < 0):
                run.failure.set(Failure.RAISED)
        invoke("Py_DecRef", arena)
    return run.outcome()


def _try_program(
    run: Run, state: Pointer, linked: Pointer, arguments: Pointer, flagged: Value, inputs: Value
) -> None:
    """`inputs` is the count of arguments, less a loan."""
    count = flagged & ~BARE
    run.choose(tuple_item(linked, 0).follow(layouts.DATA, INT64))
    words, (on_heap, memory) = run.table[Table.WORDS], null_pointer()

    def release() -> None:
        with when(~is_null(memory)):
            invoke("PyMem_Free", memory)

    with when(words > _STACK_SLOTS):
        on_heap.set(python("PyMem_Malloc", words * 8).address)
        with when(is_null(memory)):
            run.return_stack()
            leave(python("PyErr_NoMemory").address)
    run.begin(Pointer(where(is_null(memory), (run.stack + _SLOTS_AT).address, on_heap), INT64))
    with repeat() as reject:  # never repeats: a program that fits returns
        with when(run.table[Table.INPUTS] != inputs):
            reject()
        for position, wanted in run.inputs():
            _read_argument(run, arguments.follow(position, INT64), wanted, flagged < 0, reject)
        run.run_code(reject)
        invoke("Py_IncRef", linked)  # another thread may drop it from the list meanwhile
        delegate, (made, result) = run.table.follow(Table.DELEGATE, INT64), null_pointer()
        for runs_here in either(is_null(delegate)):
            if runs_here:
                made.set(_run_matched(run, state, arguments, flagged < 0).address)
            run.return_stack()
            if not runs_here:
                made.set(python("PyObject_Vectorcall", delegate, arguments, count, 0).address)
        release()
        invoke("Py_DecRef", linked)
        leave(result.address)
    release()


def trace() -> Source:
    with tracing(portable(), "lanewise_run") as module, cpython.defining_builtin() as given:
        state, arguments, flagged = given
        count = flagged & ~BARE
        run = Run(tuple_item(state, _State.SETTINGS).follow(layouts.DATA, INT64))
        programs = tuple_item(state, _State.PROGRAMS)
        inputs = run.take_loan(arguments, count, tuple_item(state, _State.LOAN_TYPE))
        for number in loop(length_of(programs)):
            linked = list_item(programs, number)
            _try_program(run, state, linked, arguments, flagged, inputs)
        run.return_stack()
        handler = tuple_item(state, _State.ON_MISS)
        with when(word_of(handler) == run.settings[Setting.NONE]):
            invoke("Py_IncRef", handler)
            leave(handler.address)
        leave(python("PyObject_Vectorcall", handler, arguments, count, 0).address)
    return module.source()


def prepare() -> None:
    """With an empty cache, compile what every model needs while this thread reads one."""
    helpers.compile_ahead([*pool.TRACES, trace])


def builtin(
    settings: Settings,
    programs: list[Linked],
    arenas: list[Array],
    on_miss: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """`arenas` are those that no call is using. A call that no program fits goes to `on_miss`, or
    without that returns None."""
    return cpython.builtin(trace, (settings.words, programs, arenas, on_miss, Loan))
