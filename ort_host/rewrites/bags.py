"""Pools all the bags of an EmbeddingBag at once, where a Loop would take a turn for each.

Requires a typed graph without Identity nodes. Ensures the same result for any offsets: an If keeps the Loop for those
that do not divide the rows in order, which PyTorch itself refuses.
"""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from ort_host.analysis.patterns.bags import Bags, find_bags
from ort_host.ir.graph import Graph, Node
from ort_host.ir.types import ValueType
from ort_host.rewrites.appended_sequences import concatenated_states
from ort_host.rewrites.builder import Builder, Value
from ort_host.rewrites.readers import Readers

_FIRST_SCATTER_WITH_MAX = 18


def pool_bags_at_once(top: Graph) -> None:
    if top.model.opsets.get("", 0) < _FIRST_SCATTER_WITH_MAX:
        return
    readers = cache(partial(Readers, top))
    for graph, loop, state, concat in concatenated_states(top):
        stacks_rows = (concat.attributes["axis"], concat.attributes["new_axis"]) == (0, 0)
        if stacks_rows and state < 2 and (bags := find_bags(graph, loop, state)) and _is_alone(loop, readers()):
            _replace(graph, loop, concat, bags)


def _is_alone(loop: Node, readers: Readers) -> bool:
    return sum(readers[name] for name in loop.outputs if name) == 1


def _replace(graph: Graph, loop: Node, concat: Node, bags: Bags) -> None:
    outer, inner = Builder(graph, concat), Builder(graph, concat)
    applies, pooled = _applies(outer, bags, loop.inputs[1]), _pooled(inner, bags)
    looped = graph.new_name(f"{concat.outputs[0]}_looped")
    graph.model.types[looped] = ValueType(np.dtype(np.float32))
    branches = {
        "then_branch": (inner.nodes, pooled.name),
        "else_branch": ([loop, replace(concat, outputs=(looped,))], looped),
    }
    bodies: dict[str, Any] = {
        name: Graph(name, [], [output], nodes, graph.constants, graph.model)
        for name, (nodes, output) in branches.items()
    }
    choice = graph.make_node("If", [applies.name], concat.outputs, name=concat.name, **bodies)
    graph.nodes.remove(loop)
    place = graph.nodes.index(concat)
    graph.nodes[place : place + 1] = [*outer.nodes, choice]


def _applies(b: Builder, bags: Bags, condition: str) -> Value:
    """Whether there is a turn for each pair of offsets, and those rise from at least 0 to the end of the rows."""
    offsets, count, rows = (Value(b, name) for name in (bags.offsets, bags.count, bags.rows))
    length = rows.sizes(0, 1)
    equal = [(offsets.sizes(), count + 1), (rows.sizes(1), Value(b, bags.zeros).sizes(1))]
    equal += [(b("ReduceMax", offsets), length)]
    equal += [(Value(b, name).sizes(0, 1), length) for name in (bags.indices, bags.whole) if name]
    equal += [(Value(b, bags.end), length)] if bags.end else []
    equal += [(b("Add", Value(b, bags.last), [1]), count)] if bags.last else []
    checks = [b("Equal", *pair) for pair in equal]
    checks += [b("LessOrEqual", b("Concat", [0], offsets, axis=0), b("Concat", offsets, length, axis=0))]
    checks += [b("Greater", count, [0]), *([Value(b, condition).reshape(-1)] if condition else [])]
    return b("ReduceMin", b("Concat", *checks, axis=0).cast(np.dtype(np.uint8))).cast(np.dtype(bool))


def _pooled(b: Builder, bags: Bags) -> Value:
    """Bags are numbered from 1, and 0 takes the rows that are in none."""
    offsets, rows = Value(b, bags.offsets), Value(b, bags.rows)
    owners = b("CumSum", _tally(b, offsets, rows.sizes(0, 1) + 1), 0).slice(0, 0, -1)
    if bags.indices:
        indices = Value(b, bags.indices)
        wrapped = b("Where", b("Less", indices, 0), indices + Value(b, bags.table_size), indices)
        owners = b("Where", b("Equal", wrapped, Value(b, bags.padding)), 0, owners)
    start, reduction = (-np.inf, "max") if bags.pool == "max" else (0.0, "add")
    starts = b("Expand", start, b.vector(offsets.sizes(), rows.sizes(1)))
    pooled = b("ScatterND", starts, owners.unsqueeze(1), rows, reduction=reduction).slice(0, 1)
    counts = _tally(b, owners, offsets.sizes()).slice(0, 1).unsqueeze(1)
    if bags.pool == "mean":
        pooled /= counts.cast(np.dtype(np.float32))
    return b("Where", b("Equal", counts, 0), Value(b, bags.zeros), pooled)


def _tally(b: Builder, numbers: Value, length: Value) -> Value:
    """How often each position of a vector is among the numbers."""
    return b("ScatterElements", b("Expand", 0, length), numbers, b("Expand", 1, numbers.sizes()), reduction="add")
