"""Operators that look inside strings."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lanewise.dtypes import FLOAT64, INT64, STRING, UINT64, Array, DType
from lanewise.errors import InvalidInputError, UnsupportedError, printable, quote
from lanewise.graph.plan import current
from lanewise.graph.tensor import Tensor, broadcast_shapes
from lanewise.model.limits import check_memory
from lanewise.ops.checks import expect
from lanewise.ops.host import computed
from lanewise.ops.registry import operator

_CASES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
_SPECIAL_NUMBERS = {"nan": "NaN", "inf": "INF", "-inf": "-INF", "True": "1", "False": "0"}


def _check_strings(*tensors: Tensor) -> None:
    for tensor in tensors:
        expect(tensor.dtype is STRING, f"it needs strings, but got {tensor}")


def _mapped(function: Callable[..., Any], dtype: Any, *tensors: Tensor) -> Tensor:
    def apply(*arrays: Array) -> list[Array]:
        together = np.broadcast(*arrays)
        return [np.array([function(*items) for items in together], dtype).reshape(together.shape)]

    broadcast_shapes(*(tensor.shape for tensor in tensors))
    return computed(apply, *tensors)[0]


def formatted(x: Tensor) -> Tensor:
    """Numbers as the shortest strings that read back the same."""
    return _mapped(lambda number: _SPECIAL_NUMBERS.get(str(number), str(number)), object, x)


def parsed(x: Tensor, wanted: DType) -> Tensor:
    """The numbers that strings spell, in a dtype that can hold those of `wanted`."""
    dtype = UINT64 if wanted is UINT64 else INT64 if wanted.is_integer else FLOAT64

    def parse(text: str) -> Any:
        try:
            is_whole = dtype.is_integer and text.strip().lstrip("+-").isdigit()
            return dtype.numpy.type(int(text) if is_whole else float(text))
        except (ValueError, OverflowError):
            raise InvalidInputError(f"{quote(text)} is not a number of {wanted}") from None

    return _mapped(parse, dtype.numpy, x)


@operator("StringConcat")
def string_concat(a: Tensor, b: Tensor) -> Tensor:
    _check_strings(a, b)
    return _mapped(str.__add__, object, a, b)


@operator("RegexFullMatch")
def regex_full_match(x: Tensor, *, pattern: str = "") -> Tensor:
    """RE2's syntax, as far as Python's `re` reads it in the same way."""
    _check_strings(x)
    try:
        if "[:" in pattern and re.search(r"\[:\^?[a-z]+:\]", pattern):
            raise re.error("named character classes")
        if re.search(r"\(\?[a-z]*i", pattern) and not pattern.isascii():
            raise re.error("case-insensitive matching beyond ASCII")
        compiled = re.compile(pattern, re.ASCII)
    except re.error as error:
        raise UnsupportedError(f"the pattern {quote(pattern)}: {printable(str(error))}") from None
    return _mapped(lambda text: bool(compiled.fullmatch(text)), bool, x)


@operator("StringSplit")
def string_split(x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Tensor, ...]:
    _check_strings(x)

    def split(texts: Array) -> list[Array]:
        rows = [text.split(delimiter or None, maxsplit) for text in texts.flat]
        counts = np.array([len(row) for row in rows], np.int64).reshape(texts.shape)
        width = counts.max(initial=0)
        padded = np.array([row + [""] * (width - len(row)) for row in rows], object)
        return [padded.reshape(*texts.shape, width), counts]

    return computed(split, x)


@operator("StringNormalizer")
def string_normalizer(
    x: Tensor,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Tensor:
    """Cases follow Unicode's default rules."""
    _check_strings(x)
    expect(x.shape[:-1] in ((), (1,)) and x.rank, f"it needs the shape [C] or [1, C], but got {x}")
    expect(
        case_change_action in _CASES, f"case_change_action cannot be {quote(case_change_action)}"
    )
    if re.match(r"(tr|az|lt)(\b|_)", locale):
        raise UnsupportedError(f"the case rules of the locale {quote(locale)} are not supported")
    key = _CASES["NONE" if is_case_sensitive else "LOWER"]
    stops, change = set(map(key, stopwords)), _CASES[case_change_action]

    def normalise(texts: Array) -> list[Array]:
        kept = [change(text) for text in texts.flat if key(text) not in stops]
        return [np.array(kept or [""], object).reshape(*texts.shape[:-1], -1)]

    return computed(normalise, x)[0]


@operator("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    expect(mode in ("TF", "IDF", "TFIDF"), f"mode cannot be {quote(mode)}")
    expect(x.rank in (1, 2), f"it needs a tensor of rank 1 or 2, but got {x}")
    expect(x.dtype is STRING if pool_strings else x.dtype.is_integer, f"{x} does not fit its pool")
    pool = pool_strings or pool_int64s
    ends = zip(ngram_counts, [*ngram_counts[1:], len(pool)], strict=False)
    grams = [
        tuple(pool[start : start + length])
        for length, (first, last) in enumerate(ends, 1)
        for start in range(max(first, 0), min(last, len(pool)), length)
    ]
    expect(
        0 < len(grams) <= len(ngram_indexes)
        and 0 <= min(ngram_indexes) <= max(ngram_indexes) < 2**31,
        f"ngram_indexes must give a place to each of the {len(grams)} n-grams",
    )
    expect(len(weights) in (0, len(ngram_indexes)), "weights and ngram_indexes differ in length")
    places = dict(zip(grams, ngram_indexes, strict=False))
    lengths = range(max(min_gram_length, 1), min(max_gram_length, len(ngram_counts)) + 1)
    allowance = current().allowance

    def vectorise(tokens: Array) -> list[Array]:
        rows = np.atleast_2d(tokens).tolist()
        check_memory(len(rows) * (max(ngram_indexes) + 1) * 4, allowance)
        counts = np.zeros((len(rows), max(ngram_indexes) + 1), np.float32)
        for row, found in zip(rows, counts, strict=True):
            for length in lengths:
                for step in range(1, 2 + min(max_skip_count, len(row)) * (length > 1)):
                    for gram in zip(*(row[k * step :] for k in range(length)), strict=False):
                        if gram in places:
                            found[places[gram]] += 1
        counts = np.minimum(counts, 1) if mode == "IDF" else counts
        if mode != "TF":
            counts[:, : len(weights)] *= np.array(weights[: counts.shape[1]], np.float32)
        return [counts if tokens.ndim == 2 else counts[0]]

    return computed(vectorise, x)[0]
