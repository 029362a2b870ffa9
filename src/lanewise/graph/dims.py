"""Symbolic sizes: integer polynomials over values that are only known at each call.

A `Dim` acts like the `int` it is in the call being planned (its hint). Arithmetic stays symbolic.
Comparing one, or turning it into an `int`, answers from the hint and records a guard: a later
call that would have answered otherwise gets a plan of its own.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

Monomial: TypeAlias = tuple[int, ...]  # the numbers of the atoms multiplied, sorted
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]
Relation: TypeAlias = Literal["zero", "nonzero", "nonnegative"]

LARGEST_SIZE = 1 << 48
# Repeated products grow exponentially, so beyond this their factors become guarded numbers.
_HEAVIEST_PRODUCT = 4096
_MOST_QUOTIENTS = 12  # that `surely` looks behind


@dataclass(frozen=True, eq=False)
class Atom:
    """A factor that is no polynomial: something given with the call, or an operation on sizes."""

    operation: str
    operands: tuple[Size, ...]
    hint: int
    low: float
    high: float


class Symbols:
    """The atoms and guards of one plan."""

    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.guards: dict[tuple[Relation, Terms], Dim] = {}
        self.amounts: set[int] = set()  # the atoms that `amount` has made
        # A dimension that is 2 or more in this call may be this small in another. 1 needs fewer
        # plans, and 2 leaves a dimension of 1 to a plan that drops its axis.
        self.least_dimension = 2
        self._known: dict[object, Dim] = {}
        self._dims: dict[Terms, Dim] = {}  # one for each polynomial, which remembers its results

    def atom(
        self, operation: str, operands: tuple[Size, ...], hint: int, low: float, high: float
    ) -> Dim:
        key = (operation, *map(key_of, operands))
        if key not in self._known:
            self.atoms.append(Atom(operation, operands, hint, low, high))
            self._known[key] = self._dim((((len(self.atoms) - 1,), 1),))
        return self._known[key]

    def behind(self, number: int, done: Container[object]) -> list[int]:
        """An atom and those that it is computed from, in order, without the ones in `done`."""
        found, pending = {number}, [number]
        while pending:
            operands = self.atoms[pending.pop()].operands
            used = {atom for size in operands for monomial, _ in _terms(size) for atom in monomial}
            pending += (fresh := {atom for atom in used - found if atom not in done})
            found |= fresh
        return sorted(found)

    def polynomial(self, terms: dict[Monomial, int]) -> Size:
        kept = tuple(sorted(term for term in terms.items() if term[1]))
        if all(not monomial for monomial, _ in kept):
            return kept[0][1] if kept else 0
        return self._dim(kept)

    def _dim(self, terms: Terms) -> Dim:
        if (dim := self._dims.get(terms)) is None:
            dim = self._dims[terms] = Dim(self, terms)
        return dim


def _terms(size: Size) -> Terms:
    return size.terms if isinstance(size, Dim) else (((), int(size)),)


def key_of(size: Size) -> object:
    """Equal for sizes that are equal in every call."""
    return size.terms if isinstance(size, Dim) else size


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal by their form alone. Records no guard."""
    if isinstance(a, Dim):
        return a is b or (isinstance(b, Dim) and a.terms == b.terms)
    return not isinstance(b, Dim) and a == b


def hint(size: Size) -> int:
    """The size in the call being planned. Records no guard: use it for choices of speed only."""
    return size.hint if isinstance(size, Dim) else size


def bounds(size: Size) -> tuple[float, float]:
    if not isinstance(size, Dim):
        return size, size
    low, high = size.interval
    return (max(low, size.least) if size.least else low), high


def _holds(relation: Relation, size: Size) -> bool:
    """Whether `size` is zero, or non-negative, with a guard unless that is certain."""
    value = hint(size)
    answer = value == 0 if relation == "zero" else value >= 0
    if isinstance(size, Dim):
        low, high = bounds(size)
        if low <= 0 <= high if relation == "zero" else low < 0 <= high:
            if relation == "zero":
                relation = "zero" if answer else "nonzero"
            elif not answer:
                size = -1 - size
            assert isinstance(size, Dim)
            size.symbols.guards.setdefault((relation, size.terms), size)
    return answer


def _remembered(operation: Callable[[Dim, Size], Size]) -> Callable[[Dim, Size], Size]:
    """Planning does the same arithmetic for each view of each layer."""

    def method(self: Dim, other: Size) -> Size:
        key = operation, other.terms if isinstance(other, Dim) else other
        if (result := self.results.get(key)) is None:
            result = self.results[key] = operation(self, other)
        return result

    return method


class Dim:
    __hash__ = None  # type: ignore[assignment]  # `==` records guards; use `key_of`

    def __init__(self, symbols: Symbols, terms: Terms) -> None:
        self.symbols, self.terms = symbols, terms
        self.results: dict[object, Size] = {}
        self.least = 0  # if it is guarded as a dimension
        atoms = symbols.atoms
        self.hint: int = sum(f * math.prod(atoms[a].hint for a in m) for m, f in terms)

    @cached_property
    def interval(self) -> tuple[float, float]:
        total_low: float = 0
        total_high: float = 0
        for monomial, factor in self.terms:
            ends: list[float] = [factor]
            for atom in (self.symbols.atoms[a] for a in monomial):
                ends = [e * side for e in (min(ends), max(ends)) for side in (atom.low, atom.high)]
            total_low, total_high = total_low + min(ends), total_high + max(ends)
        return total_low, total_high

    @property
    def _weight(self) -> int:
        return sum(len(monomial) for monomial, _ in self.terms)

    def __repr__(self) -> str:
        return str(self.hint)

    @_remembered
    def __add__(self, other: Size) -> Size:
        terms = dict(self.terms)
        for monomial, factor in _terms(other):
            terms[monomial] = terms.get(monomial, 0) + factor
        return self.symbols.polynomial(terms)

    @_remembered
    def __mul__(self, other: Size) -> Size:
        if same(other, 1):
            return self
        if isinstance(other, Dim) and self._weight * other._weight > _HEAVIEST_PRODUCT:
            return int(self) * int(other)
        terms: dict[Monomial, int] = {}
        for left, a in self.terms:
            for right, b in _terms(other):
                monomial = tuple(sorted(left + right))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return self.symbols.polynomial(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __abs__(self) -> Size:
        return self if self >= 0 else -self

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    @_remembered
    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self.symbols, self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(self.symbols, other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __eq__(self, other: Any) -> bool:
        if not (isinstance(other, Dim) or hasattr(other, "__index__")):
            return NotImplemented
        if isinstance(other, int) and other < bounds(self)[0]:
            return False
        return _holds("zero", self - other)

    def __ge__(self, other: Size) -> bool:
        return bounds(self)[0] >= bounds(other)[1] or _holds("nonnegative", self - other)

    def __le__(self, other: Size) -> bool:
        return not self > other

    def __gt__(self, other: Size) -> bool:
        return self >= other + 1

    def __lt__(self, other: Size) -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        _holds("zero", self - self.hint)
        return self.hint


Size: TypeAlias = int | Dim


def _exact_quotient(symbols: Symbols, a: Size, b: Size) -> Size | None:
    def leading(size: Size) -> tuple[Monomial, int]:
        return max(_terms(size), key=lambda term: (len(term[0]), term[0]))

    quotient: Size = 0
    divisor, divisor_factor = leading(b)
    while not same(a, 0):
        monomial, factor = leading(a)
        if factor % divisor_factor or Counter(divisor) - Counter(monomial):
            return None
        rest = tuple(sorted((Counter(monomial) - Counter(divisor)).elements()))
        term = symbols.polynomial({rest: factor // divisor_factor})
        quotient, a = quotient + term, a - term * b
    return quotient


def _floor_divide(symbols: Symbols, a: Size, b: Size) -> Size:
    if b == 0:
        raise ZeroDivisionError("a size is divided by zero")
    if (quotient := _exact_quotient(symbols, a, b)) is not None:
        return quotient
    if b < 0:
        a, b = -a, -b
    whole: Size = 0
    if not isinstance(b, Dim):
        # One normal form, so that the sizes along two branches of a network come out the same.
        b = int(b)
        whole = symbols.polynomial({m: f // b for m, f in _terms(a) if not m or f % b == 0})
        a = a - whole * b
        if not isinstance(a, Dim):
            return whole
        common = math.gcd(b, *(factor for monomial, factor in a.terms if monomial))
        if common > 1:
            return whole + symbols.polynomial({m: f // common for m, f in a.terms}) // (b // common)
        (monomial, factor), offset = a.terms[-1], dict(a.terms).get((), 0)
        inner = symbols.atoms[monomial[0]]
        alone = len(a.terms) == 1 + bool(offset) and len(monomial) == 1 and factor == 1
        if alone and inner.operation == "floordiv" and isinstance(inner.operands[1], int):
            return whole + (inner.operands[0] + offset * inner.operands[1]) // (
                inner.operands[1] * b
            )
    low, high = bounds(a)
    low, high = (min(low, 0), max(high, 0)) if isinstance(b, Dim) else (low // b, high // b)
    return whole + symbols.atom("floordiv", (a, b), hint(a) // hint(b), low, high)


def surely(margin: Size) -> bool:
    """Whether `margin` is 0 or more in every call, by its form alone. Records no guard.

    Unlike `bounds`, it knows that n // 2 lies between (n - 1) / 2 and n / 2.
    """
    scale = 1  # `margin` is at most this multiple of the original
    for _ in range(_MOST_QUOTIENTS):
        if (is_sure := bounds(margin)[0] > -scale) or not isinstance(margin, Dim):
            return is_sure
        atoms, factors = margin.symbols.atoms, {m[0]: f for m, f in margin.terms if len(m) == 1}
        quotients = (n for n in factors if atoms[n].operation == "floordiv")
        newest = max((n for n in quotients if isinstance(atoms[n].operands[1], int)), default=None)
        if newest is None or margin.hint <= -scale:
            return False
        factor, (dividend, divisor) = factors[newest], atoms[newest].operands
        rest = margin.symbols.polynomial({m: f for m, f in margin.terms if m != (newest,)})
        margin = rest * divisor + factor * (dividend - (divisor - 1) * (factor > 0))
        scale *= int(divisor)
    return False


def larger(a: Size, b: Size) -> Size:
    """`max` without a guard."""
    if surely(difference := a - b):
        return a
    if not isinstance(difference, Dim) or surely(-difference):
        return b
    (low_a, high_a), (low_b, high_b) = bounds(a), bounds(b)
    value = max(hint(a), hint(b))
    return difference.symbols.atom("max", (a, b), value, max(low_a, low_b), max(high_a, high_b))


def smaller(a: Size, b: Size) -> Size:
    """`min` without a guard."""
    return -larger(-a, -b)


def ceil_div(a: Size, b: Size) -> Size:
    """For a positive `b`."""
    return (a + b - 1) // b


def product(sizes: tuple[Size, ...] | list[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def amount(size: Size) -> Size:
    """A length that may be 0 or 1 without a plan of its own, for a view that is only copied."""
    if not isinstance(size, Dim):
        return size
    made = size.symbols.atom("max amount", (size, 0), max(size.hint, 0), 0, max(bounds(size)[1], 0))
    size.symbols.amounts.update(made.terms[0][0])
    return made


def is_one(size: Size) -> bool:
    """Guarded only if it is. The way taken otherwise must be right for 1 too, or be guarded."""
    return hint(size) == 1 and size == 1


def settled(size: Size, least: int = 0) -> Size:
    """A dimension as tensors hold it: an `int`, or a `Dim` that is 2 or more in this call.

    That is guarded to be `least` or more, by default the plan's `least_dimension`. Only a multiple
    of an `amount` stays as it is.
    """
    if not isinstance(size, Dim):
        return int(size)
    if size.least or all(size.symbols.amounts.intersection(m) for m, _ in size.terms):
        return size
    least = least or size.symbols.least_dimension
    if size.hint >= 2 and size >= least:
        size.least = least
        return size
    # Any negative one is refused alike, so one guard stands for them all.
    return size.hint if size.hint < 0 and size < 0 else int(size)
