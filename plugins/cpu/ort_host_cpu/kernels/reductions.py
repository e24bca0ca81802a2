"""Operators that combine the elements along some axes, at once or cumulatively."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ort_host.sdk import Array, InvalidArgument, normalize_axes, normalize_axis
from ort_host_cpu.operands import integers, scalar
from ort_host_cpu.precision import is_integer, mean_over, sum_over, widen
from ort_host_cpu.registry import kernels

Axes: TypeAlias = tuple[int, ...]
Reduction: TypeAlias = Callable[[Array, Axes], Any]


def _reduction(op_type: str) -> Callable[[Reduction], Reduction]:
    """Registers every version of a Reduce operator, given a function that reduces some axes to size 1."""

    def register(function: Reduction) -> Reduction:
        @kernels.op(op_type, since=1)
        def kernel(
            x: Array,
            listed: Array | None = None,
            *,
            keepdims: int,
            axes: Sequence[int] = (),
            noop_with_empty_axes: int = 0,
        ) -> Array:
            chosen = normalize_axes(axes if listed is None else integers(listed), x.ndim)
            if not chosen and not noop_with_empty_axes:
                chosen = tuple(range(x.ndim))
            reduced = np.asarray(function(widen(x), chosen)).astype(x.dtype, copy=False)
            return reduced if keepdims else reduced.squeeze(chosen)

        return function

    return register


@_reduction("ReduceSum")
def total(x: Array, axes: Axes) -> Any:
    return sum_over(x, axes)


@_reduction("ReduceMean")
def mean(x: Array, axes: Axes) -> Any:
    if not is_integer(x):
        return mean_over(x, axes)
    count = math.prod(x.shape[axis] for axis in axes)
    # Quotients and remainders are summed apart, since the plain sum may not fit 64 bits.
    quotients, remainders = np.divmod(x, max(count, 1))
    carry, left = np.divmod(total(remainders, axes), max(count, 1))
    floor = total(quotients, axes) + carry
    return floor + ((floor < 0) & (left != 0))


@_reduction("ReduceProd")
def product(x: Array, axes: Axes) -> Any:
    return np.multiply.reduce(x, axes, keepdims=True)


@_reduction("ReduceMax")
def largest(x: Array, axes: Axes) -> Any:
    return np.maximum.reduce(x, axes, keepdims=True, initial=_extremes(x)[0])


@_reduction("ReduceMin")
def smallest(x: Array, axes: Axes) -> Any:
    return np.minimum.reduce(x, axes, keepdims=True, initial=_extremes(x)[1])


@_reduction("ReduceL1")
def l1_norm(x: Array, axes: Axes) -> Any:
    return total(np.abs(x), axes)


@_reduction("ReduceL2")
def l2_norm(x: Array, axes: Axes) -> Any:
    return np.sqrt(sum_of_squares(_as_float(x), axes))


@_reduction("ReduceSumSquare")
def sum_of_squares(x: Array, axes: Axes) -> Any:
    return total(np.square(x), axes)


@_reduction("ReduceLogSum")
def log_sum(x: Array, axes: Axes) -> Any:
    return np.log(total(_as_float(x), axes))


@_reduction("ReduceLogSumExp")
def log_sum_exp(x: Array, axes: Axes) -> Any:
    x = _as_float(x)
    peak = largest(x, axes)
    shift = np.where(np.isfinite(peak), peak, 0)
    return log_sum(np.exp(x - shift), axes) + shift


def _as_float(x: Array) -> Array:
    return x.astype(np.float64) if is_integer(x) else x


def _extremes(x: Array) -> tuple[float, float]:
    if is_integer(x):
        return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return (False, True) if x.dtype.kind == "b" else (-np.inf, np.inf)


@kernels.op("ArgMax", since=1)
def arg_max(x: Array, *, axis: int, keepdims: int, select_last_index: int = 0) -> Array:
    return _position(np.argmax, x, axis, keepdims, select_last_index)


@kernels.op("ArgMin", since=1)
def arg_min(x: Array, *, axis: int, keepdims: int, select_last_index: int = 0) -> Array:
    return _position(np.argmin, x, axis, keepdims, select_last_index)


def _position(find: Callable[..., Array], x: Array, axis: int, keepdims: int, last: int) -> Array:
    axis = normalize_axis(axis, x.ndim)
    if x.shape[axis] == 0:
        raise InvalidArgument(f"axis {axis} has no elements to choose from")
    found = find(np.flip(widen(x), axis) if last else widen(x), axis, keepdims=bool(keepdims))
    return np.asarray(x.shape[axis] - 1 - found if last else found, np.int64)


@kernels.op("CumSum", since=11)
def cum_sum(x: Array, axis: Array, *, exclusive: int, reverse: int) -> Array:
    return _accumulate(np.add, x, scalar(axis, "axis"), exclusive, reverse)


@kernels.op("CumProd", since=26)
def cum_prod(x: Array, axis: Array, *, exclusive: int, reverse: int) -> Array:
    return _accumulate(np.multiply, x, scalar(axis, "axis"), exclusive, reverse)


@kernels.op("LogCumSumExp", since=29)
def log_cum_sum_exp(x: Array, *, axis: int) -> Array:
    return _accumulate(np.logaddexp, x, axis, exclusive=0, reverse=0)


def _accumulate(combine: np.ufunc, x: Array, axis: int, exclusive: int, reverse: int) -> Array:
    axis, wide = normalize_axis(axis, x.ndim), widen(x)
    running = np.empty(x.shape, wide.dtype)
    source, target = (array.swapaxes(0, axis)[:: -1 if reverse else 1] for array in (wide, running))
    if exclusive:
        target[:1] = combine.identity
        source, target = source[:-1], target[1:]
    combine.accumulate(source, 0, wide.dtype, target)
    return running.astype(x.dtype, copy=False)
