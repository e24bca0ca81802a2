"""Turns a sequence that a Loop only appends to, and that is then stacked, into a scan output of that Loop.

Requires a typed graph without Identity nodes. Ensures the same result, and still an error if the Loop takes no turn,
if the elements differ in shape or if the axis is out of range. No hint at a rank is relied on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from ort_host.analysis.inference import infer_node
from ort_host.ir.graph import Graph, Node
from ort_host.ir.types import HALF_FLOATS, MAX_RANK, UNKNOWN, ValueType
from ort_host.rewrites.readers import Readers

_FIRST_RESHAPE_WITH_ALLOWZERO = 14


def scan_appended_sequences(top: Graph) -> None:
    readers = cache(partial(Readers, top))
    if top.model.opsets.get("", 0) >= _FIRST_RESHAPE_WITH_ALLOWZERO:
        for graph, loop, state, concat in concatenated_states(top):
            if element := _appended(loop, state, readers()):
                _scan(graph, loop, state, concat, element)


def concatenated_states(top: Graph) -> Iterator[tuple[Graph, Node, int, Node]]:
    """Each Loop with the position of a sequence among its states that starts empty, and the one node that joins it."""
    empty = {node.outputs[0] for graph in top.walk() for node in graph.nodes if _is(node, "SequenceEmpty")}
    if not empty:
        return
    readers = Readers(top)
    for graph in list(top.walk()):
        for concat in [node for node in graph.nodes if _is(node, "ConcatFromSequence")]:
            loop = _producer(graph, concat.inputs[0], "Loop")
            if loop is None or readers[concat.inputs[0]] > 1:
                continue
            state = loop.outputs.index(concat.inputs[0])
            if 2 + state < len(loop.inputs) and loop.inputs[2 + state] in empty:
                yield graph, loop, state, concat


def _is(node: Node, op_type: str) -> bool:
    return node.op_type == op_type and not node.domain


def _producer(graph: Graph, name: str, op_type: str) -> Node | None:
    return next((node for node in graph.nodes if name in node.outputs and _is(node, op_type)), None)


def _appended(loop: Node, state: int, readers: Readers) -> str | None:
    """What each turn appends to a state, if the body does nothing else with it."""
    body = loop.subgraphs["body"]
    is_complete = len(body.inputs) == len(loop.inputs) and len(body.outputs) == 1 + len(loop.outputs)
    if not is_complete:
        return None
    before, after = body.inputs[2 + state], body.outputs[1 + state]
    insert = _producer(body, after, "SequenceInsert")
    if insert is None or insert.inputs[0] != before or any(insert.inputs[2:]):
        return None
    return insert.inputs[1] if readers[before] == readers[after] == 1 else None


def _stacked_row(body: Graph, concat: Node, element: str) -> str | None:
    """The value whose stack is the result. Elements may differ along an axis that they have, unless it is a new one."""
    if concat.attributes["new_axis"]:
        return element
    unsqueeze = _producer(body, element, "Unsqueeze")
    if unsqueeze is None or (axes := body.constants.get(unsqueeze.inputs[1])) is None:
        return None
    return unsqueeze.inputs[0] if np.array_equal(axes.ravel(), [concat.attributes["axis"]]) else None


def _scan(graph: Graph, loop: Node, state: int, concat: Node, element: str) -> None:
    body = loop.subgraphs["body"]
    row = _stacked_row(body, concat, element)
    dtype = graph.model.types.get(element, UNKNOWN).dtype
    # Which node rounds a half float depends on what reads it.
    if row is None or dtype is None or dtype in HALF_FLOATS or abs(concat.attributes["axis"]) > MAX_RANK:
        return
    rows = graph.new_name(f"{concat.inputs[0]}_rows")
    graph.model.types[rows] = ValueType(dtype)
    del body.inputs[2 + state], body.outputs[1 + state]
    body.outputs.append(row)
    inputs, outputs = _without(loop.inputs, 2 + state), _without(loop.outputs, state)
    graph.nodes[graph.nodes.index(loop)] = replace(loop, inputs=inputs, outputs=(*outputs, rows))
    place = graph.nodes.index(concat)
    graph.nodes[place : place + 1] = _Stacker(graph, concat).stack(rows)


def _without(names: tuple[str, ...], position: int) -> tuple[str, ...]:
    return names[:position] + names[position + 1 :]


class _Stacker:
    """Writes the nodes that move the first axis of a scan output to where ConcatFromSequence would have put it."""

    def __init__(self, graph: Graph, concat: Node) -> None:
        self._graph = graph
        self._concat = concat
        self._nodes: list[Node] = []

    def stack(self, rows: str) -> list[Node]:
        axis = self._concat.attributes["axis"]
        # The Squeeze fails for an empty sequence, and the Unsqueeze for a wrong axis.
        first = self._add("Squeeze", self._add("Slice", rows, [0], [1]), [0], name=f"first of {self._concat.inputs[0]}")
        one = self._add("Unsqueeze", first, [axis])
        sizes, count = self._add("Shape", one), self._add("Slice", self._add("Shape", rows), [0], [1])
        parts = [self._add("Slice", sizes, [0], [axis]), count] if axis else [count]
        if axis != -1:
            parts.append(self._add("Slice", sizes, [axis + 1], [MAX_RANK]))
        if axis:
            blocks = self._add("Concat", count, self._add("Shape", self._add("Flatten", one, axis=axis)), axis=0)
            rows = self._add("Transpose", self._add("Reshape", rows, blocks, allowzero=1), perm=(1, 0, 2))
        inputs = [rows, self._add("Concat", *parts, axis=0)]
        last = self._graph.make_node("Reshape", inputs, self._concat.outputs, name=self._concat.name, allowzero=1)
        return [*self._nodes, last]

    def _add(self, op_type: str, *inputs: str | Sequence[int], **attributes: Any) -> str:
        graph, hint = self._graph, f"{self._concat.outputs[0]}_{op_type}"
        names = [x if isinstance(x, str) else graph.add_constant(f"{hint}_at", np.array(x, np.int64)) for x in inputs]
        self._nodes.append(graph.make_node(op_type, names, [graph.new_name(hint)], **attributes))
        infer_node(graph, self._nodes[-1])
        return self._nodes[-1].outputs[0]
