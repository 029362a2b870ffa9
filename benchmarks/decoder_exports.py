"""Exports the decoders with the tools that users export them with, into the zoo's cache folder.

    python -m benchmarks.decoder_exports [NAME ...]

optimum pins an older transformers than the `zoo` extra has, so each tool gets an environment of
its own, which sees the active one and its torch.
"""

import functools
import os
import subprocess
import sys
import sysconfig
import venv
import zlib
from pathlib import Path

from benchmarks import zoo

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOOLS = {"optimum": "optimum-onnx==0.1.0", "onnxruntime_genai": "onnxruntime-genai==0.18.0"}
_NO_REPORTS = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def _place(environment: Path, kind: str) -> Path:
    return Path(sysconfig.get_path(kind, "venv", {"base": environment, "platbase": environment}))


def _install(tool: str, folder: Path) -> None:
    venv.create(folder, symlinks=os.name != "nt")
    outer = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    (_place(folder, "purelib") / "outer.pth").write_text(outer, "utf-8")
    install = "-m", "pip", "install", "-q", "--no-compile", "--no-warn-conflicts"
    subprocess.run([_place(folder, "scripts") / "python", *install, _TOOLS[tool]], check=True)


def _python(tool: str) -> Path:
    """Each active environment has its own, since they see its packages."""
    name = f"{tool}-{zlib.crc32(os.fsencode(sys.prefix)):08x}"
    return _place(zoo.made(name, functools.partial(_install, tool)), "scripts") / "python"


def _run(tool: str, folder: Path, *arguments: str | Path) -> None:
    subprocess.run(
        [_python(tool), *arguments], check=True, cwd=folder.parent, env=os.environ | _NO_REPORTS
    )


def _optimum(repository: str, task: str, folder: Path) -> None:
    export = (
        "import sys; from optimum.exporters.onnx import main_export;"
        "main_export(*sys.argv[1:], do_validation=False)"
    )
    _run("optimum", folder, "-c", export, repository, folder, task)


def _genai(precision: str, folder: Path) -> None:
    from huggingface_hub import snapshot_download

    weights = snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    choices = "-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"
    _run(
        "onnxruntime_genai",
        folder,
        "-m",
        "onnxruntime_genai.models.builder",
        "-i",
        weights,
        "-o",
        folder,
        *choices,
    )


def _four_bits(name: str, folder: Path) -> None:
    """onnxruntime's quantizer, with the settings of the `model_q4.onnx` files on Hugging Face."""
    os.environ.update(_NO_REPORTS)
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(str(exported(name)), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(folder / "model.onnx"), True)


_PAST = "-with-past"
# By name: the export, and the decoder among the files that it writes.
RECIPES = {
    "smollm-genai-int4": (functools.partial(_genai, "int4"), "model.onnx"),
    "smollm-genai-float32": (functools.partial(_genai, "fp32"), "model.onnx"),
    "smollm-optimum-float32": (
        functools.partial(_optimum, SMOLLM, f"text-generation{_PAST}"),
        "model.onnx",
    ),
    "smollm-optimum-int4": (functools.partial(_four_bits, "smollm-optimum-float32"), "model.onnx"),
    "whisper-tiny": (
        functools.partial(_optimum, "openai/whisper-tiny", f"automatic-speech-recognition{_PAST}"),
        "decoder_model_merged.onnx",
    ),
    "t5-small": (
        functools.partial(_optimum, "google-t5/t5-small", f"text2text-generation{_PAST}"),
        "decoder_model_merged.onnx",
    ),
}


def exported(name: str) -> Path:
    """Exports the model on first use."""
    export, decoder = RECIPES[name]
    return zoo.made(name, export) / decoder


if __name__ == "__main__":
    for name in sys.argv[1:] or RECIPES:
        print(exported(name))
