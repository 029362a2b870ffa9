"""What kernels need to know about a processor."""

import os
from dataclasses import dataclass, replace
from functools import cache

from lanewise.dtypes import DType, integer
from lanewise.errors import InvalidInputError, quote
from lanewise.jit import arm, llvm
from lanewise.jit.tuning import GENERIC, MEASURED, MICROCONTROLLER, Caches, Tuning

_V2 = ("sse", "sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "cx16", "64bit")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# The features of each level: x86-64's as in its ABI. Within an architecture the best comes last.
LEVELS = {
    "x86-64-v2": _V2,
    "x86-64-v3": _V3,
    "x86-64-v4": _V4,
    "x86-64-v4-vnni": (*_V4, "avx512vnni"),
    "aarch64": ("neon",),
    "aarch64-dotprod": ("neon", "dotprod"),
    "aarch64-i8mm": ("neon", "dotprod", "i8mm"),
}
# Those with a tuning of their own, and the features of theirs that kernels use.
PROCESSORS = {
    "znver3": (*_V3, "cmov", "cx8"),
    "znver5": (*_V4, "cmov", "cx8", "avx512vnni", "avx512vbmi"),
}
_AARCH64 = "aarch64", "arm64"  # how its triples start


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]
    vector_bytes: int  # 0 without a vector unit
    registers: int  # those that can hold accumulators
    pointer_bits: int = 64
    threaded: bool = True  # whether kernels may share their work; exported ones do not
    disabled: frozenset[str] = frozenset()
    abi: str = ""
    relocation: str = "pic"

    def lanes(self, dtype: DType) -> int:
        """How many values of `dtype` one register holds."""
        if dtype.bits == 64 and self.has("mve"):  # Helium has next to no arithmetic on these
            return 1
        return max(1, self.vector_bytes // dtype.compute.itemsize)

    def has(self, feature: str) -> bool:
        return feature in self.features

    @property
    def is_webassembly(self) -> bool:
        return self.triple.startswith("wasm")

    @property
    def tuning(self) -> Tuning:
        has_caches = self.pointer_bits == 64 or self.is_webassembly
        tuning = MEASURED.get(self.cpu, GENERIC if has_caches else MICROCONTROLLER)
        # A virtual machine may hide the registers that the paired tiles were measured with.
        return tuning if self.registers >= 32 else replace(tuning, paired_tile=None)

    @property
    def caches(self) -> Caches | None:
        return self.tuning.caches

    @property
    def index(self) -> DType:
        """The type of sizes, strides and loop counters."""
        return integer(self.pointer_bits)

    @property
    def converts_float16(self) -> bool:
        return self.has("f16c") or self.triple.startswith(_AARCH64)

    def masks(self, dtype: DType) -> bool:
        """Whether one instruction loads or stores part of a vector of `dtype`."""
        return self.has("avx512bw") or self.has("mve") or (self.has("avx2") and dtype.bits >= 32)

    @property
    def machine(self) -> tuple[str, str, str, str, str]:
        """The target in LLVM's terms."""
        flags = [f"-{name}" for name in sorted(self.disabled)]
        flags += [f"+{name}" for name in sorted(self.features)]
        return self.triple, self.cpu, ",".join(flags), self.abi, self.relocation


def _with_features(triple: str, cpu: str, features: frozenset[str]) -> Target:
    vector_bytes = 64 if "avx512bw" in features else 32 if "avx2" in features else 16
    registers = 16 if triple.startswith("x86") and "avx512f" not in features else 32
    return Target(triple, cpu, features, vector_bytes, registers)


@cache
def processor() -> Target:
    """This machine, whatever `LANEWISE_CPU` says."""
    triple, cpu, features, absent = llvm.host()
    if triple.startswith(_AARCH64):
        found = {name for name in arm.EXTENSIONS if arm.has(name, triple)}
        features, absent = features | found | {"neon"}, absent.union(arm.EXTENSIONS) - found
    return replace(_with_features(triple, cpu, features), disabled=absent)


def level(name: str, system: str = "") -> Target:
    """Any processor of a level. It runs this process's system, unless `system` ends a triple."""
    if name not in LEVELS:
        raise InvalidInputError(f"there is no level {quote(name)}; use {', '.join(LEVELS)}")
    architecture, cpu = ("x86_64", "x86-64") if name.startswith("x86") else ("aarch64", "generic")
    triple = f"{architecture}-{system or processor().triple.partition('-')[2]}"
    return _with_features(triple, cpu, frozenset(LEVELS[name]))


def named(name: str, system: str = "") -> Target:
    """A level, or a processor that kernels are tuned for, with only the features that they use."""
    if name in PROCESSORS:
        known = frozenset() if system else processor().features | processor().disabled
        features = frozenset(PROCESSORS[name])
        found = _with_features(level("x86-64-v2", system).triple, name, features)
        return replace(found, disabled=known - features)  # a virtual machine may hide any of them
    if name not in LEVELS:
        names = ", ".join([*LEVELS, *PROCESSORS])
        raise InvalidInputError(f"there is no level or processor {quote(name)}; use {names}")
    return level(name, system)


@cache
def portable() -> Target:
    """Any processor of this machine's architecture. The runtime's own loops need no more."""
    triple = processor().triple
    cpu, vectors = ("x86-64", "sse2") if triple.startswith("x86") else ("generic", "neon")
    return _with_features(triple, cpu, frozenset([vectors]))


@cache
def host() -> Target:
    """This machine, or as much of it as the level in `LANEWISE_CPU` allows."""
    own, name = processor(), os.environ.get("LANEWISE_CPU")
    if not name:
        return own
    if name not in LEVELS:
        raise InvalidInputError(f"LANEWISE_CPU is {quote(name)}; use {', '.join(LEVELS)}")
    wanted = level(name)
    if wanted.triple.startswith("x86") != own.triple.startswith("x86"):
        return replace(own, vector_bytes=wanted.vector_bytes)
    # The level's width stays, so that kernels can be tested at widths that the processor lacks.
    allowed = _with_features(wanted.triple, wanted.cpu, wanted.features & own.features)
    return replace(allowed, vector_bytes=wanted.vector_bytes)
