"""Exporting: the files, the header, the refusals, and the object in a C program on this machine."""

import ctypes
import dataclasses
import json
import re
import shutil
import subprocess

import numpy as np
import onnx
import onnx.reference
import pytest
from support.helpers import model

import lanewise as lw
from benchmarks import emulators
from lanewise import cli, demo
from lanewise.export import export_model, libm, objects, targets
from lanewise.jit import compiler, llvm
from lanewise.jit.module import Source
from lanewise.jit.targets import host

RELU = model("g (float[n, 3] x) => (float[n, 3] y) { y = Relu(x) }")
GATHER = model(
    "g (float[5] x, int64[2] i) => (float[2] y) { [pick] y = Gather(x, i) }",
)


def needs(*tools):
    if lacking := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(lacking)}")


def on_host(content, calls, folder, **options):
    needs("cc")
    return emulators.run(content, "host", calls, folder, **options)[1]


def test_the_demo_reads_digits_from_c(tmp_path, rng):
    pictures = np.stack([demo.scribble(digit, rng) for digit in range(10)])
    (run,) = on_host(demo.MODEL, [[pictures]], tmp_path, dimensions={"batch": 10})
    scores, digits = onnx.reference.ReferenceEvaluator(str(demo.MODEL)).run(
        None, {"pictures": pictures}
    )
    assert run.status == 0
    np.testing.assert_allclose(run.outputs[0], scores, atol=1e-4)
    np.testing.assert_array_equal(run.outputs[1], digits, strict=True)


def test_a_failed_run_gives_a_code_whose_message_names_the_node(tmp_path):
    x = np.arange(5, dtype=np.float32)
    bad, good = on_host(GATHER, [[x, np.array([1, 5])], [x, np.array([-1, 2])]], tmp_path)
    assert (good.status, good.outputs[0].tolist()) == (0, [4, 2])
    messages = re.findall(r'^    "(.*)", \\$', (tmp_path / "net.h").read_text(), re.M)
    assert bad.status > 0
    assert "pick" in messages[bad.status]


def test_empty_repeated_and_constant_outputs(tmp_path):
    content = model(
        "g (float[0, 2] e, int8[1] idle, float x) => (float[0, 2] a, float b, float c, int32[2] d)"
        "{ a = Neg(e)  b = Identity(x)  c = Identity(x)  d = Identity(k) }",
        k=np.int32([7, 8]),
    )
    (run,) = on_host(content, [[np.zeros((0, 2), "f"), np.int8([0]), np.float32(3)]], tmp_path)
    assert [output.tolist() for output in run.outputs] == [[], 3, 3, [7, 8]]


@pytest.mark.parametrize(("tool", "language"), [("cc", "c99"), ("c++", "c++11")])
def test_names_stay_text_and_two_models_link_together(tool, language, tmp_path):
    needs(tool)
    name = 'a*/ "??/\\\n#error %s {x} é\x1b9'
    proto = onnx.load_from_string(GATHER)
    proto.graph.input[0].name = proto.graph.node[0].input[0] = proto.graph.node[0].name = name
    export_model(proto.SerializeToString(), tmp_path)
    export_model(RELU, tmp_path, name="Other", dimensions={"x:0": 2})
    source = tmp_path / ("main.c" if tool == "cc" else "main.cpp")
    source.write_text("""
        #include <stdio.h>
        #include "net.h"
        #include "Other.h"
        static double arena[OTHER_ARENA_BYTES / 8];
        int main(void) {
            const char *messages[NET_ERROR_COUNT + 1] = NET_ERROR_MESSAGES;
            int shape[] = OTHER_INPUT0_SHAPE;
            Other_input0_t x[OTHER_INPUT0_ELEMENTS] = {-1, 2}, y[6];
            Other_init(arena);
            Other_run(arena, x, y);
            printf("%s|%s|", NET_INPUT0_NAME, messages[0]);
            printf("%d %d|%g %g", shape[0], shape[1], y[0], y[1]);
        }""")
    flags = f"-std={language}", "-Wall", "-Wextra", "-pedantic", "-Werror"
    subprocess.run(
        [tool, *flags, source, "net.o", "Other.o", "-o", "main"], cwd=tmp_path, check=True
    )
    assert subprocess.check_output(tmp_path / "main").decode() == f"{name}|no error|2 3|0 2"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("(float[3] x) => (int64[1, ?] y) { [where] y = NonZero(x) }", 'NonZero node "where"'),
        (
            "(float[6] x, int64[2] s) => (float[?, ?] y) { [r] y = Reshape(x, s) }",
            'node "r".*advance',
        ),
        ("(float[2] x) => (string[2] y) { [text] y = Cast<to = 8>(x) }", 'Cast node "text"'),
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", '"x" holds strings'),
        ("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }", "sequence"),
        ("(seq(float[2]) x) => (int64 y) { y = SequenceLength(x) }", 'input "x"'),
    ],
)
def test_a_model_without_fixed_shapes_is_refused_and_earlier_files_stay(text, words, tmp_path):
    export_model(GATHER, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(lw.UnsupportedError, match=words):
        export_model(model(f"g {text}"), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dimensions": {}}, 'need a size.*"n"'),
        ({"dimensions": {"m": 1}}, 'no dimension "m".*"n"'),
        ({"dimensions": {"n": -1}}, "must be a size"),
        ({"name": "../net"}, "the name must be"),
        ({"name": "net\n"}, "the name must be"),
        ({"target": "z80"}, "no target.*cortex-m4"),
        ({"target": "cortex-m0plus", "float_abi": "hard"}, "use soft"),
        ({"target": "riscv32", "dimensions": {"n": 100_000_000}}, "2 GiB|limit|memory"),
    ],
)
def test_bad_arguments_are_refused(options, words, tmp_path):
    with pytest.raises(lw.LanewiseError, match=words):
        export_model(RELU, tmp_path / "new", **{"dimensions": {"n": 1}} | options)
    assert not any(tmp_path.iterdir())


def test_nothing_is_replaced_unless_both_files_can_be(tmp_path):
    (tmp_path / "net.o").write_text("earlier")
    (tmp_path / "net.h").mkdir()
    with pytest.raises(lw.InvalidInputError, match="folder"):
        export_model(GATHER, tmp_path)
    assert (tmp_path / "net.o").read_text() == "earlier"


def test_the_command_reports_the_memory(tmp_path, capsys):
    options = "--target", "cortex-m4", "--float-abi", "softfp", "--dim", "batch=1", "--json"
    with pytest.raises(SystemExit) as ended:
        cli.main(["export", str(demo.MODEL), "--name", "digits", "-o", str(tmp_path), *options])
    report, header = json.loads(capsys.readouterr().out), (tmp_path / "digits.h").read_text()
    weights = sum(
        onnx.numpy_helper.to_array(t).nbytes for t in onnx.load(demo.MODEL).graph.initializer
    )
    assert not ended.value.code
    assert weights < report["flash_bytes"] < (tmp_path / "digits.o").stat().st_size
    assert f"DIGITS_ARENA_BYTES {report['arena_bytes']}\n" in header
    assert "-mfloat-abi=softfp" in header


@pytest.mark.parametrize("target", targets.NAMES)
def test_every_target_exports_without_tools_and_has_no_writable_data(target, tmp_path):
    """The product of two constants is folded here, although it is planned for the target."""
    content = model(
        """g (int8[2, 20] x) => (int32[2, 5] y) {
            p = MatMulInteger(x, w)  q = MatMulInteger(k, w)  y = Add(p, q) }""",
        w=np.ones((20, 5), np.int8),
        k=np.ones((2, 20), np.int8),
    )
    code = export_model(content, tmp_path, target=target).object_path.read_bytes()
    assert np.full(10, 20, "<i4").tobytes() in code
    sections = [] if target == "wasm32" else llvm.section_sizes(code)  # its memory is all one
    assert not [name for name, size in sections if size and re.match(r"\.s?(data|bss)", name)]


@pytest.mark.parametrize("name", libm.FUNCTIONS)
def test_the_private_maths_functions_are_exact(name, rng):
    dtype = libm.FUNCTIONS[name][1].numpy
    text = libm.definitions([name], host()).replace("internal ", "").replace(f"@{name}", "@own")
    kind = np.ctypeslib.as_ctypes_type(dtype)
    library = compiler.load(Source("own", text + "attributes #0 = { nounwind }", host(), (), ()))
    function = ctypes.CFUNCTYPE(kind, kind)(library.address)
    edges = [0.0, -0.0, np.inf, -np.inf, np.nan, *np.finfo(dtype).smallest_subnormal * np.arange(9)]
    values = np.concatenate(
        [np.frombuffer(rng.bytes(40000), dtype), edges, np.arange(-40, 40) / 4], dtype=dtype
    )
    with np.errstate(invalid="ignore"):
        expected = getattr(np, name.removesuffix("f").replace("roundeven", "rint"))(values)
    got = np.array([function(value) for value in values], dtype)
    np.testing.assert_array_equal(got, expected)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(got)].all()


def test_a_fault_in_llvm_is_an_error_and_not_the_end_of_the_process():
    target = dataclasses.replace(host(), triple="riscv32-unknown-elf", features=frozenset())
    unselectable = """define void @f() #0 { call void @llvm.x86.sse2.pause() ret void }
        attributes #0 = { nounwind }"""
    with pytest.raises(lw.UnsupportedError, match="LLVM could not compile"):
        objects.compile_module(unselectable, target)
