"""From traced source to an address in this process, through the disk cache."""

import contextlib
import ctypes
import functools
import hashlib
import json
import re
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from lanewise import cache
from lanewise.errors import LimitError, logger
from lanewise.jit import forks, llvm, stacks
from lanewise.jit.module import Source
from lanewise.jit.targets import Target, portable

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


@functools.cache
def _machine_key(target: Target) -> str:
    return cache.digest(target.machine, llvm.RECIPE)


def key_of(source: Source) -> str:
    """The IR holds all that Lanewise's own source contributes, so equal kernels share a key."""
    if isinstance(source, Compiled):
        return source.key
    return cache.digest(hashlib.sha256(source.text.encode()).digest(), _machine_key(source.target))


def target_key(target: Target) -> str:
    """Stands for all that shapes what this process would trace and compile for a target."""
    return cache.digest(cache.source_digest(), target.machine, target.vector_bytes, llvm.RECIPE)


def stack_bytes(source: Source) -> int:
    """Those of its scratch arrays and vector variables."""
    slots = _SLOT.findall(source.text)
    own = sum(int(count) * int(bits or _BITS[name]) for count, bits, name in slots) // 8
    return own + max(map(stack_bytes, source.parts), default=0)


def object_code(source: Source) -> bytes:
    if isinstance(source, Compiled):
        return cache.require(source.key).content
    code = cache.read(key := key_of(source))
    if code is None:
        if (needed := stack_bytes(source)) > stacks.MOST_SCRATCH_BYTES:
            raise LimitError(
                f"the kernel {source.entry} would need {needed:,} bytes of stack, "
                f"but the limit is {stacks.MOST_SCRATCH_BYTES:,}"
            )
        began = time.perf_counter()
        code = llvm.object_code(source.text, source.target.machine, llvm.LOADED_CODE_MODEL)
        milliseconds = 1e3 * (time.perf_counter() - began)
        logger().debug("compiled the kernel %s in %.0f ms", source.entry, milliseconds)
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
    return cache.digest(target_key(portable()), trace.__module__, trace.__name__)


def has_fixed(trace: Callable[[], Source]) -> bool:
    """Whether some thread has begun on it, or an earlier process has left it in the cache."""
    return trace in _fixing or cache.find(_fixed_key(trace)) is not None


def stored_fixed(trace: Callable[[], Source]) -> tuple[Source, bytes]:
    """A part of the runtime itself and its code. It is only traced if the cache lacks it."""
    if stored := cache.read(name := _fixed_key(trace)):
        entry, imports, key = json.loads(stored)
        with contextlib.suppress(cache.MissingError):
            brief = Compiled(entry, "", portable(), (), tuple(imports), key=key)
            return brief, object_code(brief)
    source = trace()
    assert source.target == portable()  # its key says so
    code = object_code(source)
    cache.write(name, json.dumps([source.entry, source.imports, key_of(source)]).encode())
    return source, code


def fixed(trace: Callable[[], Source]) -> tuple[Source, bytes]:
    """The same, once in a process."""
    with _fixing.setdefault(trace, forks.Turns()).lock:
        if trace not in _fixed:
            _fixed[trace] = stored_fixed(trace)
        return _fixed[trace]


def load_fixed(trace: Callable[[], Source], symbols: Mapping[str, int]) -> int:
    """The address of a part of the runtime."""
    source, code = stacks.with_large_stack(lambda: fixed(trace))
    library = stacks.with_large_stack(lambda: load(source, symbols, code))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # workers outlive the interpreter
    return library.address
