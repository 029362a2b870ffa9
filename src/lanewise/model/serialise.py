"""Models and programs as JSON. Reading builds only the record types that the reader lists."""

import dataclasses
import json
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from lanewise.dtypes import BY_NAME, DType
from lanewise.model.constants import Constant

_SIMPLE = {int, float, str, bool, type(None)}


class NotPlainError(Exception):
    """A value, such as a function, that only makes sense in this process."""


def encode(value: object, records: Collection[type], refer: Callable[[Constant], Any]) -> bytes:
    """`records` are dataclasses and named tuples. `refer` gives what stands for a constant."""

    def each(items: Collection[Any]) -> list[Any]:
        return [item if type(item) in _SIMPLE else plain(item) for item in items]

    def plain(item: Any) -> Any:
        kind = type(item)
        if kind is tuple:
            if item and all(type(row) is tuple for row in item):  # tables are most of a program
                return {"rows": [each(row) for row in item]}
            return {"tuple": each(item)}
        if kind in records:
            if isinstance(item, tuple):
                return {kind.__name__: each(item)}
            fields = (field.name for field in dataclasses.fields(item) if field.init)
            return {kind.__name__: each([getattr(item, name) for name in fields])}
        if kind is list:
            return each(item)
        if kind is dict:
            return {"dict": [each(pair) for pair in item.items()]}
        if kind is frozenset:
            return {"frozenset": sorted(item)}
        if kind is DType:
            return {"dtype": item.name}
        if isinstance(item, Constant):
            return {"constant": each([item.key, item.dtype, item.shape, refer(item)])}
        if isinstance(item, int | np.integer):
            return int(item)
        raise NotPlainError(kind.__name__)

    return json.dumps(each([value])[0], separators=(",", ":"), check_circular=False).encode()


def decode(content: bytes, records: Collection[type], constant: Callable[..., Constant]) -> Any:
    """`constant` is given the key, dtype and shape of each, and what `refer` made of it."""
    by_fields: dict[str, Any] = {kind.__name__: kind for kind in records} | {"constant": constant}
    whole: dict[str, Callable[[Any], Any]] = {
        "rows": lambda rows: tuple(map(tuple, rows)),
        "tuple": tuple,
        "dict": dict,
        "frozenset": frozenset,
        "dtype": BY_NAME.__getitem__,
    }

    def build(pairs: list[tuple[str, Any]]) -> Any:
        ((tag, parts),) = pairs
        return whole[tag](parts) if tag in whole else by_fields[tag](*parts)

    return json.loads(content, object_pairs_hook=build)
