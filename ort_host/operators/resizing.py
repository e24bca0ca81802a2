"""The geometry of Resize and Upsample: how long each axis becomes, and what each output position reads.

Before opset 11 there are no attributes for coordinates and rounding. Their absence selects the rule of that time.
A compiler can trace these formulas: sizes may be symbolic, and numbers and arrays may be its own.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cmp_to_key, partial
from typing import Any

import numpy as np

from ort_host._process.records import Record
from ort_host.errors import InvalidArgument
from ort_host.ir.types import Array
from ort_host.operators.geometry import Size, normalize_axes

# `_snapped` moves a number by at most one part in `_FINEST`, and by at most 1 / `_COARSEST`.
_FINEST, _COARSEST = 2**24, 2**10
_COUNT = partial(np.arange, dtype=np.float64)


class ResizedAxis(Record):
    """An axis that goes from `size` to `output`. `length` is `output` before it was made whole, as a fraction.

    `start` and `end` bound the region of interest, which only `tf_crop_and_resize` reads.
    """

    size: Size
    output: Size
    length: tuple[Size, Size]
    start: float = 0.0
    end: float = 1.0


class Sampling(Record, eq=False):
    """Output `o` is `sum(weights[o] * x[indices[o]])`, or `extrapolation_value` where `outside[o]`.

    Every index is within the axis. Mode `nearest` has one tap, of weight 1, and so has an axis that needs no blending.
    """

    indices: Array
    weights: Array
    outside: Array


def resized_axes(
    shape: Sequence[Size],
    attributes: Mapping[str, Any],
    roi: Sequence[float] = (),
    scales: Sequence[float] = (),
    sizes: Sequence[Size] = (),
) -> tuple[ResizedAxis, ...]:
    """What becomes of every axis of the input. An omitted input is empty."""
    axes = normalize_axes(attributes.get("axes") or range(len(shape)), len(shape))
    if (scales and sizes) or len(scales or sizes) != len(axes):
        given = f"scales {list(scales)} and sizes {list(sizes)}"
        raise InvalidArgument(f"give either scales or sizes, one for each of {len(axes)} axes, not {given}")
    if attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize" or not roi:
        roi = [0.0] * len(axes) + [1.0] * len(axes)
    if len(roi) != 2 * len(axes):
        raise InvalidArgument(f"roi must hold a start and an end for each of {len(axes)} axes, not {list(roi)}")
    before = [shape[axis] for axis in axes]
    policy = attributes.get("keep_aspect_ratio_policy", "stretch")
    targets = _scaled(before, scales) if scales else _sized(before, sizes, policy)
    resized = [ResizedAxis(size, size, (size, 1)) for size in shape]
    for position, (axis, (output, length)) in enumerate(zip(axes, targets, strict=True)):
        resized[axis] = ResizedAxis(shape[axis], output, length, roi[position], roi[position + len(axes)])
    return tuple(resized)


def _scaled(before: Sequence[Size], scales: Sequence[float]) -> list[tuple[Size, tuple[Size, Size]]]:
    if not all(0 < scale < math.inf for scale in scales):
        raise InvalidArgument(f"scales must be positive, not {list(scales)}")
    ratios = [(scale if isinstance(scale, float) else float(scale)).as_integer_ratio() for scale in scales]
    lengths = [(size * above, below) for size, (above, below) in zip(before, ratios, strict=True)]
    return [(_snapped_floor(*length), length) for length in lengths]


def _snapped_floor(above: Size, below: int) -> Size:
    """The floor of a fraction after `_snapped`, in integers."""
    if below < _COARSEST:
        return above // below
    if 2 * above + below < 2 * below * (_FINEST // _COARSEST):
        return (2 * above * (_FINEST + 1) + below) // (2 * below * _FINEST)
    return (above * _COARSEST + below) // (below * _COARSEST)


def _sized(before: Sequence[Size], sizes: Sequence[Size], policy: str) -> list[tuple[Size, tuple[Size, Size]]]:
    if any(new < 0 or (not old and new) for old, new in zip(before, sizes, strict=True)):
        raise InvalidArgument(f"cannot resize axes of sizes {list(before)} to {list(sizes)}")
    if policy == "stretch":
        return [(size, (size, 1)) for size in sizes]
    if policy not in ("not_larger", "not_smaller"):
        raise InvalidArgument(f"keep_aspect_ratio_policy cannot be '{policy}'")
    ratios = [(new, old) for old, new in zip(before, sizes, strict=True) if old] or [(1, 1)]
    new, old = (min if policy == "not_larger" else max)(ratios, key=cmp_to_key(_compare_fractions))
    return [((2 * size * new + old) // (2 * old), (size * new, old)) for size in before]


def _compare_fractions(a: tuple[Size, Size], b: tuple[Size, Size]) -> Size:
    return a[0] * b[1] - b[0] * a[1]


def axis_sampling(
    axis: ResizedAxis,
    attributes: Mapping[str, Any],
    real: Callable[[Size], Any] = float,
    count: Callable[[Size], Any] = _COUNT,
) -> Sampling:
    """The source indices and float64 weights of each output position along one axis.

    `real` turns a size into a float64, and `count` into the float64 array of the whole numbers below it.
    """
    mode, transform = attributes["mode"], attributes.get("coordinate_transformation_mode", "asymmetric")
    (above, below), last = axis.length, axis.size - 1
    length = real(above) / real(below)
    places = _source_places(axis, count(axis.output), length, transform)
    outside = ((places < 0) | (places > last)) & (transform == "tf_crop_and_resize")
    places = np.expand_dims(places, 1)
    if mode == "nearest":
        rounding = attributes.get("nearest_mode") or ("ceil" if above < axis.size * below else "floor")
        indices, weights = _rounded(_snapped(places), rounding), np.ones_like(places)
    elif mode not in ("linear", "bilinear", "cubic"):
        raise InvalidArgument(f"mode cannot be '{mode}'")
    elif attributes.get("antialias") and 0 < above < axis.size * below:
        radius = (axis.size * below * _reach(attributes) + above - 1) // above
        indices, weights = _blend(axis, places, count(2 * radius) + 1 - radius, attributes, real(axis.size) / length)
    elif isinstance(places, np.ndarray) and np.array_equal(places, np.rint(places)):
        indices, weights = places, np.ones_like(places)
    else:
        indices, weights = _blend(axis, places, count(2 * _reach(attributes)) + 1 - _reach(attributes), attributes)
    return Sampling(np.minimum(np.maximum(indices, 0), last).astype(np.int64), weights, outside)


def _reach(attributes: Mapping[str, Any]) -> int:
    return 2 if attributes["mode"] == "cubic" else 1


def _source_places(axis: ResizedAxis, positions: Any, length: Any, transform: str) -> Any:
    """Each formula divides last, so that a place halfway between two elements comes out exactly."""
    size, output = axis.size, axis.output
    last, centres = size - 1, (positions + 0.5) * size / length
    match transform:
        case "half_pixel":
            return centres - 0.5
        case "half_pixel_symmetric":
            return (positions + 0.5 + (length - output) / 2) * size / length - 0.5
        case "pytorch_half_pixel":
            return centres - 0.5 if output > 1 else positions
        case "tf_half_pixel_for_nn":
            return centres
        case "asymmetric":
            return positions * size / length
        case "align_corners":
            return positions * last / max(output - 1, 1)
        case "tf_crop_and_resize":
            shares = positions / (output - 1) if output > 1 else positions + 0.5
            return _snapped((axis.start * (1 - shares) + axis.end * shares) * last)
    raise InvalidArgument(f"coordinate_transformation_mode cannot be '{transform}'")


def _snapped(places: Array) -> Array:
    """Moves to a whole or half number what misses it only because a factor such as 0.7 was stored as float32."""
    halves = np.rint(places * 2) / 2
    slack = np.minimum((np.abs(places) + 0.5) / _FINEST, 1 / _COARSEST)
    return np.where(np.abs(places - halves) <= slack, halves, places)


def _rounded(places: Array, rounding: str) -> Array:
    match rounding:
        case "round_prefer_floor":
            return np.ceil(places - 0.5)
        case "round_prefer_ceil":
            return np.floor(places + 0.5)
        case "floor":
            return np.floor(places)
        case "ceil":
            return np.ceil(places)
    raise InvalidArgument(f"nearest_mode cannot be '{rounding}'")


def _blend(
    axis: ResizedAxis, places: Array, steps: Array, attributes: Mapping[str, Any], stretch: float | None = None
) -> tuple[Array, Array]:
    """`steps` lead from the element below a place to its taps. Antialiasing stretches the filter."""
    indices = np.floor(places) + steps
    distances = np.abs(indices - places) if stretch is None else np.abs(indices - places) / stretch
    is_cubic = attributes["mode"] == "cubic"
    weights = cubic_weights(distances, attributes["cubic_coeff_a"]) if is_cubic else np.maximum(1 - distances, 0)
    if attributes.get("exclude_outside"):
        weights = np.where((indices < 0) | (indices >= axis.size), 0, weights)
    elif stretch is None:
        return indices, weights
    totals = np.sum(weights, 1, keepdims=True)
    return indices, weights / np.where(totals == 0, 1, totals)


def cubic_weights(distances: Array, a: float) -> Array:
    """Keys' cubic convolution kernel, at distances that are not negative."""
    near = ((a + 2) * distances - (a + 3)) * (distances * distances) + 1
    far = a * (distances - 1) * ((distances - 2) * (distances - 2))
    return np.where(distances <= 1, near, np.where(distances < 2, far, 0))
