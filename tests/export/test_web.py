"""The JavaScript module of a WebAssembly export in Node, and the example page in Chromium."""

import contextlib
import http.client
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.helpers import model, peer
from support.tflite_helpers import T, content, graph, op

from benchmarks import emulators
from lanewise.export import export_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(emulators.missing("wasm32")), reason="needs Node 20.16 or later"),
]

PICK = model(
    """g (float[2, 3] x, int64[1] i, uint8[2] b) => (float[1, 3] y, uint8[2] c) {
        [pick] y = Gather(x, i)  c = Identity(b) }"""
)


def script(folder, text):
    """What the text leaves in `result`."""
    (folder / "main.mjs").write_text(f"""
        import {{ load }} from "./net.mjs";
        import fs from "node:fs";
        const failure = async (call) => {{
            try {{ await call() }} catch (error) {{ return String(error) }} }};
        let result; {text}; console.log(JSON.stringify(result));""")
    return json.loads(subprocess.check_output(["node", "main.mjs"], cwd=folder, timeout=60))


def test_inputs_are_checked_and_outputs_are_the_callers_own(tmp_path):
    export_model(PICK, tmp_path, target="wasm32")
    text = """
        const net = await load(), x = Float32Array.of(0, 1, 2, 3, 4, 5);
        const good = { x: { data: x, dims: [2, 3] }, i: [1], b: Uint8ClampedArray.of(7, 8) };
        const first = net.run(good), second = net.run({ x, i: BigInt64Array.of(0n), b: [1, 2] });
        const changes = [{ i: undefined }, { x: x.subarray(1) }, { x: { data: x, dims: [3, 2] } },
            { x: new Int32Array(6) }, { b: [1, 256] }, { i: [0.5] }, { b: [1, "2"] }, { i: [2] }];
        const failures = changes.map((change) => failure(() => net.run({ ...good, ...change })));
        result = [[first, second, net.run(good)].map(({ y, c }) => [...y.data, ...c.data]),
            first.y.dims, await Promise.all(failures)]"""
    values, dims, failures = script(tmp_path, text)
    assert (values, dims) == ([[3, 4, 5, 7, 8], [0, 1, 2, 1, 2], [3, 4, 5, 7, 8]], [1, 3])
    causes = '"i" is missing', "6 elements", "shape [2,3]", "a Float32Array", "element 1 of"
    causes += "not a value of int64", "not a value of uint8", '"pick"'
    assert all(cause in failure for cause, failure in zip(causes, failures, strict=True))


def test_each_kind_of_source_loads_and_shows_the_quantization(tmp_path):
    source = content(graph(op("QUANTIZE", [T("float32", (2,))], T("int8", (2,), 0.5, 3))))
    export_model(source, folder := tmp_path / "a #b%20", target="wasm32")
    text = """
        const bytes = fs.readFileSync("net.wasm"), empty = bytes.subarray(0, 8);
        const sources = [undefined, "net.wasm", bytes, new WebAssembly.Module(bytes),
            Promise.resolve(new Response(bytes))];
        const nets = await Promise.all(sources.map((source) => load(source)));
        const [[x], [y]] = [nets[0].inputs, nets[0].outputs];
        result = [nets.map((net) => [...net.run({ [x.name]: [1, -4] })[y.name].data]),
            [y.type, y.scale, y.zeroPoint], await failure(() => load(empty)),
            await failure(() => load(new Response("", { status: 404 })))]"""
    values, output, foreign, absent = script(folder, text)
    assert (values, output) == ([[5, -5]] * 5, ["int8", 0.5, 3])
    assert "not exported by Lanewise" in foreign
    assert "404" in absent


def test_names_stay_text(tmp_path):
    name, proto = '</script>`${x}"\\\u2028é*/', onnx.load_from_string(PICK)
    proto.graph.input[0].name = proto.graph.node[0].input[0] = name
    proto.graph.output[0].name = proto.graph.node[0].output[0] = "__proto__"
    export_model(proto.SerializeToString(), tmp_path, target="wasm32")
    text = """
        const net = await load(), { name } = net.inputs[0];
        const given = net.run({ [name]: [0, 1, 2, 3, 4, 5], i: [1], b: [0, 0] });
        result = [name, Object.keys(given), [...given.__proto__.data]]"""
    assert script(tmp_path, text) == [name, ["__proto__", "c"], [3, 4, 5]]


def test_the_kernels_of_processors_with_caches_run_with_32_bit_sizes(tmp_path, rng):
    """Winograd's convolution, attention, and large weights that are held in 16 bits."""
    text = """g (float[1, 32, 21, 22] x, float[1, 2, 37, 24] q, float[27, 300] a) => (y, z, p) {
        y = Conv(x, w)  z = Attention(q, q, q)  p = MatMul(a, b) }"""
    shapes = (1, 32, 21, 22), (1, 2, 37, 24), (27, 300), (35, 32, 3, 3), (300, 203)
    x, q, a, w, b = (rng.standard_normal(shape, "f") for shape in shapes)
    source = model(text, w=w, b=(b.view("u4") & 0xFFFF0000).view("f"))
    (run,) = emulators.run(source, "wasm32", [[x, q, a]], tmp_path)[1]
    expected = peer(source).run(None, {"x": x, "q": q, "a": a})
    for pair in zip(run.outputs, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5 * np.abs(pair[1]).max())


def test_many_large_weights_end_below_the_stack_and_the_arena(tmp_path, rng):
    weights = {f"w{n}": rng.integers(-99, 99, (32769, 2), np.int32) for n in range(12)}
    rows = " ".join(f"r{name} = Gather({name}, i)" for name in weights)
    text = f"""g (int64[32769] i) => (y) {{ {rows}
        every = Concat <axis = 0> (r{", r".join(weights)}) y = CumSum(every, zero) }}"""
    source, at = model(text, zero=np.array(0), **weights), np.arange(32769)
    (run,) = emulators.run(source, "wasm32", [[at]], tmp_path)[1]
    expected = np.concatenate([table[at] for table in weights.values()]).cumsum(0)
    np.testing.assert_array_equal(run.outputs[0], expected)


@contextlib.contextmanager
def _server(*command, says):
    """Gives the port that the command prints."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | {"PATH": path}}
    with subprocess.Popen(command, **options) as process:
        try:
            matches = (re.search(rf"{says} port (\d+)", line) for line in process.stdout)
            yield int(next(filter(None, matches))[1])
        finally:
            process.terminate()


@pytest.fixture
def browser(tmp_path):
    """Sends a WebDriver command to a headless Chromium."""
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    flags = ["headless", "no-first-run", "window-size=700,700", f"user-data-dir={tmp_path}/user"]
    off = "gpu", "quic", "background-networking", "component-update", "sync"
    flags += [f"disable-{name}" for name in off] + ["no-sandbox"] * (os.geteuid() == 0)
    flags += ["host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    options = {"binary": shutil.which("chromium"), "args": flags}
    with _server("chromedriver", "--port=0", says="successfully on") as port:

        def send(path, method="POST", **body):
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.request(method, f"/session{path}", json.dumps(body))
                response = connection.getresponse()
                assert response.status == 200, response.read()
                return json.load(response)["value"]

        session = send("", capabilities={"alwaysMatch": {"goog:chromeOptions": options}})
        try:
            yield lambda path, **body: send(f"/{session['sessionId']}/{path}", **body)
        finally:
            send(f"/{session['sessionId']}", "DELETE")


# Strokes, in pixels from the middle of the canvas. The 4 is small and off centre.
_DRAWINGS = {
    2: [[(-60, -60), (-20, -100), (40, -90), (50, -40), (-60, 100), (70, 95)]],
    4: [[(70, -100), (35, -45), (95, -45)], [(75, -100), (74, -10)]],
    7: [[(-60, -100), (0, -104), (65, -100), (20, -10), (-25, 105)]],
}


def test_the_example_page_reads_drawn_digits(browser, tmp_path):
    def evaluate(text):
        return browser("execute/sync", script=f"return {text}", args=[])

    def find(tag):
        return browser("element", using="tag name", value=tag)

    def draw(stroke):
        first, *rest = (
            {"type": "pointerMove", "origin": find("canvas"), "x": x, "y": y, "duration": 0}
            for x, y in stroke
        )
        down, up = ({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))
        steps = [first, down, *rest, up]
        browser("actions", actions=[{"type": "pointer", "id": "pen", "actions": steps}])

    page = shutil.copytree(emulators.FIRMWARE.with_name("web"), tmp_path / "web")
    with _server("sh", page / "run.sh", "0", says="127.0.0.1") as port:
        browser("url", url=f"http://127.0.0.1:{port}/")
        evaluate("import('./page.mjs').then(() => {})")
        for digit, strokes in _DRAWINGS.items():
            browser(f"element/{next(iter(find('button').values()))}/click")
            assert evaluate("document.querySelector('output').textContent") == ""
            for stroke in strokes:
                draw(stroke)
            assert evaluate("document.querySelector('output').textContent") == f"I read a {digit}."
            assert evaluate(f"document.querySelectorAll('meter')[{digit}].value") > 0.5
