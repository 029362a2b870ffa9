"""Exported objects on every target: in a C program here, under QEMU or in Node."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conformance.test_tflite_models import load, varied_inputs
from support.helpers import model, peer
from support.sums import convolved, scattered
from support.tflite_helpers import (
    T,
    assert_agree,
    circle,
    const,
    content,
    graph,
    micro,
    op,
    packed,
    schema,
)

from benchmarks import emulators, microcontrollers
from lanewise.export import export_model

pytestmark = pytest.mark.slow

MLPERF_TINY = [f"mlperf_tiny/{name}" for name in microcontrollers.MLPERF_TINY]
MAIN_TARGETS = ["host", "aarch64", "riscv32", "cortex-m4", "cortex-m55", "wasm32"]
# Target and float ABI. There is no compiler runtime here for RISC-V's software floats.
ALL = [
    *((name, None) for name in ("host", "x86-64-v2", "x86-64-v3", "x86-64-v4")),
    *((name, None) for name in ("aarch64", "aarch64-dotprod", "aarch64-i8mm")),
    *((name, None) for name in ("wasm32", *emulators.BOARDS)),
    *(("cortex-m4", "soft"), ("cortex-m55", "softfp"), ("cortex-m55", "soft"), ("riscv32", "hard")),
]


def needs(target):
    if lacking := emulators.missing(target):
        pytest.skip(f"needs {lacking}")


def run(source, target, calls, folder, **options):
    needs(target)
    exported, runs = emulators.run(source, target, calls, folder, **options)
    assert [call.status for call in runs] == [0] * len(calls)
    return exported, runs


def _wake_word():
    """With the logit as a second output: without the word, the probability is always 0."""
    tables = circle.Model.ModelT.InitFromPackedBuf(load("okay_nabu"))
    main = tables.subgraphs[0]
    codes = [tables.operatorCodes[item.opcodeIndex].builtinCode for item in main.operators]
    logits = main.operators[codes.index(schema("BuiltinOperator").LOGISTIC)].inputs
    main.outputs, tables.signatureDefs = [*main.outputs, *logits], None
    return packed(tables)


def _quantize():
    return content(graph(op("QUANTIZE", [T("float32", (3, 37))], T("int8", (3, 37), 0.01, 3))))


def _log_softmax():
    x, y = T("int8", (6, 37), 0.07, 3), T("int8", (6, 37), 1 / 16, 127)
    return content(graph(op("LOG_SOFTMAX", [x], y, "LogSoftmax")))


BUILT = {"wake_word": _wake_word, "log_softmax": _log_softmax}


@functools.cache
def case(name):
    """A model, its calls, and TFLite Micro's answers."""
    source = BUILT[name]() if name in BUILT else load(name)
    inputs = varied_inputs(source, np.random.default_rng(0), 100 if name == "wake_word" else 6)
    calls, theirs = [[x] for x in inputs], micro(source)
    return source, calls, [theirs(call) for call in calls]


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, target) for name in (*MLPERF_TINY, *BUILT) for target in MAIN_TARGETS),
        *((MLPERF_TINY[0], t) for t in ("x86-64-v2", "aarch64-dotprod", "cortex-m0plus")),
        *((MLPERF_TINY[0], t) for t in ("aarch64-i8mm", "cortex-m33")),
        ("tflm/trained_lstm_int8", "cortex-m55"),
        ("tflm/trained_lstm_int8", "cortex-m4"),
    ],
)
def test_integer_models_equal_tflite_micro(name, target, tmp_path):
    source, calls, expected = case(name)
    exported, runs = run(source, target, calls, tmp_path)
    for call, outputs in zip(runs, expected, strict=True):
        assert_agree(call.outputs, outputs)
    assert len({outputs[-1].tobytes() for outputs in expected}) > 1
    if target in ("cortex-m4", "cortex-m55"):  # memcpy and memset take up to four words more
        assert exported.stack_bytes * 0.8 <= runs[0].stack_bytes <= exported.stack_bytes + 16


@pytest.mark.parametrize("name", [*MLPERF_TINY, *BUILT])
def test_the_arena_is_no_larger_than_tflite_micros(name, tmp_path):
    source = case(name)[0]
    theirs = microcontrollers.micro_arena_bytes(source)
    for target in ("cortex-m4", "cortex-m55"):
        assert export_model(source, tmp_path, target=target).arena_bytes <= theirs


@pytest.mark.parametrize(("target", "most"), [("cortex-m4", 2.5), ("cortex-m55", 1)])
def test_instructions_per_multiply_accumulate(target, most, tmp_path):
    """A count, not a time: it is the same on every run and machine."""
    source, calls, _ = case(MLPERF_TINY[0])
    (call,) = run(source, target, calls[:1], tmp_path)[1]
    assert 1 / 16 < call.instructions / microcontrollers.multiply_accumulates(source) <= most


@pytest.mark.parametrize("activation", ["NONE", "RELU"])
def test_every_shift_of_a_channel_on_webassembly(activation, tmp_path, rng):
    """Each bias puts its channel near the point where it rounds the other way."""
    shifts = np.arange(1, 29)
    x, y = T("int8", (1, 9, 9, 3), 1.0, 0), T("int8", (1, 9, 9, 28), 1.0, 0)
    scales = 0.75 * 2.0**-shifts
    w = const(rng.integers(-2, 3, (28, 1, 1, 3)), "int8", scales)
    bias = const(rng.choice([-1.5, 0.5, 1.5], 28) / scales, "int32", scales)
    options = {"stride_h": 1, "stride_w": 1, "activation": activation}
    source = content(graph(op("CONV_2D", [x, w, bias], y, "Conv2D", **options)))
    values = [x.random(rng)]
    assert_agree(run(source, "wasm32", [values], tmp_path)[1][0].outputs, micro(source)(values))


def test_the_header_gives_scales_and_zero_points(tmp_path):
    header = export_model(_log_softmax(), tmp_path).header_path.read_text()
    lines = [line.split(maxsplit=2) for line in header.splitlines() if line.startswith("#define")]
    macros = {words[1]: words[-1] for words in lines}
    assert np.float32(macros["NET_INPUT0_SCALE"].removesuffix("f")) == np.float32(0.07)
    assert (macros["NET_OUTPUT0_ZERO_POINT"], macros["NET_OUTPUT0_SHAPE"]) == ("(127)", "{6, 37}")


@pytest.mark.parametrize("target", ["aarch64", "cortex-m4", "cortex-m55"])
def test_floats_are_quantized_as_in_tflite_micro(target, tmp_path, rng):
    source, x = _quantize(), rng.normal(0, 1, (3, 37)).astype("f")
    assert_agree(run(source, target, [[x]], tmp_path)[1][0].outputs, micro(source)([x]))


@pytest.mark.parametrize("target", ["aarch64", "cortex-m55", "wasm32"])
def test_a_float_model_agrees_with_tflite_micro(target, tmp_path):
    source, calls, expected = case("mlperf_tiny/pretrainedResnet")
    for call, outputs in zip(run(source, target, calls[:2], tmp_path)[1], expected, strict=False):
        assert_agree(call.outputs, outputs)


CORE = """g (float[5, 70] x, int64[5, 3] i, float[5, 3] u, int64[2, 2] j, float[2] v) => (
    float[5, 70] log_softmax, float[5, 70] softmax, float[5, 70] hardmax, int64[5, 1] argmax,
    float[5, 4] top, int64[5, 4] places, float[1, 70] largest, float[5, 1] product,
    float[5, 70] elements, float[5, 70] points, float[5, 70] ramp, float[5, 70] rounded
) {
    log_softmax = LogSoftmax(x)
    softmax = Softmax<axis = 0>(x)
    hardmax = Hardmax(x)
    argmax = ArgMax<axis = 1>(x)
    top, places = TopK(x, four)
    largest = ReduceMax(x, zero)
    product = ReduceProd(u, one)
    elements = ScatterElements<axis = 1, reduction = "add">(x, i, u)
    points = ScatterND(x, j, v)
    steps = Range(start, limit, delta)
    ramp = Add(x, steps)
    a = Floor(x)  b = Ceil(x)  c = Round(x)  size = Abs(x)  d = Sqrt(size)
    rounded = Sum(a, b, c, d)
}"""


@pytest.mark.parametrize(("target", "float_abi"), ALL)
def test_the_core_operators_agree_with_onnxruntime(target, float_abi, tmp_path, rng):
    bounds = dict(zip(("start", "limit", "delta"), np.float32([1, 36, 0.5]), strict=True))
    source = model(CORE, four=[4], zero=[0], one=[1], **bounds)
    x, u, v = (rng.normal(0, 3, shape).astype("f") for shape in ((5, 70), (5, 3), 2))
    i, j = rng.integers(-70, 70, (5, 3)), np.array([[4, 69], [0, -3]])
    feeds = {"x": x, "i": i, "u": u, "j": j, "v": v}
    (call,) = run(source, target, [[*feeds.values()]], tmp_path, float_abi=float_abi)[1]
    assert_agree(call.outputs, peer(source).run(None, feeds))


@pytest.mark.parametrize("target", ["aarch64", "cortex-m4", "cortex-m55", "wasm32"])
def test_nan_and_bad_indices_mean_the_same_everywhere(target, tmp_path, rng):
    source = model(
        """g (float[2, 9] x, float k, int32[2, 9] i) => (
        bool[2, 9] nan, bool[2, 9] less, float[2, 9] relu, float[2, 1] top, float[2, 9] put) {
        nan = IsNaN(x)  less = Less(x, k)  relu = Relu(x)  top = ReduceMax(x, one)
        put = ScatterElements<axis = 1>(x, i, x) }""",
        one=[1],
    )
    x, i = rng.normal(0, 1, (2, 9)).astype("f"), np.tile(np.arange(9, dtype="i4")[::-1], (2, 1))
    x[0, 2] = np.nan
    needs(target)
    calls = [[x, np.float32(0), indices] for indices in (i, i + 1)]
    good, bad = emulators.run(source, target, calls, tmp_path)[1]
    expected = np.isnan(x), x < 0, np.maximum(x, 0), x.max(1, keepdims=True), x[:, ::-1]
    assert_agree(good.outputs, expected)
    assert good.status == 0 < bad.status


def test_strided_copies_and_predicated_maths_on_helium(tmp_path, rng):
    text = """g (float[1, 3, 4, 5] x) => (float[1, 3, 6, 7] y, float[1, 3, 6, 7] z) {
        y = Pad<mode = "wrap">(x, pads)
        z = LpPool<p = 3, kernel_shape = [3, 3], pads = [2, 2, 2, 2]>(x) }"""
    source, x = model(text, 22, pads=[0, 0, 1, 1] * 2), rng.random((1, 3, 4, 5), "f")
    (call,) = run(source, "cortex-m55", [[x]], tmp_path)[1]
    assert_agree(call.outputs, peer(source).run(None, {"x": x}))


@pytest.mark.parametrize(("target", "float_abi"), ALL)
def test_integer_products_are_exact_for_every_run_of_depth(target, float_abi, tmp_path, rng):
    """Both signs of byte, zero points, and depths around each dot's."""
    ports, nodes, constants, inputs, expected = [], [], {}, [], []
    for n, depth in enumerate((1, 3, 4, 7, 16, 21, 70)):
        kind, rows, columns = ("int8", "uint8")[n % 2], *rng.integers(1, 8, 2)
        x = T(kind, (1, depth, rows, 2)).random(rng)
        w = T(("int8", "uint8")[n % 3 == 0], (columns, depth, 1, 1)).random(rng)
        constants |= {f"w{n}": w, f"a{n}": x.flat[0], f"b{n}": w.flat[0]}
        ports.append((f"{kind}{list(x.shape)} x{n}", f"int32[?, ?, ?, ?] y{n}"))
        nodes.append(f"y{n} = ConvInteger(x{n}, w{n}, a{n}, b{n})")
        centred = x.astype("i4") - x.flat[0], w[..., 0, 0].astype("i4") - w.flat[0]
        inputs.append(x)
        expected.append(np.einsum("nchw,mc->nmhw", *centred))
    takes, gives = (", ".join(side) for side in zip(*ports, strict=True))
    source = model(f"g ({takes}) => ({gives}) {{ {' '.join(nodes)} }}", **constants)
    (call,) = run(source, target, [inputs], tmp_path, float_abi=float_abi)[1]
    assert_agree(call.outputs, expected)


@pytest.mark.parametrize("target", ["x86-64-v3", "aarch64", "cortex-m4", "cortex-m55", "wasm32"])
def test_convolutions_with_few_maps_are_exact(target, tmp_path, rng):
    """From planes tap by tap, with fed weights, depthwise, and from pixels with a folded step."""
    text = """g (float[1, 32, 6, 19] x, float[32, 2, 3, 4] fed, float[1, 4, 5, 64] pixels)
        => (few, wider, each, folded) {
        few = Conv<pads = [1, 3, 1, 3]>(x, a)
        wider = ConvTranspose<strides = [2, 3]>(x, fed)
        each = Conv<group = 32, pads = [1, 1, 1, 1]>(x, b)
        turned = Transpose<perm = [0, 3, 1, 2]>(pixels)  folded = Conv(turned, c) }"""
    given = (1, 32, 6, 19), (32, 2, 3, 4), (1, 4, 5, 64)
    shapes = *given, (1, 32, 3, 3), (32, 1, 3, 3), (2, 64, 3, 3)
    x, fed, pixels, a, b, c = (np.float32(rng.integers(-9, 10, shape)) for shape in shapes)
    (call,) = run(model(text, a=a, b=b, c=c), target, [[x, fed, pixels]], tmp_path)[1]
    expected = (
        convolved(x, a, pads=[1, 3, 1, 3]),
        scattered(x, fed, 1, [2, 3], [1, 1], [0] * 4, [0, 0]),
        convolved(x, b, 32, pads=[1] * 4),
        convolved(np.moveaxis(pixels, -1, 1), c),
    )
    for got, wanted in zip(call.outputs, expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m55"])
def test_the_example_firmware_reads_its_digit(target):
    needs(target)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = "sh", emulators.FIRMWARE / "run.sh", target
    printed = subprocess.check_output(command, env=os.environ | {"PATH": path}, text=True)
    assert printed.endswith("I read a 7.\n")


@pytest.mark.parametrize("target", ["host", "cortex-m33"])
def test_cmake_builds_a_program_with_two_exports(target, tmp_path):
    """Without the file's flags, the cross-compiler's code would not link with the objects."""
    needs(target)
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")
    for name, operator in (("net", "Neg"), ("other", "Relu")):
        source = model(f"g (float[1] x) => (float[1] y) {{ y = {operator}(x) }}")
        export_model(source, tmp_path / f"my {name}", target=target, name=name)
    (tmp_path / "main.c").write_text("""
        #include "net.h"
        #include "other.h"
        static _Alignas(NET_ARENA_ALIGNMENT) char arena[NET_ARENA_BYTES + OTHER_ARENA_BYTES];
        int main(void) {
            float x = -7, y, z;
            return net_run(arena, &x, &y) || other_run(arena, &y, &z) ? 1 : z;
        }""")
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.13)
        project(app C)
        include("my net/net.cmake")
        include("my net/net.cmake")
        include("my other/other.cmake")
        add_executable(app main.c)
        target_link_libraries(app PRIVATE lanewise::net lanewise::other)""")
    cross = "SYSTEM_NAME=Generic", "C_COMPILER=arm-none-eabi-gcc", "C_FLAGS=--specs=nosys.specs"
    settings = [f"-DCMAKE_{setting}" for setting in cross if target != "host"]
    for arguments in (["-B", "build", *settings], ["--build", "build"]):
        subprocess.run(["cmake", *arguments], cwd=tmp_path, check=True)
    if target == "host":
        assert subprocess.run(tmp_path / "build" / "app").returncode == 7
