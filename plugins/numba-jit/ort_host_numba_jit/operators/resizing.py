"""Resize and its forerunner Upsample."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ort_host.sdk import Array, GraphViewer, Node, Sampling, axis_sampling, resized_axes
from ort_host_numba_jit.operators.images import split
from ort_host_numba_jit.operators.padding import along, take
from ort_host_numba_jit.rules import FLOATS, lowers
from ort_host_numba_jit.tensors.sizes import Dim, hint, same
from ort_host_numba_jit.tensors.views import View
from ort_host_numba_jit.trace import Trace, Unsupported, layout_of
from ort_host_numba_jit.weights import constant_view

# Under these, where an output lies between its neighbours does not depend on the size of the axis.
_UNIFORM = ("asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn")


def _only_plain(node: Node, graph: GraphViewer) -> str | None:
    if node.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize" or node.attributes.get(
        "antialias"
    ):
        return "it has no code for cropping or antialiasing"
    return None


@lowers("Upsample", since=7, dtypes=FLOATS, known=[1])
def upsample(t: Trace, x: View, given: Array | None = None, *, scales: Sequence[float] = ()) -> View:
    return _resize(t, x, scales if given is None else _numbers(given), ())


@lowers("Resize", since=10, dtypes=FLOATS, known=[1, 2, 3], check=_only_plain)
def resize(
    t: Trace, x: View, roi: Array | None = None, scales: Array | None = None, sizes: Array | None = None
) -> View:
    return _resize(t, x, _numbers(scales if t.node.version > 10 else roi), _numbers(sizes))


def _numbers(operand: Array | None) -> Sequence[Any]:
    return () if operand is None else tuple(operand.ravel().tolist())


def _resize(t: Trace, x: View, scales: Sequence[float], sizes: Sequence[Dim]) -> View:
    attributes = t.node.attributes
    if attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        x, sizes = split(x, [*map(int, x.shape)]), [*map(int, sizes)]
    axes = resized_axes([*map(hint, x.shape)], attributes, (), scales, [*map(hint, sizes)])
    if x.size == 0:
        raise Unsupported("the input is empty")
    requested = dict(zip((axis % x.rank for axis in attributes.get("axes") or range(x.rank)), sizes, strict=False))
    repeats = [1] * x.rank
    for axis, resized in enumerate(axes):
        sampling, factor = axis_sampling(resized, attributes), resized.output // resized.size
        wanted = requested.get(axis, x.shape[axis] * factor)
        is_whole = resized.length == factor * resized.size and same(wanted, x.shape[axis] * factor)
        if is_whole and _only_repeats(sampling, factor, attributes):
            repeats[axis] = factor
        else:
            # The tables hold for these sizes alone.
            int(x.shape[axis]), int(wanted)
            x = _resample(t, x, axis, sampling)
    return repeat(t, x, repeats)


def _only_repeats(sampling: Sampling, factor: int, attributes: Mapping[str, Any]) -> bool:
    """Whether each element is repeated `factor` times, on an axis of any size."""
    transform = attributes.get("coordinate_transformation_mode", "asymmetric")
    repeated = np.arange(len(sampling.indices))[:, None] // factor
    return (factor == 1 or transform in _UNIFORM) and np.array_equal(sampling.indices, repeated)


def repeat(t: Trace, x: View, counts: Sequence[int]) -> View:
    """Repeats each element along each axis."""
    if set(counts) <= {1}:
        return x
    out = t.empty(x.dtype, [size * count for size, count in zip(x.shape, counts, strict=True)], layout_of([x]))
    for axis, count in enumerate(counts):
        x = x.insert(2 * axis + 1, count)
    t.assign(split(out, x.shape), x)
    return out


def _resample(t: Trace, x: View, axis: int, sampling: Sampling) -> View:
    first, *others = (take(t, x, axis, constant_view(places)) for places in sampling.indices.T)
    if not others:
        return first
    weights = [along(constant_view(column), axis, first) for column in sampling.weights.T.astype(x.dtype)]
    total = t.apply("multiply", first, weights[0])
    for tap, weight in zip(others, weights[1:], strict=True):
        total = t.apply("add", total, t.apply("multiply", tap, weight))
    return total
