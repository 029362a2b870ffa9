"""Which processor Lanewise takes itself to be on. Arm's three systems are played by mocks."""

import ctypes
import os
from types import SimpleNamespace

import pytest
from support.helpers import runnable_levels

import lanewise as lw
from lanewise.jit import compiler, llvm, targets

LINUX, MACOS = "aarch64-unknown-linux-gnu", "arm64-apple-darwin24.0.0"
WINDOWS = "aarch64-pc-windows-msvc"


@pytest.fixture
def pretend(monkeypatch):
    """The numbers and names are those of the systems' headers."""

    def be(triple, *, dotprod=False, i8mm=False, limit=""):
        def sysctlbyname(name, answer, *_):
            known = {b"hw.optional.arm.FEAT_DotProd": dotprod, b"hw.optional.arm.FEAT_I8MM": i8mm}
            answer[0] = known[name]

        calls = {
            LINUX: {"getauxval": lambda n: {16: 0xFFFFF | dotprod << 20, 26: i8mm << 13}[n.value]},
            MACOS: {"sysctlbyname": sysctlbyname},
            WINDOWS: {"IsProcessorFeaturePresent": {43: dotprod, 66: i8mm}.get},
        }
        monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(**calls[triple]))
        monkeypatch.setattr(llvm, "host", lambda: (triple, "generic", frozenset(), frozenset()))
        monkeypatch.setenv("LANEWISE_CPU", limit)
        forget()

    def forget():
        targets.processor.cache_clear()
        targets.host.cache_clear()

    yield be
    forget()


@pytest.mark.parametrize("triple", [LINUX, MACOS, WINDOWS])
def test_arm_features_come_from_the_system_and_are_in_the_cache_key(triple, pretend):
    levels, keys = ["aarch64-i8mm", "aarch64-dotprod", "aarch64"], set()
    for count in range(3):
        pretend(triple, dotprod=count > 0, i8mm=count > 1)
        assert runnable_levels() == levels[2 - count :]
        assert ("-i8mm" in targets.host().machine[2]) == (count < 2)
        keys.add(compiler.target_key(targets.host()))
    assert len(keys) == 3


def test_a_level_limits_the_host_and_adds_nothing(pretend):
    pretend(MACOS, dotprod=True, i8mm=True, limit="aarch64-dotprod")
    assert targets.host() == targets.level("aarch64-dotprod")
    pretend(LINUX, limit="aarch64-i8mm")
    assert runnable_levels() == ["aarch64"]
    pretend(LINUX, limit="z80")
    with pytest.raises(lw.InvalidInputError, match=r"LANEWISE_CPU.*aarch64-i8mm"):
        targets.host()


def test_the_best_level_is_the_one_that_the_emulator_was_asked_for():
    if not (expected := os.environ.get("LANEWISE_EXPECTED_LEVEL")):
        pytest.skip("needs .ci/arm")
    assert runnable_levels()[0] == expected
