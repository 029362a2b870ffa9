"""Turns IR text into machine code and loads it. The only module that imports llvmlite."""

import ctypes
import itertools
import os
import weakref
from collections.abc import Mapping
from functools import cache
from typing import Any

import llvmlite.binding as binding

from lanewise.jit import forks

VERSION: tuple[int, ...] = binding.llvm_version_info

# LLVM 22's pass for Helium's gathers can drop the exit of the loop around them.
binding.set_option("lanewise", "-enable-arm-maskedgatscat=false")

_lock = forks.lock_that_delays_forks()
_library_numbers = itertools.count()


def host() -> tuple[str, str, frozenset[str], frozenset[str]]:
    """This machine's triple and CPU name, the features it has, and those it lacks."""
    with _lock:
        features = binding.get_host_cpu_features()
        present = frozenset(name for name, on in features.items() if on)
        absent = frozenset(features) - present
        return binding.get_process_triple(), binding.get_host_cpu_name(), present, absent


@cache
def _machine(triple: str, cpu: str, features: str, abi: str, relocation: str) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=2, reloc=relocation, codemodel="small", abiname=abi
    )


def _optimised(text: str, machine: Any) -> Any:
    module = binding.parse_assembly(text)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()  # LLVM aborts the process on bad IR
    # Kernels are vectorised and unrolled by hand, so the cheapest pipeline is enough.
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_interleaving = False
    with binding.create_pass_builder(machine, tuning) as passes:
        passes.getModulePassManager().run(module, passes)
    return module


def object_code(text: str, machine: tuple[str, str, str, str, str]) -> bytes:
    with _lock, _optimised(text, _machine(*machine)) as module:
        return bytes(_machine(*machine).emit_object(module))


def assembly(text: str, machine: tuple[str, str, str, str, str]) -> str:
    with _lock, _optimised(text, _machine(*machine)) as module:
        return str(_machine(*machine).emit_assembly(module))


def section_sizes(code: bytes) -> list[tuple[str, int]]:
    """The name and the bytes of each section of an object file."""
    with _lock, binding.ObjectFileRef.from_data(code) as file:
        return [((part.name() or b"").decode(), part.size()) for part in file.sections()]


@cache
def _engine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    engine = binding.create_lljit_compiler(use_jit_link=os.name != "nt")
    # Workers may still be inside generated code when the interpreter tears modules down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


class Library:
    """Object code linked into this process, for as long as this object lives."""

    def __init__(self, code: bytes, entry: str, imports: Mapping[str, int]) -> None:
        builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        with _lock:
            name = f"library{next(_library_numbers)}"
            tracker = builder.export_symbol(entry).link(_engine(), name)
        self.address: int = tracker[entry]
        weakref.finalize(self, _unlink, tracker).atexit = False  # a thread may be inside it


def _unlink(tracker: Any) -> None:
    with _lock:
        tracker.close()
