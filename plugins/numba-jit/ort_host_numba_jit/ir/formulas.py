"""Element-wise computations, as straight-line programs over views of one shape."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TypeAlias

from ort_host.sdk import DType, Record
from ort_host_numba_jit.ir.sizes import Size, identity
from ort_host_numba_jit.ir.views import Buffer, View

DIVISIONS = {"divide", "remainder", "floor_remainder"}
"""Of integers, these fail where the divisor is 0."""

_FEW_OPERATIONS = 6
_SHORT_OPERATIONS = {"add", "subtract", "multiply", "maximum", "minimum", "cast", "count_steps", "encode"}


class Number(Record, eq=False):
    """A Python number or a size, the same for every element."""

    value: float | Size
    dtype: DType


class Computed(Record):
    """In an epilogue: the element that the step itself has computed."""


class Apply(Record):
    """An operation of `kernels.operations` on earlier terms, whose result has `dtype`."""

    operation: str
    operands: tuple[int, ...]
    dtype: DType


Term: TypeAlias = View | Number | Computed | Apply


class Formula(Record, eq=False):
    """Its value is that of its last term."""

    terms: tuple[Term, ...] = (Computed(),)

    def __repr__(self) -> str:
        """Each term is written where it is used, unless it is used twice."""
        uses = Counter(operand for term in self.terms if isinstance(term, Apply) for operand in term.operands)
        texts: list[str] = []
        shared = ""
        for position, term in enumerate(self.terms):
            if isinstance(term, Apply):
                operation = f"{term.dtype}" if term.operation == "cast" else term.operation
                texts.append(f"{operation}({', '.join(texts[operand] for operand in term.operands)})")
            else:
                texts.append(
                    "computed" if isinstance(term, Computed) else repr(term.value if isinstance(term, Number) else term)
                )
            if uses[position] > 1 and isinstance(term, Apply | View):
                shared += f"e{position} = {texts[-1]}; "
                texts[-1] = f"e{position}"
        return shared + texts[-1]

    @property
    def views(self) -> list[View]:
        return [term for term in self.terms if isinstance(term, View)]

    @property
    def is_plain(self) -> bool:
        """Whether it only passes on one term."""
        return len(self.terms) == 1

    @property
    def is_short(self) -> bool:
        """Whether a copy of it for each row of a tile takes little time to compile."""
        operations = [term.operation for term in self.terms if isinstance(term, Apply)]
        return len(operations) <= _FEW_OPERATIONS and {*operations} <= _SHORT_OPERATIONS

    def with_views(self, views: Sequence[View]) -> Formula:
        remaining = iter(views)
        return Formula(tuple(next(remaining) if isinstance(term, View) else term for term in self.terms))

    def substitute(self, buffer: Buffer, inner: Formula) -> Formula:
        """With `inner` in the place of what it reads from `buffer`."""
        terms = _Terms()
        terms.splice(self, buffer, inner)
        return Formula(tuple(terms.terms))

    @staticmethod
    def applying(operation: str, operands: Sequence[Formula], dtype: DType) -> Formula:
        terms = _Terms()
        positions = tuple(map(terms.splice, operands))
        return Formula((*terms.terms, Apply(operation, positions, dtype)))


class _Terms:
    """Those of a formula that is being made. Equal terms are computed once."""

    def __init__(self) -> None:
        self.terms: list[Term] = []
        self._positions: dict[Hashable, int] = {}

    def splice(self, formula: Formula, buffer: Buffer | None = None, inner: Formula | None = None) -> int:
        """Gives the position of the formula's value."""
        moved: list[int] = []
        for term in formula.terms:
            if inner and isinstance(term, View) and term.buffer is buffer:
                moved.append(self.splice(inner))
                continue
            if isinstance(term, Apply):
                term = Apply(term.operation, tuple(moved[operand] for operand in term.operands), term.dtype)
            moved.append(self._positions.setdefault(_key(term), len(self.terms)))
            if moved[-1] == len(self.terms):
                self.terms.append(term)
        return moved[-1]


class Result(Record, eq=False):
    """Where a step's elements go, and the epilogue that they pass through on the way."""

    out: View
    formula: Formula = Formula()

    def __repr__(self) -> str:
        return f"{self.out} <- {self.formula}"

    @property
    def views(self) -> list[View]:
        return [self.out, *self.formula.views]

    def with_views(self, views: Sequence[View]) -> Result:
        return Result(views[0], self.formula.with_views(views[1:]))


def _key(term: Term) -> Hashable:
    if isinstance(term, Number):
        # By repr, which tells 0.0 from -0.0.
        return identity(term.value) if isinstance(term.value, Size) else repr(term.value), term.dtype
    return term.key if isinstance(term, View) else term
