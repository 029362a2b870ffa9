"""Opens a model of any format, told by its content."""

import contextlib
import functools
import os
import warnings
from dataclasses import replace
from pathlib import Path

from lanewise.errors import InvalidInputError, InvalidModelError, quote
from lanewise.formats import stored
from lanewise.formats.external import Folder, Supplied, content_digest, file_digest
from lanewise.jit import helpers
from lanewise.model.graph import Model

ModelSource = str | os.PathLike[str] | bytes

_FLATBUFFERS = {b"TFL3": "tflite", b"CIR0": "circle"}
# A smaller model that is given as bytes was most likely just built, and is not seen again.
_LEAST_CACHED_BYTES = 1 << 14
_SLOW_TO_HASH_BYTES = 1 << 22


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
    digest = content_digest(content)
    return digest if path or len(content) >= _LEAST_CACHED_BYTES or stored.has(digest) else b""


def _named(model: Model, source: ModelSource | None) -> Model:
    return (
        replace(model, name=Path(source).name) if isinstance(source, str | os.PathLike) else model
    )


def _keyed(model: Model, digest: bytes, folder: Folder) -> Model:
    return stored.keyed(replace(model, file_bytes=folder.file_bytes), digest, folder)


class Flatbuffer:
    """An open TFLite or Circle file. Each of its subgraphs can be read as a model."""

    def __init__(self, content: bytes, path: Path | None) -> None:
        from lanewise.formats.tflite import conventions, file  # the bindings are slow to import

        if format_of(content) == "onnx":
            raise InvalidModelError("this is not a TFLite or Circle model")
        self.digest, self.folder = digest_of(content, path), Folder(path, len(content))
        self._path = path
        unpacked = file.unpack(content, format_of(content))
        self.file = replace(unpacked, subgraphs=[*map(conventions.completed, unpacked.subgraphs)])
        if notice := conventions.stale_shape(self.file.subgraphs[0]):
            warnings.warn(notice, stacklevel=3)

    def model(self, subgraph: int = 0) -> Model:
        from lanewise.formats.tflite import reader

        digest = self.digest + str(subgraph).encode() if self.digest and subgraph else self.digest
        return _named(_keyed(reader.read(self.file, subgraph), digest, self.folder), self._path)


def _read(source: ModelSource) -> tuple[Model, bytes, Folder]:
    content, path = content_of(source)
    if format_of(content) != "onnx":
        opened = Flatbuffer(content, path)
        return opened.model(), opened.digest, opened.folder
    from lanewise.formats.onnx import reader  # slow to import, and most programs need one reader

    digests: list[bytes] = []
    with helpers.sharing() as later:
        hashing = functools.partial(lambda data: digests.append(digest_of(data, path)), content)
        if len(content) > _SLOW_TO_HASH_BYTES:
            later(hashing)
        else:
            hashing()
        folder = Folder(path, len(content), later=later)
        proto = reader.parse(content)
        del content, hashing  # or the weights would be held three times
        model = reader.convert(proto, folder)
    return _keyed(model, digests[0], folder), digests[0], folder


def _stored(source: ModelSource, reread: stored.Reread) -> Model | None:
    if isinstance(source, bytes):
        digest = digest_of(source, None)
        return stored.find(digest, Folder(None), reread) if digest else None
    # A pipe can only be read once.
    if isinstance(source, str | os.PathLike) and os.path.isfile(source):
        with contextlib.suppress(OSError):
            if stored.may_hold(os.path.getsize(path := Path(source))):
                return stored.find(file_digest(path), Folder(path), reread)
    return None


def load_with(source: ModelSource, supplied: Supplied) -> Model:
    """Its file no longer says what this model holds, so it stays out of the cache."""
    from lanewise.formats.onnx import reader

    content, path = content_of(source)
    if format_of(content) != "onnx":
        raise InvalidInputError("only an ONNX model can be given initializers or data files")
    folder, proto = Folder(path, len(content), supplied), reader.parse(content)
    del content
    return _named(_keyed(reader.convert(proto, folder), b"", folder), path)


def load(source: ModelSource) -> Model:
    lasting = Path(source).absolute() if isinstance(source, str | os.PathLike) else source

    def reread() -> Model:
        return _read(lasting)[0]

    return _named(_stored(source, reread) or stored.store(*_read(source), reread), source)
