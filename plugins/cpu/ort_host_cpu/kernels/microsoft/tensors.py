"""Operators on plain tensors. Most are the forerunners of standard ones."""

from contextlib import suppress

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ort_host.sdk import Array, InvalidArgument, normalize_axis
from ort_host_cpu.blas import calls_blas
from ort_host_cpu.kernels.gathering import gather_nd
from ort_host_cpu.kernels.generators import range_of
from ort_host_cpu.kernels.slicing import pad_by_inputs, trilu
from ort_host_cpu.operands import scalar
from ort_host_cpu.pacing import filled
from ort_host_cpu.precision import widen
from ort_host_cpu.registry import MICROSOFT, kernels

kernels.op("GatherND", since=1, domain=MICROSOFT)(gather_nd)
kernels.op("Pad", since=1, domain=MICROSOFT)(pad_by_inputs)
kernels.op("Trilu", since=1, domain=MICROSOFT)(trilu)


@kernels.op("Range", since=1, domain=MICROSOFT)
def range_by_ones(start: Array, limit: Array, delta: Array | None = None) -> Array:
    return range_of(start, limit, np.ones((), start.dtype) if delta is None else delta)


@kernels.op("ExpandDims", since=1, domain=MICROSOFT)
def expand_dims(x: Array, axis: Array) -> Array:
    return np.expand_dims(x, normalize_axis(scalar(axis, "axis"), x.ndim + 1))


@kernels.op("UnfoldTensor", since=1, domain=MICROSOFT)
def unfold(x: Array, *, size: int, dim: int, step: int) -> Array:
    axis = normalize_axis(dim, x.ndim)
    if step < 1 or not 1 <= size <= x.shape[axis]:
        raise InvalidArgument(f"an axis of {x.shape[axis]} has no windows of size {size} at a step of {step}")
    windows = sliding_window_view(x, size, axis)[(*[slice(None)] * axis, slice(None, None, step))]
    return filled(windows.shape, windows, x.dtype)


@kernels.op("Unique", since=1, domain=MICROSOFT)
def unique_in_order(x: Array) -> tuple[Array, Array, Array]:
    if x.ndim != 1:
        raise InvalidArgument(f"needs a vector, not a tensor of shape {list(x.shape)}")
    _, firsts, groups, counts = np.unique(x, True, True, True, equal_nan=False)
    order = np.argsort(firsts)
    return x[firsts[order]], np.argsort(order)[groups].astype(np.int64), counts[order].astype(np.int64)


@kernels.op("Inverse", since=1, domain=MICROSOFT)
@calls_blas
def inverse(x: Array) -> Array:
    """A singular matrix gives NaN, and spoils no other of the batch."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise InvalidArgument(f"needs square matrices, not a tensor of shape {list(x.shape)}")
    matrices = widen(x)
    with suppress(np.linalg.LinAlgError):
        return np.linalg.inv(matrices).astype(x.dtype, copy=False)
    is_singular = (np.linalg.slogdet(matrices).sign == 0)[..., None, None]
    inverses = np.linalg.inv(np.where(is_singular, np.eye(x.shape[-1], dtype=matrices.dtype), matrices))
    return np.where(is_singular, np.nan, inverses).astype(x.dtype, copy=False)
