"""Operators that make a tensor from a few numbers."""

import math

import numpy as np

from ort_host.sdk import Array, InvalidArgument, normalize_axis, numpy_dtype
from ort_host_cpu.operands import integers, scalar
from ort_host_cpu.precision import is_integer, widen
from ort_host_cpu.registry import kernels


@kernels.op("ConstantOfShape", since=9)
def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    sizes = integers(shape)
    if min(sizes, default=0) < 0:
        raise InvalidArgument(f"the shape {sizes} has a negative size")
    return np.zeros(sizes, np.float32) if value is None else np.full(sizes, value.reshape(()), value.dtype)


@kernels.op("Range", since=11)
def range_of(start: Array, limit: Array, delta: Array) -> Array:
    first, stop, step = scalar(start, "start"), scalar(limit, "limit"), scalar(delta, "delta")
    if step == 0:
        raise InvalidArgument("delta cannot be 0")
    if is_integer(start):
        count = -((first - stop) // step)
    elif math.isfinite(span := ((widen(limit) - widen(start)) / widen(delta)).item()):
        count = math.ceil(span)
    else:
        raise InvalidArgument(f"the range from {first} to {stop} by {step} has no end")
    return np.asarray(np.arange(max(count, 0)) * step + first, start.dtype)


@kernels.op("EyeLike", since=9)
def eye_like(x: Array, *, k: int, dtype: int | None = None) -> Array:
    if x.ndim != 2:
        raise InvalidArgument(f"the input must have 2 axes, but its shape is {list(x.shape)}")
    return np.eye(x.shape[0], x.shape[1], k, x.dtype if dtype is None else numpy_dtype(dtype))


@kernels.op("OneHot", since=11)
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int) -> Array:
    whole = indices.astype(np.int64)
    from_front = np.where(whole < 0, whole + int(scalar(depth, "depth")), whole)
    return one_hot_from_front(from_front, depth, values, axis=axis)


@kernels.op("OneHot", since=9, until=10)
def one_hot_from_front(indices: Array, depth: Array, values: Array, *, axis: int) -> Array:
    classes = int(scalar(depth, "depth"))
    if classes < 0 or values.size != 2:
        raise InvalidArgument(f"depth must not be negative and values must be 2, not {classes} and {values.size}")
    axis = normalize_axis(axis, indices.ndim + 1)
    positions = np.arange(classes).reshape(classes, *[1] * (indices.ndim - axis))
    off, on = values.reshape(2, 1)
    return np.where(np.expand_dims(indices.astype(np.int64), axis) == positions, on, off)
