"""Asks the operating system which extensions an Arm processor has. LLVM does not report them."""

import ctypes
from typing import NamedTuple

_AT_HWCAP, _AT_HWCAP2 = 16, 26


class _Extension(NamedTuple):
    linux: tuple[int, int]  # an entry of the auxiliary vector, and a bit of it
    macos: bytes
    windows: int  # its PF_ARM_..._INSTRUCTIONS_AVAILABLE


# By LLVM's names.
EXTENSIONS = {
    "dotprod": _Extension((_AT_HWCAP, 20), b"hw.optional.arm.FEAT_DotProd", 43),
    "i8mm": _Extension((_AT_HWCAP2, 13), b"hw.optional.arm.FEAT_I8MM", 66),
}


def has(name: str, triple: str) -> bool:
    extension = EXTENSIONS[name]
    if "windows" in triple:
        return bool(ctypes.CDLL("kernel32").IsProcessorFeaturePresent(extension.windows))
    library = ctypes.CDLL(None)
    if "apple" in triple:
        answer, size = ctypes.c_int(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
        outputs = ctypes.pointer(answer), ctypes.pointer(size)
        library.sysctlbyname(extension.macos, *outputs, None, ctypes.c_size_t(0))
        return bool(answer.value)  # left at 0 if the system is too old to know the name
    entry, bit = extension.linux
    return bool(library.getauxval(ctypes.c_ulong(entry)) >> bit & 1)
