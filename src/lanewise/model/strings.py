"""Strings in tensors.

A string is held as a 64-bit digest of its text, so every kernel that moves or compares elements
works on strings too. A table for each run, in front of the model's own, leads back to the text.

A column of a table repeats a few strings many times. So the tables are dicts that fill themselves:
Python code runs once for each distinct string, and not for each element.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from lanewise.dtypes import STRING, Array
from lanewise.errors import InvalidInputError, InvalidModelError, UnsupportedError, quote
from lanewise.model.limits import check_memory

_ENTRY_BYTES = 100  # what Python needs for a string, beside its text
_CODES = STRING.numpy
_NO_LIMIT = 1 << 62


def _text(value: object) -> str:
    if not isinstance(value, str | bytes):
        raise InvalidInputError(
            f"a string tensor cannot hold the {type(value).__name__} {quote(value)}"
        )
    return str(value) if isinstance(value, str) else value.decode(errors="surrogateescape")


class _Texts(dict[int, str]):
    """Of one run, by their codes."""

    __slots__ = ("of_model",)
    of_model: dict[int, str]

    def __missing__(self, code: int) -> str:
        text = self[code] = self.of_model[code] if code else ""
        return text


class _Table(dict[object, int]):
    """The codes of one run, by their str or bytes."""

    __slots__ = ("held", "lexicon", "texts")
    held: int  # bytes
    lexicon: "Lexicon"
    texts: _Texts

    def __missing__(self, value: object) -> int:
        code = self[value] = self.lexicon.codes.get(value) or self._add(_text(value))
        return code

    def _add(self, text: str) -> int:
        digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
        code = int.from_bytes(digest, signed=True) if text else 0  # padding is the empty string
        if (other := self.texts.setdefault(code, self.texts.of_model.get(code, text))) != text:
            raise UnsupportedError(f"{quote(text)} and {quote(other)} have the same digest")
        self.held += len(text) + _ENTRY_BYTES
        check_memory(self.held, self.lexicon.limit, "keeping the strings of this run")
        return code


_tables: ContextVar[_Table] = ContextVar("strings")


class Lexicon:
    """A model's own strings. `codes` has those that need not be hashed again."""

    def __init__(self, texts: dict[int, str], memory_limit: int = _NO_LIMIT) -> None:
        self.texts, self.limit = texts, memory_limit
        self.codes: dict[object, int] = {}

    def new_table(self) -> _Table:
        known = _Table()
        known.held, known.lexicon, known.texts = 0, self, _Texts()
        known.texts.of_model = self.texts
        return known

    def scoped(self, run: Callable[[list[Any]], list[Any]]) -> Callable[..., list[Any]]:
        """A function that passes the list of its arguments to `run`, and decodes the results.

        Strings that are encoded during a call are forgotten at its end.
        """
        self.codes = {text: code for code, text in self.texts.copy().items()}

        def call(*values: Any) -> list[Any]:
            token = _tables.set(self.new_table())
            try:
                return list(map(decoded, run(list(values))))
            finally:
                _tables.reset(token)

        return call


@contextmanager
def table(of_model: dict[int, str]) -> Iterator[None]:
    """A scope like that of `Lexicon.scoped`, for any block."""
    token = _tables.set(Lexicon(of_model).new_table())
    try:
        yield
    finally:
        _tables.reset(token)


def encode(values: Any, *, lasting: bool = False) -> Array:
    """The codes of an array or nested list of str or bytes. A constant's must be `lasting`."""
    texts, known = np.asarray(values, object), _tables.get()
    items = texts.ravel().tolist()
    try:
        codes = np.fromiter(map(known.__getitem__, items), np.int64, len(items))
    except TypeError:  # an item that cannot be a key; this names it
        return encode([*map(_text, items)])
    if lasting:
        known.lexicon.texts.update({code: known.texts[code] for code in codes.tolist()})
    return np.ndarray(texts.shape, _CODES, codes)


def decoded(value: Any) -> Any:
    """An array, or nested lists of arrays and None, with object arrays of str for codes."""
    if isinstance(value, list):
        return [decoded(item) for item in value]
    if value is None or value.dtype.kind != "V" or value.dtype != _CODES:
        return value
    codes = value["string"].ravel().tolist()
    try:
        texts = np.fromiter(map(_tables.get().texts.__getitem__, codes), object, len(codes))
    except KeyError:
        raise InvalidModelError("an operator on numbers was given strings") from None
    return texts if value.ndim == 1 else texts.reshape(value.shape)
