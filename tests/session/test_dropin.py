import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

INSTALL = "import lanewise; lanewise.dropin.install()\n"


def python(code):
    """The last line that a new process prints."""
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, cwd=Path(__file__).parents[2]).splitlines()[-1]


def test_the_imports_give_lanewise():
    code = """
import importlib.util, onnxruntime, tflite_runtime.interpreter as old
from ai_edge_litert.interpreter import Interpreter
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, InvalidProtobuf
lanewise.dropin.install()
assert onnxruntime is importlib.import_module("onnxruntime")
assert onnxruntime.InferenceSession is lanewise.InferenceSession
assert old.Interpreter is Interpreter is lanewise.Interpreter
assert importlib.util.find_spec("onnxruntime") and InvalidArgument is lanewise.InvalidInputError
try:
    onnxruntime.InferenceSession(b"not a model")
except InvalidProtobuf:
    print(onnxruntime.__version__, onnxruntime.get_device())
"""
    assert python(INSTALL + code) == b"1.32.0 CPU"


def test_clients_find_onnxruntime_where_it_is_not_installed():
    code = """
import sys
from importlib.machinery import PathFinder
class Hiding(PathFinder):
    def find_spec(name, *where):
        if name not in ("onnxruntime", "ai_edge_litert"):
            return PathFinder.find_spec(name, *where)
    def find_distributions(context):
        return ()
sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding
import lanewise; lanewise.dropin.install()
import importlib.metadata, onnxruntime.capi._pybind_state as native, ai_edge_litert.interpreter
assert not hasattr(native, "quantize_matmul_4bits")
print(importlib.metadata.version("onnxruntime"))
"""
    assert python(code) == b"1.32.0"


def test_installing_late_warns():
    pytest.importorskip("onnxruntime")
    code = "import warnings, onnxruntime\nwarnings.showwarning = lambda text, *_: print(text)\n"
    assert b"already imported onnxruntime" in python(code + INSTALL)


def test_a_tool_that_was_imported_before_stays_within_reach():
    pytest.importorskip("onnxruntime")
    code = f"import onnxruntime.datasets\n{INSTALL}import onnxruntime.datasets\n"
    assert python(code + "print(onnxruntime.datasets.__name__)") == b"onnxruntime.datasets"


# Each sets `words`, which must be equal, and `numbers`, which must be close.
CLIENTS = {
    "magika": """
from magika import Magika
files = (Path(name) for name in ("LICENSE", "pyproject.toml", "benchmarks/zoo.py"))
results = Magika().identify_paths(list(files))
words, numbers = [r.output.label for r in results], [r.score for r in results]
assert words[1:] == ["toml", "python"]
""",
    "rapidocr": """
from rapidocr import RapidOCR
result = RapidOCR(params={"Det.limit_side_len": 192})(zoo.page(192, 640))
words, numbers = [result.txts, result.boxes.tolist()], result.scores
assert "harbour" in result.txts[0]
""",
    "silero_vad": """
import torch
from silero_vad import get_speech_timestamps, load_silero_vad
model, audio = load_silero_vad(onnx=True), torch.from_numpy(np.load(SPEECH))
words, numbers = get_speech_timestamps(audio, model), model.audio_forward(audio, 16000)[0].tolist()
assert words
""",
    "faster_whisper": """
from faster_whisper.vad import get_speech_timestamps, get_vad_model
audio = np.load(SPEECH)
words, numbers = get_speech_timestamps(audio), get_vad_model()(audio[: 512 * 80]).ravel().tolist()
assert words
""",
    "fastembed": """
from fastembed import TextEmbedding
words, numbers = [model["model"] for model in TextEmbedding.list_supported_models()], []
""",
}
BEFORE = "import json, sys, numpy as np\nfrom pathlib import Path\nfrom benchmarks import zoo\n"
AFTER = (
    "print(json.dumps([words, numbers, sys.modules['onnxruntime'].InferenceSession.__module__]))"
)


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """A file of Piper's voice at 16 kHz, between silences."""
    from support.helpers import peer

    from benchmarks import zoo

    pytest.importorskip("huggingface_hub")
    voice = peer(zoo.ONNX["piper"].path).run(None, zoo.phonemes(80))[0].ravel()
    resampled = np.interp(np.arange(0, len(voice), 22050 / 16000), np.arange(len(voice)), voice)
    np.save(
        path := tmp_path_factory.mktemp("speech") / "a.npy", np.pad(resampled, 16000).astype("f")
    )
    return path


@pytest.mark.slow
@pytest.mark.parametrize("package", CLIENTS)
def test_a_published_client_gives_the_same_answers(package, speech):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs the package {package}")
    code = f"{BEFORE}SPEECH = {str(speech)!r}{CLIENTS[package]}{AFTER}"
    ours, theirs = json.loads(python(INSTALL + code)), json.loads(python(code))
    assert ours[0] == theirs[0]
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-4)
    assert [ours[2].split(".")[0], theirs[2].split(".")[0]] == ["lanewise", "onnxruntime"]
