"""Exported objects beside a session with one thread, on this machine.

python -m benchmarks.exports [MODEL[:CASE]]... [--out FILE]

Both take the level in LANEWISE_CPU, if that is set.
"""

import argparse
import ctypes
import functools
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import contestants, harness, models
from lanewise.dtypes import UINT8
from lanewise.export import export_model
from lanewise.formats import files
from lanewise.jit import llvm
from lanewise.model.constants import aligned_zeros

MODELS = (
    *("minilm:1x32", "minilm-int8:1x5", "magika:1", "silero-vad:1", "ocr-detect:1x160x320"),
    *("ocr-recognise:1x48x320", "ocr-direction:1x48x192", "kws_ref_model", "vww_96_int8"),
    *("vww_96_float", "pretrainedResnet", "pretrainedResnet_quant", "ad01_int8"),
)


def export_for(feeds, path, folder, target):
    """With every open dimension as in `feeds`."""
    dimensions = {
        f"{port.name}:{axis}": feeds[port.name].shape[axis]
        for port in files.load(path).graph.inputs
        for axis, size in enumerate(port.shape)
        if not isinstance(size, int)
    }
    return export_model(path, folder, target=target, dimensions=dimensions)


def object_call(exported, feeds, threads=1):
    """Loads the object into this process."""
    code = exported.object_path.read_bytes()
    libraries = [llvm.Library(code, entry, {}) for entry in ("net_init", "net_run")]
    sizes = [tensor.bytes for tensor in exported.outputs]
    sizes += [8 * len(tensor.shape) for tensor in exported.outputs if tensor.varies]
    arrays = [aligned_zeros((size,), UINT8) for size in (exported.arena_bytes, *sizes)]
    arrays[1:1] = (np.ascontiguousarray(feeds[tensor.name]) for tensor in exported.inputs)
    init, run = (ctypes.CFUNCTYPE(ctypes.c_int)(library.address) for library in libraries)
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
    init(pointers[0])
    if status := run(*pointers):
        raise RuntimeError(f"the model returned {status}")
    call = functools.partial(run, *pointers)
    call.keeps = libraries, arrays
    return call


def session_call(path, feeds, threads=1):
    feeds = {name: array.view(array.dtype.name) for name, array in feeds.items()}
    return functools.partial(contestants.open_model("lanewise", path, threads), feeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--out", type=Path, help="a Markdown file for the results")
    options, rows = parser.parse_args(), []
    with harness.Race() as race, tempfile.TemporaryDirectory() as folder:
        for name, path, cases in models.chosen(options.models):
            for case, feeds in cases.items():
                exported = export_for(feeds, path, folder, "host")
                setups = {
                    harness.OURS: functools.partial(object_call, exported, feeds),
                    "session": functools.partial(session_call, path, feeds),
                }
                result = race.run(f"{name}:{case}", 1, setups)
                ours, session = (result.seconds[name] for name in setups)
                times = map(harness.duration, (ours, session))
                rows.append([result.case, *times, f"{ours / session:.2f}"])
    if options.out:
        table = harness.markdown(["Case", "Object", "Session", "Object over session"], rows)
        options.out.write_text(f"{harness.machine()}\n\n{table}\n", "utf-8")


if __name__ == "__main__":
    main()
