"""Parsed models in the cache, with weights that are only read when something needs them."""

import contextlib
import functools
import json
from collections.abc import Callable
from dataclasses import replace

from lanewise import cache
from lanewise.dtypes import Array, DType
from lanewise.errors import InvalidModelError
from lanewise.formats.external import Folder
from lanewise.model import serialise
from lanewise.model.constants import Constant, StoredConstant
from lanewise.model.graph import Graph, Model, Node, Port
from lanewise.model.limits import MOST_GROWTH

_RECORDS = (Model, Graph, Node, Port)
_SLOW_TO_READ = 1 << 16
_READ_AT_ONCE = 1 << 20  # bytes of weights; a smaller model lets go of its entry

# Reads the model from its source again. Its key tells whether that is still the same.
Reread = Callable[[], Model]


def key_of(digest: bytes, data_digests: list[bytes]) -> str:
    """From the digests of a model's file and of its data files."""
    return cache.digest("model", cache.source_digest(), digest, data_digests)


def _locations_key(digest: bytes) -> str:
    return cache.digest("data files", digest)


def _size_key(size: int) -> str:
    return cache.digest("a model of this size", cache.source_digest(), size)


def may_hold(size: int) -> bool:
    """Whether it is worth hashing a file of this size to look for it."""
    return size <= _READ_AT_ONCE or cache.read(_size_key(size)) is not None


def has(digest: bytes) -> bool:
    """Whether a model without data files is there."""
    return cache.find(key_of(digest, [])) is not None


def _encoded(model: Model) -> tuple[bytes, list[Constant]]:
    blobs: dict[str, tuple[int, Constant]] = {}

    def refer(constant: Constant) -> tuple[int, str]:
        number, _ = blobs.setdefault(constant.key, (len(blobs), constant))
        return number, constant.head.hex() if constant.nbytes > _SLOW_TO_READ else ""

    content = serialise.encode(model, _RECORDS, refer)
    return content, [constant for _, constant in blobs.values()]


def _opened(key: str, reread: Reread) -> Model | None:
    if not (entry := cache.find(key, keep=True)):
        return None

    @functools.cache
    def originals() -> list[Constant]:
        if (model := reread()).key != key:
            raise InvalidModelError("the model's file has changed, and its cached copy is damaged")
        return _encoded(model)[1]

    def read(number: int, memory: Array) -> None:
        if not entry.fill(number, memory):
            originals()[number].fill(memory)

    made: dict[str, Constant] = {}

    def constant(
        name: str, dtype: DType, shape: tuple[int, ...], blob: tuple[int, str]
    ) -> Constant:
        reader, head = functools.partial(read, blob[0]), bytes.fromhex(blob[1])
        stored = StoredConstant(name, dtype, shape, reader, head)
        return made.setdefault(name, stored)

    model: Model = serialise.decode(entry.content, _RECORDS, constant)
    entry.content = b""
    if sum(value.nbytes for value in made.values()) <= _READ_AT_ONCE:
        for value in made.values():
            value.move(value.memory)
    return model


def find(digest: bytes, folder: Folder, reread: Reread) -> Model | None:
    """The model whose file has this digest, and whose data files are those in `folder`."""
    locations = json.loads(cache.read(_locations_key(digest)) or "[]")
    with contextlib.suppress(OSError, InvalidModelError):  # the reader will say what is wrong
        if (digests := folder.digests(locations)) is not None:
            return _opened(key_of(digest, digests), reread)
    return None


def keyed(model: Model, digest: bytes, folder: Folder) -> Model:
    """A model that has just been read, with its key if it has a digest."""
    with contextlib.suppress(OSError):
        if digest and (digests := folder.digests(list(folder.found))) is not None:
            return replace(model, key=key_of(digest, digests))
    return model


def store(model: Model, digest: bytes, folder: Folder, reread: Reread) -> Model:
    """Write a model to the cache. If that works, the one given back holds no weights."""
    if not model.key:
        return model
    try:
        content, constants = _encoded(model)
    except serialise.NotPlainError:
        return model
    if sum(constant.nbytes for constant in constants) > MOST_GROWTH * model.file_bytes:
        return model
    if folder.model_bytes > _READ_AT_ONCE:
        cache.write(_size_key(folder.model_bytes), b"")
    if folder.found:
        cache.write(_locations_key(digest), json.dumps(list(folder.found)).encode())
    cache.write(model.key, content, [constant.memory for constant in constants])
    return _opened(model.key, reread) or model
