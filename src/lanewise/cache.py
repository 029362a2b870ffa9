"""The disk cache: checksummed entries, named by the hash of all that shapes them.

Entries hold machine code, so one is only believed if this user or root wrote it. Anything that goes
wrong with the cache counts as a miss.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import re
import stat
import struct
import sys
import threading
import weakref
import zlib
from collections.abc import Sequence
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
_BINARY = getattr(os, "O_BINARY", 0)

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
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        hashed.update(path.read_bytes())
    return digest(hashed.digest(), sys.version, sys.flags.optimize, np.__version__)


def _checksum(key: str, records: bytes, content: bytes) -> bytes:
    return hashlib.sha256(b"%b %d %b%b" % (key.encode(), len(records), records, content)).digest()


def _is_trusted(status: os.stat_result) -> bool:
    if sys.platform == "win32":  # a profile's folders are private, and modes mean nothing
        return True
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISREG(status.st_mode) and status.st_uid in (0, os.geteuid()) and not shared


class Entry:
    """An open entry. Its blobs stay readable even if the cache is cleared meanwhile.

    They are read and not mapped, because a mapped file that gets truncated kills the process.
    """

    def __init__(self, key: str) -> None:
        self._path, self._seeking = folder() / key, threading.Lock()
        self._file = os.open(self._path, os.O_RDONLY | _UNSAFE_TO_WAIT_OR_FOLLOW | _BINARY)
        weakref.finalize(self, os.close, self._file).atexit = False
        if not _is_trusted(status := os.fstat(self._file)):
            raise OSError("another user could have written this entry")
        checksum, count, length = _HEAD.unpack(self._bytes(0, _HEAD.size))
        start = _HEAD.size + count * _RECORD.size
        if start + length > status.st_size:
            raise OSError("the entry is cut short")
        records = self._bytes(_HEAD.size, count * _RECORD.size)
        self.content = self._bytes(start, length)
        if checksum != _checksum(key, records, self.content):
            raise OSError("the entry is damaged")
        self._records = list(_RECORD.iter_unpack(records))
        sizes = (size for size, _ in self._records)
        self._offsets = list(itertools.accumulate(sizes, initial=start + length))
        if self._offsets[-1] != status.st_size:
            raise OSError("the entry is cut short")
        with contextlib.suppress(OSError):
            os.utime(self._path)  # the least recently used go first

    def _read(self, offset: int, into: memoryview) -> int:
        if sys.platform != "win32":  # forked processes share the position, so it is not used
            return os.preadv(self._file, [into], offset)
        with self._seeking, open(self._file, "rb", closefd=False) as file:
            file.seek(offset)
            return file.readinto(into)

    def _bytes(self, offset: int, length: int) -> bytes:
        self._read(offset, memoryview(buffer := bytearray(length)))
        return bytes(buffer)

    def fill(self, number: int, memory: NDArray[np.uint8]) -> bool:
        """Read a blob into these bytes, and tell whether it is whole. If not, the entry goes."""
        found = 0
        with contextlib.suppress(OSError):
            for start in range(0, len(memory), _PIECE_BYTES):
                piece = memory.data[start : start + _PIECE_BYTES]
                found = zlib.crc32(piece[: self._read(self._offsets[number] + start, piece)], found)
        if self._records[number] == (len(memory), found):
            return True
        with contextlib.suppress(OSError):
            self._path.unlink()
        return False


def find(key: str) -> Entry | None:
    """The entry, unless it is missing, damaged or not to be trusted."""
    try:
        return Entry(key)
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
