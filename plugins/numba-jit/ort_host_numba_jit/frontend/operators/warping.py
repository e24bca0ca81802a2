"""GridSample and its grids, and the weighted sums that it shares with Resize."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from ort_host.sdk import Array, InvalidArgument, cubic_weights
from ort_host_numba_jit.frontend.operators.lazy import Lazy
from ort_host_numba_jit.frontend.rules import FLOATS, lowers
from ort_host_numba_jit.frontend.tracer import Tracer, layout_of
from ort_host_numba_jit.ir.arithmetic import product
from ort_host_numba_jit.ir.formulas import Result
from ort_host_numba_jit.ir.sizes import Dim, maximum, typical
from ort_host_numba_jit.ir.steps import Blend
from ort_host_numba_jit.ir.views import View, constant_view, merge_axes

# Where the taps of each mode lie, counted from the element below a place.
_TAPS = {"nearest": [0], "linear": [0, 1], "bilinear": [0, 1], "cubic": [-1, 0, 1, 2], "bicubic": [-1, 0, 1, 2]}


def blend(t: Tracer, x: View, axis: int, places: View, weights: View, drops_zeros: View) -> View:
    """Weighted sums along an axis, as `Blend` describes. The tables are [taps, ...], and broadcast to the result."""
    start = x.select(axis, 0).insert(axis, places.shape[axis + 1])
    order = layout_of([x]) or []
    if 2 * typical(product(x.shape[inner] for inner in order[order.index(axis) + 1 :])) <= t.target.lanes:
        order = [*(other for other in order if other != axis), axis]  # Rows would fill little of a vector.
    out, shape = t.empty(weights.dtype, start.shape, order), [places.shape[0], *start.shape]
    views = [view.broadcast(shape).transpose([0, *(a + 1 for a in order)]) for view in (out, start, places, weights)]
    rows, start, places, weights = (view if view.rank > 1 else view.insert(1) for view in merge_axes(views, 1))
    t.add(Blend(Result(rows.select(0, 0)), start.select(0, 0), places, weights, drops_zeros.insert(0), x.strides[axis]))
    return out


@lowers("GridSample", dtypes=FLOATS)
def grid_sample(t: Tracer, x: View, grid: View, *, align_corners: int, mode: str, padding_mode: str) -> View:
    sizes: tuple[Any, ...] = x.shape[2:]
    if mode not in _TAPS or padding_mode not in ("zeros", "border", "reflection"):
        raise InvalidArgument(f"cannot sample with mode '{mode}' and padding_mode '{padding_mode}'")
    if not sizes or grid.rank != x.rank or (grid.shape[0], grid.shape[-1]) != (x.shape[0], len(sizes)) or 0 in sizes:
        raise InvalidArgument(f"a grid of shape {list(grid.shape)} does not fit an input of shape {list(x.shape)}")
    points, places = t.reshape(grid, [x.shape[0], product(grid.shape[1:-1]), len(sizes)]), []
    for axis, size in enumerate(sizes):
        along = Lazy(t, t.copy(points.select(2, len(sizes) - 1 - axis)))
        places.append((along + 1) / 2 * (size - 1) if align_corners else ((along + 1) * size - 1) / 2)
    y = sample(t, x, places, mode, padding_mode, align_corners)
    return t.reshape(y, [*x.shape[:2], *grid.shape[1:-1]])


def sample(t: Tracer, x: View, points: Sequence[Lazy], mode: str, padding: str, align_corners: int) -> View:
    """[batch, channels, count] values of an image. `points` has their [batch, count] places along each of its axes."""
    (batch, channels), count = x.shape[:2], points[0].shape[1]
    sizes: tuple[Any, ...] = x.shape[2:]
    whole = np.int32 if product(sizes) < 2**31 else np.int64
    places: Any = None
    shares = []
    for axis, (along, size) in enumerate(zip(points, sizes, strict=True)):
        # The taps along each axis of the image have an axis of their own.
        steps = np.reshape(np.array(_TAPS[mode], along.dtype), [-1, *[1] * (len(sizes) - axis + 1)])
        index, share = _taps(along, Lazy(t, constant_view(steps)), size, mode, padding, align_corners)
        inside = np.minimum(index.astype(whole), size - 1)  # A float may have rounded the last index up.
        places = inside if places is None else places * size + inside
        shares.append(share)
    tables, taps = (places, reduce(np.multiply, shares).astype(x.dtype)), len(_TAPS[mode]) ** len(sizes)
    places, weights = (t.reshape(table.view(), [taps, batch, 1, count]) for table in tables)
    # An element that only stands in for padding must not bring in its infinity.
    return blend(t, t.reshape(x, [batch, channels, product(sizes)]), 2, places, weights, constant_view(np.array(True)))


@lowers("AffineGrid", dtypes=FLOATS, known=[1])
def affine_grid(t: Tracer, theta: View, size: Array, *, align_corners: int) -> View:
    batch, _, *sizes = size.tolist()
    if theta.shape != (batch, len(sizes), len(sizes) + 1):
        raise InvalidArgument(f"theta of shape {list(theta.shape)} does not fit the size {size.tolist()}")
    for _ in sizes:
        theta = theta.insert(1)
    *columns, y = (Lazy(t, theta.select(theta.rank - 1, n)).astype(np.float64) for n in range(len(sizes) + 1))
    for column, count in enumerate(reversed(sizes)):
        doubled = 2 * Lazy.count(t, count)
        line = (doubled / maximum(count - 1, 1) - 1 if align_corners else (doubled + 1) / count - 1).view()
        y = y + columns[column] * Lazy(t, t.reshape(line, [count, *[1] * (column + 1)]))
    # The points of a row come last, since they fill a vector where their coordinates would not.
    return y.astype(theta.dtype).view([0, len(sizes) + 1, *range(1, len(sizes) + 1)])


def _taps(places: Any, steps: Lazy, size: Any, mode: str, padding: str, align_corners: int) -> tuple[Any, Any]:
    """The index and the weight of each tap along one axis."""
    if padding == "reflection" and mode == "nearest":
        places = _reflected(places, size, align_corners)
    if (padding == "border" and "cubic" not in mode) or (padding == "reflection" and mode == "nearest"):
        places = np.minimum(np.maximum(places, 0), size - 1)
    below = np.rint(places) if mode == "nearest" else np.floor(places)
    index, share = below + steps, places - below
    if mode == "nearest":
        weight = np.ones_like(index)
    else:
        weight = cubic_weights(abs(share - steps), -0.75) if "cubic" in mode else np.where(steps == 0, 1 - share, share)
    if padding == "zeros":
        weight = np.where((index >= 0) & (index < size), weight, 0)
    elif padding == "reflection":
        index = _reflected(index, size, align_corners)
    inside: Any = np.where(index > 0, index, 0)
    return np.where(inside < size - 1, inside, size - 1), weight


def _reflected(places: Any, size: Dim, align_corners: int) -> Any:
    """An axis without a span gives NaN, which ends up as index 0."""
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    return -abs((places - low) % (2 * span) - span) + span + low
