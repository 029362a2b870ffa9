"""From traced source to an address in this process, through the disk cache."""

import ctypes
import json
import re
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from lanewise import cache
from lanewise.errors import LimitError
from lanewise.jit import forks, llvm, stacks
from lanewise.jit.module import Source
from lanewise.jit.targets import host

_SLOT = re.compile(r"alloca [\[<](\d+) x (?:i(\d+)|(\w+))")
_BITS = {"half": 16, "float": 32, "double": 64, "ptr": 64}

# A kernel stays loaded while a program uses it, or while it is among the latest.
_libraries: weakref.WeakValueDictionary[str, llvm.Library] = weakref.WeakValueDictionary()
_latest: deque[llvm.Library] = deque(maxlen=512)
_fixing: dict[Callable[[], Source], forks.Turns] = {}
_fixed: dict[Callable[[], Source], tuple[Source, bytes]] = {}


@dataclass(frozen=True)
class Compiled(Source):
    """A kernel without its text, which is long: the cache has its object code under `key`."""

    key: str = ""

    @classmethod
    def of(cls, source: Source) -> "Compiled":
        lists = source.messages, source.imports, tuple(map(cls.of, source.parts))
        return cls(source.entry, "", source.target, *lists, source.arithmetic, key_of(source))


def key_of(source: Source) -> str:
    """The IR holds all that Lanewise's own source contributes, so equal kernels share a key."""
    if isinstance(source, Compiled):
        return source.key
    return cache.digest(source.text, source.target.machine, llvm.RECIPE)


def host_key() -> str:
    """Stands for all that shapes what this process would trace and compile."""
    return cache.digest(cache.source_digest(), host().machine, host().vector_bytes, llvm.RECIPE)


def stack_bytes(source: Source) -> int:
    """Those of its scratch arrays and vector variables."""
    slots = _SLOT.findall(source.text)
    own = sum(int(count) * int(bits or _BITS[name]) for count, bits, name in slots) // 8
    return own + max(map(stack_bytes, source.parts), default=0)


def object_code(source: Source) -> bytes:
    key = key_of(source)
    code = cache.read(key)
    if code is None:
        if isinstance(source, Compiled):
            raise cache.MissingError
        if (needed := stack_bytes(source)) > stacks.MOST_SCRATCH_BYTES:
            raise LimitError(
                f"the kernel {source.entry} would need {needed:,} bytes of stack, "
                f"but the limit is {stacks.MOST_SCRATCH_BYTES:,}"
            )
        code = llvm.object_code(source.text, source.target.machine, llvm.LOADED_CODE_MODEL)
        cache.write(key, code)
    return code


def python_symbol(name: str) -> int:
    """The address of a function of CPython's C API."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


def is_loaded(source: Source) -> bool:
    return key_of(source) in _libraries


def load(
    source: Source, symbols: Mapping[str, int] | None = None, code: bytes = b""
) -> llvm.Library:
    """The compiled entry. Imports come from its parts, from `symbols`, or else from CPython."""
    library = _libraries.get(key := key_of(source))
    if library is None:
        parts = {part.entry: load(part) for part in source.parts}
        known = {name: part.address for name, part in parts.items()} | dict(symbols or {})
        imports = {name: known.get(name) or python_symbol(name) for name in source.imports}
        code = code or object_code(source)
        library = _libraries[key] = llvm.Library(code, source.entry, imports, [*parts.values()])
        _latest.append(library)
    return library


def _fixed_key(trace: Callable[[], Source]) -> str:
    return cache.digest(host_key(), trace.__module__, trace.__name__)


def has_fixed(trace: Callable[[], Source]) -> bool:
    """Whether some thread has begun on it, or an earlier process has left it in the cache."""
    return trace in _fixing or cache.find(_fixed_key(trace)) is not None


def fixed(trace: Callable[[], Source]) -> tuple[Source, bytes]:
    """A part of the runtime itself and its code. It is only traced if the cache lacks it."""
    with _fixing.setdefault(trace, forks.Turns()).lock:
        if trace not in _fixed:
            if stored := cache.read(key := _fixed_key(trace)):
                entry, text, imports = json.loads(stored)
                source = Source(entry, text, host(), (), tuple(imports))
            else:
                source = trace()
                cache.write(key, json.dumps([source.entry, source.text, source.imports]).encode())
            _fixed[trace] = source, object_code(source)
        return _fixed[trace]


def load_fixed(trace: Callable[[], Source], symbols: Mapping[str, int]) -> int:
    """The address of a part of the runtime."""
    source, code = stacks.with_large_stack(lambda: fixed(trace))
    library = stacks.with_large_stack(lambda: load(source, symbols, code))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # workers outlive the interpreter
    return library.address
