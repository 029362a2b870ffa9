"""Turns IR text into machine code and loads it. The only module that imports llvmlite."""

import contextlib
import ctypes
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import llvmlite
import numpy as np
from llvmlite.utils import get_library_name

from lanewise import cache as disk
from lanewise.jit import elf, forks

Machine: TypeAlias = tuple[str, str, str, str, str]  # triple, CPU, features, ABI, relocation

# LLVM's linker for Windows may put sections further apart than 32 bits can reach.
LOADED_CODE_MODEL = "large" if os.name == "nt" else "small"
# LLVM 22's pass for Helium's gathers can drop the exit of the loop around them.
_OPTIONS = ("-enable-arm-maskedgatscat=false",)
# Kernels are vectorised and unrolled by hand, so the cheapest pipeline is enough.
_PIPELINE_LEVEL, _BACK_END_LEVEL = 1, 2
_PASSES_OFF = ("loop_unrolling", "loop_vectorization", "slp_vectorization", "loop_interleaving")
# All that shapes the object code that this process loads, besides its text and its machine.
RECIPE = (
    llvmlite.__version__,
    LOADED_CODE_MODEL,
    _OPTIONS,
    _PIPELINE_LEVEL,
    _BACK_END_LEVEL,
    _PASSES_OFF,
)

_FIRST_PROCESSOR_BYTES = 4096
_LASTING_FACTS = b"vendor_id", b"cpu family", b"model", b"stepping", b"flags"

_gate, _importing = forks.Gate(), threading.Lock()
_library_numbers = itertools.count()
_idle_machines: dict[tuple[Machine, str], list[Any]] = {}


@cache
def _import_binding() -> Any:
    from llvmlite import binding

    for option in _OPTIONS:
        binding.set_option("lanewise", option)
    return binding


def _binding() -> Any:
    """Slow to import, and a start from the cache can do without."""
    with _gate.inside(), _importing:  # no thread may set an option while another compiles
        return _import_binding()


def _kind_of_machine() -> str:
    """A key for this model of x86 processor and what it may do. Empty where that is not known."""
    try:
        with open("/proc/cpuinfo", "rb", buffering=0) as file:
            lines = file.read(_FIRST_PROCESSOR_BYTES).partition(b"\n\n")[0].splitlines()
    except OSError:
        return ""
    facts = [line for line in lines[:-1] if line.startswith(_LASTING_FACTS)]
    # NumPy asks the processor itself, which under an emulator is not the one in that file.
    asked = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    is_x86 = any(line.startswith(b"flags") for line in facts)
    return disk.digest("machine", facts, asked, sys.version, RECIPE) if is_x86 else ""


def _described() -> list[str]:
    path = os.path.join(os.path.dirname(llvmlite.__file__), "binding", get_library_name())
    library, answers = ctypes.PyDLL(path), []
    for question in ("ProcessTriple", "HostCPUName", "HostCPUFeatures"):
        getattr(library, f"LLVMPY_Get{question}")(ctypes.byref(text := ctypes.c_char_p()))
        answers.append((text.value or b"").decode())
    return answers


def host() -> tuple[str, str, frozenset[str], frozenset[str]]:
    """This machine's triple and CPU name, the features it has, and those it lacks.

    The cache has them for a kind of machine that it has seen, so LLVM need not even be loaded.
    """
    key = _kind_of_machine()
    stored = disk.read(key) if key else None
    triple, cpu, flags = answers = stored.decode().split("\n") if stored else _described()
    if key and not stored:
        disk.write(key, "\n".join(answers).encode())
    present, absent = (frozenset(f[1:] for f in flags.split(",") if f[:1] == s) for s in "+-")
    return triple, cpu, present, absent


def _unlocked(name: str) -> Any:
    """A function of llvmlite's without the one lock that it takes around every call.

    That lock would make all other threads wait for a compile. LLVM itself only asks that threads
    share no context and no target machine.
    """
    return getattr(_binding().ffi.lib, name)._cfn


@contextlib.contextmanager
def _own_machine(machine: Machine, code_model: str) -> Iterator[Any]:
    """A target machine that no other thread is using. They are slow to make."""
    idle = _idle_machines.setdefault((machine, code_model), [])
    try:
        own = idle.pop()
    except IndexError:
        binding, (triple, cpu, features, abi, relocation) = _binding(), machine
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        own = binding.Target.from_triple(triple).create_target_machine(
            cpu, features, _BACK_END_LEVEL, relocation, code_model, abiname=abi
        )
    try:
        yield own
    finally:
        idle.append(own)


def _optimise(module: Any, machine: Any) -> None:
    binding, module.triple = _binding(), machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()  # LLVM aborts the process on bad IR
    with binding.create_pipeline_tuning_options(_PIPELINE_LEVEL) as tuning:
        for name in _PASSES_OFF:
            setattr(tuning, name, False)
        with (
            binding.create_pass_builder(machine, tuning) as builder,
            builder.getModulePassManager() as passes,
        ):
            _unlocked("LLVMPY_RunNewModulePassManager")(passes, module, builder)
            # Its `close` finds another base class's empty method first, and frees nothing.
            binding.newpassmanagers.NewPassManager._dispose(passes)


def _compile(text: str, machine: Machine, code_model: str, *, as_object: bool) -> bytes:
    with (
        _gate.inside(),
        _own_machine(machine, code_model) as own,
        _binding().create_context() as context,
        _binding().parse_assembly(text, context) as module,
        (ffi := _binding().ffi).OutputString() as error,
    ):
        _optimise(module, own)
        if not (
            made := _unlocked("LLVMPY_TargetMachineEmitToMemory")(own, module, as_object, error)
        ):
            raise RuntimeError(str(error))
        try:
            start, size = ffi.lib.LLVMPY_GetBufferStart(made), ffi.lib.LLVMPY_GetBufferSize(made)
            return ctypes.string_at(start, size)
        finally:
            ffi.lib.LLVMPY_DisposeMemoryBuffer(made)


def object_code(text: str, machine: Machine, code_model: str = "small") -> bytes:
    return _compile(text, machine, code_model, as_object=True)


def assembly(text: str, machine: Machine) -> str:
    return _compile(text, machine, "small", as_object=False).decode()


def section_sizes(code: bytes) -> list[tuple[str, int]]:
    """The name and the bytes of each section of an object file."""
    with _gate.inside(), _binding().ObjectFileRef.from_data(code) as file:
        return [((part.name() or b"").decode(), part.size()) for part in file.sections()]


@cache
def _engine() -> Any:
    (binding := _binding()).initialize_native_target()
    binding.initialize_native_asmprinter()
    engine = binding.create_lljit_compiler(use_jit_link=os.name != "nt")
    # Workers may still be inside generated code when the interpreter tears modules down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


class Library:
    """Object code linked into this process, for as long as this object lives."""

    def __init__(
        self, code: bytes, entry: str, imports: Mapping[str, int], called: Sequence["Library"] = ()
    ) -> None:
        self._called = called
        if loaded := elf.load(code, entry, imports):
            self.address, self._pages = loaded
            return
        with _gate.inside():
            builder = _binding().JITLibraryBuilder().add_object_img(code).add_current_process()
            for name, address in imports.items():
                builder.import_symbol(name, address)
            name = f"library{next(_library_numbers)}"
            tracker = builder.export_symbol(entry).link(_engine(), name)
        self.address = tracker[entry]
        weakref.finalize(self, _unlink, tracker).atexit = False  # a thread may be inside it


def _unlink(tracker: Any) -> None:
    with _gate.inside():
        tracker.close()
