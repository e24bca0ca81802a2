"""Normalisations. Statistics are taken in at least float32, whatever `stash_type` asks for."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ort_host.sdk import (
    Array,
    Compute,
    Fail,
    InvalidArgument,
    Node,
    OperatorSchema,
    OpKernelInfo,
    ValueType,
    normalize_axes,
    normalize_axis,
    numpy_dtype,
    windows,
)
from ort_host_cpu.kernels.pooling import pool
from ort_host_cpu.precision import LONGEST_RUNNING_SUM, mean_over, sum_over, widen
from ort_host_cpu.registry import kernels


def standardize(x: Array, axis: int, epsilon: float, *, centre: bool = True) -> tuple[Array, Array, Array]:
    """A new array with mean 0 and variance 1 over the axes from `axis` on, then the means and inverse deviations.

    Without `centre` the mean is taken to be 0. All three are at least float32.
    """
    axis = normalize_axis(axis, x.ndim)
    count, kept = math.prod(x.shape[axis:]), x.shape[:axis] + (1,) * (x.ndim - axis)
    rows = widen(x).reshape(math.prod(kept), count)
    if centre:
        mean = mean_over(rows, (1,))
        rows = rows - mean
    else:
        mean = np.zeros(kept, rows.dtype)
    inverse = 1 / np.sqrt(_mean_squares(rows) + epsilon)
    rows = np.multiply(rows, inverse, out=rows if centre else None)
    return rows.reshape(x.shape), mean.reshape(kept), inverse.reshape(kept)


def _mean_squares(rows: Array) -> Array:
    """`einsum` needs no temporary array, but its running sum is accurate only for short rows."""
    if rows.shape[1] > LONGEST_RUNNING_SUM:
        return mean_over(np.square(rows), (1,))
    return np.asarray(np.einsum("ij,ij->i", rows, rows)[:, None] / rows.shape[1])


def scale_and_shift(y: Array, scale: Array, bias: Array | None = None) -> Array:
    """Applies a normalisation's weights to `y`, in place."""
    try:
        y *= widen(scale)
        if bias is not None:
            y += widen(bias)
    except ValueError:
        shapes = [list(weights.shape) for weights in (scale, bias) if weights is not None]
        raise Fail(f"weights of shapes {shapes} do not broadcast to the input's {list(y.shape)}") from None
    return y


@kernels.op("LayerNormalization", since=1)
def layer_normalization(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Array, Array, Array]:
    y, mean, inverse = standardize(x, axis, epsilon)
    stash = numpy_dtype(stash_type)
    y = scale_and_shift(y, scale, bias).astype(scale.dtype, copy=False)
    return y, mean.astype(stash, copy=False), inverse.astype(stash, copy=False)


@kernels.op("RMSNormalization", since=23)
@kernels.op("SimplifiedLayerNormalization", since=1)
def rms_normalization(x: Array, scale: Array, *, axis: int, epsilon: float, stash_type: int) -> tuple[Array, Array]:
    y, _, inverse = standardize(x, axis, epsilon, centre=False)
    return scale_and_shift(y, scale).astype(scale.dtype, copy=False), inverse.astype(numpy_dtype(stash_type))


def _infer_normalized(node: Node, inputs: Sequence[ValueType]) -> list[ValueType]:
    statistic = ValueType(numpy_dtype(node.attributes["stash_type"]))
    return [replace(inputs[0], dtype=inputs[1].dtype or inputs[0].dtype), statistic, statistic]


# ONNX Runtime's optimizer writes these two into the default domain at any opset.
for _name in ("LayerNormalization", "SimplifiedLayerNormalization"):
    _defaults = {"axis": -1, "epsilon": 1e-5, "stash_type": 1}
    kernels.define(OperatorSchema(_name, "", 1, ("T", "V"), ("V", "U"), _defaults, _infer_normalized))


@kernels.op("InstanceNormalization", since=1)
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float) -> Array:
    y = standardize(x, 2, epsilon)[0]
    return scale_and_shift(y, _per_channel(scale, y), _per_channel(bias, y)).astype(x.dtype, copy=False)


@kernels.op("GroupNormalization", since=18, until=20)
def group_normalization_by_group(x: Array, scale: Array, bias: Array, *, epsilon: float, num_groups: int) -> Array:
    return instance_normalization(_grouped(x, num_groups), scale, bias, epsilon=epsilon).reshape(x.shape)


@kernels.op("GroupNormalization", since=21)
def group_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float, num_groups: int) -> Array:
    y = standardize(_grouped(x, num_groups), 2, epsilon)[0].reshape(x.shape)
    return scale_and_shift(y, _per_channel(scale, y), _per_channel(bias, y)).astype(x.dtype, copy=False)


def _grouped(x: Array, groups: int) -> Array:
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise InvalidArgument(f"the channels of an input of shape {list(x.shape)} do not form {groups} equal groups")
    return x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)


def _per_channel(weights: Array, x: Array) -> Array:
    if weights.shape != x.shape[1:2]:
        raise InvalidArgument(f"weights of shape {list(weights.shape)} do not fit an input of shape {list(x.shape)}")
    return widen(weights).reshape(weights.shape + (1,) * (x.ndim - 2))


@kernels.factory("BatchNormalization", since=1)
def batch_normalization(info: OpKernelInfo, *, epsilon: float, momentum: float, spatial: int = 1) -> Compute:
    # Before opset 14 it is the further outputs that select training.
    training = info.attributes.get("training_mode", any(info.node.outputs[1:]))

    def compute(x: Array, scale: Array, bias: Array, mean: Array, variance: Array) -> Array | tuple[Array, ...]:
        features = widen(x) if spatial and x.ndim > 1 else widen(x).reshape(len(x), math.prod(x.shape[1:]))
        factor, shift, centre, spread = (_per_channel(w.ravel(), features) for w in (scale, bias, mean, variance))
        if training:
            centre, spread = _moments(features, (0, *range(2, features.ndim)))
        y = scale_and_shift(features - centre, factor / np.sqrt(spread + epsilon), shift)
        y = y.reshape(x.shape).astype(x.dtype, copy=False)
        if not training:
            return y
        current = [centre.reshape(mean.shape), spread.reshape(mean.shape)]
        running = [
            widen(old) * momentum + new * (1 - momentum) for old, new in zip((mean, variance), current, strict=True)
        ]
        return y, *(statistic.astype(mean.dtype) for statistic in running + current)

    return compute


@kernels.op("LpNormalization", since=1)
def lp_normalization(x: Array, *, axis: int, p: int) -> Array:
    if p not in (1, 2):
        raise InvalidArgument(f"p must be 1 or 2, not {p}")
    wide = widen(x)
    norm = sum_over(np.abs(wide) ** p, (normalize_axis(axis, x.ndim),)) ** (1 / p)
    return np.where(norm == 0, 0, wide / norm).astype(x.dtype, copy=False)


@kernels.op("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Array, *, axes: tuple[int, ...], epsilon: float = 1e-9) -> Array:
    wide = widen(x)
    mean, variance = _moments(wide, normalize_axes(axes or range(x.ndim), x.ndim))
    return np.asarray((wide - mean) / (np.sqrt(variance) + epsilon)).astype(x.dtype, copy=False)


def _moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    mean = mean_over(x, axes)
    return mean, mean_over(np.square(x - mean), axes)


@kernels.op("LRN", since=1)
def local_response_normalization(x: Array, *, alpha: float, beta: float, bias: float, size: int) -> Array:
    wide = widen(x)
    across_channels = windows(x.shape[1:2], [size], {"auto_pad": "SAME_UPPER"})
    sums = pool(np.square(wide)[None], across_channels, np.add, 0)[0]
    return np.asarray(wide / (bias + alpha / size * sums) ** beta).astype(x.dtype, copy=False)
