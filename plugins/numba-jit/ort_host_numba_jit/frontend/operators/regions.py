"""RoiAlign."""

from ort_host.sdk import GraphViewer, InvalidArgument, Node
from ort_host_numba_jit.frontend.operators.images import channels_last, with_channels_last
from ort_host_numba_jit.frontend.rules import FLOATS, lowers
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.formulas import Result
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
