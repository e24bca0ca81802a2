"""Regions of an image, each brought to one size."""

from typing import Any

import numpy as np

from ort_host.sdk import Array, GraphViewer, InvalidArgument, Node
from ort_host_numba_jit.frontend.operators.gathers import gather
from ort_host_numba_jit.frontend.operators.generators import positions
from ort_host_numba_jit.frontend.operators.images import channels_last, split, with_channels_last
from ort_host_numba_jit.frontend.operators.lazy import Lazy
from ort_host_numba_jit.frontend.operators.warping import sample
from ort_host_numba_jit.frontend.rules import FLOAT32, FLOATS, MICROSOFT, lowers
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.arithmetic import product
from ort_host_numba_jit.ir.formulas import Result
from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.steps import AlignRegions
from ort_host_numba_jit.ir.views import View
from ort_host_numba_jit.runtime.variant import Unsupported


def _has_known_modes(node: Node, graph: GraphViewer) -> str | None:
    coordinates = node.attributes.get("coordinate_transformation_mode", "half_pixel")
    is_known = node.attributes["mode"] in ("avg", "max") and coordinates in ("half_pixel", "output_half_pixel")
    return None if is_known else "it does not know its modes"


@lowers("RoiAlign", since=10, dtypes=FLOATS, check=_has_known_modes)
def roi_align(
    t: Tracer,
    x: View,
    rois: View,
    batch_indices: View,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> View:
    if x.rank != 4 or batch_indices.rank != 1 or rois.shape != (batch_indices.size, 4):
        raise InvalidArgument(f"regions of shape {list(rois.shape)} do not fit an input of shape {list(x.shape)}")
    if x.size == 0:
        raise Unsupported("it does not pool an empty image")
    scaled, corners = t.apply("multiply", rois, spatial_scale), t.empty(rois.dtype, rois.shape)
    is_shifted = coordinate_transformation_mode == "half_pixel"
    scaled = t.apply("subtract", scaled, 0.5) if is_shifted else scaled
    extents = t.apply("subtract", scaled.slice(1, 2, 2), scaled.slice(1, 0, 2))
    t.assign(corners.slice(1, 0, 2), scaled.slice(1, 0, 2))
    t.assign(corners.slice(1, 2, 2), extents if is_shifted else t.apply("maximum", extents, 1))
    out = t.empty(x.dtype, [rois.shape[0], x.shape[1], output_height, output_width], channels_last(4))
    images = with_channels_last(t, x).move_to_end([1])
    result = Result(out.move_to_end([1]))
    t.add(AlignRegions(result, images, corners, batch_indices, max(sampling_ratio, 0), mode == "max"))
    return out


@lowers("CropAndResize", domain=MICROSOFT, dtypes=FLOAT32, known=[3])
def crop_and_resize(
    t: Tracer, x: View, boxes: View, images: View, size: Array, *, mode: str, extrapolation_value: float
) -> View:
    """The images are sampled as one, in which each lies below the one before."""
    counts, mode = [*map(int, size.ravel().tolist())], mode.lower()
    fits = x.rank == 4 and x.size != 0 and boxes.shape == (images.size, 4) and len(counts) == 2 and min(counts) >= 1
    if not fits or mode not in ("bilinear", "nearest"):
        raise Unsupported(f"it cannot crop {list(x.shape)} by boxes of shape {list(boxes.shape)} to {counts}")
    (batch, channels, height, width), shape = x.shape, [boxes.shape[0], *counts]
    starts = t.apply("multiply", gather(t, positions(t, batch), t.reshape(images, shape[:1]), axis=0), height)
    points, insides = [], []
    for axis, (count, last) in enumerate(zip(counts, (height - 1, width - 1), strict=True)):
        first, final = (Lazy(t, boxes.select(1, axis + end).insert(1)) for end in (0, 2))
        places: Any = Lazy(t, _spread(t, first, final, last, count).view().insert(2 - axis).broadcast(shape))
        insides.append((places >= 0) & (places <= last))
        places = np.where(insides[-1], np.floor(places + 0.5) if mode == "nearest" else places, 0).astype(np.float64)
        places = places if axis else places + Lazy(t, starts.insert(1).insert(1)).astype(np.float64)
        points.append(Lazy(t, t.reshape(places.view(), [1, product(shape)])))
    tall = t.reshape(with_channels_last(t, x).transpose([0, 2, 3, 1]), [1, batch * height, width, channels])
    samples = sample(t, tall.transpose([0, 3, 1, 2]), points, mode, "border", 0)
    crops = split(samples.select(0, 0), [channels, *shape]).transpose([1, 0, 2, 3])
    return t.apply("where", (insides[0] & insides[1]).view().insert(1), crops, extrapolation_value)


def _spread(t: Tracer, first: Any, last: Any, extent: Dim, count: int) -> Any:
    """[boxes, count] places from one edge of each box to the other. The edges are shares of the extent."""
    if count == 1:
        return (first + last) * extent / 2
    steps: Any = Lazy.count(t, count).astype(np.float32)
    return np.where(steps < count - 1, first * extent + steps * ((last - first) * extent / (count - 1)), last * extent)
