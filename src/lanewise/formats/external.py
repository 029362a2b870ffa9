"""The data files that lie beside a model."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from lanewise.dtypes import Array
from lanewise.errors import InvalidModelError, quote
from lanewise.jit import helpers
from lanewise.model.limits import MOST_GROWTH, check_memory

_FREE_BYTES = 1 << 28
_HASHED_PIECE_BYTES = 1 << 21
_READ_BYTES = 1 << 18  # are still in the processor's cache when they are hashed


def _digest_in_pieces(size: int, piece_digest: Callable[[int], bytes]) -> bytes:
    """The SHA-256 of those of each piece, so that several cores can share a large model."""
    digests = dict.fromkeys(range(0, size, _HASHED_PIECE_BYTES), b"")

    def take(start: int) -> None:
        digests[start] = piece_digest(start)

    with helpers.sharing() as later:
        for start in digests:
            later(functools.partial(take, start)) if len(digests) > 1 else take(start)
    return hashlib.sha256(b"".join(digests.values())).digest()


def content_digest(content: bytes) -> bytes:
    whole, length = memoryview(content), _HASHED_PIECE_BYTES
    return _digest_in_pieces(len(whole), lambda at: hashlib.sha256(whole[at:][:length]).digest())


def file_digest(path: Path) -> bytes:
    """The `content_digest` of its bytes."""

    def piece_digest(start: int) -> bytes:
        hashed, buffer = hashlib.sha256(), memoryview(bytearray(_READ_BYTES))
        with path.open("rb") as file:
            file.seek(start)
            for _ in range(_HASHED_PIECE_BYTES // _READ_BYTES):
                hashed.update(buffer[: file.readinto(buffer)])
        return hashed.digest()

    return _digest_in_pieces(path.stat().st_size, piece_digest)


def file_version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True)
class Supplied:
    """What a caller gives in place of a model's own weights and data files."""

    initializers: Mapping[str, Array] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict)
    folder: Path | None = None

    @property
    def nbytes(self) -> int:
        arrays = self.initializers.values()
        return sum(array.nbytes for array in arrays) + sum(map(len, self.files.values()))

    def file(self, location: str) -> bytes | None:
        parts = PureWindowsPath(location).parts
        return next((v for k, v in self.files.items() if PureWindowsPath(k).parts == parts), None)


class Folder:
    """Finds them, and nothing outside the folder. A model given as bytes has no path."""

    def __init__(
        self,
        model_path: Path | None,
        model_bytes: int = 0,
        supplied: Supplied | None = None,
        later: helpers.Later = lambda _: None,
    ) -> None:
        """`later` may hash each file while it is being read."""
        self._later, self._digests = later, dict[Path, bytes]()
        self.supplied = supplied = supplied or Supplied()
        if supplied.folder:
            model_path = supplied.folder / "model"
        self._model_path, self.model_bytes, self._unpacked_bytes = model_path, model_bytes, 0
        self._sizes: dict[object, int] = {None: model_bytes + supplied.nbytes}
        self.found: dict[str, tuple[Path, tuple[int, ...]]] = {}

    @property
    def file_bytes(self) -> int:
        return sum(self._sizes.values())

    def find(self, location: str) -> Path:
        if location not in self.found:
            path = self._resolve(location)
            self.found[location] = path, (version := file_version(path))
            if version not in self._sizes:
                self._later(functools.partial(self._hash_ahead, path))
            self._sizes[version] = version[1]  # once, however many names it has
        return self.found[location][0]

    def _hash_ahead(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            self._digests[path] = file_digest(path)

    def unpack(self, size: int) -> None:
        """Count bytes that are about to be made. A small file can name the same ones many times."""
        self._unpacked_bytes += size
        limit = _FREE_BYTES + MOST_GROWTH * self.file_bytes
        check_memory(self._unpacked_bytes, limit, "unpacking the model")

    def digests(self, locations: Iterable[str]) -> list[bytes] | None:
        """Those of the files' contents, or None if one has changed since it was first found."""
        digests = [
            self._digests.get(path) or file_digest(path) for path in map(self.find, locations)
        ]
        return (
            digests if all(file_version(p) == before for p, before in self.found.values()) else None
        )

    def _resolve(self, location: str) -> Path:
        model_path, name = self._model_path, quote(location)
        if model_path is None:
            raise InvalidModelError(
                f"its data is in the file {name}, so the model must be opened by its path"
            )
        relative = PureWindowsPath(location)  # reads the separators and roots of every system
        if relative.anchor or ".." in relative.parts or not relative.parts:
            raise InvalidModelError(f"its data file {name} is not in the model's folder")
        # A download cache links both the model and its data into one folder elsewhere.
        homes = model_path.parent.resolve(), model_path.resolve().parent
        found = Path(os.path.realpath(model_path.parent.joinpath(*relative.parts)))
        if not any(found.is_relative_to(home) for home in homes):
            raise InvalidModelError(f"its data file {name} links out of the model's folder")
        if not found.is_file():
            raise InvalidModelError(f"its data file {name} is not beside the model")
        return found
