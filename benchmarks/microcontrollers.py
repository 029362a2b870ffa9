"""Emulated instructions and memory of exported models. These are instructions, not cycles.

python -m benchmarks.microcontrollers [--target TARGET]... [--out FILE] [MODEL]...

By default it takes the MLPerf Tiny models and two recurrent ones from the folder that
LANEWISE_TEST_DATA names.
"""

import argparse
import math
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import emulators, harness
from lanewise.formats import files

MLPERF_TINY = ("kws_ref_model", "vww_96_int8", "pretrainedResnet_quant", "ad01_int8")
RECURRENT = ("gru_f32", "bilstm_f32")
# For each layer, the axis of its weights along which the output channels lie.
_CHANNELS = {"tflite.CONV_2D": 0, "tflite.FULLY_CONNECTED": 0, "tflite.DEPTHWISE_CONV_2D": 3}
_ALLOCATIONS = """
import sys
from tflite_micro.python.tflite_micro import runtime
runtime.Interpreter.from_bytes(sys.stdin.buffer.read(), arena_size=1 << 24).print_allocations()
"""


def multiply_accumulates(content: bytes) -> int:
    """Those of a TFLite model's convolutions and dense layers, from the shapes in its file.

    With a loop it is 0, for unknown.
    """
    total = 0
    for node in files.load(content).graph.nodes:
        if node.operator == "Loop":
            return 0
        if node.operator in _CHANNELS:
            weights, out = node.attributes["takes"][1].shape, node.attributes["gives"][0].shape
            total += math.prod(out) * math.prod(weights) // weights[_CHANNELS[node.operator]]
    return total


def micro_arena_bytes(content: bytes) -> int:
    """What the tflite-micro wheel allocates. Only its native code prints this."""
    command = sys.executable, "-c", _ALLOCATIONS
    done = subprocess.run(command, input=content, capture_output=True, check=True)
    return int(re.findall(rb"allocation total (\d+)", done.stdout + done.stderr)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", type=Path, help="TFLite files")
    parser.add_argument("--target", action="append", choices=emulators.BOARDS)
    parser.add_argument("--out", type=Path, help="a Markdown file for the results")
    options = parser.parse_args()
    folder = Path(os.environ.get("LANEWISE_TEST_DATA", "."))
    names = [
        *(f"tflite/mlperf_tiny/{n}" for n in MLPERF_TINY),
        *(f"converted/{n}" for n in RECURRENT),
    ]
    paths = options.models or [folder / f"{name}.tflite" for name in names]
    targets = options.target or ["cortex-m0plus", "cortex-m4", "cortex-m55"]
    lacking = [*map(emulators.missing, targets), *(str(p) for p in paths if not p.exists())]
    if any(lacking):
        parser.error(f"needs {next(filter(None, lacking))}")
    rows = []
    for path in paths:
        content, rng = path.read_bytes(), np.random.default_rng(0)
        model, theirs = files.load(content), micro_arena_bytes(content)
        inputs = [
            rng.integers(-128, 128, model.metadata["shapes"][port.name]).astype(port.dtype.numpy)
            for port in model.graph.inputs
        ]
        for target in targets:
            with tempfile.TemporaryDirectory() as build:
                exported, (run,) = emulators.run(content, target, [inputs], build)
            work = multiply_accumulates(content)
            each = f"{run.instructions / work:.2f}" if work else ""
            sizes = exported.flash_bytes, exported.stack_bytes, exported.arena_bytes, theirs
            cells = path.stem, target, f"{run.instructions:,}", each
            rows.append([*cells, *(f"{size:,}" for size in sizes)])
            print(*rows[-1], flush=True)
    emulator = subprocess.check_output(["qemu-system-arm", "--version"], text=True).split()[3]
    title = f"Instructions counted by QEMU {emulator}, not cycles. Sizes are in bytes."
    header = ["Model", "Target", "Instructions", "Instructions per MAC", "Flash", "Stack", "Arena"]
    harness.write(options.out, title, harness.markdown([*header, "TFLite Micro's arena"], rows))


if __name__ == "__main__":
    main()
