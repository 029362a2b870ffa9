"""Generated code that examines a call's buffers, saves what is overwritten, and puts it back.

A journal is a run of records. Each is the old bytes, padded to whole words, and then their address
and their count. Zeros, as in a new cache, take no room: their count is negative.
"""

from lanewise.compiler.program import Needs
from lanewise.dtypes import ADDRESS, INT64, UINT8
from lanewise.jit import (
    Int,
    Pointer,
    Value,
    Variable,
    any_lane,
    as_value,
    copy_elements,
    either,
    leave,
    loop,
    maximum,
    minimum,
    repeat,
    spans,
    target,
    when,
    where,
)
from lanewise.jit.foreign import evaluate, invoke, parameter, word_of
from lanewise.jit.kernel import Context, run_context
from lanewise.jit.module import Source, current, tracing
from lanewise.jit.targets import portable
from lanewise.kernels.journal import JOURNAL
from lanewise.runtime import cpython, layouts
from lanewise.runtime.cpython import python
from lanewise.runtime.loans import JOURNAL_FULL, LoanWord, Use
from lanewise.runtime.running import Described

_TRAILER = 16  # bytes
_FIRST_ROOM = 1 << 14
_USABLE = Needs.CONTIGUOUS | Needs.ALIGNED | Needs.WRITEABLE


def _kept(count: Value) -> Value:
    """The bytes of a record before its trailer."""
    return (maximum(count, 0) + 7) & -8


def _define_save() -> None:
    with current().define("internal void @save(ptr %context, ptr %start, i64 %size)"):
        context = run_context()
        start, size = Pointer(parameter("start", ADDRESS), UINT8), parameter("size", INT64)
        words, count = context.follow(JOURNAL, INT64), Variable(-size)
        with repeat() as found:
            for span in spans(0, size, target().lanes(UINT8)):
                with when(any_lane(start[span] != 0)):
                    count.set(size)
                    found()
            found()
        used = words[LoanWord.USED]
        needed = used + _kept(count) + _TRAILER
        with when(needed > words[LoanWord.ROOM]):
            room = minimum(2 * needed + _FIRST_ROOM, words[LoanWord.LIMIT])
            memory = Variable(as_value(0, ADDRESS))
            with when(needed <= room):
                old = words.follow(LoanWord.MEMORY, UINT8)
                memory.set(python("PyMem_RawRealloc", old, room).address)
            with when(memory == 0):
                context[Context.STATUS], context[Context.DETAILS] = JOURNAL_FULL, needed
                leave()
            words[LoanWord.MEMORY], words[LoanWord.ROOM] = word_of(Pointer(memory, UINT8)), room
        record = words.follow(LoanWord.MEMORY, UINT8) + used
        copy_elements(record, start, maximum(count, 0))
        trailer = (record + _kept(count)).view(INT64)
        trailer[0], trailer[1], words[LoanWord.USED] = word_of(start), count, needed


def _define_undo() -> None:
    with current().define("internal void @undo(ptr %words)"):
        words = Pointer(parameter("words", ADDRESS), INT64)
        with repeat(lambda: words[LoanWord.USED] > 0):
            memory, end = words.follow(LoanWord.MEMORY, UINT8), words[LoanWord.USED] - _TRAILER
            trailer = (memory + end).view(INT64)
            start, count = trailer.follow(0, UINT8), trailer[1]
            words[LoanWord.USED] = first = end - _kept(count)
            for has_bytes in either(count > 0):
                if has_bytes:
                    copy_elements(start, memory + first, count)
                else:
                    invoke("llvm.memset", start, as_value(0, UINT8), -count, False)


def _find_extents(arrays: Pointer, array_type: Value, starts: Pointer, ends: Pointer) -> None:
    """Where the bytes of each item of a list lie: nowhere, unless it is an array that has some."""
    for number in loop(evaluate(INT64, "PyList_Size", arrays)):
        item = python("PyList_GetItem", arrays, number)
        starts[number] = ends[number] = 0
        with when(item[layouts.TYPE] == array_type):
            array = Described.of_array(item)
            low = Variable(array.address)
            high = Variable(array.address + array.dtype[layouts.DTYPE_BYTES])
            has_bytes = Variable(True)
            for axis in loop(array.rank):
                reach = (array.shape[axis] - 1) * array.strides[axis]
                low += minimum(reach, 0)
                high += maximum(reach, 0)
                has_bytes.set(has_bytes & (array.shape[axis] > 0))
            with when(has_bytes):
                starts[number], ends[number] = low, high


def _survey(words: Pointer, buffers: Pointer, inputs: Pointer, array_type: Value) -> Value:
    """Fill in the uses. Tells whether the extent of a buffer meets one that it should not."""
    count = evaluate(INT64, "PyList_Size", buffers)
    total = count + evaluate(INT64, "PyList_Size", inputs)
    words[LoanWord.COUNT], uses = count, words + LoanWord.USES
    starts, ends, is_suspect = uses + count, uses + count + total, Variable(False)
    _find_extents(buffers, array_type, starts, ends)
    _find_extents(inputs, array_type, starts + count, ends + count)
    for number in loop(count):
        start, end = starts[number], ends[number]
        met, sharer_end = Variable(0), Variable(0)

        def meet(other: Int) -> None:
            with when((starts[other] < end) & (ends[other] > start) & (other != number)):
                met.set(met + 1)
                sharer_end.set(ends[other])
                is_suspect.set(is_suspect | (other < count) | (starts[other] != start))
                with when((other < count) | (starts[other] != start)):
                    met.set(met + 1)

        for span in spans(0, total, target().lanes(INT64)):
            with when(any_lane((starts[span] < end) & (ends[span] > start))):
                for other in loop(span.start, minimum(span.start + span.width, total)):
                    meet(other)
        uses[number] = Use.NOTHING
        buffer = python("PyList_GetItem", buffers, number)
        with when(buffer[layouts.TYPE] == array_type):
            is_usable = (Described.of_array(buffer).flags & _USABLE) == _USABLE
            with when(is_usable & (met <= 1) & (sharer_end <= end)):
                uses[number] = where(met == 0, as_value(Use.WRITE), Use.UPDATE)
                words[LoanWord.SHARED] = words[LoanWord.SHARED] + met * (end - start)
    return is_suspect.get()


def trace() -> Source:
    """A builtin of a loan's words, its buffers and the inputs. The last two are lists."""
    with tracing(portable(), "lanewise_survey") as module:
        _define_save()
        _define_undo()
        with cpython.defining_builtin() as (_, arguments, _):
            array, buffers, inputs = (arguments.follow(n, INT64) for n in range(3))
            words = array.follow(layouts.DATA, INT64)
            for place, name in ((LoanWord.SAVE, "@save"), (LoanWord.UNDO, "@undo")):
                (words + place).view(ADDRESS)[0] = Value(ADDRESS, 1, name, None)
            is_suspect = _survey(words, buffers, inputs, array[layouts.TYPE])
            leave(python("PyBool_FromLong", is_suspect.astype(INT64)).address)
    return module.source()
