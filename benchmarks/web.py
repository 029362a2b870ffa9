"""WebAssembly exports beside onnxruntime-web, in Node with one thread, and what each downloads.

npm install --prefix DIR onnxruntime-web
python -m benchmarks.web DIR [CASE]... [--out FILE]

The last three cases need `python -m benchmarks.vision_exports` first.
"""

import argparse
import functools
import json
import math
import subprocess
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np

from benchmarks import exports, harness, node, vision_zoo, zoo
from lanewise import demo

PEER = "onnxruntime-web"
# What a page fetches of it, for its smallest build.
_PEER_FILES = "ort.wasm.bundle.min.mjs", "ort-wasm-simd-threaded.wasm"
_WARMING_SECONDS = 0.3  # and two calls at least: V8 optimises the functions that it sees are hot
_REQUEST_SECONDS = 0.01  # far above the cost of a request to Node


def _zoo(name, make=None):
    return lambda: (zoo.MODELS[name].path, make() if make else zoo.MODELS[name].feeds())


def _vision(name):
    return lambda: (vision_zoo.exported_path(name), {"x": vision_zoo.pictures(name, 1)})


CASES = {
    "digits": lambda: (demo.MODEL, {"pictures": demo.scribble(7, np.random.default_rng(0))[None]}),
    **{name: _zoo(name) for name in ("silero-vad", "magika")},
    **{name: _zoo(name) for name in ("ocr-direction", "ocr-detect", "ocr-recognise")},
    "minilm:1x32": _zoo("minilm", lambda: zoo.sentences(1, 32)),
    "minilm-int8:1x5": _zoo("minilm-int8"),
    "minilm-int8:1x128": _zoo("minilm-int8", lambda: zoo.sentences(1, 128)),
    **{name: _vision(name) for name in ("efficientnet_b0", "mobilenet_v2-qdq", "resnet18-qdq")},
}


def _setup(exported, peer, arrays, count, threads):
    process = node.Node(exported, peer)
    process.run(arrays)
    end = time.perf_counter() + _WARMING_SECONDS
    while time.perf_counter() < end:
        process.repeat(max(count, 2))
    return functools.partial(process.repeat, count)


def _megabytes(*paths):
    """As a web server would compress them."""
    return f"{sum(len(zlib.compress(path.read_bytes(), 1)) for path in paths) / 1e6:.2f}"


def _trial(exported, peer, arrays):
    """How far our first output is from the peer's, and how many calls fill a request."""
    ours = node.Node(exported)
    got, expected = (
        process.run(arrays)[0].astype(float) for process in (ours, node.Node(exported, peer))
    )
    start = time.perf_counter()
    ours.repeat(2)
    count = math.ceil(2 * _REQUEST_SECONDS / (time.perf_counter() - start))
    return np.linalg.norm(got - expected) / np.linalg.norm(expected), count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("packages", type=Path, help=f"the folder that has node_modules/{PEER}")
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--out", type=Path, help="a Markdown file for the results")
    options, rows = parser.parse_args(), []
    package = options.packages.resolve() / "node_modules" / PEER
    with harness.Race() as race, tempfile.TemporaryDirectory() as folder:
        for case in options.cases:
            path, feeds = CASES[case]()
            exported = exports.export_for(feeds, path, folder, "wasm32")
            arrays = [feeds[tensor.name] for tensor in exported.inputs]
            peers = {harness.OURS: (), PEER: (package / "dist" / "ort.node.min.mjs", path)}
            distance, count = _trial(exported, peers[PEER], arrays)
            setups = {
                name: functools.partial(_setup, exported, peer, arrays, count)
                for name, peer in peers.items()
            }
            result = race.run(f"{case}, {count} calls", 1, setups)
            times = (harness.duration(result.seconds[name] / count) for name in peers)
            sizes = _megabytes(*exported.paths[:2]), _megabytes(path)
            rows.append([case, *times, f"{result.speedup:.2f}x", f"{distance:.0e}", *sizes])
    header = ["Case", "Lanewise", PEER, "Speed", "Distance", "Export, MB", "ONNX file, MB"]
    runtime = _megabytes(*(package / "dist" / name for name in _PEER_FILES))
    version = json.loads((package / "package.json").read_text("utf-8"))["version"]
    engine = subprocess.check_output(["node", "--version"], text=True).strip()
    parts = (
        f"{harness.machine().partition(';')[0]}; Node {engine}, {PEER} {version}, one thread.",
        harness.summary(race.results),
        harness.markdown(header, rows),
        f"Sizes are after deflate. Beside the ONNX file, {PEER} needs {runtime} MB of its own. "
        "The distance is that of the first outputs, in L2 over the norm.",
    )
    print(text := "\n\n".join(parts))
    if options.out:
        options.out.write_text(text + "\n", "utf-8")


if __name__ == "__main__":
    main()
