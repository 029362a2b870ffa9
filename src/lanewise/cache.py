"""The disk cache: checksummed entries, named by the hash of all that shapes them.

Entries hold machine code, so one is only believed if this user or root wrote it. Anything that goes
wrong with the cache counts as a miss.
"""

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
import weakref
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import platformdirs
from numpy.typing import NDArray

from lanewise.errors import InvalidInputError, quote

DEFAULT_MEGABYTES = 8000
_NAME = re.compile(r"[0-9a-f]{32}")  # LANEWISE_CACHE_DIR may hold other things too
_BLOCK_BYTES = 4096  # what the smallest file takes on a disk
_PIECE_BYTES = 1 << 19  # is still in the processor's cache when its checksum is taken
_UNSAFE_TO_WAIT_OR_FOLLOW = getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOFOLLOW", 0)

# An entry is a head, a record for each blob, the content, and the blobs. The checksum covers the
# key, the records and the content.
_HEAD = struct.Struct("<32sQQ")  # checksum, number of blobs, length of the content
_RECORD = struct.Struct("<QI")  # length, CRC


class MissingError(Exception):
    """An entry is gone that another one refers to."""


def folder() -> Path:
    return Path(os.environ.get("LANEWISE_CACHE_DIR") or platformdirs.user_cache_dir("lanewise"))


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
            with io.FileIO(os.path.join(root, name)) as file:
                hashed.update(file.read())
    return digest(hashed.digest(), sys.version, sys.flags.optimize, np.__version__)


def _checksum(key: str, records: bytes, content: bytes) -> bytes:
    return hashlib.sha256(b"%b %d %b%b" % (key.encode(), len(records), records, content)).digest()


def _is_trusted(status: os.stat_result) -> bool:
    if sys.platform == "win32":  # a profile's folders are private, and modes mean nothing
        return True
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISREG(status.st_mode) and status.st_uid in (0, os.geteuid()) and not shared


def _open(path: Path) -> io.FileIO:
    file = io.FileIO(path, opener=lambda name, how: os.open(name, how | _UNSAFE_TO_WAIT_OR_FOLLOW))
    if not _is_trusted(os.fstat(file.fileno())):
        file.close()
        raise OSError("another user could have written this entry")
    return file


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
        self._path = folder() / key
        with _open(self._path) as file:
            size = os.fstat(file.fileno()).st_size
            checksum, count, length = _HEAD.unpack(file.read(_HEAD.size).ljust(_HEAD.size))
            start = _HEAD.size + count * _RECORD.size
            if start + length > size:
                raise OSError("the entry is cut short")
            records, self.content = file.read(count * _RECORD.size), file.read(length)
            if checksum != _checksum(key, records, self.content):
                raise OSError("the entry is damaged")
            self._records = list(_RECORD.iter_unpack(records))
            sizes = (size for size, _ in self._records)
            self._offsets = list(itertools.accumulate(sizes, initial=start + length))
            if self._offsets[-1] != size:
                raise OSError("the entry is cut short")
            self._kept = _Mapping(file, size) if keep else None
        with contextlib.suppress(OSError):
            os.utime(self._path)  # the least recently used go first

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
            with _open(self._path) as file:
                file.seek(self._offsets[number])
                if self._is_whole(number, memory, lambda _, piece: file.readinto(piece)):
                    return True
            self._path.unlink()
        with contextlib.suppress(OSError):
            return bool(self._kept and self._is_whole(number, memory, self._kept.copy))
        return False


def find(key: str, *, keep: bool = False) -> Entry | None:
    """The entry, unless it is missing, damaged or not to be trusted."""
    try:
        return Entry(key, keep=keep)
    except OSError:
        return None


def read(key: str) -> bytes | None:
    return entry.content if (entry := find(key)) else None


def write(key: str, content: bytes, blobs: Sequence[NDArray[np.uint8]] = ()) -> None:
    """Store an entry atomically, if the disk and the limit allow."""
    size, most = max(len(content) + sum(map(len, blobs)), _BLOCK_BYTES), limit()
    if size > most // 3:  # a model's raw and packed weights must fit together
        return
    # Listing the folder is slow, so it is done by chance, about once for each 1/64 of the limit.
    if int.from_bytes(os.urandom(8)) % most < size * 64:
        trim(most - most // 16 - size)
    records = b"".join(_RECORD.pack(len(blob), zlib.crc32(blob.data)) for blob in blobs)
    head = _HEAD.pack(_checksum(key, records, content), len(blobs), len(content))
    # Named like an entry, so that one left by a killed process is trimmed in its turn.
    partial = folder() / os.urandom(16).hex()
    try:
        partial.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(partial, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
            file.writelines([head, records, content, *(blob.data for blob in blobs)])
        partial.replace(partial.with_name(key))
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()


def entries() -> list[tuple[Path, int]]:
    """Each entry and its size, the most recently used first."""
    found = []
    with contextlib.suppress(OSError):
        for item in list(os.scandir(folder())):
            with contextlib.suppress(OSError):
                if _NAME.fullmatch(item.name) and item.is_file(follow_symlinks=False):
                    found.append((item.stat().st_mtime_ns, item.path, item.stat().st_size))
    return [(Path(path), size) for _, path, size in sorted(found, reverse=True)]


def trim(most_bytes: int) -> None:
    """Remove the least recently used entries until the rest take at most `most_bytes`."""
    for path, size in entries():
        most_bytes -= max(size, _BLOCK_BYTES)
        if most_bytes < 0:
            with contextlib.suppress(OSError):
                path.unlink()
