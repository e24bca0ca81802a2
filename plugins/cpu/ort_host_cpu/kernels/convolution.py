"""Convolutions, as matrix products."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ort_host.sdk import Array, Compute, InvalidArgument, OpKernelInfo, transposed_windows, windows
from ort_host_cpu.precision import widen
from ort_host_cpu.registry import kernels
from ort_host_cpu.sliding import Geometry, output_sizes, overlap_add, patches, remembered_geometry

# Elements of unfolded input that are built at a time, so that BLAS finds them in the cache.
_BLOCK = 1 << 19


@kernels.factory("Conv", since=1)
def conv(info: OpKernelInfo, *, group: int) -> Compute:
    geometry_of = remembered_geometry(info.attributes)
    declared = info.attributes.get("kernel_shape")

    def compute(x: Array, w: Array, b: Array | None = None) -> Array:
        geometry = geometry_of(x.shape[2:], _kernel_shape(w, declared))
        return convolve(widen(x), widen(w), b, geometry, group).astype(x.dtype, copy=False)

    return compute


def convolve(x: Array, w: Array, b: Array | None, geometry: Geometry, group: int = 1) -> Array:
    """Conv on float32 or float64, into a new array. `geometry` comes from `windows`."""
    batch, channels, maps = *x.shape[:2], len(w)
    if group < 1 or channels != w.shape[1] * group or maps % group:
        raise InvalidArgument(f"weights {list(w.shape)} in {group} groups do not fit an input of {channels} channels")
    outputs = output_sizes(geometry)
    y = np.empty((batch, maps, *outputs), x.dtype)
    if y.size:
        filters = w.reshape(group, maps // group, w.size // maps)
        _multiply_patches(filters, patches(x, geometry), y)
    return _add_bias(y, b)


def _multiply_patches(filters: Array, unfolded: Array, y: Array) -> None:
    group, maps, depth = filters.shape
    batch, rows, row_size = len(y), y.shape[2], math.prod(y.shape[3:])
    products = y.reshape(batch, group, maps, rows * row_size)
    if unfolded.size <= _BLOCK or unfolded.flags.c_contiguous:
        np.matmul(filters, unfolded.reshape(batch, group, depth, rows * row_size), out=products)
        return
    grouped = unfolded.reshape(batch, group, -1, *unfolded.shape[2:])
    row_step = _even_step(rows, max(_BLOCK, maps * depth) // (depth * row_size))
    group_step = _even_step(group, _BLOCK // (depth * row_size * row_step))
    before_rows = (slice(None),) * (y.ndim - 1)
    for image, first_group, first_row in np.ndindex(batch, -(-group // group_step), -(-rows // row_step)):
        groups = slice(first_group * group_step, (first_group + 1) * group_step)
        start, stop = first_row * row_step, (first_row + 1) * row_step
        block = np.ascontiguousarray(grouped[(image, groups, *before_rows, slice(start, stop))])
        target = products[image, groups, :, start * row_size : stop * row_size]
        np.matmul(filters[groups], block.reshape(len(block), depth, -1), out=target)


def _even_step(count: int, limit: int) -> int:
    """The size of near-equal blocks that cover `count`, within `limit` if that is at least 1."""
    return math.ceil(count / math.ceil(count / max(limit, 1)))


@kernels.factory("ConvTranspose", since=1)
def conv_transpose(info: OpKernelInfo, *, group: int) -> Compute:
    geometry_of = remembered_geometry(info.attributes, transposed_windows)
    declared = info.attributes.get("kernel_shape")

    def compute(x: Array, w: Array, b: Array | None = None) -> Array:
        geometry = geometry_of(x.shape[2:], _kernel_shape(w, declared))
        batch, channels, *sizes = x.shape
        if group < 1 or channels != len(w) or channels % group:
            raise InvalidArgument(f"weights {list(w.shape)} in {group} groups do not fit {channels} input channels")
        filters = widen(w).reshape(group, channels // group, math.prod(w.shape[1:]))
        columns = filters.mT @ widen(x).reshape(batch, group, channels // group, math.prod(sizes))
        maps = w.shape[1] * group
        y = np.zeros((batch, maps, *output_sizes(geometry)), columns.dtype)
        overlap_add(columns.reshape(batch, maps, *w.shape[2:], *sizes), geometry, y)
        return _add_bias(y, b).astype(x.dtype, copy=False)

    return compute


@kernels.factory("Col2Im", since=18)
def col2im(info: OpKernelInfo) -> Compute:
    attributes: Mapping[str, Any] = info.attributes

    def compute(x: Array, image_shape: Array, block_shape: Array) -> Array:
        sizes, block = image_shape.tolist(), block_shape.tolist()
        geometry = windows(sizes, block, attributes)
        counts = output_sizes(geometry)
        if x.ndim != 3 or x.shape[1] % math.prod(block) or x.shape[2] != math.prod(counts):
            raise InvalidArgument(f"an input of shape {list(x.shape)} does not hold {counts} blocks of shape {block}")
        leading = (len(x), x.shape[1] // math.prod(block))
        columns = widen(x).reshape(*leading, *block, *counts)
        image = np.full((*leading, *sizes), "" if x.dtype == object else 0, columns.dtype)
        return overlap_add(columns, geometry, image).astype(x.dtype, copy=False)

    return compute


def _kernel_shape(w: Array, declared: tuple[int, ...] | None) -> tuple[int, ...]:
    if declared and declared != w.shape[2:]:
        raise InvalidArgument(f"kernel_shape {list(declared)} does not fit weights of shape {list(w.shape)}")
    return tuple(w.shape[2:])


def _add_bias(y: Array, b: Array | None) -> Array:
    if b is None:
        return y
    if b.shape != y.shape[1:2]:
        raise InvalidArgument(f"a bias of shape {list(b.shape)} does not fit {y.shape[1]} output channels")
    y += widen(b).reshape(b.shape + (1,) * (y.ndim - 2))
    return y
