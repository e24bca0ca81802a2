"""Operators that rearrange elements. Most only make a view, and the copies of the others fuse into their producers."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ort_host.sdk import (
    Array,
    Fail,
    GraphViewer,
    Node,
    normalize_axes,
    normalize_axis,
    reshaped,
    slice_span,
    split_sizes,
)
from ort_host_numba_jit.frontend.rules import lowers
from ort_host_numba_jit.frontend.shape_arithmetic import Known, axes_of, slice_arguments
from ort_host_numba_jit.frontend.tracer import Tracer, layout_of
from ort_host_numba_jit.ir.arithmetic import product
from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.views import View, broadcast_shape
from ort_host_numba_jit.runtime.variant import Unsupported


@lowers("Shape", only_views=True)
def shape_of(t: Tracer, x: View, *, start: int = 0, end: int | None = None) -> Known:
    return Known.of(x.shape[start:end], np.dtype(np.int64))


@lowers("Size", only_views=True)
def size_of(t: Tracer, x: View) -> Known:
    return Known.of(x.size, np.dtype(np.int64))


@lowers("If", known=[0])
@lowers("Identity", only_views=True)
def identity(t: Tracer, x: View) -> View:
    """If is listed for its condition. The lowering itself walks into the branch."""
    return x


@lowers("Reshape", since=5, known=[1], only_views=True, moves_labels=True)
def reshape(t: Tracer, x: View, shape: Array, *, allowzero: int = 0) -> View:
    return t.reshape(x, reshaped(x.shape, sizes(shape), bool(allowzero)))


@lowers("Flatten", only_views=True)
def flatten(t: Tracer, x: View, *, axis: int) -> View:
    axis = axis if axis == x.rank else normalize_axis(axis, x.rank)
    return t.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@lowers("Squeeze", known=[1], only_views=True)
def squeeze(t: Tracer, x: View, given: Array | None = None) -> View:
    axes = axes_of(t.node, given) or [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = normalize_axes(axes, x.rank)
    if any(x.shape[axis] != 1 for axis in dropped):
        raise Fail(f"cannot squeeze the axes {list(axes)} of the shape {list(x.shape)}")
    return x.transpose([axis for axis in range(x.rank) if axis not in dropped])


@lowers("Unsqueeze", known=[1], only_views=True)
def unsqueeze(t: Tracer, x: View, given: Array | None = None) -> View:
    axes = axes_of(t.node, given) or ()
    for axis in sorted(normalize_axes(axes, x.rank + len(axes))):
        x = x.insert(axis)
    return x


@lowers("Transpose", only_views=True)
def transpose(t: Tracer, x: View, *, perm: Sequence[int] | None = None) -> View:
    if perm is not None and len(perm) != x.rank:
        raise Fail(f"perm {list(perm)} does not fit a tensor of rank {x.rank}")
    return x.transpose(range(x.rank)[::-1] if perm is None else normalize_axes(perm, x.rank))


@lowers("Expand", known=[1], only_views=True)
def expand(t: Tracer, x: View, shape: Array) -> View:
    if any(size < 0 for size in sizes(shape)):
        raise Fail(f"cannot expand to the shape {sizes(shape)}")
    return x.broadcast(broadcast_shape([x.shape, sizes(shape)]))


@lowers("Slice", known=[1, 2, 3, 4], only_views=True)
def slice_(t: Tracer, x: View, *bounds: Array | None) -> View:
    for axis, start, stop, step in slice_arguments(t.node, x.rank, *bounds):
        first, count = slice_span(x.shape[axis], start, stop, int(step))
        x = x.slice(axis, first, count, int(step) if abs(step) == 1 or count > 1 else 1)
    return x


def _counts_its_outputs(node: Node, graph: GraphViewer) -> str | None:
    is_right = node.attributes.get("num_outputs", len(node.outputs)) == len(node.outputs)
    return None if is_right else "num_outputs is not the number of its outputs"


@lowers("Split", since=2, known=[1], check=_counts_its_outputs, only_views=True)
def split_(
    t: Tracer, x: View, given: Array | None = None, *, axis: int, split: Sequence[int] | None = None
) -> list[View]:
    axis = normalize_axis(axis, x.rank)
    parts = split_sizes(x.shape[axis], len(t.node.outputs), split if given is None else sizes(given))
    if t.node.version < 18 and given is None and split is None and parts[0] != parts[-1]:
        raise Unsupported("the axis does not divide evenly")
    return [x.slice(axis, start, size) for start, size in zip(accumulate(parts, initial=0), parts, strict=False)]


@lowers("Concat", since=4, only_views=True)
def concat(t: Tracer, *parts: View, axis: int) -> View:
    first, axis = parts[0], normalize_axis(axis, parts[0].rank)
    if any(part.rank != first.rank for part in parts):
        raise Fail("cannot join tensors of different ranks")
    if any(part.shape[a] != first.shape[a] for part in parts for a in range(first.rank) if a != axis):
        # As in ONNX Runtime, a part that adds nothing to the axis may have any other sizes.
        filled = [part for part in parts if part.shape[axis] != 0] or [first]
        if len(filled) == len(parts):
            raise Fail(f"cannot join the shapes {[list(part.shape) for part in parts]} along axis {axis}")
        return concat(t, *filled, axis=axis)
    shape = list(first.shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    out = t.empty(first.dtype, shape, layout_of(parts))
    start: Dim = 0
    for part in _rejoined(parts, axis):
        t.assign(out.slice(axis, start, part.shape[axis]), part)
        start += part.shape[axis]
    return out


def _rejoined(parts: Sequence[View], axis: int) -> list[View]:
    """Neighbours that were split from one tensor are one part again."""
    joined = [parts[0]]
    for part in parts[1:]:
        size, more = joined[-1].shape[axis], part.shape[axis]
        if joined[-1].slice(axis, size, more).key == part.key:
            joined[-1] = joined[-1].slice(axis, 0, size + more)
        else:
            joined.append(part)
    return joined


@lowers("Tile", since=6, known=[1])
def tile(t: Tracer, x: View, repeats: Array) -> View:
    counts = sizes(repeats)
    if len(counts) != x.rank or any(count < 0 for count in counts):
        raise Fail(f"cannot repeat the shape {list(x.shape)} {counts} times")
    shape = [size * count for size, count in zip(x.shape, counts, strict=True)]
    for axis, count in enumerate(counts):
        x = x.insert(2 * axis, count)
    return t.reshape(x, shape)


def sizes(values: Array) -> list[Dim]:
    if values.ndim != 1 or any(isinstance(value, float) for value in values):
        raise Unsupported("its sizes are not a list of integers")
    found: list[Any] = values.tolist()
    return found
