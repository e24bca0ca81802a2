"""Sizes as expressions over a partition's input dimensions.

A `Size` also carries its value in the example that is being lowered. A comparison answers from that value, and leaves a
guard behind unless the answer always holds. The lowered code is right for every call that passes the guards.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable
from typing import TypeAlias

from ort_host.sdk import Record
from ort_host_numba_jit.ir.arithmetic import is_fixed
from ort_host_numba_jit.runtime.sizes import ARITHMETIC

_Monomial: TypeAlias = tuple[int, ...]
_Terms: TypeAlias = dict[_Monomial, int]

# A larger polynomial becomes an atom, or a chain of products could double its length at every node.
_MOST_TERMS = 64
_HIGHEST_DEGREE = 16


class Atom(Record, eq=False):
    """One of the numbers that describe a call, at the position `a`, or else some `ARITHMETIC` of two sizes."""

    operation: str
    a: Dim
    b: Dim
    name: str
    least: int | None
    typical: int


class Guard(Record, eq=False):
    """That a size is "==", "!=", ">=" or "<" 0."""

    size: Size
    comparison: str

    def __str__(self) -> str:
        return f"{self.size} {self.comparison} 0"


class Symbols:
    """The atoms and guards of one lowering. `history` has both, each after all that it counts on."""

    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.history: list[Atom | Guard] = []
        self._sizes: dict[Hashable, Size] = {}
        self._guards: set[Hashable] = set()

    def argument(
        self, position: int, value: int, least: int | None = None, name: str = "", typical: int | None = None
    ) -> Size:
        """One of the numbers that describe a call. `least` becomes a guard."""
        size = self._add(Atom("given", position, 0, name or f"s{len(self.atoms)}", least, typical or value), value)
        if least is not None:
            self.guard(size - least, ">=")
        return size

    def derive(self, operation: str, a: Dim, b: Dim, value: int, least: int | None) -> Size:
        key = operation, identity(a), identity(b)
        if key not in self._sizes:
            usual = ARITHMETIC[operation](typical(a), typical(b) or int(operation == "//"))
            self._sizes[key] = self._add(Atom(operation, a, b, f"s{len(self.atoms)}", least, usual), value)
        return self._sizes[key]

    def _add(self, atom: Atom, value: int) -> Size:
        self.atoms.append(atom)
        self.history.append(atom)
        return Size(self, {(len(self.atoms) - 1,): 1}, value)

    def guard(self, size: Dim, comparison: str) -> None:
        if isinstance(size, Size) and (key := (identity(size), comparison)) not in self._guards:
            self._guards.add(key)
            self.history.append(Guard(size, comparison))


class Size:
    """A polynomial over atoms, which are arguments, quotients and maxima. A constant one is always a plain int."""

    __slots__ = ("symbols", "terms", "value")

    def __init__(self, symbols: Symbols, terms: _Terms, value: int) -> None:
        self.symbols = symbols
        self.terms = terms
        self.value = value

    def __repr__(self) -> str:
        atoms = self.symbols.atoms
        products = [
            "*".join([str(factor)] * (factor != 1 or not term) + [atoms[atom].name for atom in term])
            for term, factor in sorted(self.terms.items(), reverse=True)
        ]
        return " + ".join(products).replace("+ -", "- ")

    def __add__(self, other: Dim) -> Dim:
        if type(other) is int and not other:
            return self
        terms = dict(self.terms)
        for term, factor in _terms(other).items():
            terms[term] = terms.get(term, 0) + factor
        return self._with(terms, self.value + hint(other))

    def __mul__(self, other: Dim) -> Dim:
        if is_fixed(other, 1):
            return self
        if type(other) is int and other:
            return Size(self.symbols, {term: factor * other for term, factor in self.terms.items()}, self.value * other)
        terms: _Terms = {}
        for left, left_factor in self.terms.items():
            for right, right_factor in _terms(other).items():
                term = tuple(sorted(left + right))
                terms[term] = terms.get(term, 0) + left_factor * right_factor
        return self._with(terms, self.value * hint(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __abs__(self) -> Dim:
        return self if self >= 0 else -self

    def __floordiv__(self, other: Dim) -> Dim:
        return self._divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return self._divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __ge__(self, other: Dim) -> bool:
        return _is_nonnegative(self - other)

    def __gt__(self, other: Dim) -> bool:
        return _is_nonnegative(self - other - 1)

    def __le__(self, other: Dim) -> bool:
        return not self > other

    def __lt__(self, other: Dim) -> bool:
        return not self >= other

    def __eq__(self, other: object) -> bool:
        if not hasattr(other, "__index__"):
            return False
        other = other if isinstance(other, Size) else int(other)
        if self.terms == _terms(other):
            return True
        difference = self - other
        if not isinstance(difference, Size):
            return bool(difference == 0)
        if not (at_least(difference, 1) or at_least(-difference, 1)):
            self.symbols.guard(difference, "!=" if difference.value else "==")
        return difference.value == 0

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """Taking a size as an int ties the lowering to its present value."""
        self.symbols.guard(self - self.value, "==")
        return self.value

    def _with(self, terms: _Terms, value: int) -> Dim:
        terms = {term: factor for term, factor in terms.items() if factor}
        if not any(terms):
            return value
        size = Size(self.symbols, terms, value)
        if len(terms) > _MOST_TERMS or max(map(len, terms)) > _HIGHEST_DEGREE:
            return self.symbols.derive("+", size, 0, value, _least(size))
        return size

    def _divide(self, dividend: Dim, divisor: Dim) -> Dim:
        if divisor == 0:
            raise ZeroDivisionError("a size is divided by zero")
        exact = _exact_quotient(_terms(dividend), _terms(divisor))
        value, low = hint(dividend) // hint(divisor), _least(dividend)
        if exact is not None:
            return self._with(exact, value)
        least = None
        if low is not None and low >= 0 and at_least(divisor, 1):
            least = 0 if isinstance(divisor, Size) else low // divisor
        return self.symbols.derive("//", dividend, divisor, value, least)


Dim: TypeAlias = int | Size
"""A size while lowering: a plain int if it is the same in every call."""


def hint(size: Dim) -> int:
    """The value in the example, for a choice that is right either way. It leaves no guard."""
    return size.value if isinstance(size, Size) else int(size)


def typical(size: Dim) -> int:
    """The value in the call that the example was made from, for weighing costs. It leaves no guard."""
    if not isinstance(size, Size):
        return int(size)
    atoms = size.symbols.atoms
    return sum(factor * math.prod(atoms[atom].typical for atom in term) for term, factor in size.terms.items())


def hold(*sizes: Dim) -> None:
    """Ties the lowering to the present values."""
    for size in sizes:
        int(size)


def same(a: Dim, b: Dim) -> bool:
    """Whether two sizes are equal, for a shortcut that may always be passed over. Only True leaves a guard."""
    return hint(a) == hint(b) and bool(a == b)


def is_multiple(size: Dim, step: int) -> bool:
    """Whether that is plain to see for every call. It leaves no guard."""
    return not any(factor % step for factor in _terms(size).values())


def identity(size: Dim) -> Hashable:
    """Equal for sizes that are the same expression."""
    return frozenset(size.terms.items()) if isinstance(size, Size) else size


def maximum(a: Dim, b: Dim) -> Dim:
    """Like `max`, but leaves no guard."""
    if at_least(a - b, 0):
        return a
    if at_least(b - a, 0):
        return b
    least = max((low for low in (_least(a), _least(b)) if low is not None), default=None)
    return _symbols_of(a, b).derive("max", a, b, max(hint(a), hint(b)), least)


def minimum(a: Dim, b: Dim) -> Dim:
    if at_least(a - b, 0):
        return b
    if at_least(b - a, 0):
        return a
    lows = [low for low in (_least(a), _least(b)) if low is not None]
    return _symbols_of(a, b).derive("min", a, b, min(hint(a), hint(b)), min(lows) if len(lows) == 2 else None)


def opaque(operation: str, a: Dim, b: Dim = 0) -> Dim:
    """Some `ARITHMETIC` of whose result nothing is known."""
    value = ARITHMETIC[operation](hint(a), hint(b))
    return value if is_fixed(a) and is_fixed(b) else _symbols_of(a, b).derive(operation, a, b, value, None)


def _symbols_of(*sizes: Dim) -> Symbols:
    return next(size.symbols for size in sizes if isinstance(size, Size))


def _terms(size: Dim) -> _Terms:
    return size.terms if isinstance(size, Size) else {(): int(size)}


def _least(size: Dim) -> int | None:
    """A lower bound, where one is plain to see."""
    if not isinstance(size, Size):
        return int(size)
    total = 0
    for term, factor in size.terms.items():
        lows = [low for a in term if (low := size.symbols.atoms[a].least) is not None and low >= 0]
        if len(lows) < len(term) or (term and factor < 0):
            return None
        total += factor * math.prod(lows)
    return total


def at_least(size: Dim, bound: int) -> bool:
    """Whether that is plain to see for every call. It leaves no guard."""
    low = _least(size)
    return low is not None and low >= bound


def _is_nonnegative(size: Dim) -> bool:
    if isinstance(size, Size) and not (at_least(size, 0) or at_least(-size, 1)):
        size.symbols.guard(size, ">=" if size.value >= 0 else "<")
    return hint(size) >= 0


def _exact_quotient(dividend: _Terms, divisor: _Terms) -> _Terms | None:
    """Long division of polynomials, or None if it leaves a remainder."""
    rest = {term: factor for term, factor in dividend.items() if factor}
    if not any(divisor):
        number = divisor[()]
        return None if any(factor % number for factor in rest.values()) else {t: f // number for t, f in rest.items()}
    quotient: _Terms = {}
    lead = max(divisor, key=_term_order)
    while rest:
        top = max(rest, key=_term_order)
        if Counter(lead) - Counter(top) or rest[top] % divisor[lead]:
            return None
        term = tuple(sorted((Counter(top) - Counter(lead)).elements()))
        quotient[term] = rest[top] // divisor[lead]
        for other, factor in divisor.items():
            product = tuple(sorted(term + other))
            rest[product] = rest.get(product, 0) - factor * quotient[term]
            if not rest[product]:
                del rest[product]
    return quotient


def _term_order(term: _Monomial) -> tuple[int, _Monomial]:
    return len(term), term[::-1]
