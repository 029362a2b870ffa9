"""From traced source to an address in this process, through the disk cache."""

import ctypes
from collections.abc import Mapping

from lanewise import cache
from lanewise.jit import llvm
from lanewise.jit.module import Source

_libraries: dict[str, llvm.Library] = {}


def key_of(source: Source) -> str:
    """The IR holds all that Lanewise's own source contributes, so equal kernels share a key."""
    return cache.digest(source.text, source.target.machine, llvm.VERSION)


def object_code(source: Source) -> bytes:
    key = key_of(source)
    code = cache.read(key)
    if code is None:
        code = llvm.object_code(source.text, source.target.machine)
        cache.write(key, code)
    return code


def python_symbol(name: str) -> int:
    """The address of a function of CPython's C API."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


def load(source: Source, symbols: Mapping[str, int] | None = None) -> int:
    """The address of the compiled entry. Imports come from `symbols`, or else from CPython."""
    key = key_of(source)
    if key not in _libraries:
        imports = {
            name: (symbols or {}).get(name) or python_symbol(name) for name in source.imports
        }
        _libraries.setdefault(key, llvm.Library(object_code(source), source.entry, imports))
    return _libraries[key].address
