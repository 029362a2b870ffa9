"""Threads, forks and exits give the same bits, and never hang."""

import multiprocessing
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.helpers import model
from support.processes import in_new_process

import lanewise as lw
from lanewise.jit import llvm

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or forks")
LAYER = "g (float[n, 96] x) => (float[n, 200] y) { p = MatMul(x, w) y = Softmax(p) }"
WEIGHTS = np.random.default_rng(0).normal(0, 0.1, (96, 200)).astype(np.float32)


def layer(threads):
    options = lw.SessionOptions(intra_op_num_threads=threads)
    return lw.InferenceSession(model(LAYER, w=WEIGHTS), options)


def answer(session, rows):
    x = np.sin(np.arange(rows * 96, dtype=np.float32)).reshape(rows, 96)
    return session.run(None, {"x": x})[0].tobytes()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_eight_threads_share_sessions_of_every_width():
    sessions, lengths = [layer(n) for n in (1, 2, 3, 16)], [1, 0, 7, 300, 64, 1000]
    alone = layer(1)
    expected = {rows: answer(alone, rows) for rows in lengths}
    jobs = [(session, rows) for _ in range(20) for session in sessions for rows in lengths]
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(answer, *zip(*jobs, strict=True)))
    assert all(got == expected[rows] for got, (_, rows) in zip(answers, jobs, strict=True))


def test_threads_that_fail_at_once_report_one_whole_failure():
    text = "g (float[4] x, int64[n] at) => (float[n] y) { y = Gather(x, at) }"
    session = lw.InferenceSession(model(text), lw.SessionOptions(intra_op_num_threads=4))
    x, at = np.float32([5, 6, 7, 8]), np.zeros(1 << 20, np.int64)
    bad = at.copy()
    bad[:: 1 << 14] = 77
    for _ in range(20):
        with pytest.raises(lw.InvalidInputError, match=r"\b77\b.*\b4\b"):
            session.run(None, {"x": x, "at": bad})
        assert (session.run(None, {"x": x, "at": at})[0] == 5).all()


def test_a_compile_holds_up_no_other_session(tmp_path, monkeypatch):
    monkeypatch.setenv("LANEWISE_CACHE_DIR", str(tmp_path))
    inside, done, unlocked = threading.Event(), threading.Event(), llvm._unlocked

    def stalled(name):
        if not inside.is_set():
            inside.set()
            assert done.wait(60)
        return unlocked(name)

    def add(length):
        """A kernel of a length that no other test has compiled."""
        text = f"g (int32[{length}] x) => (y) <int32 c = {{1}}> {{ y = Add(x, c) }}"
        return lw.InferenceSession(model(text)).run(None, {"x": np.ones(length, "i4")})[0].sum()

    add(7140)
    for earlier in threading.enumerate():  # or it might be the one that is stalled
        if earlier.name == "lanewise compiler":
            earlier.join()
    monkeypatch.setattr(llvm, "_unlocked", stalled)
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(add, 7141)
        assert inside.wait(60)
        quick = add(7142)
        assert not slow.done()
        done.set()
    assert (slow.result(), quick) == (2 * 7141, 2 * 7142)


def test_threads_compile_different_models_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("LANEWISE_CACHE_DIR", str(tmp_path))

    def is_right(width):
        x, w = np.float32(np.random.default_rng(width).integers(-9, 9, (2, width, width)))
        session = lw.InferenceSession(
            model(f"g (float[{width}, {width}] x) => (y) {{ y = MatMul(x, w) }}", w=w)
        )
        return (session.run(None, {"x": x})[0] == x @ w).all()

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(is_right, range(3, 9)))


@linux
def test_compiling_leaks_nothing():
    script = """
from lanewise.jit.targets import host
levels = []
for count in (20, 100):
    for n in range(count):
        llvm.object_code(f"define i32 @f() {{ ret i32 {n} }}", host().machine)
    levels.append(resident_bytes())
print(levels[1] - levels[0])
"""
    assert int(in_new_process(__name__, script)) < 1_000_000


@linux
def test_forks_while_other_threads_run_plan_and_compile():
    script = """
import threading
session, going = layer(3), True
expected = answer(session, 500), answer(layer(1), 1)
def keep_running():
    while going:
        answer(session, 500)
def keep_planning():
    while going:
        answer(layer(2), 1)
threads = [threading.Thread(target=work) for work in (keep_running, keep_running, keep_planning)]
for thread in threads:
    thread.start()
statuses = []
for _ in range(12):
    if not (child := os.fork()):
        os._exit((answer(session, 500), answer(layer(2), 1)) != expected)
    statuses.append(os.waitpid(child, 0)[1])
going = False
print(statuses)
"""
    assert in_new_process(__name__, script) == str([0] * 12)


def test_a_session_goes_to_a_spawned_process():
    session = layer(2)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        assert process.submit(answer, session, 50).result() == answer(session, 50)


def test_the_interpreter_exits_with_work_in_flight():
    script = """
import threading
started = threading.Semaphore(0)
def work():
    session, x = layer(2), np.ones((20000, 96), np.float32)
    while True:
        session.run(None, {"x": x})
        started.release()
for _ in range(3):
    threading.Thread(target=work, daemon=True).start()
for _ in range(9):
    started.acquire()
print("leaving")
"""
    assert in_new_process(__name__, script) == "leaving"


@linux
def test_idle_workers_sleep():
    script = """
import time
answer(layer(4), 2000)
def awake():
    tasks = [path for path in Path("/proc/self/task").iterdir() if path.name != str(os.getpid())]
    return [(task / "stat").read_text().rsplit(")")[-1].split()[0] != "S" for task in tasks]
while any(awake()):
    time.sleep(0.01)
print(len(awake()) >= 3, any(any(awake()) for _ in range(50)))
"""
    assert in_new_process(__name__, script) == "True False"


@linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "count"),
    [
        ("answer(session, n % 23)", 100_000),
        ("answer(layer(2), n % 5)", 1000),
    ],
)
def test_memory_stays_flat(work, count):
    script = f"""
import gc
session, levels = layer(2), []
for rounds in ({count} // 10, {count}):
    for n in range(rounds):
        {work}
    gc.collect()
    levels.append(resident_bytes())
print(levels[1] - levels[0])
"""
    assert int(in_new_process(__name__, script)) < 2_000_000


@linux
@pytest.mark.slow
def test_kernels_that_nothing_uses_are_unloaded():
    script = """
import gc
from support.helpers import evaluate
from lanewise.graph.compute import elementwise
from lanewise.jit import compiler
compiler._latest = compiler.deque(maxlen=10)
def code_bytes():
    gc.collect()
    lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    ranges = [line[0].split("-") for line in lines if "x" in line[1] and len(line) == 5]
    return sum(int(stop, 16) - int(start, 16) for start, stop in ranges)
levels = []
for first in (0, 100):
    for n in range(first, first + 100):
        assert evaluate(lambda x: elementwise(lambda v, n=n: v + n, x), np.int32([1])) == n + 1
    levels.append(code_bytes())
print(levels[0] > 0, levels[1] - levels[0])
"""
    assert in_new_process(__name__, script) == "True 0"
