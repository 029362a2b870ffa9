"""The process's worker threads, and the generated code that hands them work.

Each worker has a mailbox. A caller offers a seat in its job to idle workers, does its own share,
takes over what the others have not reached, and withdraws offers that nobody took. So it never
waits for a worker that has not started, and concurrent callers need no lock.
"""

import ctypes
import sys
from enum import IntEnum
from functools import cache

import numpy as np

from lanewise.dtypes import ADDRESS, INT32, INT64
from lanewise.jit import compiler, float_modes, forks, stacks
from lanewise.jit.control import leave, loop, repeat, when
from lanewise.jit.foreign import (
    atomic_add,
    atomic_load,
    atomic_store,
    compare_and_swap,
    invoke,
    parameter,
    pause,
    word_of,
)
from lanewise.jit.kernel import PARALLEL_WORK, Context
from lanewise.jit.lanes import clamp, maximum, minimum
from lanewise.jit.memory import Pointer, Variable, scratch
from lanewise.jit.module import Source, current, tracing
from lanewise.jit.targets import portable
from lanewise.jit.values import Int, Value, constant, where

MOST_THREADS = 256
_LINE = 16  # words between things that different threads write
_SPINS = 8000  # pauses before an idle worker parks: a few hundred microseconds
_SPINS_PER_YIELD = 256
_PIECES = 8  # a share is cut this fine, so that others can take over part of it


class _Mailbox(IntEnum):
    STATE = 0  # a `_State`, or the address of the seat on offer
    LOCK = 1  # a parked worker waits on it


class _State(IntEnum):
    IDLE = 0
    PARKED = 1
    BUSY = 2


class _Seat(IntEnum):
    NEXT = 0
    STOP = 1
    JOB = 2
    NUMBER = 3
    MAILBOX = 4
    DONE = 5


class _Job(IntEnum):
    BODY = 0
    CLOSURE = 1
    CONTEXT = 2
    SEAT_COUNT = 3
    PIECE = 4
    FLOAT_MODE = 5  # the caller's: a result must not depend on which thread computes it
    SEATS = _LINE


# The first line holds the number of workers; their mailboxes follow. Never freed: workers
# outlive the interpreter.
_memory = np.zeros((MOST_THREADS + 1) * _LINE, np.int64)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_memory))
_pool = _memory[-_memory.ctypes.data // 8 % _LINE :][: MOST_THREADS * _LINE].reshape(-1, _LINE)
_growing = forks.Turns()


def _seat(job: Pointer, number: Int) -> Pointer:
    return job + (number * _LINE + _Job.SEATS)


def _work(job: Pointer, number: Int) -> None:
    """Run the pieces of this seat's share, then those that are left in the others."""
    body, closure, context = (job.follow(field, INT64) for field in range(_Job.SEAT_COUNT))
    seats, piece = job[_Job.SEAT_COUNT], job[_Job.PIECE]
    for turn in loop(seats):
        seat = _seat(job, where(number + turn < seats, number + turn, number + turn - seats))
        stop = seat[_Seat.STOP]
        with repeat(lambda: atomic_load(seat + _Seat.NEXT) < stop):
            start = atomic_add(seat + _Seat.NEXT, piece)
            with when(start < stop):
                invoke(body.address, closure, context, start, minimum(start + piece, stop), number)


def _wait(spins: Variable) -> None:
    pause()
    spins += 1
    with when(spins & (_SPINS_PER_YIELD - 1) == 0):  # a thread with work may need this very core
        invoke("yield_core")


def _trace_worker() -> Source:
    with tracing(portable(), "worker") as module, module.define("void @worker(ptr %mailbox)"):
        mailbox = Pointer(parameter("mailbox", ADDRESS), INT64)
        spins = Variable(_SPINS)
        with repeat():
            offer = atomic_load(mailbox.view(ADDRESS))
            seat = Pointer(offer, INT64)
            with when(word_of(seat) > _State.BUSY):
                spins.set(0)
                with when(compare_and_swap(mailbox, word_of(seat), _State.BUSY)):
                    job = seat.follow(_Seat.JOB, INT64)
                    float_modes.swap(job[_Job.FLOAT_MODE])
                    _work(job, seat[_Seat.NUMBER])
                    atomic_store(mailbox, _State.IDLE)
                    atomic_store(seat + _Seat.DONE, 1)
            _wait(spins)
            with when(spins > _SPINS), when(compare_and_swap(mailbox, _State.IDLE, _State.PARKED)):
                invoke("PyThread_acquire_lock", mailbox[_Mailbox.LOCK], constant(1, INT32))
                spins.set(0)
    return module.source()


def _offer_seats(job: Pointer, pool: Pointer, seats: Value) -> Value:
    """Offer all seats but the caller's, and tell how many are then filled."""
    filled, number = Variable(1), Variable(1)
    with repeat(lambda: (filled < seats) & (number <= atomic_load(pool))):
        mailbox, seat = pool + number * _LINE, _seat(job, filled)
        state = atomic_load(mailbox)
        with when(state <= _State.PARKED), when(compare_and_swap(mailbox, state, word_of(seat))):
            with when(state == _State.PARKED):
                invoke("PyThread_release_lock", mailbox[_Mailbox.LOCK])
            seat.view(ADDRESS)[_Seat.MAILBOX] = mailbox.address
            filled += 1
        number += 1
    return filled.get()


def _trace_fork() -> Source:
    header = "void @fork_join(ptr %body, ptr %closure, ptr %context, i64 %count, i64 %work)"
    with tracing(portable(), "fork_join") as module, module.define(header):
        body, closure, context = (parameter(n, ADDRESS) for n in ("body", "closure", "context"))
        count, work = parameter("count", INT64), parameter("work", INT64)
        threads = Pointer(context, INT64)[Context.THREADS]
        seats = minimum(minimum(threads, count), work // (PARALLEL_WORK // 2))
        with when(seats <= 1):
            with when(count > 0):
                invoke(body, closure, context, 0, count, 0)
            leave()
        job = scratch(INT64, _Job.SEATS + MOST_THREADS * _LINE)
        for field, address in enumerate((body, closure, context)):
            job.view(ADDRESS)[field] = address
        job[_Job.FLOAT_MODE] = float_modes.read()
        pieces = seats * clamp(work // (seats * PARALLEL_WORK * 2), 1, _PIECES)
        job[_Job.SEAT_COUNT], job[_Job.PIECE] = seats, maximum((count + pieces - 1) // pieces, 1)
        for number in loop(seats):
            seat = _seat(job, number)
            seat[_Seat.NEXT], seat[_Seat.STOP] = (
                count * number // seats,
                count * (number + 1) // seats,
            )
            seat[_Seat.NUMBER], seat[_Seat.DONE] = number, 0
            seat.view(ADDRESS)[_Seat.JOB] = job.address
        current().declarations["pool"] = "@pool = external global i64"
        current().imports.append("pool")
        filled = _offer_seats(job, Pointer(Value(ADDRESS, 1, "@pool", None), INT64), seats)
        _work(job, 0)
        for number in loop(1, filled):
            _await(_seat(job, number))
    return module.source()


def _await(seat: Pointer) -> None:
    def unfinished() -> Value:
        return atomic_load(seat + _Seat.DONE) == 0

    mailbox, spins = seat.follow(_Seat.MAILBOX, INT64), Variable(0)
    with when(atomic_load(mailbox) == word_of(seat)):
        with when(compare_and_swap(mailbox, word_of(seat), _State.IDLE)):
            seat[_Seat.DONE] = 1
    with repeat(unfinished):
        _wait(spins)


def _symbols() -> dict[str, int]:
    if sys.platform == "win32":
        yield_core = ctypes.windll.kernel32.SwitchToThread
    else:
        yield_core = ctypes.CDLL(None).sched_yield
    address = ctypes.cast(yield_core, ctypes.c_void_p).value or 0
    return {"pool": _pool.ctypes.data, "yield_core": address}


TRACES = _trace_fork, _trace_worker


@cache
def fork_address() -> int:
    """The function through which kernels run their parallel loops."""
    return compiler.load_fixed(_trace_fork, _symbols())


@cache
def _worker_address() -> int:
    return compiler.load_fixed(_trace_worker, _symbols())


def workers() -> int:
    return int(_pool[0, 0])


def reserve(threads: int) -> None:
    """Start workers until a run can have `threads`, the caller included."""
    word = ctypes.c_ssize_t
    new_lock = ctypes.PYFUNCTYPE(word)(("PyThread_allocate_lock", ctypes.pythonapi))
    acquire = ctypes.PYFUNCTYPE(ctypes.c_int, word, ctypes.c_int)(
        ("PyThread_acquire_lock", ctypes.pythonapi)
    )
    start = ctypes.PYFUNCTYPE(ctypes.c_long, word, word)(
        ("PyThread_start_new_thread", ctypes.pythonapi)
    )
    with _growing.lock:
        for number in range(_pool[0, 0] + 1, min(threads, MOST_THREADS)):
            mailbox = _pool[number]
            mailbox[_Mailbox.STATE], mailbox[_Mailbox.LOCK] = _State.IDLE, new_lock()
            acquire(int(mailbox[_Mailbox.LOCK]), 1)
            address = _worker_address()
            with stacks.large_for_new_threads():
                started = start(address, mailbox.ctypes.data)
            if started == -1:
                return  # the system has no more threads to give; the callers do the work
            _pool[0, 0] = number


def _restart_in_child() -> None:
    threads, _pool[0, 0] = workers() + 1, 0
    reserve(threads)


forks.in_each_child(_restart_in_child)
