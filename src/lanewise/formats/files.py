"""Opens a model of any format, told by its content."""

import os
from pathlib import Path

from lanewise.errors import InvalidInputError, InvalidModelError, quote
from lanewise.graph.model import Model

ModelSource = str | os.PathLike[str] | bytes

_FLATBUFFERS = {b"TFL3": "tflite", b"CIR0": "circle"}


def content_of(source: ModelSource) -> tuple[bytes, Path | None]:
    """A model's bytes, and the file that they came from."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source), None
    if not isinstance(source, str | os.PathLike):
        raise InvalidInputError(f"a model is a path or bytes, not {type(source).__name__}")
    try:
        return Path(source).read_bytes(), Path(source)
    except OSError as error:
        raise InvalidModelError(f"cannot read {quote(source)}: {error.strerror}") from None


def format_of(content: bytes) -> str:
    """ONNX files carry no mark, so anything that is not TFLite or Circle is taken for one."""
    return _FLATBUFFERS.get(content[4:8], "onnx")


def load(source: ModelSource) -> Model:
    content, path = content_of(source)
    # Each reader is slow to import, and most programs need only one.
    if format_of(content) == "onnx":
        from lanewise.formats import onnx_reader

        proto = onnx_reader.parse(content)
        del content  # or the weights would be held three times
        return onnx_reader.convert(proto, path)
    from lanewise.formats import tflite_file, tflite_reader

    return tflite_reader.read(tflite_file.unpack(content, format_of(content)))
