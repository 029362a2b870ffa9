"""Reads a CSV or Parquet file as a tabular model's inputs."""

import glob
import math
import re
import tempfile
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lanewise.cli import numbers
from lanewise.dtypes import STRING, Array
from lanewise.errors import InvalidInputError, UnsupportedError, listed, quote
from lanewise.model.graph import Port

SUFFIXES = ".csv", ".tsv", ".parquet"
_MOST_TITLE_ROWS = 16
_LEAST_NUMBERED = 5  # a first row of 0, 1, 2, ... that is shorter could well be data
_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}


class Column(NamedTuple):
    name: str
    cells: Sequence[Any]  # a CSV file's are all text


def _folded(name: str) -> str:
    """Converters replace the punctuation in a column's name, and people change its case."""
    return "".join(filter(str.isalnum, name.casefold()))


def _is_heading(row: Sequence[str]) -> bool:
    return not any(map(numbers.is_number, row)) and not all(map(numbers.is_missing, row))


def _is_numbered(row: Sequence[str]) -> bool:
    """Whether this is the header that pandas writes for columns without names."""
    names = list(row[1:] if row[0] == "" else row)
    if len(row) < 2 or names != [str(n) for n in range(len(names))]:
        return False
    if row[0] and len(row) < _LEAST_NUMBERED:
        raise InvalidInputError(f"{listed(row)} may be a header or data: name the columns")
    return True


def _heading_rows(rows: Sequence[Sequence[str]], names: Sequence[str], has_texts: bool) -> int:
    """How many rows come before the data: titles, and last the header."""
    wanted, top = set(map(_folded, names)), rows[:_MOST_TITLE_ROWS]
    matches = [len(wanted.intersection(map(_folded, row))) for row in top]
    if any(matches):
        return matches.index(max(matches)) + 1
    if has_texts or (top and _is_numbered(top[0])):
        return 1
    headings = 0
    while headings < len(top) and _is_heading(top[headings]):
        if headings and all(top[headings - 1]):  # a full header, so this row is bad data
            break
        headings += 1
    return headings


@contextmanager
def _tidied(path: Path) -> Iterator[Path]:
    """The file, or a copy without what DuckDB refuses: mixed line ends, and lines of spaces."""
    text = path.read_bytes()
    tidy = re.sub(rb"(?m)^ +(?=\r?$)", b"", text)
    if 0 < tidy.count(b"\r\n") < tidy.count(b"\n"):
        tidy = tidy.replace(b"\r\n", b"\n")
    if tidy == text:
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, path.name)).write_bytes(tidy)
        yield copy


def _pattern(path: Path) -> str:
    return glob.escape(str(path.absolute()))


def _columns(path: Path, names: Sequence[str], has_texts: bool) -> list[Column]:
    try:
        import duckdb
    except ImportError:
        raise UnsupportedError("tables need DuckDB: pip install duckdb") from None
    path.open("rb").close()  # for the system's own message
    with duckdb.connect(config={**_OFFLINE}) as connection:
        if path.suffix.lower() == ".parquet":
            table = connection.read_parquet(_pattern(path), hive_partitioning=False)
            found = table.fetchall()
            return [Column(name, [row[n] for row in found]) for n, name in enumerate(table.columns)]
        # DuckDB skips first lines of another length. Only a header below shows they are not data.
        top: dict[str, Any] = {} if names else {"skiprows": 0}
        plain: dict[str, Any] = {"all_varchar": True, "comment": "", "hive_partitioning": False}
        with _tidied(path) as tidy:
            found = connection.read_csv(_pattern(tidy), header=False, **plain, **top).fetchall()
    if any(len(row) == 1 and re.search(r"[,;\t][^\d\s]|[;\t]", row[0] or "") for row in found[:1]):
        raise InvalidInputError("its lines differ in their number of columns")
    rows = [[(cell or "").strip() for cell in row] for row in found]
    # Spreadsheets pad with empty rows. In a single column, one is a missing value.
    rows = [row for row in rows if any(row) or len(row) == 1]
    if (start := _heading_rows(rows, names, has_texts)) >= len(rows):
        return []
    header = rows[start - 1] if start else [f"column {n + 1}" for n in range(len(rows[0]))]
    # A column without a name is an index, or follows a last separator.
    return [Column(name, [row[n] for row in rows[start:]]) for n, name in enumerate(header) if name]


def _named(columns: Sequence[Column], name: str) -> Column | None:
    exact = [column for column in columns if column.name == name]
    found = exact or [column for column in columns if _folded(column.name) == _folded(name)]
    if len(found) > 1:
        raise InvalidInputError(f"{quote(name)} fits the columns {listed([c.name for c in found])}")
    return found[0] if found else None


def _width(port: Port) -> int | None:
    """The columns that an input takes, or None for any number."""
    if port.containers or len(port.shape or "??") > 2 or port.shape == ():
        raise InvalidInputError(f"input {quote(port.name)} is not a column or a matrix")
    width = (*port.shape, 1)[1] if port.shape else None
    return width if isinstance(width, int) else None


def _assigned(
    columns: list[Column], ports: Sequence[Port], chosen: Sequence[str]
) -> dict[Port, list[Column]]:
    """Inputs of one column go by name. One other takes the `chosen` columns, or all the rest."""
    named = {port: _named(columns, port.name) for port in ports if _width(port) == 1}
    taken = {port: [column] for port, column in named.items() if column}
    others = [port for port in ports if port not in taken]
    picked = {name: _named(columns, name) for name in chosen}
    absent = [name for name, column in picked.items() if not column]
    if len(others) > 1 or (taken and others and _width(others[0]) == 1 and not chosen):
        absent += [port.name for port in others]
    if absent:
        has = listed([column.name for column in columns])
        raise InvalidInputError(f"it has no column {listed(absent)}; it has {has}")
    if chosen and not others:
        raise InvalidInputError("every input has its column by name, so --columns has no use")
    for port in others:
        rest = [column for column in columns if column not in named.values()]
        taken[port] = rest = [column for column in picked.values() if column] or rest
        if _width(port) not in (None, len(rest)) or not rest:
            raise InvalidInputError(
                f"input {quote(port.name)} takes {_width(port) or 'some'} columns, but there are "
                f"{len(rest)}: {listed([c.name for c in rest])}; choose them with --columns"
            )
    return taken


def _value(cell: Any, port: Port, marks: set[str]) -> Any:
    assert port.dtype
    if port.dtype is STRING:
        return "" if cell is None else cell if isinstance(cell, bytes) else str(cell)
    value = numbers.number(cell, marks) if isinstance(cell, str) else cell
    if not isinstance(value, Decimal | int | float | None):
        raise ValueError("is not a number")
    if value is None or math.isnan(value):
        if not port.dtype.is_float:
            raise ValueError(f"is missing, which an input of {port.dtype} cannot express")
        return math.nan
    if port.dtype.is_float:
        return float(value)
    if not port.dtype.lowest <= value <= port.dtype.largest or value != int(value):
        raise ValueError(f"is not a value of {port.dtype}")
    return int(value)


def _array(columns: Sequence[Column], port: Port, marks: set[str]) -> Array:
    assert port.dtype
    dtype = object if port.dtype is STRING else port.dtype.numpy
    out = np.empty((len(columns[0].cells), len(columns)), dtype)
    for position, (name, cells) in enumerate(columns):
        values: list[Any] = []
        try:
            for cell in cells:
                values.append(_value(cell, port, marks))
        except ValueError as error:
            place = f"row {len(values) + 1} of column {quote(name)}"
            raise InvalidInputError(f"{quote(cell)} in {place} {error}") from None
        with np.errstate(over="ignore"):
            out[:, position] = values
    return out[:, 0] if len(port.shape or "??") == 1 else out


def _spelling(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _respelled(texts: Array, categories: Collection[str]) -> Array:
    """A text that differs from just one category only in case, spacing or Unicode form is that."""
    alike: dict[str, list[str]] = {}
    for category in categories:
        alike.setdefault(_spelling(category), []).append(category)
    found = {t: alike.get(_spelling(t), []) for t in set(texts.flat) if isinstance(t, str)}
    meant = {text: some[0] for text, some in found.items() if len(some) == 1}
    return np.array([meant.get(text, text) for text in texts.flat], object).reshape(texts.shape)


def read(
    path: Path, ports: Sequence[Port], chosen: Sequence[str], categories: Collection[str]
) -> dict[str, Array]:
    """An array for each of these inputs, with a row for each of the table's."""
    names = [*chosen, *(port.name for port in ports if _width(port) == 1)]
    columns = _columns(path, names, any(port.dtype is STRING for port in ports))
    if not columns or not columns[0].cells:
        raise InvalidInputError("it has no rows of data")
    taken = _assigned(columns, ports, chosen)
    numeric = (c for port, some in taken.items() if port.dtype is not STRING for c in some)
    marks = numbers.decimal_marks(x for c in numeric for x in c.cells if isinstance(x, str))
    arrays = {port.name: _array(taken[port], port, marks) for port in ports}
    return {n: _respelled(a, categories) if a.dtype == object else a for n, a in arrays.items()}
