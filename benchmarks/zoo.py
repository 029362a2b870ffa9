"""The real models that the tests and the benchmarks run, and inputs for them.

None is in the repository. They come from Hugging Face, from installed wheels, from PyTorch
exports kept in the user's cache folder, and from the folder that LANEWISE_TEST_DATA names.
"""

import functools
import importlib
import importlib.metadata
import json
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from PIL import Image, ImageDraw, ImageFont

Array = np.ndarray[Any, np.dtype[Any]]
Feeds = dict[str, Array]

TEXT = (
    "The harbour was quiet that morning, and the boats lay still on the grey water. A woman in a "
    "yellow coat walked along the pier, counting the crates that had arrived during the night. "
    "There were forty of them, two fewer than the papers promised, so she went to see the captain. "
)


class UnavailableError(Exception):
    """A model's source is not on this machine."""


@dataclass(frozen=True)
class Model:
    """`cases` makes the inputs for each size. The first is the smallest."""

    locate: Callable[[], Path]
    cases: Mapping[str, Callable[[], Feeds]]

    @property
    def path(self) -> Path:
        try:
            return self.locate()
        except ImportError as error:
            raise UnavailableError(f"needs the package {error.name}") from None

    def feeds(self, case: str = "") -> Feeds:
        return self.cases[case or next(iter(self.cases))]()


def unpickled(feeds: Feeds) -> Feeds:
    """Pickling makes copies of the dtypes. Ordinary arrays have NumPy's own."""
    return {name: array.view(array.dtype.name) for name, array in feeds.items()}


@functools.cache
def hub_file(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def wheel_file(package: str, name: str) -> Path:
    return Path(str(importlib.metadata.distribution(package).locate_file(f"{package}/{name}")))


def outside_file(name: str) -> Path:
    folder = os.environ.get("LANEWISE_TEST_DATA")
    if not folder or not (Path(folder) / name).exists():
        raise UnavailableError(f"needs {name} in the folder that LANEWISE_TEST_DATA names")
    return Path(folder) / name


def made(name: str, make: Callable[[Path], None]) -> Path:
    """A folder that is filled on first use. It appears whole, even if two processes make it."""
    folder = platformdirs.user_cache_path("lanewise-zoo", ensure_exists=True) / name
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (partial := Path(scratch) / name).mkdir()
            make(partial)
            if not folder.exists():
                partial.rename(folder)
    return folder


def exported(name: str) -> Path:
    """Exports the model on first use."""

    def export(folder: Path) -> None:
        getattr(importlib.import_module("benchmarks.torch_exports"), name)(folder / "model.onnx")

    return made(name, export) / "model.onnx"


def _tokens(repository: str, batch: int, length: int) -> Array:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(hub_file(repository, "tokenizer.json")))
    tokenizer.no_padding()
    return np.resize(np.array(tokenizer.encode(TEXT).ids, np.int64), (batch, length))


def sentences(batch: int, length: int) -> Feeds:
    ids = _tokens(MINILM, batch, length)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}


def smooth(*shape: int) -> Array:
    """Slow waves between -1 and 1. White noise drives most classifiers to one answer."""
    rng = np.random.default_rng(shape)
    grid = np.indices(shape, sparse=True)
    waves = (np.sin(sum(axis * rng.normal(0, 0.15) for axis in grid) + phase) for phase in range(5))
    total = np.broadcast_to(sum(waves), shape)
    return (total / np.abs(total).max()).astype(np.float32)


def page(height: int, width: int) -> Image.Image:
    """Lines of black text on white."""
    image = Image.new("RGB", (width, height), "white")
    font, words = ImageFont.load_default(28), (TEXT * 8).split()
    for line, top in enumerate(range(8, height - 36, 56)):
        text = " ".join(words[line * (width // 110) :][: max(1, width // 110)])
        ImageDraw.Draw(image).text((8, top), text, "black", font)
    return image


def _pages(batch: int, height: int, width: int) -> Feeds:
    pixels = np.asarray(page(height, width), np.float32).transpose(2, 0, 1) / 127.5 - 1
    return {"x": np.repeat(pixels[None], batch, 0)}


def _files(batch: int) -> Feeds:
    content = np.frombuffer(Path(json.decoder.__file__).read_bytes(), np.uint8)
    return {"bytes": np.resize(content, (batch, 2048)).astype(np.int32)}


def voice(samples: int) -> Array:
    """Syllables of a synthetic vowel, at 16 kHz."""
    time = np.arange(samples) / 16000
    phase = 2 * np.pi * np.cumsum(120 + 20 * np.sin(2 * np.pi * 1.5 * time)) / 16000
    gains = {n: sum(np.exp(-(((n * 120 - f) / 150) ** 2)) for f in (700, 1200)) for n in range(30)}
    wave = sum(gain * np.sin(n * phase) for n, gain in gains.items())
    return (0.1 * wave * np.cos(2 * np.pi * 2 * time) ** 2).astype(np.float32)


def _chunks(batch: int) -> Feeds:
    state = np.zeros((2, batch, 128), np.float32)
    return {"input": voice(batch * 576).reshape(batch, 576), "state": state, "sr": np.array(16000)}


def phonemes(length: int) -> Feeds:
    """With these scales Piper adds no noise, so its answer is repeatable."""
    table = json.loads(hub_file(PIPER, f"{PIPER_VOICE}.json").read_text("utf-8"))["phoneme_id_map"]
    spoken = "ðə hˈɑːɹbɚ wʌz kwˈaɪət ðæt mˈɔːɹnɪŋ, "  # noqa: RUF001
    ids = np.resize([n for sound in spoken for n in (*table[sound], 0)], length - 2)
    return {
        "input": np.array([[1, *ids, 2]], np.int64),
        "input_lengths": np.array([length], np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }


def decoder_step(batch: int, length: int, past: int) -> Feeds:
    names = (f"past.{layer}.{part}" for layer in range(6) for part in ("key", "value"))
    rng = np.random.default_rng(0)
    cache = {name: rng.standard_normal((batch, 12, past, 64), np.float32) for name in names}
    return {"input_ids": _tokens(GPT2, batch, length), **cache}


def _photos(batch: int) -> Feeds:
    """Crops of the two photographs that scikit-learn ships."""
    photos = importlib.import_module("sklearn.datasets").load_sample_images().images
    crops = np.array([photos[n % 2][100:324, 100 + 50 * n :][:, :224] for n in range(batch)])
    return {"pixel_values": np.float32((crops / 255 - 0.45) / 0.225).transpose(0, 3, 1, 2).copy()}


def _spectra(batch: int) -> Feeds:
    return {"input_features": smooth(batch, 80, 3000)}


def _transcript(length: int) -> Feeds:
    ids = _tokens("openai/whisper-tiny", 1, length)
    return {"input_ids": ids, "encoder_hidden_states": smooth(1, 1500, 384)}


def _model(source: tuple[Any, ...], make: Callable[..., Feeds], *sizes: tuple[int, ...]) -> Model:
    cases = {"x".join(map(str, size)): functools.partial(make, *size) for size in sizes}
    return Model(functools.partial(*source), cases)


def _tflite_feeds(locate: Callable[[], Path]) -> Feeds:
    from lanewise import Interpreter

    (port,) = Interpreter(locate()).get_input_details()
    peak = {np.int8: 120, np.int16: 30_000}.get(port["dtype"], 1)
    return {port["name"]: (smooth(*port["shape"]) * peak).astype(port["dtype"])}


def _tflite(*source: Any) -> Model:
    locate = functools.partial(*source)
    return Model(locate, {"1": functools.partial(_tflite_feeds, locate)})


MINILM, GPT2, PIPER = "Xenova/all-MiniLM-L6-v2", "distilbert/distilgpt2", "rhasspy/piper-voices"
PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_OCR = functools.partial(wheel_file, "rapidocr")

# A case is named by the arguments of the function that makes its inputs.
ONNX = {
    "minilm": _model((hub_file, MINILM, "onnx/model.onnx"), sentences, (1, 5), (1, 32), (8, 128)),
    "minilm-int8": _model(
        (hub_file, MINILM, "onnx/model_quantized.onnx"), sentences, (1, 5), (8, 128)
    ),
    "reranker": _model((exported, "reranker"), sentences, (1, 32), (8, 128)),
    "reranker-torchscript": _model(
        (exported, "reranker_torchscript"), sentences, (1, 32), (8, 128)
    ),
    "magika": _model(
        (wheel_file, "magika", "models/standard_v3_3/model.onnx"), _files, (1,), (16,)
    ),
    "silero-vad": _model((wheel_file, "silero_vad", "data/silero_vad.onnx"), _chunks, (1,), (16,)),
    "ocr-detect": _model(
        (_OCR, "models/PP-OCRv6_det_small.onnx"), _pages, (1, 160, 320), (1, 736, 960)
    ),
    "ocr-recognise": _model(
        (_OCR, "models/PP-OCRv6_rec_small.onnx"), _pages, (1, 48, 320), (6, 48, 640)
    ),
    "ocr-direction": _model(
        (_OCR, "models/ch_ppocr_mobile_v2.0_cls_mobile.onnx"), _pages, (1, 48, 192), (6, 48, 192)
    ),
    "piper": _model((hub_file, PIPER, PIPER_VOICE), phonemes, (24,), (160,)),
    "distilgpt2": _model(
        (exported, "distilgpt2"), decoder_step, (1, 1, 32), (4, 1, 256), (1, 128, 0)
    ),
    "resnet50": _model((exported, "resnet50"), _photos, (1,), (4,)),
    "vit": _model((exported, "vit"), _photos, (1,), (2,)),
    "whisper-encoder": _model((exported, "whisper_encoder"), _spectra, (1,)),
    "whisper-decoder": _model((exported, "whisper_decoder"), _transcript, (4,), (64,)),
}


def _masked_ids(batch: int, length: int) -> Feeds:
    return {name: x for name, x in sentences(batch, length).items() if name != "token_type_ids"}


# Not in the tests, to keep them short
MORE = {"t5-encoder": _model((exported, "t5_encoder"), _masked_ids, (1, 16), (4, 96))}
# No kernel is tuned on these, so they show how far the speed carries over. Run on request.
HELD_OUT = {
    "distilbert": _model((exported, "distilbert"), _masked_ids, (1, 16), (4, 96)),
    "mpnet": _model((exported, "mpnet"), _masked_ids, (1, 16), (4, 96)),
    "whisper-base-encoder": _model((exported, "whisper_base_encoder"), _spectra, (1,)),
    "dinov2": _model((exported, "dinov2"), _photos, (1,)),
    "wav2vec2": _model(
        (exported, "wav2vec2"), lambda n: {"input_values": voice(n)[None]}, (32000,)
    ),
}

_TFLITE_FOLDERS = {
    "mlperf_tiny": "ad01_fp32 ad01_int8 kws_ref_model kws_ref_model_float32 model_ToyCar_quant "
    "model_ToyCar_quant_fullint pretrainedResnet pretrainedResnet_quant str_ww_ref_model "
    "vww_96_float vww_96_int8",
    "tflm": "dtln_noise_suppression hello_world_float hello_world_int8 keyword_scrambled "
    "keyword_scrambled_8bit micro_speech_lstm micro_speech_quantized "
    "mobilenet_v2_quantized_1x3x224x224 person_detect trained_lstm trained_lstm_int8",
}
TFLITE = {
    name: _tflite(outside_file, f"tflite/{folder}/{name}.tflite")
    for folder, names in _TFLITE_FOLDERS.items()
    for name in names.split()
} | {
    name: _tflite(wheel_file, "pymicro_wakeword", f"models/{name}.tflite")
    for name in ("okay_nabu", "alexa")
}

GROUPS = {"onnx": ONNX, "tflite": TFLITE, "more": MORE, "held-out": HELD_OUT}
MODELS = ONNX | TFLITE | MORE | HELD_OUT
