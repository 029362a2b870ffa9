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

_tables: ContextVar[ChainMap[int, str]] = ContextVar("strings")


@contextmanager
def table(of_model: dict[int, str]) -> Iterator[None]:
    """The scope of one run: strings that are encoded in it are forgotten at its end."""
    token = _tables.set(ChainMap({}, of_model, {0: ""}))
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
        known.maps[lasting][code] = text
        codes.append(code)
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
