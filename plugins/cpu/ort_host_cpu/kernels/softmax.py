"""Softmax and its kin. Before opset 13 they treat all axes from `axis` on as one."""

import math
from collections.abc import Callable

import numpy as np

from ort_host.sdk import Array, normalize_axis
from ort_host_cpu.precision import widen
from ort_host_cpu.registry import kernels


@kernels.op("Softmax", since=13)
def softmax(x: Array, *, axis: int) -> Array:
    shifted = _below_peak(x, axis)
    weights = np.exp(shifted, out=shifted)
    weights /= weights.sum(axis, keepdims=True)
    return weights.astype(x.dtype, copy=False)


@kernels.op("LogSoftmax", since=13)
def log_softmax(x: Array, *, axis: int) -> Array:
    shifted = _below_peak(x, axis)
    # The peak's own weight of 1 is kept out of the sum, where it would swallow the small ones.
    peaks = shifted == 0
    others = (np.exp(shifted) - peaks).sum(axis, keepdims=True)
    others += peaks.sum(axis, keepdims=True) - 1
    shifted -= np.log1p(others)
    return shifted.astype(x.dtype, copy=False)


@kernels.op("Hardmax", since=13)
def hardmax(x: Array, *, axis: int) -> Array:
    axis = normalize_axis(axis, x.ndim)
    marks = np.zeros(x.shape, x.dtype)
    if x.size:
        np.put_along_axis(marks, widen(x).argmax(axis, keepdims=True), 1, axis)
    return marks


def _below_peak(x: Array, axis: int) -> Array:
    wide = widen(x)
    shifted: Array = wide - wide.max(normalize_axis(axis, x.ndim), keepdims=True, initial=-np.inf)
    return shifted


def _over_trailing_axes(function: Callable[..., Array]) -> Callable[..., Array]:
    def kernel(x: Array, *, axis: int) -> Array:
        axis = normalize_axis(axis, x.ndim)
        rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
        return function(rows, axis=-1).reshape(x.shape)

    return kernel


for _name, _function in {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": hardmax}.items():
    kernels.op(_name, since=1, until=12)(_over_trailing_axes(_function))
