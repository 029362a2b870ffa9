"""A prepared folder: who can use it, on which processor, and what happens when it cannot serve."""

import gc
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
from support.helpers import model, runnable_levels

import lanewise as lw
from lanewise import cache
from lanewise.cli import main
from lanewise.formats import files
from lanewise.jit import targets
from lanewise.runtime import prepared

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
LEVELS = runnable_levels()
WEIGHTS = np.float32(np.random.default_rng(0).integers(-999, 999, (600, 1000)))
IDS = np.array([5, 599])
NOBODY = 65534


@pytest.fixture
def path(tmp_path):
    text = "g (int64[2] ids) => (float[2, 1000] y) { rows = Gather(w, ids) y = Neg(rows) }"
    (tmp_path / "model.onnx").write_bytes(model(text, w=WEIGHTS))
    return tmp_path / "model.onnx"


def served(source, **options):
    session = lw.InferenceSession(source, lw.SessionOptions(**options))
    np.testing.assert_array_equal(session.run(None, {"ids": IDS})[0], -WEIGHTS[IDS])
    return session


# It answers for each line that it reads, and then tells which shared blocks it has mapped.
WORKER = """
import os, sys, numpy as np, lanewise as lw
from lanewise.jit import llvm
llvm.object_code = None  # so that any compile fails
session = lw.InferenceSession(sys.argv[1], lw.SessionOptions(intra_op_num_threads=3))
for _ in sys.stdin:
    total = session.run(None, {"ids": np.array([5, 599])})[0].sum()
    blocks = [line.split()[4] for line in open("/proc/self/maps") if "memfd:lanewise" in line]
    print(total, "lanewise.ops" in sys.modules, *blocks, flush=True)
"""


def start(path, script=WORKER):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", script, path], text=True, bufsize=1, **pipes)


def ask(worker):
    print(file=worker.stdin)
    total, has_planned, *blocks = worker.stdout.readline().split()
    assert (float(total), has_planned) == (-WEIGHTS[IDS].sum(), "False")
    return blocks


@linux
def test_workers_share_weights_that_nobody_can_change(path, folder):
    lw.prepare(path, folder)
    with start(path) as first, start(path) as second:
        (block,) = ask(first)
        assert ask(second) == [block]
        first.stdin.close()
        first.wait()
        with start(path) as third:
            assert ask(third) == [block]
            descriptors = Path(f"/proc/{third.pid}/fd").iterdir()
            (held,) = (each for each in descriptors if "memfd:lanewise" in os.readlink(each))
            with pytest.raises(PermissionError):
                os.truncate(held, 0)
            for entry, size in cache.entries():
                entry.chmod(0o600)
                entry.write_bytes(bytes(size // 2))
            assert ask(second) == ask(third) == [block]


@linux
@pytest.mark.slow
def test_a_dropped_session_lets_go_of_its_shared_block(path, folder):
    lw.prepare(path, folder)
    gc.collect()
    before, session = len(os.listdir("/proc/self/fd")), served(path)
    assert "memfd:lanewise" in Path("/proc/self/maps").read_text()
    del session
    gc.collect()
    assert "memfd:lanewise" not in Path("/proc/self/maps").read_text()
    assert len(os.listdir("/proc/self/fd")) == before


@linux
@pytest.mark.skipif(os.name == "posix" and os.geteuid() != 0, reason="needs root to change user")
@pytest.mark.slow
def test_another_user_serves_from_a_copy_that_it_cannot_write_to(path):
    with tempfile.TemporaryDirectory() as name:
        (home := Path(name)).chmod(0o755)
        umask = os.umask(0o077)
        try:
            lw.prepare(path, home / "new" / "prepared", cpus=LEVELS[-1])
        finally:
            os.umask(umask)
        Path(shutil.copy(path, home / "renamed.onnx")).chmod(0o644)
        # The other user may not be able to read this Python, so it is imported first.
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LANEWISE_CACHE_DIR", str(home / "new" / "prepared"))
            script = WORKER.replace(
                "session =", f"lw.cache.source_digest()\nos.setuid({NOBODY})\nsession ="
            )
            with start(home / "renamed.onnx", script) as worker:
                ask(worker)


@pytest.mark.skipif(len(LEVELS) < 2, reason="needs a processor with two levels")
def test_the_best_level_that_the_machine_has_is_taken(
    path, folder, no_compiling, said, monkeypatch
):
    *_, better, least = LEVELS
    monkeypatch.setattr(prepared, "host", lambda: targets.level(least))
    lw.prepare(path, folder, cpus=better)
    served(path)
    assert said()[0] == "WARNING"
    assert f"prepared for {better}, which this processor cannot run" in said()[1]
    lw.prepare(path, folder, cpus=least)
    with no_compiling():
        for level in (least, better, LEVELS[0]):
            monkeypatch.setattr(prepared, "host", lambda: targets.level(level))
            assert served(path)._loaded._resources.build.cpu == (least, better)[level != least]


def test_each_miss_says_why(path, folder, said, no_compiling, tmp_path, monkeypatch):
    served(path)
    pattern = r'compiled "model.onnx" for int64\[2\] in [\d.]+ s \(\d kernels?\); .* had no plan .*'
    assert said()[0] == "INFO"
    assert re.fullmatch(pattern, said()[1])
    lw.prepare(path, folder)
    served(path, precision="fast")
    assert said()[1].endswith("not prepared for the precision fast")
    lw.prepare(path, folder, precisions="fast")
    with no_compiling():
        served(path, precision="fast")
    lw.InferenceSession(path).run(["rows"], {"ids": IDS})
    assert "no prepared program takes these inputs" in said()[1]
    served(path.read_bytes() + b"\x12\x01x")  # with a producer's name
    assert "not prepared for this model" in said()[1]
    monkeypatch.setattr(cache, "source_digest", lambda: "a later version")
    served(path)
    assert "the folder was prepared by Python" in said()[1]


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="needs root to give files away")
def test_entries_of_a_third_user_do_not_count(path, folder, said):
    lw.prepare(path, folder)
    for entry, _ in cache.entries():
        os.chown(entry, 4321, -1)
    served(path)
    assert said()[0] == "WARNING"
    assert "another user than this one or root could have written it" in said()[1]


def test_a_damaged_entry_costs_time_until_it_is_prepared_again(path, folder, no_compiling):
    lw.prepare(path, folder)
    largest, _ = max(cache.entries(), key=lambda entry: entry[1])
    mode = largest.stat().st_mode

    def damage():
        largest.chmod(0o600)
        with largest.open("r+b") as file:
            file.seek(-2000, os.SEEK_END)
            file.write(bytes(2000))
        largest.chmod(mode)

    damage()
    lw.prepare(path, folder)
    whole = largest.read_bytes()
    assert any(whole[-2000:])
    damage()
    served(path)


@linux
def test_small_weights_are_read_together_or_else_apart(tmp_path, folder, no_compiling):
    tables = {f"w{n}": WEIGHTS[50 * n : 50 * n + 49 + n % 2] for n in range(12)}
    rows = " ".join(f"r{name} = Gather({name}, ids)" for name in tables)
    text = f"g (int64[1] ids) => (y) {{ {rows} y = Sum(r{', r'.join(tables)}) }}"
    (path := tmp_path / "model.onnx").write_bytes(model(text, **tables))
    lw.prepare(path, folder)
    (group,) = prepared.best(files.load(path).key, "float32").groups
    for is_damaged in (False, True):
        if is_damaged:
            (entry := folder / group.entry).chmod(0o644)
            entry.write_bytes(entry.read_bytes()[:-5000] + bytes(5000))
        with no_compiling():
            (y,) = lw.InferenceSession(path).run(None, {"ids": np.array([48])})
        np.testing.assert_array_equal(y[0], WEIGHTS[48::50].sum(0))
        gc.collect()


def test_preparing_again_while_the_folder_is_served(path, folder, no_compiling):
    """Windows replaces no file that is mapped, as the model is, or open, as any may be."""
    lw.prepare(path, folder)
    session = served(path)
    reading = threading.Timer(1, cache.open_entry(prepared.STAMP).close)
    reading.start()
    lw.prepare(path, folder)
    reading.cancel()
    reading.function()
    with no_compiling():
        np.testing.assert_array_equal(session.run(None, {"ids": IDS})[0], -WEIGHTS[IDS])
        served(path)


@posix
def test_files_that_were_there_are_neither_lost_nor_exposed(path, folder, monkeypatch):
    monkeypatch.setenv("LANEWISE_CACHE_MB", "0")
    folder.mkdir(0o700)
    before = {"notes.txt": 0o644, "0" * 32: 0o600}
    for name, mode in before.items():
        (folder / name).write_text("mine")
        (folder / name).chmod(mode)
    with pytest.warns(UserWarning, match="left private"):
        lw.prepare(path, folder)
    assert folder.stat().st_mode & 0o777 == 0o700
    modes = {entry.name: entry.stat().st_mode & 0o777 for entry in folder.iterdir()}
    assert {name: modes.pop(name) for name in before} == before
    assert set(modes.values()) == {0o444}
    assert all((folder / name).read_text() == "mine" for name in before)


@posix
@pytest.mark.slow
def test_serving_neither_trims_nor_hides_what_was_prepared(path, folder, monkeypatch):
    lw.prepare(path, folder)
    before = {entry: entry.stat().st_mtime_ns for entry, _ in cache.entries()}
    monkeypatch.setenv("LANEWISE_CACHE_MB", "1")
    served(path)
    cache.write(cache.digest("much"), bytes(300_000))
    assert all(entry.stat().st_mtime_ns == time for entry, time in before.items())
    cache.write(prepared.STAMP, b"")
    assert all(entry.stat().st_mode & 0o777 == 0o444 for entry in before)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"cpus": "pentium"}, 'no level or processor "pentium"'),
        ({"precisions": "half"}, "precision must be"),
        ({"dimensions": {"batch": 2}}, 'no dimension "batch"'),
        ({"dimensions": {"ids:0": -1}}, "must be a size"),
        ({"outputs": [["z"]]}, 'no model has the tensors "z"'),
    ],
)
def test_bad_choices_are_refused(path, folder, choices, message):
    with pytest.raises(lw.InvalidInputError, match=message):
        lw.prepare(path, folder, **choices)


def test_the_command(path, folder, capsys, no_compiling):
    with pytest.raises(SystemExit) as stop:
        main(["prepare", str(path), "-o", str(folder), "--outputs", "rows,y", "--json"])
    assert not stop.value.code
    (build,) = json.loads(capsys.readouterr().out)["prepared"]
    assert (build["cpu"], build["programs"], build["gaps"]) == ("native", 2, [])
    with no_compiling():
        rows, _ = lw.InferenceSession(path).run(["rows", "y"], {"ids": IDS})
    np.testing.assert_array_equal(rows, WEIGHTS[IDS])
