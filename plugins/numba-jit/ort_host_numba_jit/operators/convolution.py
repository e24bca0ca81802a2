"""Conv and ConvTranspose, as products whose left operand is a view of overlapping windows."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ort_host.sdk import Array, GraphViewer, InvalidArgument, Node, Window, transposed_windows, windows
from ort_host_numba_jit.operators import elementwise
from ort_host_numba_jit.operators.images import channels_last, empty_image, per_channel, split, with_channels_last
from ort_host_numba_jit.operators.padding import padded
from ort_host_numba_jit.operators.pooling import slide
from ort_host_numba_jit.operators.products import multiply
from ort_host_numba_jit.operators.resizing import repeat
from ort_host_numba_jit.rules import FLOAT32, MICROSOFT, lowers
from ort_host_numba_jit.steps.product import Product
from ort_host_numba_jit.steps.tiles import Tile
from ort_host_numba_jit.tensors.formulas import Result
from ort_host_numba_jit.tensors.sizes import Dim, ceil_div, maximum
from ort_host_numba_jit.tensors.views import View
from ort_host_numba_jit.trace import Trace, Unsupported


@lowers("Conv", dtypes=FLOAT32)
def conv(t: Trace, x: View, w: View, bias: View | None = None, *, group: int = 1) -> View:
    x, w = _with_fixed_channels(t, x, w)
    maps, depth, *kernel = w.shape
    if group < 1 or x.shape[1] != depth * group or maps % group:
        raise InvalidArgument(f"weights {list(w.shape)} in {group} groups do not fit an input of {x.shape[1]} channels")
    geometry = windows(x.shape[2:], kernel, t.node.attributes)
    if depth == 1 and group > 1:
        y = _depthwise(t, x, w, geometry)
    else:
        y = empty_image(t, x, maps, [window.output for window in geometry])
        filters = split(w, [group, maps // group, depth, *kernel]).move_to_end([2, 1])
        _multiply(t, _by_group(y, group), _patches(t, x, geometry, group), filters, 1)
    return t.apply("add", y, per_channel(bias, y)) if bias else y


def _with_fixed_channels(t: Trace, x: View, w: View) -> tuple[View, View]:
    """Only the batch and the positions stay symbolic."""
    declared = t.node.attributes.get("kernel_shape")
    if x.rank < 3 or w.rank != x.rank or w.size == 0 or (declared and tuple(declared) != w.shape[2:]):
        raise Unsupported(f"weights of shape {list(w.shape)} do not fit an input of shape {list(x.shape)}")
    return replace(x, shape=(x.shape[0], int(x.shape[1]), *x.shape[2:])), replace(w, shape=(*map(int, w.shape),))


@dataclass(frozen=True)
class _Contiguous:
    def pack(self, array: Array) -> Array:
        return np.ascontiguousarray(array)

    def unpack(self, packed: Array, shape: Sequence[int]) -> Array:
        return packed


def _depthwise(t: Trace, x: View, w: View, geometry: Sequence[Window]) -> View:
    x = repeat(t, with_channels_last(t, x), [1, w.shape[0] // x.shape[1], *[1] * len(geometry)])
    taps = w.select(1, 0).move_to_end([0])
    return slide(t, x, geometry, t.weights.packed(taps, _Contiguous()) if w.buffer.is_constant else t.copy(taps))


def _by_group(image: View, groups: int) -> View:
    """As [group, batch, positions..., channels]."""
    batch, channels, *sizes = image.shape
    return split(image, [batch, groups, channels // groups, *sizes]).transpose([1, 0, *range(3, image.rank + 1), 2])


def _patches(t: Trace, x: View, geometry: Sequence[Window], groups: int) -> View:
    """What each output reads, as [group, batch, outputs..., taps..., channels]."""
    margins = {axis: (maximum(w.before, 0), maximum(w.after, 0)) for axis, w in enumerate(geometry, 2)}
    bordered = padded(t, x, margins, channels_last(x.rank))
    patches = _by_group(with_channels_last(t, bordered), groups)
    for axis, window in enumerate(geometry, 2):
        patches = patches.insert(patches.rank - 1, window.kernel, patches.strides[axis] * window.dilation)
        patches = patches.slice(axis, maximum(-window.before, 0), window.output, window.stride)
    return patches


@dataclass(frozen=True)
class _Filters:
    """Packs [batch..., taps..., channels, maps] as matrices."""

    tile: Tile
    batch_axes: int

    def pack(self, array: Array) -> Array:
        return self.tile.pack(array.reshape(*array.shape[: self.batch_axes], -1, array.shape[-1]))

    def unpack(self, packed: Array, shape: Sequence[int]) -> Array:
        matrices = (*shape[: self.batch_axes], math.prod(shape[self.batch_axes : -1]), shape[-1])
        return self.tile.unpack(packed, matrices).reshape(shape)


def _multiply(t: Trace, out: View, patches: View, filters: View, batch_axes: int) -> None:
    *depth, maps = filters.shape[batch_axes:]
    if filters.buffer.is_constant and filters.size:
        tile = Tile.for_columns(maps, t.target)
        t.add(
            Product(Result(out), patches, t.weights.packed(filters, _Filters(tile, batch_axes)), tile, True, batch_axes)
        )
    else:
        matrices = t.reshape(filters, [*filters.shape[:batch_axes], math.prod(depth), maps])
        multiply(t, out, patches, matrices, batch_axes)


def _strided_or_dilated(node: Node, graph: GraphViewer) -> str | None:
    steps = zip(node.attributes.get("strides", ()), node.attributes.get("dilations", ()), strict=False)
    return "it has no code for an axis with both stride and dilation" if any(min(pair) > 1 for pair in steps) else None


@lowers("ConvTranspose", dtypes=FLOAT32, check=_strided_or_dilated)
def conv_transpose(t: Trace, x: View, w: View, bias: View | None = None, *, group: int) -> View:
    """Outputs that lie a stride apart share a phase. Each phase is a plain convolution with some of the taps."""
    x, w = _with_fixed_channels(t, x, w)
    channels, maps, *kernel = w.shape
    if group < 1 or x.shape[1] != channels or channels % group:
        raise InvalidArgument(f"weights {list(w.shape)} in {group} groups do not fit {x.shape[1]} input channels")
    geometry = transposed_windows(x.shape[2:], kernel, t.node.attributes)
    plain = [_plain_window(window, size) for window, size in zip(geometry, x.shape[2:], strict=True)]
    y = empty_image(t, x, maps * group, [own.output * w.stride for own, w in zip(plain, geometry, strict=True)])
    filters = split(w, [group, channels // group, maps, *kernel]).move_to_end([1, 2])
    operands = _by_group(y, group), _patches(t, x, plain, group), filters
    for phases in itertools.product(*map(_phases, geometry)):
        _multiply(t, *_for_phases(*operands, geometry, phases), 1 + len(geometry))
    y = t.apply("add", y, per_channel(bias, y)) if bias else y
    for axis, window in enumerate(geometry, 2):
        y = y.slice(axis, int(window.before) % window.stride, window.output)
    return y


def _plain_window(window: Window, size: Dim) -> Window:
    """The window of the phases that have the most taps."""
    taps = ceil_div(window.kernel, window.stride)
    skipped, cropped = divmod(int(window.before), window.stride)
    count, reach = ceil_div(cropped + window.output, window.stride), (taps - 1) * window.dilation
    return Window(taps, 1, window.dilation, reach - skipped, skipped + count - size, count)


def _phases(window: Window) -> list[range]:
    """Runs of phases that have equally many taps."""
    longer = window.kernel % window.stride
    return [run for run in (range(longer), range(longer, window.stride)) if run]


def _for_phases(
    out: View, patches: View, filters: View, geometry: Sequence[Window], phases: Sequence[range]
) -> tuple[View, View, View]:
    """The operands of a product, with a batch axis for each spatial axis's run of phases."""
    rank = len(geometry)
    for axis, (window, run) in enumerate(zip(geometry, phases, strict=True)):
        taps = len(range(run.start, window.kernel, window.stride))
        # Each axis that is inserted moves the later ones on.
        place = 2 + 2 * axis
        count = patches.shape[place]
        out = out.insert(1 + axis, len(run), out.strides[place]).slice(place + 1, run.start, count, window.stride)
        patches = patches.slice(place + rank, patches.shape[place + rank] - taps, taps).insert(1 + axis, len(run))
        filters = filters.insert(1 + axis, len(run), filters.strides[place - 1])
        filters = filters.slice(place, run.start + (taps - 1) * window.stride, taps, -window.stride)
    return out, patches, filters


_ACTIVATIONS: dict[str, Callable[..., View]] = {
    "": lambda t, x: x,
    "Clip": lambda t, x, low=None, high=None: elementwise.clip(t, x, min=low, max=high),
    "HardSigmoid": lambda t, x, alpha=0.2, beta=0.5: elementwise.hard_sigmoid(t, x, alpha=alpha, beta=beta),
    "HardSwish": elementwise.hard_swish,
    "LeakyRelu": lambda t, x, alpha=0.01: elementwise.leaky_relu(t, x, alpha=alpha),
    "Relu": elementwise.relu,
    "Sigmoid": lambda t, x: t.apply("sigmoid", x),
    "Tanh": lambda t, x: t.apply("tanh", x),
}


def _has_activation(node: Node, graph: GraphViewer) -> str | None:
    name = node.attributes.get("activation", "")
    return None if name in _ACTIVATIONS else f"it has no code for the activation {name}"


@lowers("FusedConv", domain=MICROSOFT, dtypes=FLOAT32, check=_has_activation)
def fused_conv(
    t: Trace,
    x: View,
    w: View,
    bias: View | None = None,
    addend: View | None = None,
    *,
    group: int = 1,
    activation: str = "",
    activation_params: Sequence[float] = (),
) -> View:
    y = conv(t, x, w, bias, group=group)
    y = t.apply("add", y, addend.broadcast(y.shape)) if addend else y
    return _ACTIVATIONS[activation](t, y, *activation_params)
