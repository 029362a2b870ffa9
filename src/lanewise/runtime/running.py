"""Traces what both native loops do with a program: match it, allocate, and run its steps."""

import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lanewise.compiler.program import Needs, Opcode, Slot
from lanewise.dtypes import ADDRESS, INT32, INT64, UINT8, integer
from lanewise.jit import (
    Int,
    Pointer,
    Value,
    Variable,
    as_value,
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
from lanewise.jit.foreign import checked, evaluate, invoke, word_of
from lanewise.jit.kernel import MOST_DETAILS, Context
from lanewise.kernels.journal import JOURNAL
from lanewise.model.constants import ALIGNMENT
from lanewise.runtime import layouts, output_pool
from lanewise.runtime.cpython import (
    call_python,
    is_null,
    list_item,
    nanoseconds,
    python,
    tuple_item,
)
from lanewise.runtime.failures import Failure
from lanewise.runtime.linking import CodeWord, InputWord, OutputWord, StepWord, Table
from lanewise.runtime.loans import JOURNAL_FULL, Loan, LoanWord, Use
from lanewise.runtime.settings import Setting

MOST_RANK = 64  # NumPy's own limit
ALIGNED_BYTES = 1 << 14  # from this size, aligning an output saves more than it costs
# Work is counted in bytes moved.
_STEP_WORK, _FLOPS_FOR_A_BYTE = 64, 8
_BRIEF_WORK = 1 << 14  # this much is over sooner than the GIL could change hands
_WORK_BETWEEN_CLOCKS = 1 << 17
_POLL_NANOSECONDS = 20_000_000
_POLL_SHARE = 20  # waiting for the GIL takes at most one part in this many of a run
_NEVER = 1 << 62

Stop = Callable[[], None]  # leaves the block of code that is being traced
# Given a register, the address of its tensor if nothing else in the run sees that memory, or 0.
Owned = Callable[[Value], Value]


class Described(NamedTuple):
    """A tensor that is there, as an array or in a register."""

    address: Value
    dtype: Pointer
    rank: Value
    flags: Value
    shape: Pointer
    strides: Pointer

    @classmethod
    def of_array(cls, array: Pointer) -> "Described":
        rank, flags = (
            (array + n).view(INT32)[0].astype(INT64) for n in (layouts.RANK, layouts.FLAGS)
        )
        dtype, shape, strides = (
            array.follow(n, INT64) for n in (layouts.DTYPE, layouts.SHAPE, layouts.STRIDES)
        )
        return cls(array[layouts.DATA], dtype, rank, flags, shape, strides)


def is_dtype(given: Pointer, wanted: Pointer) -> Value:
    """Not by identity: an unpickled array has a copy of its dtype."""
    letters = (given + layouts.DTYPE_LETTERS).view(UINT8)
    swapped = ord(">" if sys.byteorder == "little" else "<")
    is_plain = (letters[1] != ord("V")) & (letters[2] != swapped)
    is_alike = (given[layouts.TYPE] == wanted[layouts.TYPE]) & is_plain
    return (given.address == wanted.address) | is_alike


def aligned(address: Value) -> Value:
    return (address + (ALIGNMENT - 1)) & -ALIGNMENT


def null_pointer() -> tuple[Variable, Pointer]:
    """A variable, and the pointer that it holds at each use."""
    variable = Variable(constant(0, ADDRESS))
    return variable, Pointer(variable, INT64)


class Run:
    """One call. `table` and `slots` are those of the program that it is trying, or running."""

    def __init__(self, settings: Pointer) -> None:
        self.settings, self.context = settings, scratch(INT64, JOURNAL + 1)
        self.context[Context.FORK] = settings[Setting.FORK]
        self.context[Context.THREADS], self.context[Context.STATUS] = settings[Setting.THREADS], 0
        (self._table, self.table), (self._slots, self.slots) = null_pointer(), null_pointer()
        self._results, self.results = null_pointer()
        # The parts of the call's `Loan`, or null.
        (self._loan, self.loan), (self._buffers, self.buffers) = null_pointer(), null_pointer()
        self.failure = Variable(Failure.NONE)
        self._thread = Variable(constant(0, ADDRESS))  # its state, while it is without the GIL
        self._patience, self._deadline = Variable(_BRIEF_WORK), Variable(0)
        self.stack = self._take_stack()

    def setting(self, which: Setting) -> Pointer:
        return self.settings.follow(which, INT64)

    def _take_stack(self) -> Pointer:
        idle = self.setting(Setting.IDLE_STACK)
        top = Variable(idle.follow(0, INT64).address)
        for is_idle in either(top != 0):
            if is_idle:
                idle[0] = Pointer(top.get(), INT64)[0]
                continue
            made = call_python(self.setting(Setting.NEW_STACK))
            with when(is_null(made)):
                leave(made.address)
            top.set(python("PyLong_AsVoidPtr", made).address)
            invoke("Py_DecRef", made)
        return Pointer(top.get(), INT64)

    def return_stack(self) -> None:
        idle = self.setting(Setting.IDLE_STACK)
        self.stack[0] = idle[0]
        idle[0] = word_of(self.stack)

    def take_loan(self, arguments: Pointer, count: Value, loan_type: Pointer) -> Value:
        """Note the last argument if it is a `Loan`, and give the number of the others."""
        inputs = Variable(count)
        with when(count > 0):
            last = arguments.follow(count - 1, INT64)
            with when(last[layouts.TYPE] == word_of(loan_type)):
                words, buffers = (
                    tuple_item(last, Loan._fields.index(name)) for name in ("words", "buffers")
                )
                self._loan.set(words.follow(layouts.DATA, INT64).address)
                self._buffers.set(buffers.address)
                self.context[JOURNAL] = word_of(self.loan)
                inputs.set(count - 1)
        return inputs.get()

    def hold_gil(self) -> None:
        with when(self._thread != 0):
            invoke("PyEval_RestoreThread", self._thread)
            self._thread.set(0)
            self._patience.set(_BRIEF_WORK)

    def fail(self, failure: Int, stop: Stop, detail: Int = 0) -> None:
        self.failure.set(failure)
        self.context[Context.DETAILS] = detail
        stop()

    def spend(self, work: Int, stop: Stop) -> None:
        """Before some work: let go of the GIL once the run is not brief, and poll now and then."""
        self._patience.set(self._patience - work - _STEP_WORK)
        with when(self._patience < 0):
            with when(self._thread != 0):
                now = nanoseconds()
                self._deadline.set(
                    where(self._deadline == 0, now + _POLL_NANOSECONDS, self._deadline)
                )
                with when(now > self._deadline):
                    self.hold_gil()
                    with when(evaluate(INT32, "PyErr_CheckSignals") < 0):
                        self.fail(Failure.RAISED, stop)
                    again = call_python(self.setting(Setting.POLL))
                    with when(is_null(again)):
                        self.fail(Failure.RAISED, stop)
                    later = now + _POLL_NANOSECONDS + _POLL_SHARE * (nanoseconds() - now)
                    self._deadline.set(
                        where(evaluate(INT32, "PyObject_IsTrue", again) > 0, later, _NEVER)
                    )
                    invoke("Py_DecRef", again)
            with when(self._thread == 0):
                self._thread.set(python("PyEval_SaveThread").address)
            self._patience.set(_WORK_BETWEEN_CLOCKS)

    def choose(self, table: Pointer) -> None:
        self._table.set(table.address)

    def begin(self, slots: Pointer) -> None:
        """`slots` has room for the table's `WORDS`."""
        self._slots.set(slots.address)
        copy_elements(slots, self.section(Table.SLOTS), self.table[Table.SLOTS])
        slots[Slot.THREADS] = self.context[Context.THREADS]

    def slot(self, field: Table) -> Value:
        return self.slots[self.table[field]]

    def section(self, field: Table) -> Pointer:
        return self.table + self.table[field + 1]

    def records(
        self, field: Table, size: Callable[[Pointer], Int]
    ) -> Iterator[tuple[Int, Pointer]]:
        cursor = Variable(self.section(field).address)
        for number in loop(self.table[field]):
            record = Pointer(cursor.get(), INT64)
            yield number, record
            cursor.set((record + size(record)).address)

    def inputs(self) -> Iterator[tuple[Int, Pointer]]:
        return self.records(Table.INPUTS, lambda _: InputWord.SIZE)

    def outputs(self) -> Iterator[tuple[Int, Pointer]]:
        return self.records(Table.OUTPUTS, lambda out: 2 * out[OutputWord.RANK] + OutputWord.SHAPE)

    def read_tensor(self, given: Described, wanted: Pointer, reject: Stop) -> None:
        rank, needs = wanted[InputWord.RANK], wanted[InputWord.NEEDS]
        fits = is_dtype(given.dtype, wanted.follow(InputWord.DTYPE, INT64)) & (given.rank == rank)
        with when(~(fits & ((given.flags & needs) == needs))):
            reject()
        into = self.slots + wanted[InputWord.SLOT]
        into[0] = given.address
        for axis in loop(rank):
            into[1 + axis], into[1 + rank + axis] = given.shape[axis], given.strides[axis]

    def run_code(self, reject: Stop) -> None:
        slots = Pointer(self._slots.get(), INT64)
        for _, line in self.records(Table.CODE, lambda _: CodeWord.SIZE):
            operation, into = line[CodeWord.OPERATION], line[CodeWord.INTO]
            a, b = slots[line[CodeWord.A]], slots[line[CodeWord.B]]
            for is_guard in either(operation >= Opcode.REQUIRE_EQUAL):
                if is_guard:
                    holds = where(operation == Opcode.REQUIRE_UNEQUAL, a != b, a >= b)
                    with when(~where(operation == Opcode.REQUIRE_EQUAL, a == b, holds)):
                        reject()
                    continue
                for code, name in ((Opcode.MULTIPLY, "smul"), (Opcode.ADD, "sadd")):
                    with when(operation == code):
                        slots[into], overflows = checked(name, a, b)
                        with when(overflows):
                            reject()
                with when(operation == Opcode.MAXIMUM):
                    slots[into] = maximum(a, b)
                with when(operation == Opcode.FLOOR_DIVIDE):
                    with when(b <= 0):
                        reject()
                    slots[into] = a // b - (a % b < 0).astype(INT64)
                with when(operation == Opcode.LOAD):
                    for width in (1, 2, 4, 8):
                        with when(b == width):
                            slots[into] = slots.follow(line[CodeWord.A], integer(8 * width))[0]

    def check_memory(self, held: Int, stop: Stop) -> None:
        total, limit = self.slot(Table.TOTAL_BYTES), self.settings[Setting.MEMORY_LIMIT]
        with when(total > limit - held):
            self.fail(Failure.OVER_MEMORY_LIMIT, stop, total + held)

    def _new_array(self, dtype: Pointer, rank: Int, shape: Pointer, data: Int = 0) -> Pointer:
        invoke("Py_IncRef", dtype)
        kind, rank = self.settings[Setting.ARRAY_TYPE], as_value(rank).astype(INT32)
        flags = constant(0 if isinstance(data, int) else Needs.WRITEABLE, INT32)
        return python("new_array", kind, dtype, rank, shape, 0, data, flags, 0)

    def new_bytes(self, size: Value) -> Pointer:
        shape = scratch(INT64, 1)
        shape[0] = size
        return self._new_array(self.setting(Setting.BYTE_DTYPE), 1, shape)

    def _new_output(self, dtype: Pointer, rank: Value, shape: Pointer, size: Value) -> Pointer:
        """One of `size` bytes. NumPy aligns too little: each vector would straddle two lines."""
        made = Variable(constant(0, ADDRESS))
        for is_small in either(size < ALIGNED_BYTES):
            if is_small:
                made.set(self._new_array(dtype, rank, shape).address)
                continue
            total = self.slot(Table.TOTAL_BYTES) - self.slot(Table.ARENA_BYTES)
            least = where(size < total, output_pool.LEAST_AMONG_OTHERS, output_pool.LEAST_ALONE)
            for is_reused in either(size >= least):
                if is_reused:
                    take = self.setting(Setting.TAKE_FROM_POOL)
                    made.set(call_python(take, size + ALIGNMENT, total).address)
                else:
                    made.set(self.new_bytes(size + ALIGNMENT).address)
            memory = Pointer(made.get(), INT64)
            with when(~is_null(memory)):
                made.set(self._new_array(dtype, rank, shape, aligned(memory[layouts.DATA])).address)
                for failed in either(made == 0):
                    invoke(*(("Py_DecRef", memory) if failed else ("set_base", made, memory)))
        return Pointer(made.get(), INT64)

    def update_in_place(self, output: Pointer) -> None:
        """Have the steps treat an output as lying in its source, which is a caller's memory."""
        self.slots[output[OutputWord.SKIPS_COPY]] = 1
        self.slots[output[OutputWord.SKIPS_SAVING]] = 0

    def _lent_buffer(self, number: Int, output: Pointer, shape: Pointer, owned: Owned) -> Pointer:
        """The caller's buffer for an output, if that can be computed there. Otherwise null."""
        taken, result = null_pointer()
        with repeat() as done:
            with when(is_null(self.loan)):
                done()
            is_nested = self.table[Table.FINISH] != 0  # these arrays are then not the outputs
            with when(is_nested | (self.loan[LoanWord.COUNT] != self.table[Table.OUTPUTS])):
                done()
            use = self.loan[number + LoanWord.USES]
            with when(use == Use.NOTHING):
                done()
            buffer = list_item(self.buffers, number)
            given, dtype = Described.of_array(buffer), output.follow(OutputWord.DTYPE, INT64)
            with when(~is_dtype(given.dtype, dtype) | (given.rank != output[OutputWord.RANK])):
                done()
            for axis in loop(given.rank):
                with when(given.shape[axis] != shape[axis]):
                    done()
            with when(use == Use.UPDATE):
                with when(output[OutputWord.SKIPS_SAVING] == Slot.ZERO):
                    done()
                with when(owned(output[OutputWord.SOURCE]) != given.address):
                    done()
                self.update_in_place(output)
            invoke("Py_IncRef", buffer)
            taken.set(buffer.address)
            done()
        return result

    def allocate_results(self, owned: Owned, stop: Stop, is_bare: Value | bool = False) -> None:
        """The outputs, as a list of arrays; or the only one, if it `is_bare`. It needs the GIL."""
        shape, count = scratch(INT64, MOST_RANK), self.table[Table.OUTPUTS]
        with when(is_listed := ~((count == 1) & is_bare)):
            self._results.set(python("PyList_New", count).address)
            with when(is_null(self.results)):
                self.fail(Failure.RAISED, stop)
        for number, output in self.outputs():
            rank, size = output[OutputWord.RANK], self.slots[output[OutputWord.BYTES]]
            for axis in loop(rank):
                shape[axis] = self.slots[output[axis + OutputWord.SHAPE]]
            made = Variable(self._lent_buffer(number, output, shape, owned).address)
            array, dtype = Pointer(made, INT64), output.follow(OutputWord.DTYPE, INT64)
            with when(is_null(array)):
                made.set(self._new_output(dtype, rank, shape, size).address)
            with when(is_null(array)):
                self.fail(Failure.RAISED, stop)
            self.slots[output[OutputWord.SLOT]] = array[layouts.DATA]
            for has_list in either(is_listed):
                if has_list:
                    self.results.follow(layouts.LIST_ITEMS, INT64)[number] = word_of(array)
                else:
                    self._results.set(array.address)

    def run_steps(self, stop: Stop) -> None:
        slots, observer = Pointer(self._slots.get(), INT64), self.setting(Setting.OBSERVER)
        arguments = slots + self.table[Table.SLOTS]

        def observe(done: Int) -> None:
            with when(~is_null(observer)):
                invoke(observer.address, self.table[Table.LINKED], done, slots)

        observe(0)
        steps = self.records(
            Table.STEPS, lambda step: 2 * step[StepWord.COUNT] + StepWord.ARGUMENTS
        )
        for number, step in steps:
            with when(slots[step[StepWord.UNLESS]] == 0):
                flops = slots[step[StepWord.FLOPS]] // _FLOPS_FOR_A_BYTE
                self.spend(slots[step[StepWord.BYTES_MOVED]] + flops, stop)
                for place in loop(step[StepWord.COUNT]):
                    pair = step + (2 * place + StepWord.ARGUMENTS)
                    arguments[place] = slots[pair[0]] + slots[pair[1]]
                kernel = step.follow(StepWord.KERNEL, UINT8).address
                stacks.invoke_on(self.stack, kernel, arguments, self.context)
                with when((status := self.context[Context.STATUS]) != 0):
                    is_full = status == JOURNAL_FULL
                    self.failure.set(where(is_full, Failure.OVER_MEMORY_LIMIT, number))
                    stop()
            observe(number + 1)

    def outcome(self) -> Pointer:
        """With the GIL, at the end: the call's result, or null if it has raised."""
        with when(self.failure != Failure.NONE):
            invoke("Py_DecRef", self.results)
            self._results.set(0)
            with when(self.failure != Failure.RAISED):
                details = [self.context[Context.DETAILS + n] for n in range(MOST_DETAILS)]
                linked, status = (
                    self.table.follow(Table.LINKED, INT64),
                    self.context[Context.STATUS],
                )
                limit = self.settings[Setting.MEMORY_LIMIT]
                call_python(
                    self.setting(Setting.RAISE), linked, self.failure, limit, status, *details
                )
        with when(~is_null(self.results)), when(self.table[Table.FINISH] != 0):
            outputs = Pointer(self._results.get(), INT64)
            self._results.set(call_python(self.table.follow(Table.FINISH, INT64), outputs).address)
            invoke("Py_DecRef", outputs)
        return Pointer(self._results.get(), INT64)
