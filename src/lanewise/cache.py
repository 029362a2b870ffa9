"""The disk cache: checksummed entries, named by the hash of all that shapes them."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(os.environ.get("LANEWISE_CACHE_DIR") or platformdirs.user_cache_dir("lanewise"))


def digest(*parts: object) -> str:
    """A key for values whose `repr` identifies them."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def read(key: str) -> bytes | None:
    """The entry's content, or None if it is missing or damaged."""
    try:
        stored = (folder() / key).read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if checksum == _checksum(key, content) else None


def write(key: str, content: bytes) -> None:
    """Store an entry atomically. A disk that refuses it only costs a later recompile."""
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder(), delete=False) as file:
            file.write(_checksum(key, content) + content)
        Path(file.name).replace(folder() / key)


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
