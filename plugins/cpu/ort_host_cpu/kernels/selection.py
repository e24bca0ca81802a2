"""Operators that choose elements by their values."""

import math

import numpy as np

from ort_host.sdk import Array, InvalidArgument, normalize_axis
from ort_host_cpu.operands import check_indices, scalar, zero_of
from ort_host_cpu.pacing import allocate, dense, in_slices, is_brief, taken, tiles, uncut
from ort_host_cpu.precision import is_integer, widen
from ort_host_cpu.registry import kernels

_WORTH_PARTITIONING = 128  # The length of a row from which it pays to find the few smallest keys before sorting.
_SORTING_COST = 4


@kernels.op("NonZero", since=9)
def non_zero(x: Array) -> Array:
    marks = x if x.dtype == bool else in_slices(lambda piece: np.asarray(piece != zero_of(x)), x)
    if not x.ndim:
        return np.empty((0, int(marks)), np.int64)
    if is_brief(x.size):
        [found] = marks.ravel().nonzero()
        return np.asarray(found[None] if x.ndim == 1 else np.unravel_index(found, x.shape), np.int64)
    flat, done = dense(marks).ravel(), 0
    y = allocate((x.ndim, int(np.count_nonzero(flat))), np.int64)
    for [span] in tiles(flat.shape):
        found = np.flatnonzero(flat[span]) + span.start
        y[:, done : done + len(found)] = np.unravel_index(found, x.shape)
        done += len(found)
    return y


@kernels.op("Compress", since=9)
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    if condition.ndim != 1:
        raise InvalidArgument(f"the condition must have 1 axis, but its shape is {list(condition.shape)}")
    x, axis = (x.ravel(), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    chosen = np.flatnonzero(condition)
    check_indices(chosen, x.shape[axis], axis)
    return taken(x, chosen, axis)


@kernels.op("TopK", since=10)
def top_k(x: Array, k: Array, *, axis: int, largest: int = 1) -> tuple[Array, Array]:
    return top_k_by_attribute(x, k=scalar(k, "K"), axis=axis, largest=largest)


@kernels.op("TopK", since=1, until=9)
def top_k_by_attribute(x: Array, *, k: int, axis: int, largest: int = 1) -> tuple[Array, Array]:
    axis = normalize_axis(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise InvalidArgument(f"cannot take {k} elements from axis {axis}, which has {x.shape[axis]}")
    return in_slices(lambda piece: _top_k(piece, k, axis, largest), x, whole=[axis], cost=_SORTING_COST)


def _top_k(x: Array, k: int, axis: int, largest: int) -> tuple[Array, Array]:
    keys = _integer_keys(widen(x)).swapaxes(axis, -1)
    indices = _positions_of_smallest(~keys if largest else keys, k).swapaxes(axis, -1)
    return np.take_along_axis(x, indices, axis), indices.astype(np.int64, copy=False)


def _integer_keys(x: Array) -> Array:
    """Integers in the order of the values, with NaN above infinity."""
    if is_integer(x):
        return x
    bits = np.abs(x).view(f"i{x.itemsize}")
    return np.where(x < 0, -bits, bits)


def _positions_of_smallest(keys: Array, k: int) -> Array:
    """Along the last axis, in rising order of key and then of position."""
    if k == 1:
        return np.asarray(keys.argmin(-1, keepdims=True))
    if k == 0 or keys.shape[-1] < max(_WORTH_PARTITIONING, 2 * k):
        return keys.argsort(-1, kind="stable")[..., :k]
    threshold = np.partition(keys, k - 1)[..., k - 1, None]
    below, ties = keys < threshold, keys == threshold
    chosen = below | (ties & (ties.cumsum(-1) <= k - below.sum(-1, keepdims=True)))
    positions = np.flatnonzero(chosen).reshape(*keys.shape[:-1], k) % keys.shape[-1]
    return np.take_along_axis(positions, np.take_along_axis(keys, positions, -1).argsort(-1, kind="stable"), -1)


@kernels.op("Unique", since=11)
@uncut
def unique(x: Array, *, sorted: int, axis: int | None = None) -> tuple[Array, ...]:
    x, axis = (x.ravel(), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    _, first, inverse, counts = np.unique(_ranks(x, axis), return_index=True, return_inverse=True, return_counts=True)
    if not sorted:
        order = first.argsort()
        first, inverse, counts = first[order], order.argsort()[inverse], counts[order]
    return x.take(first, axis), *(found.astype(np.int64, copy=False) for found in (first, inverse, counts))


def _ranks(x: Array, axis: int) -> Array:
    """For each part of `x` along an axis, one value that sorts as the part does."""
    if x.ndim == 1:
        return widen(x)
    parts = np.moveaxis(widen(x), axis, 0)
    values, codes = np.unique(parts.ravel(), return_inverse=True)
    codes = codes.reshape(len(parts), math.prod(parts.shape[1:]))
    if codes.size == 0:
        return np.zeros(len(parts))
    # NumPy compares rows field by field, and far more slowly than bytes.
    digits = codes.astype(np.min_scalar_type(len(values)).newbyteorder(">"), order="C")
    return digits.view(f"S{digits[0].nbytes}").ravel()
