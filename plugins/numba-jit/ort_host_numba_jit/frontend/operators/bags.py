"""A Loop in which each turn pools the rows that a slice of some indices names, as PyTorch exports EmbeddingBag."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from ort_host.sdk import GraphViewer, Node
from ort_host_numba_jit.frontend.rules import FLOATS
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.formulas import Result
from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.steps import PoolBags
from ort_host_numba_jit.ir.views import View
from ort_host_numba_jit.runtime.variant import Unsupported

_POOLS = {"ReduceSum": "add", "ReduceMean": "add", "ReduceMax": "maximum"}


class Bags(NamedTuple):
    """The names are those of values from outside the body."""

    pool: Node
    table: str
    indices: str
    starts: str
    ends: str
    factors: str | None


class _Mismatch(Exception):
    pass


def find_bags(body: GraphViewer) -> Bags | None:
    try:
        return _Matcher(body).bags()
    except _Mismatch:
        return None


class _Matcher:
    def __init__(self, body: GraphViewer) -> None:
        self._body = body

    def bags(self) -> Bags:
        _require(len(self._body.inputs) == len(self._body.outputs) == 2)
        pool = self._along(self._body.outputs[1], _POOLS, 1, 0)
        rows, weighing = pool.inputs[0], self._body.producer(pool.inputs[0])
        weights = None
        if weighing and weighing.op_type == "Mul":
            rows, weights = (
                weighing.inputs[0],
                self._slice(self._along(weighing.inputs[1], ["Unsqueeze"], 1, 1).inputs[0]),
            )
        table, chosen = self._lookup(rows)
        indices, *bounds = self._slice(chosen)
        _require(self._body.type_of(table).dtype in FLOATS and (weights is None or weights[1:] == bounds))
        return Bags(pool, table, indices, bounds[0], bounds[1], weights[0] if weights else None)

    def _slice(self, name: str) -> list[str]:
        """What is sliced, and the vectors that have each turn's bounds."""
        node = self._along(name, ["Slice"], 3, 0)
        _require(len(node.inputs) == 4)
        bounds = [self._lookup(self._along(bound, ["Unsqueeze"], 1, 0).inputs[0]) for bound in node.inputs[1:3]]
        _require(all(index == self._body.inputs[0] for _, index in bounds))
        return [self._outer(node.inputs[0]), *(vector for vector, _ in bounds)]

    def _lookup(self, name: str) -> tuple[str, str]:
        node = self._node(name, ["Gather"])
        _require(node.attributes["axis"] == 0)
        return self._outer(node.inputs[0]), node.inputs[1]

    def _along(self, name: str, op_types: Collection[str], position: int, axis: int) -> Node:
        """Its axes are an attribute, or the input at a position."""
        node = self._node(name, op_types)
        axes = self._body.constant(node.inputs[position]) if node.inputs[position:] else node.attributes.get("axes")
        _require(axes is not None and np.array_equal(axes, [axis]))
        return node

    def _node(self, name: str, op_types: Collection[str]) -> Node:
        node = self._body.producer(name)
        if node is None or node.domain or node.op_type not in op_types:
            raise _Mismatch
        return node

    def _outer(self, name: str) -> str:
        _require(self._body.producer(name) is None and name not in self._body.inputs)
        return name


def _require(condition: bool) -> None:
    if not condition:
        raise _Mismatch


def pool_bags(t: Tracer, bags: Bags, read: Callable[[str], View], trips: Dim) -> View:
    """All turns at once."""
    table, *vectors = map(read, filter(None, bags[1:]))
    indices, starts, ends, *factors = vectors
    if table.rank != 2 or any(vector.rank != 1 for vector in vectors) or starts.size < trips or ends.size < trips:
        raise Unsupported("it pools bags of a matrix's rows, with bounds for every turn")
    if factors and factors[0].size != indices.size:
        raise Unsupported("it takes one factor for each index")
    starts, ends = (_clamped(t, bounds.slice(0, 0, trips), indices.size) for bounds in (starts, ends))
    out = t.empty(table.dtype, [trips, table.shape[1]])
    t.add(PoolBags(Result(out), table, indices, starts, ends, next(iter(factors), None), _POOLS[bags.pool.op_type]))
    if bags.pool.op_type == "ReduceMean":
        counts = t.apply("maximum", t.apply("subtract", ends, starts), 0)
        out = t.apply("divide", out, t.cast(counts, out.dtype).insert(1))
    return out.insert(1) if bags.pool.attributes["keepdims"] else out


def _clamped(t: Tracer, bounds: View, size: Dim) -> View:
    bounds = t.cast(bounds, np.int64)
    counted = t.apply("where", t.apply("less", bounds, 0), t.apply("add", bounds, size), bounds)
    return t.apply("minimum", t.apply("maximum", counted, 0), size)
