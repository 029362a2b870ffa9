"""Strings in tensors.

A string is held as a 64-bit digest of its text, so every kernel that moves or compares elements
works on strings too. A table for each run, in front of the model's own, leads back to the text.
"""

import hashlib
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from lanewise.dtypes import STRING, Array
from lanewise.errors import InvalidInputError, InvalidModelError, UnsupportedError, quote
from lanewise.model.limits import check_memory

_ENTRY_BYTES = 100  # what Python needs for a string, beside its text


class _Table(ChainMap[int, str]):
    held, limit = 0, 1 << 62  # bytes


_tables: ContextVar[_Table] = ContextVar("strings")


@contextmanager
def table(of_model: dict[int, str], memory_limit: int = 1 << 62) -> Iterator[None]:
    """The scope of one run: strings that are encoded in it are forgotten at its end."""
    known = _Table({}, of_model, {0: ""})
    known.limit = memory_limit
    token = _tables.set(known)
    try:
        yield
    finally:
        _tables.reset(token)


def _text(value: object) -> str:
    if not isinstance(value, str | bytes):
        raise InvalidInputError(
            f"a string tensor cannot hold the {type(value).__name__} {quote(value)}"
        )
    return str(value) if isinstance(value, str) else value.decode(errors="surrogateescape")


def encode(values: Any, *, lasting: bool = False) -> Array:
    """The codes of an array or nested list of str or bytes. A constant's must be `lasting`."""
    texts, known = np.asarray(values, object), _tables.get()
    codes = []
    for text in map(_text, texts.flat):
        digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
        code = int.from_bytes(digest, signed=True) if text else 0  # padding is the empty string
        if known.get(code, text) != text:
            raise UnsupportedError(f"{quote(text)} and {quote(known[code])} have the same digest")
        known.held += (len(text) + _ENTRY_BYTES) * (code not in known.maps[lasting])
        known.maps[lasting][code] = text
        codes.append(code)
    check_memory(known.held, known.limit, "keeping the strings of this run")
    return np.array(codes, np.int64).reshape(texts.shape).view(STRING.numpy)


def decoded(value: Any) -> Any:
    """An array, or nested lists of arrays and None, with object arrays of str for codes."""
    if isinstance(value, list):
        return [decoded(item) for item in value]
    if value is None or value.dtype != STRING.numpy:
        return value
    known = _tables.get()
    try:
        texts = [known[code] for code in value["string"].reshape(-1).tolist()]
    except KeyError:
        raise InvalidModelError("an operator on numbers was given strings") from None
    return np.array(texts, object).reshape(value.shape)
