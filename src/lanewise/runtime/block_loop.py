"""The native loop for a model with several blocks, generated as a CPython builtin.

For each block it finds the program whose guards hold for the registers, runs it, moves its outputs
into registers and follows its exit. It takes the GIL only to plan, for a host operator, and for the
arrays that it returns.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

from lanewise.compiler.program import Needs, Placement, Slot
from lanewise.dtypes import ADDRESS, INT32, INT64, UINT8, Array
from lanewise.jit import (
    Int,
    Pointer,
    Value,
    Variable,
    as_value,
    copy_elements,
    either,
    leave,
    loop,
    repeat,
    when,
    where,
)
from lanewise.jit.foreign import atomic_load, evaluate, invoke, word_of
from lanewise.jit.module import Source, tracing
from lanewise.jit.targets import portable
from lanewise.model.constants import ALIGNMENT
from lanewise.runtime import cpython, heap, layouts
from lanewise.runtime.cpython import call_python, is_null, python
from lanewise.runtime.failures import Failure
from lanewise.runtime.heap import Area, Cell, Heap
from lanewise.runtime.linking import ExitWord, InputWord, OutputWord, Table
from lanewise.runtime.loans import Loan, LoanWord, Use
from lanewise.runtime.running import Described, Run, Stop, aligned, is_dtype, null_pointer
from lanewise.runtime.settings import Setting, Settings


class BlockWord(IntEnum):
    PROGRAMS = 0  # the address of a count, and of so many programs' words
    BLOCK = 1  # a Python object
    SIZE = 2


class ModelWord(IntEnum):
    FIRST_BLOCK = 0  # the address of its `BlockWord`s
    REGISTERS = 1
    CALLS = 2  # that are running
    SIZE = 3


class _State(IntEnum):
    """The tuple that the builtin is bound to."""

    SETTINGS = 0
    MODEL = 1
    HEAPS = 2
    NEW_HEAP = 3
    ON_MISS = 4
    ON_HOST = 5
    LOAN_TYPE = 6


class HostResult(IntEnum):
    """The tuple that a host call gives back."""

    BLOCK = 0  # the address of the next one's `BlockWord`s
    REGISTER = 1  # the first of those that get the arrays
    ARRAYS = 2  # a list of contiguous ones
    SIZES = 3  # a list of their bytes


class _BlockRun(Run):
    def __init__(self, state: Pointer) -> None:
        self.state = state
        super().__init__(self.item(_State.SETTINGS).follow(layouts.DATA, INT64))
        self.model = self.item(_State.MODEL).follow(layouts.DATA, INT64)
        self.heap_array = self._take_heap()
        self.heap = self.heap_array.follow(layouts.DATA, INT64)
        self._registers, self.registers = null_pointer()
        self._block, self.block = null_pointer()
        # The cells of the outputs of the program that is running, and how many there are so far.
        (self._cells, self.cells), self._cell_count = null_pointer(), Variable(0)

    def item(self, which: _State) -> Pointer:
        return python("PyTuple_GetItem", self.state, which)

    def _take_heap(self) -> Pointer:
        idle, (taken, array) = self.item(_State.HEAPS), null_pointer()
        count = evaluate(INT64, "PyList_Size", idle)
        for is_idle in either(count > 0):
            if is_idle:
                taken.set(python("PyList_GetItem", idle, count - 1).address)
                invoke("Py_IncRef", array)
                invoke("PyList_SetSlice", idle, count - 1, count, 0)
                continue
            taken.set(call_python(self.item(_State.NEW_HEAP)).address)
            with when(is_null(array)):
                self.return_stack()
                leave(array.address)
        return Pointer(taken.get(), INT64)

    def no_memory(self, stop: Stop) -> None:
        self.hold_gil()
        python("PyErr_NoMemory")
        self.fail(Failure.RAISED, stop)

    def reserve(self, area: Area, size: Value, stop: Stop) -> Pointer:
        return heap.reserve(self.heap, area, size, lambda: self.no_memory(stop))

    def allocate(self, rank: Int, size: Int, stop: Stop) -> Pointer:
        cell = heap.allocate(self.heap, rank, size)
        with when(is_null(cell)):
            self.no_memory(stop)
        return cell

    def put(self, register: Int, cell: Pointer | None) -> None:
        """The register takes over a reference to the cell."""
        heap.release(self.heap, self.registers.follow(register, INT64))
        self.registers[register] = 0 if cell is None else word_of(cell)

    def put_array(self, register: Int, array: Pointer, stop: Stop, size: Int = 0) -> None:
        """Without a `size` to copy, the array must outlast the call."""
        given, copies = Described.of_array(array), not isinstance(size, int)
        cell = self.allocate(given.rank, size, stop)
        cell[Cell.DTYPE], cell[Cell.FLAGS] = word_of(given.dtype), given.flags
        copy_elements(cell + Cell.SHAPE, given.shape, given.rank)
        copy_elements(cell + (given.rank + Cell.SHAPE), given.strides, given.rank)
        if copies:
            copy_elements(cell.follow(Cell.ADDRESS, UINT8), array.follow(layouts.DATA, UINT8), size)
        else:
            cell[Cell.ADDRESS] = given.address
        self.put(register, cell)

    def start(self, arguments: Pointer, count: Value, stop: Stop) -> None:
        size = 8 * self.model[ModelWord.REGISTERS]
        self._registers.set(self.reserve(Area.REGISTERS, size, stop).address)
        invoke("llvm.memset", self.registers, as_value(0, UINT8), size, False)
        for position in loop(self.take_loan(arguments, count, self.item(_State.LOAN_TYPE))):
            given = arguments.follow(position, INT64)
            with when(word_of(given) != self.settings[Setting.NONE]):
                self.put_array(position, given, stop)
        self._block.set(self.model.follow(ModelWord.FIRST_BLOCK, INT64).address)

    def find_program(self, stop: Stop) -> None:
        """Have Python add programs to the block until one fits."""
        with repeat() as found:
            listed = Pointer(atomic_load((self.block + BlockWord.PROGRAMS).view(ADDRESS)), INT64)
            for number in loop(listed[0]):
                self.choose(listed.follow(number + 1, INT64))
                words = self.table[Table.WORDS]
                self.begin(self.reserve(Area.SLOTS, 8 * (words + self.table[Table.OUTPUTS]), stop))
                self._cells.set((self.slots + words).address)
                with repeat() as reject:
                    self._read_registers(reject)
                    self.run_code(reject)
                    found()
            self.hold_gil()
            block = self.block.follow(BlockWord.BLOCK, INT64)
            done = call_python(self.item(_State.ON_MISS), block, word_of(listed), self.heap_array)
            with when(is_null(done)):
                self.fail(Failure.RAISED, stop)
            invoke("Py_DecRef", done)

    def _read_registers(self, reject: Stop) -> None:
        for _, wanted in self.inputs():
            cell = self.registers.follow(wanted[InputWord.REGISTER], INT64)
            for is_empty in either(is_null(cell)):
                if is_empty:
                    with when(wanted[InputWord.NEEDS] != Needs.ABSENT):
                        reject()
                else:
                    self.read_tensor(heap.described(cell), wanted, reject)

    def _describe(self, cell: Pointer, output: Pointer, first_axis: int = 0) -> None:
        rank, shape = output[OutputWord.RANK], cell + (Cell.SHAPE + first_axis)
        cell[Cell.DTYPE] = output[OutputWord.DTYPE]
        cell[Cell.FLAGS] = output[OutputWord.IS_CONTIGUOUS] * Needs.CONTIGUOUS + Needs.ALIGNED
        for axis in loop(rank):
            shape[axis] = self.slots[output[axis + OutputWord.SHAPE]]
            shape[axis + rank + first_axis] = self.slots[output[axis + rank + OutputWord.SHAPE]]

    def _place(self, output: Pointer, stop: Stop) -> Pointer:
        """The cell of an output that takes no input's memory."""
        placement, (made, cell) = output[OutputWord.PLACEMENT], null_pointer()
        source = self.registers.follow(output[OutputWord.SOURCE], INT64)
        for is_same in either(placement == Placement.SAME):
            if is_same:
                made.set(source.address)
                heap.retain(source)
                continue
            size = self.slots[output[OutputWord.BYTES]]
            made.set(self.allocate(output[OutputWord.RANK], size, stop).address)
            self._describe(cell, output)
            with when(placement == Placement.VIEW):
                owner = source.follow(Cell.OWNER, INT64)
                heap.retain(
                    owner := Pointer(where(is_null(owner), source.address, owner.address), INT64)
                )
                cell[Cell.OWNER] = word_of(owner)
                cell[Cell.ADDRESS] = source[Cell.ADDRESS] + self.slots[output[OutputWord.OFFSET]]
            self.slots[output[OutputWord.SLOT]] = cell[Cell.ADDRESS]
        return cell

    def _owned(self, register: Value) -> Value:
        cell = self.registers.follow(register, INT64)
        return where((cell[Cell.REFERENCES] == 1) & (cell[Cell.OWNER] == 0), cell[Cell.ADDRESS], 0)

    def _is_lent(self, output: Pointer) -> Value:
        """Whether an output may stay in its source, which the caller has bound to some output."""
        is_lent, size = Variable(False), self.slots[output[OutputWord.BYTES]]
        fits = (size == self.slots[output[OutputWord.OFFSET]]) & ~is_null(self.loan)
        with when(fits & (output[OutputWord.SKIPS_SAVING] != Slot.ZERO)):
            # A long loop does better to copy the tensor once than to keep saving parts of it.
            with when(self.loan[LoanWord.USED] < self.loan[LoanWord.SHARED]):
                count, address = self.loan[LoanWord.COUNT], self._owned(output[OutputWord.SOURCE])
                for number in loop(count):
                    use, start = (self.loan[LoanWord.USES + n * count + number] for n in range(2))
                    is_lent.set(is_lent | ((use == Use.UPDATE) & (start == address)))
        return is_lent.get()

    def _grown(self, source: Pointer, rank: Value, size: Value, stop: Stop) -> Pointer:
        """A cell of `size` bytes: the source if that can grow, which may be null, or a new one."""
        made, cell = null_pointer()
        with (
            when(~is_null(source)),
            when(heap.can_grow(source, size) & (source[Cell.RANK] == rank)),
        ):
            made.set(source.address)
            heap.retain(source)
            self.heap[Heap.HELD] = self.heap[Heap.HELD] + size - source[Cell.BYTES]
            source[Cell.BYTES] = size
        with when(is_null(cell)):
            made.set(self.allocate(rank, size, stop).address)
        return Pointer(made.get(), INT64)

    def _place_reused(self, output: Pointer, source: Pointer, stop: Stop) -> Pointer:
        rank, size = output[OutputWord.RANK], self.slots[output[OutputWord.BYTES]]
        made = Variable(source.address)
        cell = Pointer(made, INT64)
        for is_lent in either(self._is_lent(output) & (source[Cell.RANK] == rank)):
            if is_lent:
                heap.retain(source)
                self.update_in_place(output)
                continue
            with when(output[OutputWord.PLACEMENT] == Placement.LENT):
                made.set(0)
            made.set(self._grown(cell, rank, size, stop).address)
            self.slots[output[OutputWord.SKIPS_COPY]] = (made == source.address).astype(INT64)
        self._describe(cell, output)
        self.slots[output[OutputWord.SLOT]] = cell[Cell.ADDRESS]
        return cell

    def _place_appended(self, output: Pointer, source: Pointer, stop: Stop) -> Pointer:
        rank, row, count = (
            output[OutputWord.RANK],
            self.slots[output[OutputWord.BYTES]],
            Variable(0),
        )
        with when(~is_null(source)):
            earlier = heap.described(source)
            count.set(earlier.shape[0])
            dtype = output.follow(OutputWord.DTYPE, INT64)
            with when(~is_dtype(earlier.dtype, dtype) | (earlier.rank != rank + 1)):
                self.fail(Failure.ROW_CHANGED, stop, count)
            for axis in loop(rank):
                with when(earlier.shape[axis + 1] != self.slots[output[axis + OutputWord.SHAPE]]):
                    self.fail(Failure.ROW_CHANGED, stop, count)
        cell = self._grown(source, rank + 1, count * row + row, stop)
        with when((cell.address != source.address) & (count > 0)):
            into, rows = (each.follow(Cell.ADDRESS, UINT8) for each in (cell, source))
            copy_elements(into, rows, count * row)
        self._describe(cell, output, first_axis=1)
        cell[Cell.SHAPE], cell[rank + (Cell.SHAPE + 1)] = count + 1, row
        self.slots[output[OutputWord.SLOT]] = cell[Cell.ADDRESS] + count * row
        return cell

    def place_outputs(self, stop: Stop) -> None:
        """Those that may take an input's memory come last, once all its references are counted."""
        for number, output in self.outputs():
            self.cells[number] = 0
            self._cell_count.set(number + 1)
            with when(output[OutputWord.PLACEMENT] < Placement.APPENDED):
                self.cells[number] = word_of(self._place(output, stop))
        with when(self.table[Table.REUSES] != 0):
            for number, output in self.outputs():
                source = self.registers.follow(output[OutputWord.SOURCE], INT64)
                with when(output[OutputWord.PLACEMENT] >= Placement.REUSED):
                    self.cells[number] = word_of(self._place_reused(output, source, stop))
                with when(output[OutputWord.PLACEMENT] == Placement.APPENDED):
                    self.cells[number] = word_of(self._place_appended(output, source, stop))

    def release_outputs(self) -> None:
        for number in loop(self._cell_count.get()):
            heap.release(self.heap, self.cells.follow(number, INT64))
        self._cell_count.set(0)

    def follow_exit(self) -> None:
        chosen = Variable(self.section(Table.EXITS).address)
        way = Pointer(chosen, INT64)

        def frees() -> Pointer:
            return way + (2 * way[ExitWord.MOVE_COUNT] + ExitWord.MOVES)

        with when(self.table[Table.EXITS] > 1):
            condition = self.cells.follow(self._cell_count - 1, INT64)
            with when(condition.follow(Cell.ADDRESS, UINT8)[0] == 0):
                chosen.set((frees() + way[ExitWord.FREE_COUNT]).address)
        for number in loop(way[ExitWord.MOVE_COUNT]):
            move = way + (2 * number + ExitWord.MOVES)
            heap.retain(cell := self.cells.follow(move[1], INT64))
            self.put(move[0], cell)
        for number in loop(way[ExitWord.FREE_COUNT]):
            self.put(frees()[number], None)
        self.release_outputs()
        self._block.set(way.follow(ExitWord.BLOCK, INT64).address)

    def call_host(self, stop: Stop) -> None:
        self.hold_gil()
        linked = self.table.follow(Table.LINKED, INT64)
        result = call_python(self.item(_State.ON_HOST), linked, self.heap_array)
        with when(is_null(result)):
            self.fail(Failure.RAISED, stop)

        def abandon() -> None:
            invoke("Py_DecRef", result)
            stop()

        block, first, arrays, sizes = (
            python("PyTuple_GetItem", result, field) for field in HostResult
        )
        self._block.set(python("PyLong_AsVoidPtr", block).address)
        register = evaluate(INT64, "PyLong_AsLongLong", first)
        for number in loop(evaluate(INT64, "PyList_Size", arrays)):
            size = evaluate(INT64, "PyLong_AsLongLong", python("PyList_GetItem", sizes, number))
            self.put_array(
                register + number, python("PyList_GetItem", arrays, number), abandon, size
            )
        invoke("Py_DecRef", result)

    def run_blocks(self, stop: Stop) -> None:
        with repeat():
            self.spend(0, stop)
            self.find_program(stop)
            self.check_memory(self.heap[Heap.HELD], stop)
            is_last = self.table[Table.EXITS] == 0
            for returns in either(is_last):
                if returns:
                    self.hold_gil()
                    self.allocate_results(self._owned, stop)
                else:
                    self.place_outputs(stop)
            with when((size := self.slot(Table.ARENA_BYTES)) > 0):
                self.slots[Slot.ARENA] = aligned(
                    word_of(self.reserve(Area.ARENA, size + ALIGNMENT, stop))
                )
            self.run_steps(stop)
            with when(is_last):
                stop()
            self.follow_exit()
            with when(self.table[Table.CALLS_HOST] != 0):
                self.call_host(stop)

    def end(self) -> Pointer:
        self.release_outputs()
        with when(~is_null(self.registers)):
            for register in loop(self.model[ModelWord.REGISTERS]):
                with when(self.registers[register] != 0):
                    heap.release(self.heap, self.registers.follow(register, INT64))
        self.hold_gil()
        result = self.outcome()
        self.return_stack()
        with when(~is_null(result)):  # after a failure, the memory goes back to the system
            with when(
                evaluate(INT32, "PyList_Append", self.item(_State.HEAPS), self.heap_array) < 0
            ):
                invoke("PyErr_Clear")
        invoke("Py_DecRef", self.heap_array)
        return result


def trace() -> Source:
    with tracing(portable(), "lanewise_run_blocks") as module:
        heap.define_functions()
        with cpython.defining_builtin() as (state, arguments, count):
            run = _BlockRun(state)
            run.model[ModelWord.CALLS] = run.model[ModelWord.CALLS] + 1
            with repeat() as stop:
                run.start(arguments, count, stop)
                run.run_blocks(stop)
            result = run.end()
            run.model[ModelWord.CALLS] = run.model[ModelWord.CALLS] - 1
            leave(result.address)
    return module.source()


def builtin(
    settings: Settings,
    model: Array,
    heaps: list[Array],
    on_miss: Callable[[Any, int, Array], None],
    on_host: Callable[[Any, Array], tuple[int, int, list[Array], list[int]]],
) -> Callable[..., Any]:
    """`model` holds the `ModelWord`s, and `heaps` those that no call is using.

    `on_miss` is given a block, the list of its programs that was tried, and the heap. `on_host` is
    given the linked program and the heap, and gives a `HostResult`.
    """
    state = settings.words, model, heaps, heap.new_heap, on_miss, on_host, Loan
    return cpython.builtin(trace, state)
