"""Softmax and the norms."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ort_host.sdk import GraphViewer, InvalidArgument, Node, normalize_axes, normalize_axis
from ort_host_numba_jit.frontend.operators.reductions import log_of_weights, mean, reduce, total, wide
from ort_host_numba_jit.frontend.rules import FLOAT32, FLOATS, lowers
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.arithmetic import is_fixed, product
from ort_host_numba_jit.ir.formulas import Formula, Result
from ort_host_numba_jit.ir.sizes import typical
from ort_host_numba_jit.ir.steps import Normalize, ReadingStep, Softmax
from ort_host_numba_jit.ir.views import View

_SHORT_ROW = 4
_MANY_ROWS = 256

MakeStep = Callable[[Result, Formula], ReadingStep]


def along_axis(t: Tracer, make: MakeStep, x: View, axis: int) -> View:
    order = [*(other for other in range(x.rank) if other != axis), axis]
    out = t.empty(x.dtype, x.shape, order)
    t.add(make(Result(out.transpose(order)), Formula((x.transpose(order),))))
    return out


def from_axis(t: Tracer, make: MakeStep, x: View, axis: int) -> View:
    """Takes all axes from `axis` on as one row."""
    rows = t.reshape(x, [*x.shape[:axis], product(x.shape[axis:])])
    return t.reshape(along_axis(t, make, rows, axis), x.shape)


@lowers("Softmax", "LogSoftmax", dtypes=FLOATS)
def softmax(t: Tracer, x: View, *, axis: int) -> View:
    axis = normalize_axis(axis, x.rank)
    axes = [axis] if t.node.version >= 13 else range(axis, x.rank)
    if x.dtype == np.float64 or (len(axes) == 1 and _runs_across(t, x, axis)):
        return _by_reductions(t, x, axes)
    make = partial(Softmax, kind="log" if t.node.op_type == "LogSoftmax" else "plain")
    return (along_axis if t.node.version >= 13 else from_axis)(t, make, x, axis)


def _runs_across(t: Tracer, x: View, axis: int) -> bool:
    """Whether vectors are better laid across the rows: these lie side by side, or are many and very short."""
    length, others = x.shape[axis], [other for other in range(x.rank) if other != axis]
    if not is_fixed(x.strides[axis], 1):
        return any(is_fixed(x.strides[other], 1) and typical(x.shape[other]) >= t.target.lanes for other in others)
    return is_fixed(length) and length <= _SHORT_ROW and typical(x.size) >= length * _MANY_ROWS


def _by_reductions(t: Tracer, x: View, axes: Sequence[int]) -> View:
    shifted = t.apply("subtract", x, reduce("maximum", t, x, axes))
    if t.node.op_type == "LogSoftmax":
        return t.apply("subtract", shifted, log_of_weights(t, shifted, axes))
    weights = t.apply("exp", shifted)
    return t.apply("divide", weights, total(t, weights, axes))


@lowers("LpNormalization", dtypes=FLOATS)
def lp_normalization(t: Tracer, x: View, *, axis: int, p: int) -> View:
    if p not in (1, 2):
        raise InvalidArgument(f"p must be 1 or 2, not {p}")
    axes, exact = [normalize_axis(axis, x.rank)], wide(t, x)
    sums = total(t, t.apply("abs", exact) if p == 1 else t.apply("multiply", exact, exact), axes)
    norm = sums if p == 1 else t.apply("sqrt", sums)
    return t.cast(t.apply("divide", wide(t, x), t.apply("where", t.apply("equal", norm, 0), 1, norm)), x.dtype)


@lowers("MeanVarianceNormalization", dtypes=FLOATS)
def mean_variance_normalization(t: Tracer, x: View, *, axes: Sequence[int], epsilon: float = 1e-9) -> View:
    axes = normalize_axes(axes or range(x.rank), x.rank)
    deviation = t.apply("subtract", x, mean(t, x, axes))
    exact = wide(t, deviation)
    spread = t.apply("add", t.apply("sqrt", mean(t, t.apply("multiply", exact, exact), axes)), epsilon)
    return t.apply("divide", deviation, t.cast(spread, x.dtype))


def are_used(graph: GraphViewer, outputs: Sequence[str]) -> bool:
    return any(graph.consumers(name) or graph.is_output(name) for name in outputs if name)


def only_first_output(node: Node, graph: GraphViewer) -> str | None:
    return "it only computes the first output" if are_used(graph, node.outputs[1:]) else None


@lowers("LayerNormalization", dtypes=FLOAT32, check=only_first_output)
def layer_norm(
    t: Tracer, x: View, scale: View, bias: View | None = None, *, axis: int, epsilon: float, centred: bool = True
) -> View:
    y = from_axis(t, partial(Normalize, epsilon=epsilon, centred=centred), x, normalize_axis(axis, x.rank))
    y = t.apply("multiply", t.cast(y, scale.dtype), scale.broadcast(x.shape))
    return t.apply("add", y, bias.broadcast(x.shape)) if bias else y


@lowers("RMSNormalization", "SimplifiedLayerNormalization", dtypes=FLOAT32, check=only_first_output)
def rms_norm(t: Tracer, x: View, scale: View, *, axis: int, epsilon: float) -> View:
    return layer_norm(t, x, scale, axis=axis, epsilon=epsilon, centred=False)
