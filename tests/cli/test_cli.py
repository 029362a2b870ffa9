import json
import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from support.helpers import model, shared_file

import lanewise as lw
from lanewise import demo

X = np.array([[1, 3, 2], [-1, -2, -1]], np.float32)
GRAPH = """g (float[batch, 3] x, int64 n) => (float[batch, 3] file) {
    shift = Cast<to = 1>(n) sum = Add(x, shift) file = Softmax(sum) }"""
EXPECTED = np.exp(X) / np.exp(X).sum(1, keepdims=True)


@pytest.fixture
def cli(invoke):
    """Runs a command beside m.onnx and x.npy."""
    Path("m.onnx").write_bytes(model(GRAPH))
    np.save("x.npy", X)
    return invoke


def test_the_demo_reads_its_digits(cli, rng):
    assert re.search("[78] of 8 are right", cli("demo"))
    digits = rng.integers(10, size=500)
    pictures = np.stack([demo.scribble(digit, rng) for digit in digits])
    (guesses,) = lw.InferenceSession(demo.MODEL).run(["digits"], {"pictures": pictures})
    assert np.mean(guesses[:, 0] == digits) > 0.97


@pytest.mark.parametrize(
    "inputs",
    ["x=x.npy n=2", "x.npy n=n.npy", "n.pb x.pb", "both.npz", "x=both.npz n=2", "odd=x.npy n=2",
     "x=[[1,3,2],[-1,-2,-1]] n=0"],
)  # fmt: skip
def test_run_reads_every_form_of_input(cli, inputs):
    np.save("n.npy", np.int64(2))
    np.savez_compressed("both.npz", n=np.int64(2), x=X)
    np.save("odd=x.npy", np.asfortranarray(X.astype(">f4")))
    for name, array in (("x", X), ("n", np.array(2, np.int64))):
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), f"{name}.pb")
    assert "float32[2, 3]" in cli(f"run m.onnx {inputs} --out y.npz")
    np.testing.assert_allclose(np.load("y.npz")["file"], EXPECTED, rtol=1e-6)


@pytest.mark.parametrize(
    "text", ["café\nb\n[red]c", "\ufeffcafé\r\nb\r\n[red]c\r\n", " café \r\rb\r[red]c\r\r"]
)
def test_labels_read_right_however_they_were_saved(cli, text):
    Path("labels.txt").write_bytes(text.encode())
    command = "run m.onnx x.npy n=0 --labels labels.txt --top 2"
    top = cli(f"{command} --json")["outputs"][0]["top"]
    assert [[entry["label"] for entry in row] for row in top] == [
        ["b", "[red]c"],
        ["café", "[red]c"],
    ]
    assert "[red]c" in cli(command)


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("run absent.onnx", 1, 'cannot read "absent.onnx"'),
        ("inspect x.npy", 1, "not an ONNX"),
        ("run m.onnx x.npy", 1, 'input "n" is missing'),
        ("run m.onnx y=x.npy", 1, 'no input "y"'),
        ("run m.onnx x=absent.npy", 1, 'cannot read "absent.npy": No such file'),
        ("run m.onnx x=bad.npz", 1, 'cannot read "bad.npz"'),
        ("run m.onnx x=pickled.npy", 1, "Object arrays cannot be loaded"),
        ("run m.onnx x=x.npy x=x.npy", 1, '"x" is given twice'),
        ("run m.onnx x.npy x.npy", 1, 'input "n" must be int64, but it is float32'),
        ("run m.onnx x.npy n=0 --labels two.txt", 1, '2 labels.*"file" has 3'),
        ("run m.onnx x.npy n=0 --labels x.npy", 1, "must be saved as UTF-8"),
        ("run m.onnx x.npy n=0 -o absent/y.npz", 1, r'"absent.y\.npz": '),
        ("run m.onnx x.npy n=0 -o m.onnx", 2, r"must end in \.npz"),
        ("profile m.onnx --dim length=3", 1, 'names are "batch"'),
        ("profile m.onnx --dim batch=99999999999999", 1, "does not fit in memory"),
        ("bench m.onnx --against litert", 1, "litert does not read onnx"),
        ("inspect m.onnx --assembly 99", 2, "there are . steps"),
        ("run", 2, "MODEL"),
        ("walk", 2, "walk"),
    ],
)
def test_an_error_is_one_line(cli, command, status, message):
    Path("bad.npz").write_bytes(b"PK\3\4 and no more")
    Path("two.txt").write_text("a\nb\n")
    np.save("pickled.npy", np.array([{}]))
    assert re.search(message, cli(command, status=status))


def test_a_failed_write_keeps_the_old_file(cli, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    Path("y.npz").write_text("old")
    monkeypatch.setattr(np, "save", full_disk)
    assert "No space left" in cli("run m.onnx x.npy n=0 -o y.npz", status=1)
    assert sorted(os.listdir()) == ["m.onnx", "x.npy", "y.npz"]
    assert Path("y.npz").read_text() == "old"


def test_an_image_is_read_as_a_viewer_shows_it(cli, rng):
    def fed(declared, arguments):
        Path("i.onnx").write_bytes(
            model(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}")
        )
        cli(f"run i.onnx {arguments} -o y.npz")
        return np.load("y.npz")["y"]

    pixels = rng.integers(256, size=(4, 6, 3), dtype=np.uint8)
    gray, turned = pixels[..., 0], Image.Exif()
    turned[0x0112] = 6  # "turn right to view"
    Image.fromarray(np.rot90(pixels)).save("turned.png", exif=turned)
    Image.fromarray(gray.astype(np.uint16) * 257).save("deep.png")
    Image.new("RGBA", (9, 9)).save("clear.png")
    np.testing.assert_array_equal(fed("uint8[N, H, W, 3]", "turned.png"), pixels[None])
    np.testing.assert_allclose(
        fed("float[1, 3, H, W]", "turned.png --mean 0.1,0.2,0.3 --std 2")[0].transpose(1, 2, 0),
        (pixels / 255 - [0.1, 0.2, 0.3]) / 2,
        atol=1e-7,
    )
    np.testing.assert_array_equal(fed("int8[1, 4, 6]", "deep.png")[0], gray.astype(int) - 128)
    np.testing.assert_array_equal(fed("float[2, 5]", "clear.png"), np.ones((2, 5)))
    assert "needs a height" in cli("run m.onnx n=clear.png", status=1)


def test_a_tflite_model_tells_a_person_from_none(cli):
    path = shared_file("tflite/tflm/person_detect.tflite")
    for picture, expected in (("person", 1), ("no_person", 0)):
        # The samples hold the model's signed bytes, so turn them back into ordinary pixels.
        signed = Image.open(shared_file(f"tflite/samples/{picture}.bmp")).convert("L")
        signed.point(lambda byte: byte ^ 128).save("picture.png")
        report = cli("run --top 1 --json", path, "picture.png")
        assert report["outputs"][0]["top"][0][0]["index"] == expected


def test_inspect_describes_the_model_and_its_plan(cli):
    report = cli("inspect --json --dim batch=100", demo.MODEL)
    assert report["inputs"] == [
        {"name": "pictures", "type": "tensor(float)", "shape": ["batch", 16, 16]}
    ]
    assert (report["operators"]["Gemm"], report["parameters"]) == (2, 257 * 64 + 65 * 10 + 1)
    assert report["plan"]["arena_bytes"] >= 100 * 64 * 4
    read, lowered, fused = (
        cli(f"inspect m.onnx --after {name} --json")["graph"] for name in ("read", "lower", "fuse")
    )
    assert [row["outputs"] for row in read] == [["shift"], ["sum"], ["file"]]
    assert len(fused) < len(lowered)
    assert "ret" in cli("inspect m.onnx --assembly 0")


def test_inspect_prints_the_graph_after_each_rewrite(cli):
    text = """g (float[N, 8] x) => (float[N, 8] y) <int64[1] last = {1}> {
        top = ReduceMax(x, last)  low = Sub(x, top)  e = Exp(low)
        sum = ReduceSum(e, last)  y = Div(e, sum) }"""
    Path("s.onnx").write_bytes(model(text))
    first, *_, last = cli("inspect s.onnx --after rewrite --json --dim N=5")["rewrites"]
    orders = [[line["operator"] for line in found["graph"]] for found in (first, last)]
    assert orders == [["ReduceMax", "Sub", "Exp", "ReduceSum", "Div"], ["Softmax"]]
    assert f"After {last['after']}:" in cli("inspect s.onnx --after rewrite --dim N=5")


def test_inspect_says_what_is_unsupported_and_keeps_names_as_text(cli):
    text = 'g (float[1] "\x1b[2J") => (float[1] y) { y = com.microsoft.Foo("\x1b[2J") }'
    Path("u.onnx").write_bytes(model(text))
    shown = cli("inspect u.onnx")
    assert re.search("Cannot run: .*com.microsoft.Foo", shown)
    assert "\x1b" not in shown


def test_inspect_names_the_operator_that_needs_an_npu(cli):
    report = cli("inspect --json", shared_file("tflite/tflm/person_detect_vela.tflite"))
    assert "ethos-u" in report["unsupported"][0]


def test_profile_shares_out_the_time_and_writes_a_trace(cli):
    report = cli("profile --json --dim batch=8 --seconds 0 -t 1 --trace t.json", demo.MODEL)
    assert sum(row["share"] for row in report["rows"]) == pytest.approx(1)
    flops = max(row["flops_per_second"] * row["seconds"] for row in report["rows"])
    assert flops == pytest.approx(2 * 8 * 256 * 64)
    events = json.loads(Path("t.json").read_text())
    assert {event["name"] for event in events} == {row["name"] for row in report["rows"]}
    assert "GFLOP/s" in cli("profile m.onnx --seconds 0 -t 1")


def test_bench_times_both_runtimes(cli):
    pytest.importorskip("onnxruntime")
    report = cli("bench m.onnx x.npy --against onnxruntime --seconds 0.01 --json")
    assert report["inputs"] == {"x": [2, 3], "n": []}
    ours, theirs = report["runtimes"].values()
    assert 0 < ours["p50_seconds"] <= ours["p90_seconds"] <= ours["p99_seconds"]
    assert report["speedup"] == theirs["p50_seconds"] / ours["p50_seconds"]


def test_compare_names_the_first_tensor_that_parts(cli):
    pytest.importorskip("onnxruntime")
    assert "All 3 tensors agree" in cli("compare m.onnx")
    text = """g (float[50] x) => (float[50] y) {
        same = Neg(x) noise = RandomUniformLike<seed = 1.0>(same) y = Add(noise, x) }"""
    Path("r.onnx").write_bytes(model(text, opset=17))
    first = cli("compare r.onnx --json", status=3)["first_difference"]
    assert first["tensor"] == "noise"
    assert 0.1 < first["absolute"] < 1


def test_compare_runs_beside_litert(cli):
    pytest.importorskip("ai_edge_litert")
    report = cli("compare --json", shared_file("tflite/mlperf_tiny/pretrainedResnet.tflite"))
    assert (report["agree"], report["tensors_compared"]) == (True, 16)


def test_clearing_the_cache_spares_other_files(cli, monkeypatch):
    monkeypatch.setenv("LANEWISE_CACHE_DIR", os.getcwd())
    lw.cache.write(lw.cache.digest("entry"), b"code")
    assert cli("cache --json")["entries"] == 1
    assert "Removed 1 " in cli("cache clear")
    assert sorted(os.listdir()) == ["m.onnx", "x.npy"]


@pytest.mark.slow
def test_every_verb_works_from_a_wheel_with_no_peer(tmp_path):
    venv.create(tmp_path / "env")
    programs = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["LANEWISE_CACHE_DIR"] = str(tmp_path / "cache")

    def run(*command, status=0):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    pip = [sys.executable, "-m", "pip"]
    run(*pip, "wheel", "--no-deps", Path(__file__).parents[2])
    run(*pip, "--python", programs / "python", "install", "--no-compile", *tmp_path.glob("*.whl"))
    (digits,) = tmp_path.glob("env/**/lanewise/demo/digits.onnx")
    assert (digits.parents[1] / "py.typed").exists()
    np.save(tmp_path / "seven.npy", demo.scribble(7, np.random.default_rng(0))[None])
    lanewise = programs / "lanewise"
    assert "are right" in run(lanewise, "demo")
    assert (
        json.loads(run(lanewise, "run", digits, "seven.npy", "--json"))["outputs"][1]["first"][0]
        == 7
    )
    assert "LogSoftmax" in run(programs / "python", "-m", "lanewise", "inspect", digits)
    assert "Runs per second" in run(lanewise, "bench", digits, "--seconds", "0.1")
    assert "Gemm" in run(lanewise, "profile", digits, "--seconds", "0.1")
    assert "pip install onnxruntime" in run(lanewise, "compare", digits, status=1)
    assert "net.h" in run(lanewise, "export", digits, "--dim", "batch=1")
    assert "Removed" in run(lanewise, "cache", "clear")
