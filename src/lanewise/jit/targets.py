"""What kernels need to know about a processor."""

import os
from dataclasses import dataclass, replace
from functools import cache

from lanewise.dtypes import DType, integer
from lanewise.errors import InvalidInputError, quote
from lanewise.jit import llvm
from lanewise.jit.tuning import GENERIC, MEASURED, MICROCONTROLLER, Caches, Tuning

_V2 = ("sse", "sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "cx16", "64bit")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# The features and vector bytes of each level of the x86-64 ABI.
X86_LEVELS = {"x86-64-v2": (_V2, 16), "x86-64-v3": (_V3, 32), "x86-64-v4": (_V4, 64)}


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
    def tuning(self) -> Tuning:
        tuning = MEASURED.get(self.cpu, GENERIC if self.pointer_bits == 64 else MICROCONTROLLER)
        # A virtual machine may hide the registers that the paired tiles were measured with.
        return tuning if self.registers >= 32 else replace(tuning, paired_tiles=())

    @property
    def caches(self) -> Caches | None:
        return self.tuning.caches

    @property
    def index(self) -> DType:
        """The type of sizes, strides and loop counters."""
        return integer(self.pointer_bits)

    @property
    def converts_float16(self) -> bool:
        return self.has("f16c") or self.triple.startswith(("aarch64", "arm64"))

    def masks(self, dtype: DType) -> bool:
        """Whether one instruction loads or stores part of a vector of `dtype`."""
        return self.has("avx512bw") or self.has("mve") or (self.has("avx2") and dtype.bits >= 32)

    @property
    def machine(self) -> tuple[str, str, str, str, str]:
        """The target in LLVM's terms."""
        flags = [f"-{name}" for name in sorted(self.disabled)]
        flags += [f"+{name}" for name in sorted(self.features)]
        return self.triple, self.cpu, ",".join(flags), self.abi, self.relocation


@cache
def host() -> Target:
    """This machine, or as much of it as the x86-64 level in `LANEWISE_CPU` allows."""
    triple, cpu, features, absent = llvm.host()
    vector_bytes = 64 if "avx512bw" in features else 32 if "avx2" in features else 16
    is_x86 = triple.startswith("x86")
    if level := os.environ.get("LANEWISE_CPU"):
        if level not in X86_LEVELS:
            raise InvalidInputError(f"LANEWISE_CPU is {quote(level)}; use {', '.join(X86_LEVELS)}")
        allowed, vector_bytes = X86_LEVELS[level]
        if is_x86:
            cpu, features, absent = "x86-64", features.intersection(allowed), frozenset()
    registers = 16 if is_x86 and "avx512f" not in features else 32
    return Target(triple, cpu, features, vector_bytes, registers, disabled=absent)
