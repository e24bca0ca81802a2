"""Tensors that are made from sizes alone."""

import numpy as np

from ort_host.sdk import Array, GraphViewer, InvalidArgument, Node
from ort_host_numba_jit.operators.movement import sizes
from ort_host_numba_jit.rules import ALL, INTEGERS, lowers
from ort_host_numba_jit.steps.map import Count
from ort_host_numba_jit.tensors.formulas import Result
from ort_host_numba_jit.tensors.sizes import Dim, ceil_div, maximum
from ort_host_numba_jit.tensors.views import View
from ort_host_numba_jit.trace import Trace, Unsupported


@lowers("ConstantOfShape", known=[0], only_views=True)
def constant_of_shape(t: Trace, shape: Array, *, value: Array | None = None) -> View:
    value = np.zeros(1, np.float32) if value is None else value
    if value.dtype not in ALL:
        raise Unsupported(f"it has no code for {value.dtype}")
    return t.full(value.item(), value.dtype, sizes(shape))


def _only_int64(node: Node, graph: GraphViewer) -> str | None:
    return None if graph.type_of(node.inputs[0]).dtype == np.int64 else "it only counts in int64"


@lowers("Range", known=[0, 1, 2], check=_only_int64, dtypes=INTEGERS, only_views=True)
def range_(t: Trace, start: Array, limit: Array, delta: Array) -> View:
    first, step = start.item(), int(delta.item())
    if step == 0:
        raise InvalidArgument("delta cannot be 0")
    count = maximum(ceil_div((limit.item() - first) * (1 if step > 0 else -1), abs(step)), 0)
    return t.apply("add", t.apply("multiply", positions(t, count), step), first)


def positions(t: Trace, count: Dim) -> View:
    """0 up to `count`, in int64."""
    out = t.empty(np.int64, [count])
    t.add(Count(Result(out)))
    return out
