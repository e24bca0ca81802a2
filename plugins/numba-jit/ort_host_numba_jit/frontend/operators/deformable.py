"""DeformConv: the image is sampled for each tap of each output, and the samples are convolved."""

import math
from typing import Any

import numpy as np

from ort_host.sdk import InvalidArgument, windows
from ort_host_numba_jit.frontend.operators.convolution import convolve_directly, operands_of_conv
from ort_host_numba_jit.frontend.operators.images import per_channel, split, with_channels_last
from ort_host_numba_jit.frontend.operators.lazy import Lazy
from ort_host_numba_jit.frontend.operators.warping import sample
from ort_host_numba_jit.frontend.rules import FLOAT32, lowers
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.arithmetic import product
from ort_host_numba_jit.ir.views import View, constant_view
from ort_host_numba_jit.runtime.variant import Unsupported


@lowers("DeformConv", dtypes=FLOAT32)
def deform_conv(
    t: Tracer,
    x: View,
    w: View,
    offset: View,
    bias: View | None = None,
    mask: View | None = None,
    *,
    group: int,
    offset_group: int,
) -> View:
    x, w, geometry = operands_of_conv(t, x, w, group)
    (batch, channels), kernel, rank = x.shape[:2], [window.kernel for window in geometry], len(geometry)
    taps, outputs = math.prod(kernel), [window.output for window in geometry]
    if offset_group < 1 or channels % offset_group or offset.shape != (batch, offset_group * taps * rank, *outputs):
        raise InvalidArgument(f"offsets of shape {list(offset.shape)} in {offset_group} groups do not fit")
    if x.size == 0:
        raise Unsupported("it cannot sample an empty image")
    images, count = batch * offset_group, taps * product(outputs)
    offsets, points = split(offset, [batch, offset_group, taps, rank, *outputs]), []
    for axis, (window, tap) in enumerate(zip(geometry, np.indices(kernel), strict=True)):
        starts = Lazy(t, constant_view(tap.reshape(taps, *[1] * rank) * window.dilation))
        line: Any = Lazy(t, split(Lazy.count(t, window.output).view(), [window.output, *[1] * (rank - 1 - axis)]))
        regular = line.astype(np.int64) * window.stride - window.before + starts
        places = Lazy(t, offsets.select(3, axis)) + regular.astype(np.float32)
        points.append(Lazy(t, t.reshape(places.view(), [images, count])))
    planes = with_channels_last(t, t.reshape(x, [images, channels // offset_group, *x.shape[2:]]))
    samples = sample(t, planes, points, "linear", "zeros", 0)
    if mask:
        samples = t.apply("multiply", samples, t.reshape(mask, [images, 1, count]))
    samples = t.reshape(samples, [batch, channels, taps, product(outputs)])
    filters = t.reshape(w, [*w.shape[:2], taps, 1])
    y = convolve_directly(t, samples, filters, windows(samples.shape[2:], [taps, 1], {}), group)
    y = t.reshape(y, [*y.shape[:2], *outputs])
    return t.apply("add", y, per_channel(bias, y)) if bias else y
