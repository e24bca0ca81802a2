"""What an operator's lowering works with: it makes views and appends steps."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from ort_host.sdk import Array, DType, Fail, InvalidArgument, Node, Record
from ort_host_numba_jit.frontend.codes import UINT8, Codes, Quantized
from ort_host_numba_jit.frontend.weights import Weights
from ort_host_numba_jit.ir.arithmetic import is_fixed, product
from ort_host_numba_jit.ir.formulas import DIVISIONS, Apply, Formula, Number, Result, Term
from ort_host_numba_jit.ir.sizes import Dim, hint, identity
from ort_host_numba_jit.ir.steps import ByTable, Map, Origin, Step
from ort_host_numba_jit.ir.target import Target
from ort_host_numba_jit.ir.types import BYTES, HALVES, compute_type
from ort_host_numba_jit.ir.views import View, broadcast_shape, constant_view
from ort_host_numba_jit.runtime.store import UserFunction
from ort_host_numba_jit.runtime.variant import Unsupported

Operand: TypeAlias = View | Number | float | Dim
"""A view, a typed number, or a Python number or size that takes the type of the first typed operand after a bool."""

_Result = TypeVar("_Result")

_BOOLEAN = {"equal", "less", "less_equal", "greater", "greater_equal", "is_nan", "is_infinite"}
_CHEAP = {"add", "subtract", "multiply", "maximum", "minimum", "cast", "encode", "where", *_BOOLEAN}
_MOST_TABLED_TERMS = 96
_MOST_ELEMENTS = 1 << 40


class Labels(Record, eq=False):
    """A tensor of strings, as positions among them. No step reads one."""

    positions: View
    strings: Sequence[str]


class Ragged(Record, eq=False):
    """A result whose size depends on the data, in `room` for the largest that it may be. No step reads one.

    It is the first `length` elements. Without that, each row is a count and then that many elements, and the result
    lists those, each after the index of its row.
    """

    room: View
    length: View | None = None


def check_size(elements: Dim) -> None:
    """A tensor that is never stored could be so large that its loop would overflow, or never end."""
    if elements > _MOST_ELEMENTS:
        raise Unsupported(f"it does not loop over {hint(elements)} elements")


class Tracer:
    def __init__(self, target: Target, weights: Weights) -> None:
        self.target = target
        self.weights = weights
        self.codes = Codes()
        self.steps: list[Step] = []
        self.functions: dict[str, UserFunction] = {}
        """The users' functions that the steps call, by symbol."""
        self.node = Node("", (), ())
        """The node that is being lowered."""
        self.remembered: dict[Hashable, Any] = {}
        self._numbers = count()

    def add(self, step: Step, even_if_empty: bool = False) -> None:
        """Appends a step, unless it has nothing to write."""
        if even_if_empty or any(view.size != 0 for view in step.writes):
            self.steps.append(replace(step, nodes=(Origin(self.node.name or self.node.op_type, str(self.node)),)))

    def once(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """`function(self, *arguments)`, whose steps are shared by all the nodes that ask for the same."""
        key = function, *map(_identity, arguments)
        if key not in self.remembered:
            self.remembered[key] = function(self, *arguments)
        found: _Result = self.remembered[key]
        return found

    def empty(self, dtype: DTypeLike, shape: Sequence[Dim], order: Sequence[int] | None = None) -> View:
        if any(size < 0 for size in shape):
            raise InvalidArgument(f"a shape cannot be negative: {list(shape)}")
        return View.dense(np.dtype(dtype), shape, order, name=f"t{next(self._numbers)}")

    def apply(self, operation: str, *operands: Operand, dtype: DTypeLike | None = None) -> View:
        """An element-wise operation with broadcasting. The result is laid out like the largest operand."""
        typed = [operand.dtype for operand in operands if isinstance(operand, View | Number)]
        common = typed[min(operation == "where", len(typed) - 1)]
        result = np.dtype(dtype or (bool if operation in _BOOLEAN else common))
        shape = broadcast_shape([operand.shape for operand in operands if isinstance(operand, View)] or [()])
        terms = [self._term(operand, common, shape) for operand in operands]
        out = self.empty(result, shape, layout_of([term for term in terms if isinstance(term, View)]))
        function = self._as_function_of_codes(operation, terms, result)
        if function and result in BYTES and _is_costly(function):
            out = self._by_table(function, result)
        else:
            self.add(Map(Result(out, Formula.applying(operation, [*map(self._formula, terms)], result))))
        if function:
            self.codes.note_function(out, function)
        return out

    def dequantize(self, codes: View, scale: float, zero_point: int) -> View:
        """`(codes - zero_point) * scale` in float32, which readers compute for themselves or see through."""
        float32 = np.dtype(np.float32)
        formula = Formula.applying("cast", [Formula((codes,))], float32)
        for operation, number in [("subtract", float(zero_point))] * bool(zero_point) + [("multiply", scale)]:
            formula = Formula.applying(operation, [formula, Formula((Number(number, float32),))], float32)
        out = self.empty(float32, codes.shape, layout_of([codes]))
        self.add(Map(Result(out, formula)))
        earlier = self.codes.function(codes)
        self.codes.note_function(out, formula.substitute(codes.buffer, earlier) if earlier else formula)
        self.codes.note_quantized(out, Quantized(formula, scale, zero_point))
        return out

    def computed(self, function: Callable[..., Array], *operands: View) -> View | None:
        """The float32 result of an element-wise NumPy function if all operands are constants, as one too."""
        if not all(operand.buffer.is_constant for operand in operands):
            return None
        return self.weights.deferred(function, operands, broadcast_shape([operand.shape for operand in operands]))

    def cast_constant(self, x: View, dtype: DTypeLike) -> View:
        """Like `cast`, but a small constant stays one."""
        is_small = x.buffer.is_constant and is_fixed(x.size, 1)
        return constant_view(self.weights.array(x).astype(dtype)) if is_small else self.cast(x, dtype)

    def cast(self, x: View, dtype: DTypeLike) -> View:
        """Widening half precision to float32 takes no step, since every load does it."""
        if x.dtype in HALVES and compute_type(x.dtype) == dtype:
            return replace(x, dtype=compute_type(x.dtype))
        return x if x.dtype == dtype else self.apply("cast", x, dtype=dtype)

    def stored_as_seen(self, x: View) -> View:
        """The same tensor, in a buffer of its own dtype."""
        return x if x.dtype == x.buffer.dtype else self.copy(x, layout_of([x]))

    def assign(self, out: View, source: Operand) -> View:
        """Fills `out`, which may be part of a buffer, with a view or a number."""
        self.add(Map(Result(out, self._formula(self._term(source, out.dtype, out.shape)))))
        return out

    def full(self, value: Operand, dtype: DTypeLike, shape: Sequence[Dim]) -> View:
        return self.assign(self.empty(dtype, shape), value)

    def copy(self, x: View, order: Sequence[int] | None = None) -> View:
        return self.assign(self.empty(x.dtype, x.shape, order), x)

    def reshape(self, x: View, shape: Sequence[Dim]) -> View:
        """A view if strides allow it, and otherwise a copy."""
        if product(shape) != x.size:
            raise Fail(f"cannot reshape {list(x.shape)} to {list(shape)}")
        if reshaped := x.reshape(shape):
            return reshaped
        return replace(self.empty(x.dtype, shape), buffer=self.copy(x).buffer)

    def scalar(self, x: View) -> Any:
        """The value of a constant with one element, else None."""
        return (
            self.weights.array(x).astype(compute_type(x.dtype)).item()
            if x.buffer.is_constant and is_fixed(x.size, 1)
            else None
        )

    def _formula(self, term: Term) -> Formula:
        quantized = self.codes.quantized(term) if isinstance(term, View) else None
        return quantized.formula if quantized else Formula((term,))

    def _as_function_of_codes(self, operation: str, terms: Sequence[Term], dtype: DType) -> Formula | None:
        """If the operands follow from one and the same tensor of codes."""
        if operation in DIVISIONS and dtype.kind in "iu":
            return None  # A table would fail for a code that the tensor need not hold.
        operands = [self.codes.function(term) if isinstance(term, View) else Formula((term,)) for term in terms]
        if None in operands:
            return None
        function = Formula.applying(operation, [*filter(None, operands)], dtype)
        return function if len(function.views) == 1 and len(function.terms) <= _MOST_TABLED_TERMS else None

    def _by_table(self, function: Formula, dtype: DType) -> View:
        """Computes the function for each of the 256 codes, and looks the results up."""
        [codes] = function.views
        order = layout_of([codes]) or []
        table, out = self.empty(dtype, [256]), self.empty(dtype, codes.shape, order)
        self.add(
            Map(Result(table, function.with_views([constant_view(np.arange(256, dtype=UINT8).view(codes.dtype))])))
        )
        rows = codes.transpose(order)
        flat_out, flat_codes = (
            replace(view, shape=(out.size,), strides=(1,))
            for view in (out, rows if rows.is_contiguous() else self.copy(rows))
        )
        self.add(ByTable(flat_out, flat_codes, table))
        return out

    def _term(self, operand: Operand, dtype: DType, shape: Sequence[Dim]) -> Term:
        if isinstance(operand, Number):
            return operand
        if not isinstance(operand, View):
            return Number(operand, dtype)
        spread, value = operand.broadcast(shape), self.scalar(operand)
        return spread if value is None else Number(value, operand.dtype)


def _identity(argument: Any) -> Hashable:
    return argument.key if isinstance(argument, View) else identity(argument)


def _is_costly(function: Formula) -> bool:
    """Whether it is slower than a table, which takes about as long as it does to quantize once."""
    operations = [term.operation for term in function.terms if isinstance(term, Apply)]
    return sum(name not in _CHEAP for name in operations) > 1


def layout_of(views: Sequence[View]) -> list[int] | None:
    """The axis order of the view that moves along the most elements. Axes along which it repeats keep their place."""

    def moving(view: View) -> list[int]:
        return [axis for axis in view.order if hint(view.strides[axis]) and not is_fixed(view.shape[axis], 1)]

    def weight(view: View) -> tuple[int, bool]:
        return math.prod(hint(view.shape[axis]) for axis in moving(view)), view.buffer.is_scratch

    if not views:
        return None
    main = max(views, key=weight)
    axes = moving(main)
    ordered = iter(axes)
    return [next(ordered) if axis in axes else axis for axis in range(main.rank)]
