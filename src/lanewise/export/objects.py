"""Compiles a module to an object file, and measures the flash and the stack that it takes."""

import os
import pickle
import re
import subprocess
import sys
from typing import NamedTuple

from lanewise.errors import UnsupportedError, printable
from lanewise.export import libm
from lanewise.jit import llvm
from lanewise.jit.targets import Target

PART = ".part"  # ends the name of a function that kernels share
_NOT_LOADED = re.compile(r"$|\.(rela?\.|symtab|strtab|note|comment|llvm|\w+\.attributes)")
_FUNCTION = re.compile(
    r"^(\w[\w.]*):$(.*?)(?:\.cfi_endproc|\.fnend|\.seh_endproc|end_function)", re.M | re.S
)
_WEIGHTS = re.compile(r'^(@\S+) = private unnamed_addr constant (\[\d+ x i8\]) c".*"', re.MULTILINE)


class Compiled(NamedTuple):
    code: bytes
    flash_bytes: int
    stack_bytes: int


def _assembly(text: str, target: Target) -> str:
    """With unwinding directives, which state each frame's size, and without large weights."""

    def blank(match: re.Match[str]) -> str:
        large = len(match[0]) > 1 << 16
        return f"{match[1]} = private global {match[2]} zeroinitializer" if large else match[0]

    text = _WEIGHTS.sub(blank, text).replace("#0 = { nounwind", "#0 = { nounwind uwtable")
    return llvm.assembly(text, target.machine)


def _frame_bytes(function: str, target: Target) -> int:
    def numbers(pattern: str) -> list[int]:
        return [int(number) for number in re.findall(pattern, function)]

    if target.triple.startswith("thumb"):
        saved = re.findall(r"\.(v?)save\s+\{(.*)\}", function)
        pushed = sum((8 if vector else 4) * len(names.split(",")) for vector, names in saved)
        realigned = numbers(r"bfc\s+r4, #0, #(\d+)\n\s+mov\s+sp, r4")
        return pushed + sum(numbers(r"\.pad\s+#(\d+)")) + sum(1 << bits for bits in realigned)
    if target.triple.startswith("x86"):
        pushed = 8 * (1 + function.count("pushq"))
        return pushed + sum(numbers(r"(?:subq\s+\$|andq\s+\$-)(\d+), %rsp"))
    if target.is_webassembly:
        return sum(numbers(r"global\.get\s+__stack_pointer\s+i32\.const\s+(\d+)"))
    return max(numbers(r"\.cfi_def_cfa_offset (\d+)"), default=0)


def _stack_bytes(assembly: str, target: Target) -> int:
    """The entry calls kernels, which call their parts, the maths functions and the runtime."""
    deepest = {"entry": 0, "kernel": 0, "part": 0, "maths": 0}
    for name, function in _FUNCTION.findall(assembly):
        level = "kernel" if "." in name else "maths" if name in libm.FUNCTIONS else "entry"
        level = "part" if name.endswith(PART) else level
        deepest[level] = max(deepest[level], _frame_bytes(function, target))
    red_zone = 128 if target.triple.startswith("x86") else 0
    return sum(deepest.values()) + red_zone


def _flash_bytes(code: bytes, target: Target) -> int:
    if target.is_webassembly:
        return len(code)
    return sum(size for name, size in llvm.section_sizes(code) if not _NOT_LOADED.match(name))


def _compile(text: str, target: Target) -> Compiled:
    assembly = _assembly(text, target)
    if needed := libm.called_in(assembly):
        text = libm.definitions(needed, target) + text
        assembly = _assembly(text, target)
    code = llvm.object_code(text, target.machine)
    return Compiled(code, _flash_bytes(code, target), _stack_bytes(assembly, target))


def compile_module(text: str, target: Target) -> Compiled:
    """In a process of its own, because LLVM aborts on the faults of its rarer back ends."""
    command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    request = pickle.dumps((text, target))
    child = subprocess.run(command, input=request, capture_output=True, env=environment)
    if child.returncode:
        reason = printable(child.stderr.decode(errors="replace").strip()[-300:])
        raise UnsupportedError(f"LLVM could not compile this model for {target.cpu}: {reason}")
    compiled: Compiled = pickle.loads(child.stdout)
    return compiled


def _serve() -> None:
    with open(sys.stdout.fileno(), "wb") as answer:  # an unbuffered stream may write only a part
        pickle.dump(_compile(*pickle.load(sys.stdin.buffer)), answer)
