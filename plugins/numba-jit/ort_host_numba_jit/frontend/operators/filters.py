"""The product of a view of overlapping windows with a bank of filters."""

from collections.abc import Sequence

from ort_host.sdk import Window
from ort_host_numba_jit.frontend.operators.images import channels_last, split, with_channels_last
from ort_host_numba_jit.frontend.operators.padding import padded
from ort_host_numba_jit.frontend.operators.products import contiguous, multiply
from ort_host_numba_jit.frontend.panels import Panels
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.arithmetic import is_fixed, product
from ort_host_numba_jit.ir.formulas import Result
from ort_host_numba_jit.ir.sizes import Dim, maximum
from ort_host_numba_jit.ir.steps import Dots, Product
from ort_host_numba_jit.ir.tiles import Tile
from ort_host_numba_jit.ir.views import View


def by_group(image: View, groups: int) -> View:
    """As [group, batch, positions..., channels]."""
    batch, channels, *sizes = image.shape
    return split(image, [batch, groups, channels // groups, *sizes]).transpose([1, 0, *range(3, image.rank + 1), 2])


def patches_of(
    t: Tracer, x: View, geometry: Sequence[Window], groups: int, planar: bool = False, fill: View | float = 0
) -> View:
    """What each output reads, as [group, batch, outputs..., taps..., channels]. If `planar`, `x` keeps its rows."""
    margins = {axis: (maximum(w.before, 0), maximum(w.after, 0)) for axis, w in enumerate(geometry, 2)}
    # The rows of the planes take turns, so that each thread pads those that it will read.
    order = [0, *range(2, x.rank - 1), 1, x.rank - 1] if planar else channels_last(x.rank)
    x = t.stored_as_seen(padded(t, x, margins, order, fill))
    patches = by_group(x if planar else with_channels_last(t, x), groups)
    for axis, window in enumerate(geometry, 2):
        patches = patches.insert(patches.rank - 1, window.kernel, patches.strides[axis] * window.dilation)
        patches = patches.slice(axis, maximum(-window.before, 0), window.output, window.stride)
    return patches


def empty_maps(t: Tracer, x: View, maps: int, groups: int, sizes: Sequence[Dim]) -> View:
    """The output of a convolution. Maps that would leave most of a vector empty get a plane each.

    Their sums are then added up across lanes, which pays only if there are several times as many channels.
    """
    is_narrow = groups == 1 and 2 * maps <= t.target.lanes <= x.shape[1] and 4 * maps <= x.shape[1]
    return t.empty(x.dtype, [x.shape[0], maps, *sizes], None if is_narrow else channels_last(x.rank))


def apply_filters(t: Tracer, out: View, patches: View, filters: View, batch_axes: int) -> None:
    """Fills `out` as `Product` describes. `filters` is [batch..., depth..., maps]."""
    *depth, maps = filters.shape[batch_axes:]
    if filters.size == 0:
        t.assign(out, 0)
    elif _is_planar(t, out, patches):
        _add_dots(t, out, patches, filters, batch_axes)
    elif filters.buffer.is_constant:
        tile = Tile.for_columns(maps, t.target)
        panels = t.weights.packed(filters, Panels(tile, batch_axes))
        t.add(Product(Result(out), patches, panels, tile, True, batch_axes))
    else:
        matrices = t.reshape(filters, [*filters.shape[:batch_axes], product(depth), maps])
        multiply(t, out, patches, matrices, batch_axes)


def _is_planar(t: Tracer, out: View, patches: View) -> bool:
    has_planes = out.shape[-1] == 1 or not is_fixed(out.strides[-1], 1)
    return has_planes and is_fixed(patches.strides[-1], 1) and patches.shape[-1] >= t.target.lanes


def _add_dots(t: Tracer, out: View, patches: View, filters: View, batch_axes: int) -> None:
    maps, rows, last = out.rank - 1, out.rank - 2, batch_axes - 1
    left = patches.insert(maps, out.shape[maps])
    right = contiguous(t, filters.move_to_end(range(batch_axes, filters.rank - 1)))
    for size in reversed(out.shape[batch_axes:maps]):
        right = right.insert(batch_axes, size)
    # The phases of a transposed convolution alternate along the rows, and so are the columns of one product.
    is_dense = is_fixed(out.strides[last], 1) and is_fixed(out.strides[rows], out.shape[last])
    columns = [last] if is_dense and is_fixed(left.strides[last], 0) else []
    outer = [*(axis for axis in out.order if axis not in (maps, rows, *columns)), maps]
    depth, result = range(out.rank, left.rank), out.transpose([*outer, rows, *columns])
    result = split(result, [*result.shape[: len(outer)], product(result.shape[len(outer) :])])
    right = right.transpose([*outer, *columns, *depth])
    t.add(Dots(Result(result), left.transpose([*outer, rows, *depth]), right if columns else right.insert(len(outer))))
