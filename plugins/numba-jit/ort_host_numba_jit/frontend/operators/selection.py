"""Operators that choose elements by their values, so that the size of the result depends on the data."""

import numpy as np

from ort_host.sdk import GraphViewer, InvalidArgument, Node, normalize_axis
from ort_host_numba_jit.frontend.operators.gathers import gather
from ort_host_numba_jit.frontend.rules import NUMBERS, lowers
from ort_host_numba_jit.frontend.tracer import Ragged, Tracer
from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.steps import Distinct, Locate
from ort_host_numba_jit.ir.views import View
from ort_host_numba_jit.runtime.variant import Unsupported

_ONLY_ELEMENTS = "it finds distinct elements, but not distinct rows"


@lowers("NonZero", since=9, counted=0)
def non_zero(t: Tracer, x: View, *, count: Dim) -> View:
    places = t.empty(np.int64, [x.rank, count])
    t.add(Locate(places, x))
    return places


@lowers("Compress", since=9, counted=1)
def compress(t: Tracer, x: View, condition: View, *, count: Dim, axis: int | None = None) -> View:
    if condition.rank != 1:
        raise InvalidArgument(f"the condition must have 1 axis, but its shape is {list(condition.shape)}")
    places = non_zero(t, condition, count=count).select(0, 0)
    return gather(t, t.reshape(x, [x.size]) if axis is None else x, places, axis=axis or 0)


def _compares_elements(node: Node, graph: GraphViewer) -> str | None:
    is_flat = "axis" not in node.attributes or len(graph.type_of(node.inputs[0]).shape or ()) == 1
    return None if is_flat else _ONLY_ELEMENTS


@lowers("Unique", since=11, dtypes=NUMBERS, check=_compares_elements, is_ragged=True)
def unique(t: Tracer, x: View, *, sorted: int, axis: int | None = None) -> list[View | Ragged]:
    if axis is not None and (x.rank, normalize_axis(axis, x.rank)) != (1, 0):
        raise Unsupported(_ONLY_ELEMENTS)
    if x.size >= 2**31:
        raise Unsupported("its hash table has fewer than 2³² slots")
    x = t.reshape(x, [x.size])
    values, (firsts, inverse, counts) = t.empty(x.dtype, x.shape), (t.empty(np.int64, x.shape) for _ in range(3))
    length = t.empty(np.int64, [1])
    t.add(Distinct(values, firsts, inverse, counts, length, x, t.empty(np.int64, [4 * x.size + 4]), bool(sorted)))
    return [Ragged(values, length), Ragged(firsts, length), inverse, Ragged(counts, length)]
