"""Opens a model of any format, told by its content."""

import contextlib
import hashlib
import os
from dataclasses import replace
from pathlib import Path

from lanewise.errors import InvalidInputError, InvalidModelError, quote
from lanewise.formats import stored
from lanewise.formats.external import Folder, file_digest
from lanewise.model.graph import Model

ModelSource = str | os.PathLike[str] | bytes

_FLATBUFFERS = {b"TFL3": "tflite", b"CIR0": "circle"}
# A smaller model that is given as bytes was most likely just built, and is not seen again.
_LEAST_CACHED_BYTES = 1 << 14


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


def digest_of(content: bytes, path: Path | None) -> bytes:
    """What the cache knows a model by. It is empty for one that is not worth caching."""
    return hashlib.sha256(content).digest() if path or len(content) >= _LEAST_CACHED_BYTES else b""


def _read(source: ModelSource) -> tuple[Model, bytes, Folder]:
    content, path = content_of(source)
    digest, folder = digest_of(content, path), Folder(path, len(content))
    # Each reader is slow to import, and most programs need only one.
    if format_of(content) == "onnx":
        from lanewise.formats.onnx import reader as onnx_reader

        proto = onnx_reader.parse(content)
        del content  # or the weights would be held three times
        model = onnx_reader.convert(proto, folder)
    else:
        from lanewise.formats.tflite import file as tflite_file
        from lanewise.formats.tflite import reader as tflite_reader

        model = tflite_reader.read(tflite_file.unpack(content, format_of(content)))
    model = replace(model, file_bytes=folder.file_bytes)
    return stored.keyed(model, digest, folder), digest, folder


def _stored(source: ModelSource, reread: stored.Reread) -> Model | None:
    if isinstance(source, bytes):
        digest = digest_of(source, None)
        return stored.find(digest, Folder(None), reread) if digest else None
    # A pipe can only be read once.
    if isinstance(source, str | os.PathLike) and os.path.isfile(source):
        with contextlib.suppress(OSError):
            return stored.find(file_digest(Path(source)), Folder(Path(source)), reread)
    return None


def load(source: ModelSource) -> Model:
    lasting = Path(source).absolute() if isinstance(source, str | os.PathLike) else source

    def reread() -> Model:
        return _read(lasting)[0]

    return _stored(source, reread) or stored.store(*_read(source), reread)
