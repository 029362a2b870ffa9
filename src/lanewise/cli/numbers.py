"""Reads the numbers in a table's cells, with either decimal mark."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal, InvalidOperation

_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-"}
_WORDS = {"true": "1", "false": "0"}
# By decimal mark. Thousands may be set apart by the other mark, a space or an apostrophe.
_FORMS = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other} ']\d{{3}})+)([{mark}]\d*)?(e[+-]?\d{{1,4}})?"
        r"|[+-]?inf(inity)?"
    )
    for mark, other in (".,", ",.")
}
_AS_POINT = {mark: str.maketrans(mark, ".", f"{other} '") for mark, other in (".,", ",.")}


def _plain(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).strip().lower().replace("\N{MINUS SIGN}", "-")
    return _WORDS.get(text, text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))


def is_missing(cell: str) -> bool:
    return _plain(cell) in _MISSING


def _reading(cell: str, mark: str) -> Decimal | None:
    text = _plain(cell)
    try:
        return Decimal(text.translate(_AS_POINT[mark])) if _FORMS[mark].fullmatch(text) else None
    except InvalidOperation:
        return None


def is_number(cell: str) -> bool:
    return any(_reading(cell, mark) is not None for mark in _FORMS)


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Those that some cell proves to be in use. `1,234` proves neither."""
    found: set[str] = set()
    for cell in cells:
        for mark, other in (".,", ",."):
            if mark in cell and mark not in found and _reading(cell, other) is None:
                found |= {mark} if _reading(cell, mark) is not None else set()
    return found


def number(cell: str, marks: set[str]) -> Decimal:
    """NaN if it is missing. A ValueError says what else is wrong with it."""
    if "," in cell and len(marks) != 1 and is_number(cell):
        raise ValueError(
            "has a comma, but the table also has decimal points: use one mark"
            if marks
            else "may have a decimal comma or thousands: save it with a point, or ungrouped"
        )
    if (value := _reading(cell, "," if marks == {","} else ".")) is not None:
        return value
    if is_missing(cell):
        return Decimal("NaN")
    raise ValueError("is not a number")
