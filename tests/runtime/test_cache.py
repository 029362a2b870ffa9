"""The cache may be empty, full, damaged or shared: the answers are the same."""

import errno
import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.helpers import model

import lanewise as lw
from lanewise import cache, extensions

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")
KEY = cache.digest("a test")
LAYER = "g (float[n, 512] x) => (float[n, 640] y) { p = MatMul(x, w) y = Add(p, b) }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LANEWISE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


class Layer:
    """A model file with over a megabyte of weights, and its exact answers."""

    def __init__(self, path, seed=0, external=False):
        rng, self.path = np.random.default_rng(seed), path
        self.w, self.b = (np.float32(rng.integers(-9, 9, shape)) for shape in ((512, 640), 640))
        path.parent.mkdir(exist_ok=True)
        path.with_name("data").unlink(missing_ok=True)
        proto = onnx.load_from_string(model(LAYER, w=self.w, b=self.b))
        onnx.save(proto, path, save_as_external_data=external, location="data")

    def check(self, rows=3, session=None):
        session = session or lw.InferenceSession(self.path)
        x = np.float32(np.arange(rows * 512).reshape(rows, 512) % 7)
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], x @ self.w + self.b)
        return session


@pytest.fixture
def layer(tmp_path):
    return Layer(tmp_path / "model.onnx")


def test_a_warm_start_neither_parses_nor_plans_nor_traces(layer):
    script = f"""
import sys, numpy as np, lanewise as lw
from lanewise.jit import module
traced, start = [], module.Module.__init__
module.Module.__init__ = lambda *given: traced.append(1) or start(*given)
(y,) = lw.InferenceSession({str(layer.path)!r}).run(None, {{"x": np.ones((3, 512), "f4")}})
print(y.sum(), bool(traced), sorted({{"onnx", "ml_dtypes", "lanewise.ops"}} & sys.modules.keys()))
"""
    cold, warm = (subprocess.check_output([sys.executable, "-c", script], text=True) for _ in "ab")
    total = 3 * (layer.w.sum() + layer.b.sum())
    assert cold.strip() == f"{total} True ['lanewise.ops']"
    assert warm.strip() == f"{total} False []"


def test_each_stored_program_takes_the_shapes_that_it_fits(layer, plans):
    layer.check(1, layer.check(3))
    assert len(plans) == 2
    layer.check(40, layer.check(1))
    assert len(plans) == 2
    layer.check(0)
    assert len(plans) == 3


def test_stages_and_random_keys_are_stored_too(tmp_path, plans):
    text = """g (float[n] x) => (float[1, m] y) {
        at = NonZero(x) noise = RandomUniformLike <dtype = 1, seed = 5.0> (at)
        kept = Gather(x, at) y = Add(kept, noise) }"""
    (path := tmp_path / "stages.onnx").write_bytes(model(text))
    feeds = {"x": np.float32([0, 10, 20, 0, 30])}
    (first,), planned = lw.InferenceSession(path).run(None, feeds), len(plans)
    np.testing.assert_array_equal(np.floor(first), [[10, 20, 30]])
    np.testing.assert_array_equal(lw.InferenceSession(path).run(None, feeds)[0], first)
    assert len(plans) == planned > 1


@pytest.mark.parametrize("external", [False, True])
def test_new_weights_under_the_same_name_give_new_answers(tmp_path, external, plans):
    for seed in (0, 1, 0):
        Layer(tmp_path / "model.onnx", seed, external).check()
    assert len(plans) == 2


EXTENSION = """
import sys, numpy as np, lanewise as lw
from lanewise.graph.compute import elementwise
from lanewise.ops.registry import operator

def shifted(v):
    return v + AMOUNT

@operator("example.Shift")
def replaced(x):
    return x

@operator("example.Shift")
def shift(x: "OnlyForTypeCheckers"):
    return elementwise(lambda v: shifted(v), x)

for AMOUNT in map(float, sys.argv[2:]):
    print(lw.InferenceSession(sys.argv[1]).run(None, {"x": np.float32([1])})[0].item())
"""


def test_a_users_operator_is_never_stale(tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 21, "example" : 1]>
        g (float[1] x) => (float[1] y) { y = example.Shift(x) }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "shift.onnx")
    for amounts in ([1, 2], [3]):
        command = [sys.executable, "-c", EXTENSION, path, *map(str, amounts)]
        assert [*map(float, subprocess.check_output(command).split())] == [1 + a for a in amounts]
    with pytest.raises(lw.UnsupportedError, match=r"example\.Shift"):
        lw.InferenceSession(path)


def test_outside_code_only_costs_the_plans_that_it_may_shape(layer, plans, monkeypatch):
    monkeypatch.setattr(extensions, "_operators", set())
    layer.check()
    waiting = lw.InferenceSession(layer.path)
    extensions.note_registration("example.Unused")
    layer.check()
    assert len(plans) == 1
    extensions.note_registration()
    layer.check(session=waiting)
    layer.check()
    assert len(plans) == 3


def test_raw_weights_are_not_kept_beside_packed_ones(layer):
    for _ in ("cold", "warm"):
        weights = layer.check()._loaded.model.constants["w"]
        assert weights.home is None
        assert weights.array is not weights.array


@posix
def test_a_session_outlives_its_file_and_the_cache(layer):
    layer.check()
    session = lw.InferenceSession(layer.path)
    cache.trim(0)
    layer.path.unlink()
    layer.check(session=session)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_sessions_hold_no_descriptors_and_leave_no_mappings(tmp_path, folder):
    layers = [Layer(tmp_path / f"{seed}.onnx", seed) for seed in range(3)]
    before = len(os.listdir("/proc/self/fd"))
    sessions = [layer.check() for layer in layers * 2]
    assert len(os.listdir("/proc/self/fd")) <= before
    assert str(folder) in Path("/proc/self/maps").read_text()
    del sessions
    gc.collect()
    assert str(folder) not in Path("/proc/self/maps").read_text()


@posix
def test_a_session_outlives_the_truncation_of_every_entry(layer):
    running, waiting, stranded = layer.check(), *map(lw.InferenceSession, [layer.path] * 2)
    for path, _ in cache.entries():
        os.truncate(path, 10)
    layer.check(session=running)
    layer.check(session=waiting)
    cache.trim(0)
    Layer(layer.path, seed=1)
    with pytest.raises(lw.InvalidModelError, match="has changed"):
        layer.check(session=stranded)


@pytest.mark.parametrize("harm", ["cut", "flip", "remove"])
def test_any_damaged_entry_only_costs_time(layer, harm):
    layer.check()
    for path, size in cache.entries():
        if os.name == "nt":
            gc.collect()  # Windows lets nobody cut a file that a session has mapped
        whole = path.read_bytes()
        flipped = whole[:-3] + bytes([whole[-3] ^ 64]) + whole[-2:]
        path.write_bytes(whole[: size // 2] if harm == "cut" else flipped)
        if harm == "remove":
            path.unlink()
        layer.check()


def test_every_damaged_byte_is_noticed(folder):
    def whole():
        entry = cache.find(KEY)
        return entry is not None and entry.fill(0, np.empty(5, np.uint8))

    cache.write(KEY, b"content", [np.arange(5, dtype=np.uint8)])
    stored = (folder / KEY).read_bytes()
    assert whole()
    for at in range(len(stored)):
        for damaged in (stored[:at], stored[:at] + bytes([stored[at] ^ 128]) + stored[at + 1 :]):
            (folder / KEY).write_bytes(damaged)
            assert not whole()


@posix
def test_entries_are_private_and_only_private_ones_count(folder):
    cache.write(KEY, b"code")
    assert (folder.stat().st_mode & 0o777, (folder / KEY).stat().st_mode & 0o777) == (0o700, 0o600)
    os.link(folder / KEY, folder / (other := cache.digest("another")))
    assert (cache.read(KEY), cache.read(other)) == (b"code", None)
    (folder / KEY).chmod(0o622)
    assert cache.read(KEY) is None
    (folder / KEY).chmod(0o600)
    if os.geteuid() == 0:
        os.chown(folder / KEY, 4321, -1)
        assert cache.read(KEY) is None
    (folder / KEY).unlink()
    os.mkfifo(folder / KEY)
    assert cache.read(KEY) is None


def test_a_folder_that_cannot_be_made_costs_only_time(layer, folder):
    folder.write_text("a file is in the way")
    layer.check()


def test_a_full_disk_leaves_nothing_behind(layer, folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", refuse)
    layer.check()
    assert not list(folder.iterdir())


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setenv("LANEWISE_CACHE_MB", "1")
    cache.write(KEY, b"wanted")
    (folder / "notes.txt").write_text("not an entry")
    for number in range(100):
        cache.write(cache.digest(number), bytes(50_000))
        os.utime(folder / cache.digest(number), (number, number))
        assert cache.read(KEY) == b"wanted"
        assert sum(size for _, size in cache.entries()) <= 10**6
    assert cache.read(cache.digest(99))
    assert (folder / "notes.txt").exists()


def test_a_tiny_model_from_bytes_stores_no_plan(plans):
    for _ in range(2):
        session = lw.InferenceSession(model("g (float[2] x) => (float[2] y) { y = Neg(x) }"))
        assert session.run(None, {"x": [1, 2]})[0].tolist() == [-1, -2]
    assert len(plans) == 2


@pytest.mark.slow
def test_racing_processes_and_another_cpu_share_a_folder(layer, folder):
    script = f"""
import numpy as np, lanewise as lw
from lanewise import cache
for rows in (3, 1, 5, 1):
    (y,) = lw.InferenceSession({str(layer.path)!r}).run(None, {{"x": np.ones((rows, 512), "f4")}})
    print(y[-1].sum())
    cache.trim(1_500_000)
"""
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            stdout=subprocess.PIPE,
            env=os.environ | {"LANEWISE_CPU": level},
        )
        for level in ("", "", "", "x86-64-v2")
    ]
    for process in processes:
        assert [*map(float, process.communicate()[0].split())] == [
            layer.w.sum() + layer.b.sum()
        ] * 4


@pytest.mark.parametrize(
    "product", ["t = Transpose(w) y = MatMul(e, t)", "y = Gemm <transB = 1> (e, w)"]
)
def test_a_table_that_embeds_and_scores_is_held_once(product, rng):
    w = np.float32(rng.integers(-9, 9, (1003, 300)))
    text = f"g (int64[n] ids) => (e, y) {{ e = Gather(w, ids) {product} }}"
    session = lw.InferenceSession(model(text, w=w))
    for ids in (np.arange(-1003, 1003), np.array([1002]), np.zeros(0, np.int64)):
        embedded, scores = session.run(None, {"ids": ids})
        np.testing.assert_array_equal(embedded, w[ids], strict=True)
        np.testing.assert_array_equal(scores, w[ids] @ w.T, strict=True)
    held = [c.nbytes for c in session._loaded._resources.derived.values() if c.home is not None]
    assert w.nbytes < 2 * sum(held) < 1.2 * w.nbytes  # these numbers are exact in bfloat16
    with pytest.raises(lw.InvalidInputError, match="index 1003 is out of range"):
        session.run(None, {"ids": np.array([0, 1003])})


def test_sessions_and_shapes_share_one_packed_copy(layer):
    for _ in ("cold", "warm"):
        gc.collect()
        sessions = [layer.check(rows, layer.check(3)) for rows in (1, 300)]
        placed = [c for s in sessions for c in s._loaded._resources.derived.values()]
        homes = {c.home.ctypes.data: c.nbytes for c in placed if c.home is not None}
        assert layer.w.nbytes <= 2 * sum(homes.values()) < 1.2 * layer.w.nbytes  # as bfloat16
        del sessions, placed


def test_plans_that_fold_other_constants_share_the_large_ones(rng):
    """With one row the positions are a constant too, and with several they are not."""
    text = """g (float[n, 300000] x) => (y) <int64 zero = {0}, int64 one = {1}> {
        shape = Shape(x) rows = Gather(shape, zero) at = Range(zero, rows, one)
        f = Cast <to = 1> (at) g = Cos(f) axes = Constant <value_ints = [1]> ()
        column = Unsqueeze(g, axes) big = Neg(w) moved = Add(x, big) y = Mul(moved, column) }"""
    w = np.float32(rng.integers(-9, 9, 300000))
    session = lw.InferenceSession(model(text, w=w))
    for rows in (1, 3):
        (y,) = session.run(None, {"x": np.ones((rows, 300000), np.float32)})
        np.testing.assert_allclose(y, (1 - w) * np.cos(np.arange(rows))[:, None], 1e-6)
    held = [c.nbytes for c in session._loaded._resources.derived.values() if c.home is not None]
    assert w.nbytes <= sum(held) < 1.1 * w.nbytes
