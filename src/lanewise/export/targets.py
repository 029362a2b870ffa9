"""The processors that a model can be exported for."""

from dataclasses import dataclass, replace

from lanewise.errors import InvalidInputError, quote
from lanewise.jit.targets import LEVELS, PROCESSORS, Target, host, named


@dataclass(frozen=True)
class Platform:
    """A target with one float ABI, and the flags that make a C compiler agree with it."""

    target: Target
    flags: str = ""


def _linux(name: str) -> dict[str, Platform]:
    return {"hard": Platform(replace(named(name, "unknown-linux-gnu"), threaded=False))}


def _bare(triple: str, cpu: str, features: str, registers: int, abi: str = "") -> Target:
    names = frozenset(features.split())
    vector_bytes = 16 if names & {"mve", "simd128"} else 0
    return Target(
        triple, cpu, names, vector_bytes, registers, 32, False, frozenset(), abi, "static"
    )


def _cortex(cpu: str, architecture: str, integer: str, floating: str = "") -> dict[str, Platform]:
    """With GNU's flavour of the ABI, LLVM calls memcpy by that name and not as __aeabi_memcpy."""

    def platform(abi: str) -> Platform:
        triple = f"{architecture}-unknown-none-gnueabi{'hf' if abi == 'hard' else ''}"
        features = f"{integer} {'soft-float' if abi == 'soft' else floating}"
        target = _bare(triple, cpu, features, 8 if "mve" in features or not floating else 14)
        if abi == "soft":
            target = replace(target, disabled=frozenset({"fpregs"}))
        return Platform(target, f"-mcpu={cpu} -mthumb -mfloat-abi={abi}")

    return {abi: platform(abi) for abi in (("hard", "softfp", "soft") if floating else ("soft",))}


def _riscv(extensions: str, abi: str) -> Platform:
    target = _bare("riscv32-unknown-none-elf", "generic-rv32", " ".join(extensions), 24, abi)
    return Platform(target, f"-march=rv32i{extensions} -mabi={abi}")


def _webassembly() -> Platform:
    """With what all browsers have had since 2023, and as few registers as they use on x86."""
    features = "simd128 bulk-memory bulk-memory-opt mutable-globals nontrapping-fptoint sign-ext"
    target = _bare("wasm32-unknown-unknown", "mvp", features, 16)
    return Platform(target, "-msimd128")


# For each name, its float ABIs. The first is the default.
_PLATFORMS = {
    **{name: _linux(name) for name in (*LEVELS, *PROCESSORS)},
    "cortex-m0plus": _cortex("cortex-m0plus", "thumbv6m", "strict-align"),
    "cortex-m4": _cortex("cortex-m4", "thumbv7em", "dsp", "vfp4d16sp"),
    "cortex-m7": _cortex("cortex-m7", "thumbv7em", "dsp", "fp-armv8d16"),
    "cortex-m33": _cortex("cortex-m33", "thumbv8m.main", "dsp", "fp-armv8d16sp"),
    "cortex-m55": _cortex("cortex-m55", "thumbv8.1m.main", "dsp", "mve mve.fp"),
    "riscv32": {
        "soft": _riscv("mc", "ilp32"),
        "softfp": _riscv("mfc", "ilp32"),
        "hard": _riscv("mfc", "ilp32f"),
    },
    "wasm32": {"hard": _webassembly()},
}
NAMES = ("host", *_PLATFORMS)


def find(name: str, float_abi: str | None) -> tuple[Platform, str]:
    """The platform, and the name of its float ABI."""
    if name not in NAMES:
        raise InvalidInputError(f"there is no target {quote(name)}; use {', '.join(NAMES)}")
    choices = _PLATFORMS.get(name) or {"hard": Platform(replace(host(), threaded=False))}
    float_abi = next(iter(choices)) if float_abi is None else float_abi
    if float_abi not in choices:
        raise InvalidInputError(
            f"{name} has no float ABI {quote(float_abi)}; use {', '.join(choices)}"
        )
    return choices[float_abi], float_abi
