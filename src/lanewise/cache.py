"""The disk cache: checksummed entries, named by the hash of all that shapes them.

Entries hold machine code, so one is only believed if this user or root wrote it. Anything that goes
wrong with the cache counts as a miss. An entry is private, unless `lanewise prepare` wrote it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import io
import itertools
import mmap
import os
import re
import stat
import struct
import sys
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lanewise.errors import InvalidInputError, quote

if TYPE_CHECKING:
    from numpy.typing import NDArray

DEFAULT_MEGABYTES = 8000
_PRIVATE, _PREPARED = 0o600, 0o444  # the modes of entries
_NAME = re.compile(r"[0-9a-f]{32}")  # LANEWISE_CACHE_DIR may hold other things too
_BLOCK_BYTES = 4096  # what the smallest file takes on a disk
_PIECE_BYTES = 1 << 19  # is still in the processor's cache when its checksum is taken
_SOURCE_FILE_BYTES = 1 << 16
_SECONDS_FOR_READERS = (0.01, 0.03, 0.1, 0.3, 1, 3) if sys.platform == "win32" else ()
_AS_BYTES = getattr(os, "O_BINARY", 0)
_UNSAFE_TO_WAIT_OR_FOLLOW = getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOFOLLOW", 0)

# An entry is a head, a record for each blob, the content, and the blobs. The checksum covers the
# key, the records and the content.
_HEAD = struct.Struct("<32sQQ")  # checksum, number of blobs, length of the content
_RECORD = struct.Struct("<QI")  # length, CRC


_prepared_folder: ContextVar[str] = ContextVar("the folder that is being prepared", default="")


class MissingError(Exception):
    """An entry cannot be used that another one refers to. The message says why."""


class UntrustedError(PermissionError):
    """Another user could have written an entry."""


@functools.cache
def _default_folder() -> str:
    import platformdirs  # slow to import, and a deployment names its folder

    return platformdirs.user_cache_dir("lanewise")


def _folder() -> str:
    return _prepared_folder.get() or os.environ.get("LANEWISE_CACHE_DIR") or _default_folder()


def folder() -> Path:
    return Path(_folder())


def is_preparing() -> bool:
    return bool(_prepared_folder.get())


@contextlib.contextmanager
def preparing(path: Path) -> Iterator[None]:
    """Within this, `path` is the cache, and only entries that everyone may read count.

    It has no limit, nothing is removed from it, and a write that fails raises its error.
    """
    token = _prepared_folder.set(str(path))
    try:
        yield
    finally:
        _prepared_folder.reset(token)


def limit() -> int:
    """The most bytes that the cache should hold."""
    megabytes = os.environ.get("LANEWISE_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise InvalidInputError(f"LANEWISE_CACHE_MB must be a whole number, not {quote(megabytes)}")
    return int(megabytes) * 10**6


def digest(*parts: object) -> str:
    """A key for values whose `repr` identifies them."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def source_digest() -> str:
    """Stands for Lanewise's own source, and the Python and NumPy that run it."""
    hashed = hashlib.sha256()
    for root, folders, names in os.walk(os.path.dirname(__file__)):  # pathlib takes twice as long
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py")):
            file = os.open(f"{root}/{name}", os.O_RDONLY | _AS_BYTES)  # and so does `open`
            while piece := os.read(file, _SOURCE_FILE_BYTES):
                hashed.update(piece)
            os.close(file)
    return digest(hashed.digest(), sys.version, sys.flags.optimize, np.__version__)


def _checksum(key: str, records: bytes, content: bytes) -> bytes:
    return hashlib.sha256(b"%b %d %b%b" % (key.encode(), len(records), records, content)).digest()


def _is_trusted(status: os.stat_result) -> bool:
    if sys.platform == "win32":  # a profile's folders are private, and modes mean nothing
        return True
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISREG(status.st_mode) and status.st_uid in (0, os.geteuid()) and not shared


def _is_prepared(status: os.stat_result) -> bool:
    return stat.S_IMODE(status.st_mode) == _PREPARED


def _opened(path: str) -> tuple[io.FileIO, os.stat_result]:
    file = io.FileIO(path, opener=lambda name, how: os.open(name, how | _UNSAFE_TO_WAIT_OR_FOLLOW))
    if not _is_trusted(status := os.fstat(file.fileno())):
        file.close()
        raise UntrustedError("another user than this one or root could have written it")
    return file, status


def open_entry(key: str) -> io.FileIO:
    return _opened(os.path.join(_folder(), key))[0]


class _Mapping:
    """Keeps a file's bytes after it is deleted, and unlike an open file takes no descriptor."""

    def __init__(self, file: io.FileIO, size: int) -> None:
        if sys.platform == "win32":  # it holds a handle, of which there are millions
            self._pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
            return
        # Python's own `mmap` would keep a descriptor.
        word, number, libc = ctypes.c_ssize_t, ctypes.c_int, ctypes.CDLL(None)
        map_file = ctypes.CFUNCTYPE(word, word, word, number, number, number, word)(("mmap", libc))
        address = map_file(0, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == -1:
            raise OSError("the entry cannot be mapped")
        unmap = ctypes.CFUNCTYPE(number, word, word)(("munmap", libc))
        weakref.finalize(self, unmap, address, size).atexit = False
        self._pages = (ctypes.c_char * size).from_address(address)

    def copy(self, offset: int, into: memoryview) -> None:
        """Through a pipe: if the file was truncated, a plain read would kill the process."""
        pages, (out, back) = memoryview(self._pages).cast("B")[offset:], os.pipe()
        with io.FileIO(out) as reader, io.FileIO(back, "w") as writer:
            for start in range(0, len(into), _BLOCK_BYTES):  # any pipe holds that much
                stop = min(start + _BLOCK_BYTES, len(into))
                reader.readinto(into[start : start + writer.write(pages[start:stop])])


class Entry:
    """An entry whose content has been read and checked. It holds no file open.

    With `keep`, its blobs stay readable even if the cache is cleared meanwhile.
    """

    def __init__(self, key: str, *, keep: bool = False) -> None:
        self._path = os.path.join(_folder(), key)
        file, status = _opened(self._path)
        with file:
            size = status.st_size
            checksum, count, length = _HEAD.unpack(file.read(_HEAD.size).ljust(_HEAD.size))
            start = _HEAD.size + count * _RECORD.size
            if start + length > size:
                raise OSError("it is cut short")
            records, self.content = file.read(count * _RECORD.size), file.read(length)
            if checksum != _checksum(key, records, self.content):
                raise OSError("it is damaged")
            self._records = list(_RECORD.iter_unpack(records))
            sizes = (size for size, _ in self._records)
            self._offsets = list(itertools.accumulate(sizes, initial=start + length))
            if self._offsets[-1] != size:
                raise OSError("it is cut short")
            # Windows could not replace a mapped entry that `prepare` finds damaged.
            self._kept = _Mapping(file, size) if keep and not is_preparing() else None
        if is_preparing():
            self._check_for_others(status)
        elif not _is_prepared(status):  # in a container, even this would copy the whole file
            with contextlib.suppress(OSError):
                os.utime(self._path)  # the least recently used go first

    def _check_for_others(self, status: os.stat_result) -> None:
        """They can neither read a private entry nor replace a damaged one."""
        if sys.platform != "win32" and not _is_prepared(status):
            raise OSError("it is private")
        for number, (size, _) in enumerate(self._records):
            if not self.fill(number, np.empty(size, np.uint8)):
                raise OSError("it is damaged")

    def _is_whole(
        self, number: int, memory: NDArray[np.uint8], read: Callable[[int, memoryview], object]
    ) -> bool:
        found = 0
        for start in range(0, len(memory), _PIECE_BYTES):
            read(self._offsets[number] + start, piece := memory.data[start : start + _PIECE_BYTES])
            found = zlib.crc32(piece, found)
        return self._records[number] == (len(memory), found)

    def fill(self, number: int, memory: NDArray[np.uint8]) -> bool:
        """Read a blob into these bytes, and tell whether it is whole. A damaged entry goes."""
        with contextlib.suppress(OSError):
            with _opened(self._path)[0] as file:
                file.seek(self._offsets[number])
                if self._is_whole(number, memory, lambda _, piece: file.readinto(piece)):
                    return True
            os.unlink(self._path)
        with contextlib.suppress(OSError):
            return bool(self._kept and self._is_whole(number, memory, self._kept.copy))
        return False


def find(key: str, *, keep: bool = False) -> Entry | None:
    """The entry, unless it is missing, damaged or not to be trusted."""
    try:
        return Entry(key, keep=keep)
    except OSError:
        return None


def require(key: str) -> Entry:
    """An entry that another one refers to."""
    try:
        return Entry(key)
    except OSError as error:
        raise MissingError(f"its entry {key} cannot be used: {error.strerror or error}") from None


def read(key: str) -> bytes | None:
    return entry.content if (entry := find(key)) else None


def _make_room(size: int) -> bool:
    size, most = max(size, _BLOCK_BYTES), limit()
    if size > most // 3:  # a model's raw and packed weights must fit together
        return False
    # Listing the folder is slow, so it is done by chance, about once for each 1/64 of the limit.
    if int.from_bytes(os.urandom(8)) % most < size * 64:
        trim(most - most // 16 - size, sparing_prepared=True)
    return True


def _has_prepared(path: Path) -> bool:
    try:
        return _is_prepared(path.lstat())
    except OSError:
        return False


def is_private_entry(path: Path) -> bool:
    return bool(_NAME.fullmatch(path.name)) and path.lstat().st_mode == stat.S_IFREG | _PRIVATE


def _replace(new: Path, old: Path) -> None:
    """Windows refuses while a process that serves is reading the old one, so `prepare` waits."""
    for wait in _SECONDS_FOR_READERS if is_preparing() else ():
        with contextlib.suppress(PermissionError):
            new.replace(old)
            return
        time.sleep(wait)
    new.replace(old)


def write(key: str, content: bytes, blobs: Sequence[NDArray[np.uint8]] = ()) -> None:
    """Store an entry atomically, if the disk and the limit allow."""
    path = folder() / key
    if not (is_preparing() or _make_room(len(content) + sum(map(len, blobs)))):
        return
    # Named like an entry, so that one left by a killed process is trimmed in its turn.
    partial = path.with_name(os.urandom(16).hex())
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(partial, "xb", opener=functools.partial(os.open, mode=_PRIVATE)) as file:
            records = b"".join(_RECORD.pack(len(blob), zlib.crc32(blob.data)) for blob in blobs)
            head = _HEAD.pack(_checksum(key, records, content), len(blobs), len(content))
            file.writelines([head, records, content, *(blob.data for blob in blobs)])
            if sys.platform != "win32" and (is_preparing() or _has_prepared(path)):
                os.fchmod(file.fileno(), _PREPARED)
        _replace(partial, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        if is_preparing() or not isinstance(error, OSError):
            raise


def entries() -> list[tuple[Path, int]]:
    """Each entry and its size, the most recently used first."""
    found = []
    with contextlib.suppress(OSError):
        for item in list(os.scandir(folder())):
            with contextlib.suppress(OSError):
                if _NAME.fullmatch(item.name) and item.is_file(follow_symlinks=False):
                    found.append((item.stat().st_mtime_ns, item.path, item.stat().st_size))
    return [(Path(path), size) for _, path, size in sorted(found, reverse=True)]


def trim(most_bytes: int, *, sparing_prepared: bool = False) -> None:
    """Remove the least recently used entries until the rest take at most `most_bytes`."""
    for path, size in entries():
        if sparing_prepared and _has_prepared(path):
            continue
        most_bytes -= max(size, _BLOCK_BYTES)
        if most_bytes < 0:
            with contextlib.suppress(OSError):
                path.unlink()
