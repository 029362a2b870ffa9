"""Answers do not depend on the calling thread's stack, and workers follow its float mode."""

import contextlib
import ctypes
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import numpy as np
import pytest
from support.helpers import model
from support.processes import in_new_process

import lanewise as lw
from lanewise.dtypes import ADDRESS, INT32, INT64
from lanewise.graph.operands import mutable
from lanewise.graph.plan import empty, launch
from lanewise.jit import Pointer, float_modes, llvm, loop, parallel, scratch, stacks
from lanewise.jit.foreign import parameter
from lanewise.jit.module import tracing
from lanewise.jit.targets import Target
from lanewise.runtime.planner import compiled
from lanewise.runtime.settings import Settings

COUNT = 1 << 19  # 2 MiB of int32


def sums_through_scratch(threads):
    def greedy(x, out):
        for (row,) in parallel(out.shape, cost=COUNT):
            room = scratch(INT32, COUNT)
            room[0] = 0
            for at in loop(1, COUNT):
                room[at] = room[at // 2] + x[row]
            out[row] = room[COUNT - 1]

    def body(x):
        launch(greedy, x, mutable(out := empty(INT32, [32])))
        return out

    return compiled(body, Settings(threads)).call(np.arange(32, dtype=np.int32))[0].tolist()


def test_small_threads_plan_compile_and_run(tmp_path, monkeypatch):
    monkeypatch.setenv("LANEWISE_CACHE_DIR", str(tmp_path))
    script = """
import contextlib, threading
for size in (1 << 15, 1 << 16, 1 << 17):  # the least that this system allows
    with contextlib.suppress(ValueError):
        threading.stack_size(size)
        break
found = []
threads = [
    threading.Thread(target=lambda n=n: found.append(sums_through_scratch(n))) for n in (1, 3)
]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print(found, threading.stack_size() == size)
"""
    assert in_new_process(__name__, script) == f"{[list(range(0, 19 * 32, 19))] * 2} True"


def test_errors_and_context_cross_to_the_planning_thread():
    variable = ContextVar("a test")

    def work():
        variable.set("the caller's")
        stacks.with_large_stack(lambda: int(variable.get()))

    with ThreadPoolExecutor(1) as thread, pytest.raises(ValueError, match="the caller's"):
        thread.submit(work).result()


@pytest.mark.parametrize(
    ("triple", "switch", "mode"),
    [
        ("x86_64-unknown-linux-gnu", ", %rsp", "ldmxcsr"),
        ("x86_64-pc-windows-msvc", ", %rsp", "ldmxcsr"),
        ("aarch64-unknown-linux-gnu", "mov\tsp, ", "msr\tFPCR"),
        ("arm64-apple-darwin", "mov\tsp, ", "msr\tFPCR"),
    ],
)
def test_every_host_can_switch_stacks_and_float_modes(triple, switch, mode):
    target = Target(triple, "generic", frozenset(), 16, 16)
    with tracing(target, "f") as module, module.define("void @f(ptr %top, ptr %code)"):
        stacks.define_switch()
        top = Pointer(parameter("top", ADDRESS), INT64)
        float_modes.swap(top[0])
        stacks.invoke_on(top, parameter("code", ADDRESS), top, top)
    text = llvm.assembly(module.source().text, target.machine)
    before, after = text.split("switch_stack:")[1].replace("blr", "callq").split("callq")[:2]
    moves = [[line for line in part.splitlines() if "mov" in line] for part in (before, after)]
    assert all(any(switch in line for line in part) for part in moves)
    assert mode in text


@contextlib.contextmanager
def with_mode_bits(bits):
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("knows one layout of fenv_t")
    libm, usual = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(usual)
    libm.fesetenv((ctypes.c_uint32 * 8)(*usual[:7], usual[7] | bits))
    try:
        yield
    finally:
        libm.fesetenv(usual)


each_mode = pytest.mark.parametrize(
    "bits", [0x8040, 0x2000, 0x4000, 0x6000], ids=["flush", "down", "up", "zero"]
)


@each_mode
def test_folded_weights_do_not_keep_the_first_callers_mode(bits, rng):
    a, b = rng.standard_normal((2, 999), np.float32)
    a[::64] *= 1e-39
    session = lw.InferenceSession(model("g () => (y) { y = Mul(a, b) }", a=a, b=b))
    with with_mode_bits(bits):
        session.run(None, {})
        assert (a * b).tobytes() != session.run(None, {})[0].tobytes()
    np.testing.assert_array_equal(session.run(None, {})[0], a * b)


@each_mode
def test_workers_follow_the_callers_float_mode(bits, rng):
    text = "g (float[n] a, float[n] b) => (float[n] y) { y = Mul(a, b) }"
    session = lw.InferenceSession(model(text), lw.SessionOptions(intra_op_num_threads=3))
    a, b = rng.standard_normal((2, 1 << 20), np.float32)
    a[::64] *= 1e-39
    session.run(None, {"a": a, "b": b})
    seen = []
    for mode in (bits, 0):
        with with_mode_bits(mode):
            expected = (a * b).tobytes()
            answers = {session.run(None, {"a": a, "b": b})[0].tobytes() for _ in range(10)}
        assert len(answers ^ {expected}) == 0
        seen.append(expected)
    assert len(set(seen)) == 2
