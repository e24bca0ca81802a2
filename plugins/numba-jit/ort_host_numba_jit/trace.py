"""What an operator's lowering works with: it makes views and appends steps."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ort_host.sdk import Fail, Node
from ort_host_numba_jit.native import Target
from ort_host_numba_jit.steps.map import Map
from ort_host_numba_jit.steps.step import Step
from ort_host_numba_jit.tensors.formulas import Apply, Formula, Number, Result, Term
from ort_host_numba_jit.tensors.sizes import Dim, hint, is_fixed
from ort_host_numba_jit.tensors.views import View, broadcast_shape
from ort_host_numba_jit.weights import Weights

Operand = View | Number | Any
"""A view, a typed number, or a Python number or size that takes the type of the first typed operand after a bool."""

_BOOLEAN = {"equal", "less", "less_equal", "greater", "greater_equal", "is_nan", "is_infinite"}
_MOST_ELEMENTS = 1 << 40


class Unsupported(Exception):
    """The call is valid, but numba-jit has no code for it."""


def check_size(elements: Dim) -> None:
    """A tensor that is never stored could be so large that its loop would overflow, or never end."""
    if elements > _MOST_ELEMENTS:
        raise Unsupported(f"it does not loop over {elements} elements")


class Trace:
    def __init__(self, target: Target, weights: Weights) -> None:
        self.target = target
        self.weights = weights
        self.steps: list[Step] = []
        self.node = Node("", (), ())
        """The node that is being lowered."""

    def add(self, step: Step) -> None:
        """Appends a step, unless it has nothing to write."""
        if any(view.size != 0 for view in step.writes):
            self.steps.append(replace(step, nodes=(self.node,)))

    def empty(self, dtype: DTypeLike, shape: Sequence[Dim], order: Sequence[int] | None = None) -> View:
        if any(size < 0 for size in shape):
            raise ValueError(f"a shape cannot be negative: {list(shape)}")
        return View.dense(np.dtype(dtype), shape, order)

    def apply(self, operation: str, *operands: Operand, dtype: DTypeLike | None = None) -> View:
        """An element-wise operation with broadcasting. The result is laid out like the largest operand."""
        typed = [operand.dtype for operand in operands if isinstance(operand, View | Number)]
        common = typed[min(operation == "where", len(typed) - 1)]
        result = np.dtype(dtype or (bool if operation in _BOOLEAN else common))
        shape = broadcast_shape([operand.shape for operand in operands if isinstance(operand, View)] or [()])
        terms = [self._term(operand, common, shape) for operand in operands]
        out = self.empty(result, shape, layout_of([term for term in terms if isinstance(term, View)]))
        self.add(Map(Result(out, Formula((*terms, Apply(operation, tuple(range(len(terms))), result))))))
        return out

    def cast(self, x: View, dtype: DTypeLike) -> View:
        return x if x.dtype == dtype else self.apply("cast", x, dtype=dtype)

    def assign(self, out: View, source: Operand) -> View:
        """Fills `out`, which may be part of a buffer, with a view or a number."""
        self.add(Map(Result(out, Formula((self._term(source, out.dtype, out.shape),)))))
        return out

    def full(self, value: Operand, dtype: DTypeLike, shape: Sequence[Dim]) -> View:
        return self.assign(self.empty(dtype, shape), value)

    def copy(self, x: View, order: Sequence[int] | None = None) -> View:
        return self.assign(self.empty(x.dtype, x.shape, order), x)

    def reshape(self, x: View, shape: Sequence[Dim]) -> View:
        """A view if strides allow it, and otherwise a copy."""
        if math.prod(shape) != x.size:
            raise Fail(f"cannot reshape {list(x.shape)} to {list(shape)}")
        if reshaped := x.reshape(shape):
            return reshaped
        return replace(self.empty(x.dtype, shape), buffer=self.copy(x).buffer)

    def scalar(self, x: View) -> Any:
        """The value of a constant with one element, else None."""
        return self.weights.array(x).item() if x.buffer.is_constant and is_fixed(x.size, 1) else None

    def _term(self, operand: Operand, dtype: np.dtype[Any], shape: Sequence[Dim]) -> Term:
        if isinstance(operand, Number):
            return operand
        if not isinstance(operand, View):
            return Number(operand, dtype)
        spread, value = operand.broadcast(shape), self.scalar(operand)
        return spread if value is None else Number(value, operand.dtype)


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
