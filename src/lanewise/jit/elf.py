"""Loads a kernel's object code on x86-64 Linux.

LLVM's own linker serves everywhere else. Importing it and linking a model's kernels would be
half of a start from the cache, and a kernel needs very little: it has no data that changes.
"""

import ctypes
import functools
import mmap
import struct
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

_HEADER = struct.Struct("<4s14xH20xQ12xH")  # magic, machine, where the sections are, how many
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<I2xHQ8x")  # name, section, offset
_RELOCATION = struct.Struct("<QIIq")  # offset, kind, symbol, addend
_OURS = b"\x7fELF", 62
_BITS, _SYMBOLS, _RELOCATIONS = 1, 2, 4  # kinds of section
_WRITABLE, _LOADED = 1, 2  # their flags
_UNDEFINED = 0
_PC32, _PLT32, _THROUGH_TABLE = 2, 4, (9, 41, 42)  # kinds of relocation, all 32 bits and relative
# An import may be further away than that. So each has a jump through the address that follows it.
_JUMP = b"\xff\x25\x02\x00\x00\x00\xcc\xcc"
_STUB_BYTES = len(_JUMP) + 8


class _Section(NamedTuple):
    kind: int
    flags: int
    offset: int
    size: int
    link: int
    target: int
    alignment: int


@functools.cache
def _process() -> Any:
    process = ctypes.CDLL(None)
    process.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return process


def _address(name: str, imports: Mapping[str, int]) -> int:
    if name in imports or not hasattr(_process(), name):
        return imports.get(name, 0)
    return ctypes.cast(getattr(_process(), name), ctypes.c_void_p).value or 0


def load(code: bytes, entry: str, imports: Mapping[str, int]) -> tuple[int, object] | None:
    """The address of `entry`, and what keeps it valid. None for code that needs a real linker."""
    magic, machine, first, count = _HEADER.unpack_from(code)
    if sys.platform != "linux" or (magic, machine) != _OURS:
        return None
    sections = [*map(_Section._make, _SECTION.iter_unpack(code[first:][: count * _SECTION.size]))]
    contents = [code[section.offset : section.offset + section.size] for section in sections]
    image, starts = bytearray(), dict[int, int]()
    for number, section in enumerate(sections):
        if section.flags & _LOADED:
            if section.kind != _BITS or section.flags & _WRITABLE:
                return None
            image += bytes(-len(image) % max(section.alignment, 1))
            starts[number] = len(image)
            image += contents[number]

    table = next(number for number, section in enumerate(sections) if section.kind == _SYMBOLS)
    names, places, stubs, found = contents[sections[table].link], dict[int, int](), set[int](), None
    for number, (at, home, offset) in enumerate(_SYMBOL.iter_unpack(contents[table])):
        name = names[at : names.index(0, at)].decode()
        if home in starts:
            places[number] = starts[home] + offset
            found = places[number] if name == entry else found
        elif home == _UNDEFINED and name and (address := _address(name, imports)):
            image += bytes(-len(image) % _STUB_BYTES)
            places[number] = len(image)
            stubs.add(number)
            image += _JUMP + address.to_bytes(8, "little")

    for section, content in zip(sections, contents, strict=True):
        is_needed = section.kind == _RELOCATIONS and section.target in starts
        for offset, kind, symbol, addend in _RELOCATION.iter_unpack(content if is_needed else b""):
            if symbol in stubs and kind in _THROUGH_TABLE:
                addend += len(_JUMP)
            elif symbol not in places or kind not in (_PLT32, _PLT32 if symbol in stubs else _PC32):
                return None
            at = starts[section.target] + offset
            struct.pack_into("<i", image, at, places[symbol] + addend - at)

    if found is None:
        return None
    pages = mmap.mmap(-1, len(image), mmap.MAP_PRIVATE)
    pages[:] = image
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    if _process().mprotect(start, len(image), mmap.PROT_READ | mmap.PROT_EXEC):
        return None
    return start + found, pages
