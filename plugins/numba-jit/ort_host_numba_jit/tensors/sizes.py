"""Sizes as expressions over a partition's input dimensions.

A `Size` also carries its value in the call that is being lowered. A comparison answers from that value, and leaves a
guard behind unless the answer always holds. The lowered code is right for every call that passes the guards.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from ort_host_numba_jit.native import Value, values

Dim: TypeAlias = Any
"""An int or a `Size`; inside a step's `emit`, an int or a `Value`. All three have the same arithmetic."""

_Monomial: TypeAlias = tuple[int, ...]
_Terms: TypeAlias = dict[_Monomial, int]

# A larger polynomial becomes an atom, or a chain of products could double its length at every node.
_MOST_TERMS = 64
_HIGHEST_DEGREE = 16


class Symbols:
    """The atoms and guards of one lowering, kept as the lines of the function that evaluates them."""

    def __init__(self) -> None:
        self.lower_bounds: list[int | None] = []
        """Of each atom, where it has one."""
        self._lines: dict[str, None] = {}
        self._derived: dict[str, Size] = {}

    def argument(self, position: int, value: int, least: int | None = None) -> Size:
        """One of the numbers that describe a call. `least` becomes a guard."""
        size = self.derive(f"given[{position}]", value, least)
        if least is not None:
            self.guard(f"{size.source} >= {least}")
        return size

    def derive(self, source: str, value: int, least: int | None) -> Size:
        if source not in self._derived:
            self._lines[f"a{len(self.lower_bounds)} = {source}"] = None
            self.lower_bounds.append(least)
            self._derived[source] = Size(self, {(len(self.lower_bounds) - 1,): 1}, value)
        return self._derived[source]

    def guard(self, condition: str) -> None:
        self._lines[f"if not ({condition}): return None"] = None

    def compile(self, results: Sequence[Dim]) -> Callable[[Sequence[int]], tuple[int, ...] | None]:
        """A function from a call's numbers to `results`, or to None if a guard fails. Its source is only arithmetic."""
        lines = [*self._lines, f"return ({''.join(f'{_source(result)},' for result in results)})"]
        namespace: dict[str, Any] = {}
        exec("def evaluate(given):\n" + "".join(f"    {line}\n" for line in lines), namespace)
        evaluate: Callable[[Sequence[int]], tuple[int, ...] | None] = namespace["evaluate"]
        return evaluate


class Size:
    """A polynomial over atoms, which are arguments, quotients and maxima. A constant one is always a plain int."""

    __slots__ = ("symbols", "terms", "value")

    def __init__(self, symbols: Symbols, terms: _Terms, value: int) -> None:
        self.symbols = symbols
        self.terms = terms
        self.value = value

    @property
    def source(self) -> str:
        products = ("*".join([str(factor), *(f"a{a}" for a in term)]) for term, factor in sorted(self.terms.items()))
        return f"({' + '.join(products)})"

    def __repr__(self) -> str:
        return str(self.value)

    def __add__(self, other: Dim) -> Dim:
        terms = dict(self.terms)
        for term, factor in _terms(other).items():
            terms[term] = terms.get(term, 0) + factor
        return self._with(terms, self.value + hint(other))

    def __mul__(self, other: Dim) -> Dim:
        if is_fixed(other, 1):
            return self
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
        if other is None:
            return False
        if self.terms == _terms(other):
            return True
        difference = self - other
        if not isinstance(difference, Size):
            return bool(difference == 0)
        if not (_at_least(difference, 1) or _at_least(-difference, 1)):
            self.symbols.guard(f"{difference.source} {'!=' if difference.value else '=='} 0")
        return difference.value == 0

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """Taking a size as an int ties the lowering to its present value."""
        self.symbols.guard(f"{self.source} == {self.value}")
        return self.value

    def _with(self, terms: _Terms, value: int) -> Dim:
        terms = {term: factor for term, factor in terms.items() if factor}
        if not any(terms):
            return value
        size = Size(self.symbols, terms, value)
        if len(terms) > _MOST_TERMS or max(map(len, terms)) > _HIGHEST_DEGREE:
            return self.symbols.derive(size.source, value, _least(size))
        return size

    def _divide(self, dividend: Dim, divisor: Dim) -> Dim:
        if divisor == 0:
            raise ZeroDivisionError("a size is divided by zero")
        exact = _exact_quotient(_terms(dividend), _terms(divisor))
        value, low = hint(dividend) // hint(divisor), _least(dividend)
        if exact is not None:
            return self._with(exact, value)
        least = None
        if low is not None and low >= 0 and _at_least(divisor, 1):
            least = 0 if isinstance(divisor, Size) else low // divisor
        return self.symbols.derive(f"{_source(dividend)} // {_source(divisor)}", value, least)


def hint(size: Dim) -> int:
    """The value in the present call, for a choice that is right either way. It leaves no guard."""
    return size.value if isinstance(size, Size) else int(size)


def hold(*sizes: Dim) -> None:
    """Ties the lowering to the present values."""
    for size in sizes:
        int(size)


def same(a: Dim, b: Dim) -> bool:
    """Whether two sizes are equal, for a shortcut that may always be passed over. Only True leaves a guard."""
    return hint(a) == hint(b) and bool(a == b)


def is_fixed(size: Dim, value: int | None = None) -> bool:
    """Whether a size is known when compiling, and is `value` if one is given."""
    return isinstance(size, int) and value in (None, size)


def identity(size: Dim) -> Hashable:
    """Equal for sizes that are the same expression."""
    return frozenset(size.terms.items()) if isinstance(size, Size) else size


def maximum(a: Dim, b: Dim) -> Dim:
    """Like `max`, but leaves no guard, and also works inside a kernel."""
    if isinstance(a, Value) or isinstance(b, Value):
        return values.maximum(*values.unify((a if isinstance(a, Value) else b).function, a, b))
    if _at_least(a - b, 0):
        return a
    if _at_least(b - a, 0):
        return b
    least = max((low for low in (_least(a), _least(b)) if low is not None), default=None)
    symbols = (a if isinstance(a, Size) else b).symbols
    return symbols.derive(f"max({_source(a)}, {_source(b)})", max(hint(a), hint(b)), least)


def minimum(a: Dim, b: Dim) -> Dim:
    if isinstance(a, Value) or isinstance(b, Value):
        return values.minimum(*values.unify((a if isinstance(a, Value) else b).function, a, b))
    if _at_least(a - b, 0):
        return b
    if _at_least(b - a, 0):
        return a
    lows = [low for low in (_least(a), _least(b)) if low is not None]
    symbols = (a if isinstance(a, Size) else b).symbols
    least = min(lows) if len(lows) == 2 else None
    return symbols.derive(f"min({_source(a)}, {_source(b)})", min(hint(a), hint(b)), least)


def ceil_div(size: Dim, step: Dim) -> Dim:
    return (size + (step - 1)) // step


def round_up(size: Dim, step: Dim) -> Dim:
    return ceil_div(size, step) * step


def _terms(size: Dim) -> _Terms:
    return size.terms if isinstance(size, Size) else {(): int(size)}


def _source(size: Dim) -> str:
    return size.source if isinstance(size, Size) else f"({int(size)})"


def _least(size: Dim) -> int | None:
    """A lower bound, where one is plain to see."""
    if not isinstance(size, Size):
        return int(size)
    total = 0
    for term, factor in size.terms.items():
        lows = [low for a in term if (low := size.symbols.lower_bounds[a]) is not None and low >= 0]
        if len(lows) < len(term) or (term and factor < 0):
            return None
        total += factor * math.prod(lows)
    return total


def _at_least(size: Dim, bound: int) -> bool:
    low = _least(size)
    return low is not None and low >= bound


def _is_nonnegative(size: Dim) -> bool:
    if not (_at_least(size, 0) or _at_least(-size, 1)):
        size.symbols.guard(f"{size.source} {'>=' if size.value >= 0 else '<'} 0")
    return hint(size) >= 0


def _exact_quotient(dividend: _Terms, divisor: _Terms) -> _Terms | None:
    """Long division of polynomials, or None if it leaves a remainder."""
    rest = {term: factor for term, factor in dividend.items() if factor}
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
