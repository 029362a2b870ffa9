"""How an argument of each type becomes an array.

Generated builtins read ordinary tensors and lists sooner than their libraries do.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import numpy as np

from lanewise.compiler.program import Needs
from lanewise.dtypes import BFLOAT16, BY_NAME, FLOAT64, INT32, INT64, UINT32
from lanewise.errors import InvalidInputError
from lanewise.jit import (
    Int,
    Pointer,
    Value,
    Variable,
    constant,
    either,
    leave,
    loop,
    repeat,
    scratch,
    when,
    where,
)
from lanewise.jit.foreign import evaluate, invoke, word_of
from lanewise.jit.module import Source, tracing
from lanewise.jit.targets import portable
from lanewise.runtime import cpython, layouts
from lanewise.runtime.cpython import (
    call_python,
    is_null,
    length_of,
    python,
    whole_number,
)
from lanewise.runtime.running import MOST_RANK, Stop, null_pointer

Reader = Callable[[Any], Any]

UNREADABLE = TypeError, ValueError, OverflowError, RuntimeError, BufferError  # a reader's errors
_MOST_TYPES = 64
# From DLPack 1's header.
_EXCHANGE = b"dlpack_exchange_api"
_DESCRIBE = 5  # the word of `DLPackExchangeAPI` with `dltensor_from_py_object_no_sync`
_CPU, _ONE_LANE = 1, 1 << 16
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}
_USUAL = "float32 int64 float64 int32 float16 bfloat16 int8 uint8 int16 bool".split()  # noqa: SIM905


class _Described(IntEnum):
    """The words of a `DLTensor`."""

    DATA = 0
    DEVICE = 1
    RANK_AND_DTYPE = 2
    SHAPE = 3
    STRIDES = 4
    OFFSET = 5
    SIZE = 6


class _Word(IntEnum):
    """A reader's state is a tuple that starts with an array of these addresses."""

    OTHERWISE = 0
    ARRAY_TYPE = 1
    OWN = 2


def _builtin(trace: Callable[[], Source], otherwise: Reader, *own: object) -> Reader:
    """Numbers among `own` are words themselves."""
    named = otherwise, np.ndarray, *own
    words = np.array([item if type(item) is int else id(item) for item in named], np.int64)
    return cpython.builtin(trace, (words, named))


def _tracing(name: str, read: Callable[[Pointer, Pointer, Stop], None]) -> Source:
    with tracing(portable(), name) as module, cpython.defining_builtin() as (state, arguments, _):
        words, given = cpython.words_of(state), arguments.follow(0, INT64)
        with repeat() as give_up:  # never repeats: both ways return
            read(words, given, give_up)
        invoke("PyErr_Clear")
        leave(call_python(words.follow(_Word.OTHERWISE, INT64), given).address)
    return module.source()


def _read_tensor(words: Pointer, tensor: Pointer, give_up: Stop) -> None:
    own, described = words + _Word.OWN, scratch(INT64, _Described.SIZE)
    describe, is_negated = own.follow(0, INT64), own.follow(1, INT64)
    false, count, dtypes = own[2], own[3], own + 4
    with when(evaluate(INT32, describe.address, tensor, described) != 0):
        give_up()
    rank, code = ((described + _Described.RANK_AND_DTYPE).view(UINT32)[n] for n in range(2))
    rank, (found, dtype) = rank.astype(INT64), null_pointer()
    with repeat() as done:
        for number in loop(count):
            with when(dtypes[2 * number] == code.astype(INT64)):
                found.set(dtypes.follow(2 * number + 1, INT64).address)
                done()
        give_up()
    is_here = (described + _Described.DEVICE).view(INT32)[0] == _CPU
    has_memory = (described[_Described.DATA] != 0) & (described[_Described.STRIDES] != 0)
    with when(~(is_here & has_memory) | (rank > MOST_RANK)):
        give_up()
    invoke("Py_DecRef", answer := call_python(is_negated, tensor))
    with when(word_of(answer) != false):
        give_up()
    strides = scratch(INT64, MOST_RANK)
    for axis in loop(rank):
        step = described.follow(_Described.STRIDES, INT64)[axis]
        strides[axis] = step * dtype[layouts.DTYPE_BYTES]
    data = described[_Described.DATA] + described[_Described.OFFSET]
    shape = described.follow(_Described.SHAPE, INT64)
    array = _new_array(words, dtype, rank, shape, give_up, strides, data)
    invoke("Py_IncRef", tensor)
    invoke("set_base", array, tensor)
    leave(array.address)


def _new_array(
    words: Pointer,
    dtype: Pointer,
    rank: Value,
    shape: Pointer,
    give_up: Stop,
    strides: Pointer | int = 0,
    data: Int = 0,
) -> Pointer:
    invoke("Py_IncRef", dtype)
    flags = constant(0 if isinstance(data, int) else Needs.WRITEABLE, INT32)
    layout = rank.astype(INT32), shape, strides, data, flags
    with when(is_null(array := python("new_array", words[_Word.ARRAY_TYPE], dtype, *layout, 0))):
        give_up()
    return array


def _read_list(words: Pointer, given: Pointer, give_up: Stop) -> None:
    """A list or tuple of floats and ints, or of such lists."""
    list_type, tuple_type, float_type, int_type, floats, ints = (_Word.OWN + n for n in range(6))
    shape, index = scratch(INT64, MOST_RANK), scratch(INT64, MOST_RANK)
    rank, (reached, item) = Variable(0), null_pointer()

    def is_sequence() -> Value:
        return (item[layouts.TYPE] == words[list_type]) | (item[layouts.TYPE] == words[tuple_type])

    def items() -> Pointer:
        is_list, inline = item[layouts.TYPE] == words[list_type], item + layouts.TUPLE_ITEMS
        return Pointer(
            where(is_list, item.follow(layouts.LIST_ITEMS, INT64).address, inline.address), INT64
        )

    reached.set(given.address)
    with repeat(is_sequence):
        with when((length_of(item) == 0) | (rank == MOST_RANK)):
            give_up()
        shape[rank.get()], index[rank.get()] = length_of(item), 0
        rank += 1
        reached.set(items().follow(0, INT64).address)
    array = _new_array(words, words.follow(ints, INT64), rank, shape, give_up)
    data, place, has_floats = array.follow(layouts.DATA, INT64), Variable(0), Variable(False)

    def require(condition: Value) -> None:
        with when(~condition):
            invoke("Py_DecRef", array)
            give_up()

    def append(number: Pointer) -> None:
        for is_float in either(number[layouts.TYPE] == words[float_type]):
            if is_float:
                with when(~has_floats):
                    has_floats.set(True)
                    invoke("Py_IncRef", words.follow(floats, INT64))
                    invoke("Py_DecRef", words.follow(ints, INT64))
                    array[layouts.DTYPE] = words[floats]
                    for earlier in loop(place.get()):
                        data.view(FLOAT64)[earlier] = data[earlier].astype(FLOAT64)
                data[place.get()] = number[layouts.HEAD]
                continue
            require(number[layouts.TYPE] == words[int_type])
            whole, fits = whole_number(number)
            require(fits)
            data[place.get()] = where(has_floats, whole.astype(FLOAT64).view(INT64), whole)
        place.set(place + 1)

    with repeat():  # for each innermost list
        reached.set(given.address)
        for axis in loop(rank):
            require(is_sequence())
            require(length_of(item) == shape[axis])
            with when(axis < rank - 1):
                reached.set(items().follow(index[axis], INT64).address)
        numbers = items()
        for position in loop(shape[rank - 1]):
            append(numbers.follow(position, INT64))
        outer = Variable(rank - 1)
        with repeat() as advanced:
            with when(outer == 0):
                leave(array.address)
            outer.set(outer - 1)
            index[outer.get()] = (index[outer.get()] + 1) % shape[outer.get()]
            with when(index[outer.get()] != 0):
                advanced()


def trace_tensors() -> Source:
    return _tracing("lanewise_tensor", _read_tensor)


def trace_lists() -> Source:
    return _tracing("lanewise_list", _read_list)


def _any_tensor(tensor: Any) -> Any:
    tensor = tensor.detach() if tensor.requires_grad else tensor
    tensor = tensor.resolve_neg() if tensor.is_neg() else tensor
    if tensor.dtype is (torch := sys.modules["torch"]).bfloat16:  # NumPy's protocols lack this type
        return np.asarray(tensor.view(torch.int16)).view(BFLOAT16.numpy)
    return tensor.numpy()


def _unmasked(array: Any) -> Any:
    if np.ma.is_masked(array):
        raise InvalidInputError("it has masked elements: fill them first")
    return np.asarray(array)


def _of_tensors() -> Reader:
    """For torch's, through DLPack's table of C functions where this torch has one."""
    tensor, thing = sys.modules["torch"].Tensor, ctypes.py_object
    capsule = getattr(tensor, "__dlpack_c_exchange_api__", None)
    if not cpython.api("PyCapsule_IsValid", ctypes.c_int, thing, ctypes.c_char_p)(
        thing(capsule), _EXCHANGE
    ):
        return _any_tensor
    opened = cpython.api("PyCapsule_GetPointer", ctypes.c_void_p, thing, ctypes.c_char_p)
    table = opened(capsule, _EXCHANGE)
    describe = ctypes.c_int64.from_address(table + 8 * _DESCRIBE).value
    if ctypes.c_uint32.from_address(table).value != 1 or not describe:  # its major version
        return _any_tensor
    dtypes: list[object] = []
    for name in _USUAL:
        dtype = BY_NAME[name].numpy
        dtypes += _ONE_LANE | 8 * dtype.itemsize << 8 | _CODES[name.rstrip("0123456789")], dtype
    own = describe, tensor.is_neg, False, len(dtypes) // 2, *dtypes
    return _builtin(trace_tensors, _any_tensor, *own)


@functools.lru_cache(_MOST_TYPES)
def _reader(kind: Any) -> Reader:
    if kind in (list, tuple):
        return _builtin(
            trace_lists, np.asarray, list, tuple, float, int, FLOAT64.numpy, INT64.numpy
        )
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        return _of_tensors() if kind in (torch.Tensor, torch.nn.Parameter) else _any_tensor
    if issubclass(kind, np.ndarray):
        return _unmasked if hasattr(kind, "mask") else np.asarray
    is_foreign = hasattr(kind, "__dlpack__") and not hasattr(kind, "__array__")
    return np.from_dlpack if is_foreign else np.asarray


def reader_of(value: object) -> Reader:
    """What gives the array of any value of its type: its own memory, wherever that can be had."""
    kind: Any = type(value)
    return _reader(kind)
