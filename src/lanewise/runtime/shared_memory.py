"""Memory that the processes of one user hold together, on Linux.

A mapped file would be simpler, but whoever cut it short or wrote to it could crash those processes
or change their answers. So the first one copies the weights into a sealed `memfd`, which nobody can
change, and the others open that through /proc.

To be found, each holder locks one byte of an entry in the cache, at an offset that spells its
process and its descriptor. That works on a read-only disk, and ends with the process. Anyone can
take such a lock, so it only says where to look.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import struct
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lanewise import cache
from lanewise.dtypes import Array
from lanewise.errors import logger
from lanewise.jit import helpers

HUGE_PAGE = 1 << 21

if sys.platform != "linux":

    def block(entry: str, size: int, fill: Callable[[Array], None]) -> Array | None:
        return None

else:
    import fcntl

    # Not every build of Python names these.
    _MAP_FIXED, _MADV_POPULATE_READ, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 0x10, 22, 23, 25
    _OFD_GETLK, _OFD_SETLK, _ADD_SEALS, _GET_SEALS = 36, 37, 1033, 1034
    _SEALABLE = 0x3  # MFD_CLOEXEC and MFD_ALLOW_SEALING
    _SEALS = 0xF  # against writing, shrinking, growing and further seals
    _LOCK = struct.Struct("hhqqi4x")  # `struct flock`: type, whence, start, length, process
    _DESCRIPTORS = 1 << 32  # an offset is a process times this, plus a descriptor
    _OFFSETS = 1 << 62
    _MOST_LOOKUPS = 256
    _SLOW_PAGE_SECONDS, _MOST_SLOW_PAGES = 0.001, 3  # one that is at hand takes a fifth of that
    # Another process is waited for as long as a slow disk would take over the block.
    _LEAST_WAIT_SECONDS, _SLOW_BYTES_A_SECOND, _POLL_SECONDS = 1, 50e6, 0.001

    @functools.cache
    def _libc(name: str, count: int) -> Any:
        word = ctypes.c_ssize_t
        return ctypes.CFUNCTYPE(word, *[word] * count, use_errno=True)((name, ctypes.CDLL(None)))

    def _call(name: str, *arguments: int) -> int:
        result: int = _libc(name, len(arguments))(*arguments)
        if result in (-1, (1 << 32) - 1):  # as a word, or as an int
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return result

    def _mapped(descriptor: int, size: int, protection: int) -> tuple[Array, Callable[[], object]]:
        """Bytes that start on a huge page, and what unmaps them before their last view goes."""
        room = size + HUGE_PAGE
        start = _call("mmap", 0, room, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        pages: Any = (ctypes.c_char * size).from_address(address := start + -start % HUGE_PAGE)
        unmap = weakref.finalize(pages, _call, "munmap", start, room)
        unmap.atexit = False  # a thread may be reading them
        _call("mmap", address, size, protection, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0)
        return np.ndarray(size, np.uint8, pages), unmap

    def _populate(memory: Array, with_small_pages: int) -> None:
        """Shared memory seldom gets huge pages unasked. They are taken while they come quickly.

        Where memory must be compacted, or a virtual machine's host must find it, they cost more
        than the few percent that they gain. Before Linux 6.1 there are none.
        """
        slow: list[int] = []

        def take(start: int) -> None:
            size, began = min(HUGE_PAGE, len(memory) - start), time.perf_counter()
            is_huge = size == HUGE_PAGE and len(slow) < _MOST_SLOW_PAGES
            advice = _MADV_COLLAPSE if is_huge else with_small_pages
            _libc("madvise", 3)(memory.ctypes.data + start, size, advice)
            if time.perf_counter() - began > _SLOW_PAGE_SECONDS:
                slow.append(start)

        with helpers.sharing() as later:
            for start in range(0, len(memory), HUGE_PAGE):
                later(functools.partial(take, start))

    def _lock(board: int, command: int, kind: int, start: int, length: int) -> tuple[int, ...]:
        asked = _LOCK.pack(kind, os.SEEK_SET, start, length, 0)
        return _LOCK.unpack(fcntl.fcntl(board, command, asked))

    def _notices(board: int) -> Iterator[str]:
        """The paths of the descriptors that other processes say they hold."""
        ranges = [(0, _OFFSETS)]
        for _ in range(_MOST_LOOKUPS):
            if not ranges:
                return
            low, high = ranges.pop()
            kind, _, at, *_ = _lock(board, _OFD_GETLK, fcntl.F_WRLCK, low, high - low)
            if kind != fcntl.F_UNLCK and low <= at < high:
                yield "/proc/{}/fd/{}".format(*divmod(at, _DESCRIPTORS))
                ranges += [(a, b) for a, b in ((low, at), (at + 1, high)) if a < b]

    def _borrowed(board: int, name: str, size: int) -> int | None:
        """As with entries, it only counts if this user or root made it."""
        for path in _notices(board):
            with contextlib.suppress(OSError), contextlib.ExitStack() as holder:
                # Opening some other file could have an effect, so it is checked first.
                holder.callback(os.close, handle := os.open(path, os.O_PATH))
                path, status = f"/proc/self/fd/{handle}", os.fstat(handle)
                is_ours = status.st_uid in (0, os.geteuid()) and status.st_size == size
                if is_ours and os.readlink(path) == f"/memfd:{name} (deleted)":
                    holder.callback(os.close, found := os.open(path, os.O_RDONLY))
                    if fcntl.fcntl(found, _GET_SEALS) & _SEALS == _SEALS:
                        return os.dup(found)
        return None

    def _made(name: str, size: int, fill: Callable[[Array], None]) -> int:
        with contextlib.ExitStack() as holder:
            label = ctypes.create_string_buffer(name.encode())
            made = _call("memfd_create", ctypes.addressof(label), _SEALABLE)
            holder.callback(os.close, made)
            os.fchmod(made, 0o400)
            os.ftruncate(made, size)
            for start in range(0, size, HUGE_PAGE):  # only a page with something in it turns huge
                os.pwrite(made, b"\0", start)
            memory, unmap = _mapped(made, size, mmap.PROT_READ | mmap.PROT_WRITE)
            _populate(memory, _MADV_POPULATE_WRITE)
            os.posix_fallocate(made, 0, size)  # so that a lack of memory is an error, not a signal
            fill(memory)
            unmap()
            fcntl.fcntl(made, _ADD_SEALS, _SEALS)
            return os.dup(made)

    @contextlib.contextmanager
    def _turn(board: int, size: int) -> Iterator[None]:
        """Workers start together, and only one should make the block. None waits for ever."""
        deadline = time.monotonic() + _LEAST_WAIT_SECONDS + size / _SLOW_BYTES_A_SECOND
        while time.monotonic() < deadline:
            try:
                fcntl.flock(board, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            fcntl.flock(board, fcntl.LOCK_UN)

    def block(entry: str, size: int, fill: Callable[[Array], None]) -> Array | None:
        """The read-only bytes that `entry` stands for. If no process has them, `fill` makes them.

        None if the system does not allow it.
        """
        name = f"lanewise {entry}"
        try:
            with contextlib.ExitStack() as holder:
                board = holder.enter_context(cache.open_entry(entry)).fileno()
                with _turn(board, size):
                    found = _borrowed(board, name, size)
                    held = _made(name, size, fill) if found is None else found
                    holder.callback(os.close, held)
                    notice = os.getpid() * _DESCRIPTORS + held
                    _lock(board, _OFD_SETLK, fcntl.F_RDLCK, notice, 1)
                memory, _ = _mapped(held, size, mmap.PROT_READ)
                weakref.finalize(memory.base, holder.pop_all().close).atexit = False
        except OSError as error:
            logger().info("this process holds its own copy of the weights: %s", error)
            return None
        memory.flags.writeable = False
        _populate(memory, _MADV_POPULATE_READ)
        return memory
