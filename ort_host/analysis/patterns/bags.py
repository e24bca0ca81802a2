"""Finds the loop that ONNX Script writes for PyTorch's EmbeddingBag. Each turn pools the rows between two offsets."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from ort_host._process.records import Record
from ort_host.ir.graph import Graph, Node
from ort_host.ir.types import UNKNOWN

_Term: TypeAlias = Any
"""An operator with its operands, the numbers of an int64 constant, a value of the loop, or else a `_Free`."""

_PLAIN = {"axis": 0, "keepdims": 1, "start": 0, "end": 1, "to": 1}
"""What the attributes that matter here must be."""


class Bags(Record):
    """The names are those of values from outside the loop, or of constants.

    With `indices`, a row is left out if its index is `padding`, or is that after adding `table_size` to a negative one.
    The last bag may end at `end` or at the length of `whole`, in place of the last offset. `last` is its number.
    """

    pool: str
    rows: str
    offsets: str
    count: str
    zeros: str
    indices: str = ""
    padding: str = ""
    table_size: str = ""
    end: str = ""
    whole: str = ""
    last: str = ""


class _Free(Record):
    """Stands for a field of `Bags`."""

    field: str


_ROWS, _OFFSETS, _COUNT, _ZEROS = map(_Free, ("rows", "offsets", "count", "zeros"))
_INDICES, _PADDING, _TABLE_SIZE, _END, _WHOLE, _LAST = map(
    _Free, ("indices", "padding", "table_size", "end", "whole", "last")
)
_TURN, _PLACE, _PLACES = "turn", "place", "places"
_NEXT = ("Add", _TURN, 1)


def find_bags(graph: Graph, loop: Node, sequence: int) -> Bags | None:
    """For a Loop with two states, of which one counts from 0 and the one at a position is a sequence."""
    body, counter = loop.subgraphs["body"], 1 - sequence
    if len(loop.inputs) != 4 or loop.inputs[0] or (len(body.inputs), len(body.outputs)) != (4, 3):
        return None
    known = {body.inputs[2 + counter]: _TURN, body.inputs[2 + sequence]: "sequence"}
    for pool, row in _rows():
        matcher = _Matcher(graph, body, known)
        terms = [0, ("Less", _NEXT, _COUNT), _NEXT, ("SequenceInsert", "sequence", row)]
        names = [loop.inputs[2 + counter], body.outputs[0], body.outputs[1 + counter], body.outputs[1 + sequence]]
        if all(map(matcher.matches, names, terms)) and _has_fitting_types(graph, bags := Bags(pool, **matcher.found)):
            return bags
    return None


def _rows() -> Iterator[tuple[str, _Term]]:
    """Each way of pooling, with what a turn may append for it."""
    vector = ("Reshape", _TURN, [-1])
    start = ("Slice", _OFFSETS, vector, ("Add", vector, 1))
    end = ("Slice", _OFFSETS, ("Add", vector, 1), ("Add", vector, 2))
    rows, is_empty = ("Slice", _ROWS, start, end), ("Equal", start, end)
    total = ("ReduceSum", rows, [0])
    yield "sum", ("If", is_empty, _ZEROS, total)
    for last in (_LAST, ("Sub", _COUNT, 1)):
        is_last = ("Equal", _TURN, last)
        longer = ("If", is_last, ("Slice", _ROWS, start, _END), rows)
        yield "max", ("If", is_empty, _ZEROS, ("ReduceMax", longer, [0]))
        for length in (_END, ("Shape", _WHOLE)):
            left = ("Sub", length, start)
            mean = ("If", ("Greater", left, 0), ("Div", total, ("Cast", left)), total)
            yield "mean", ("If", is_empty, _ZEROS, ("If", is_last, mean, ("ReduceMean", rows, [0])))
    places = _unpadded_places()
    for pool, reduction in {"sum": "ReduceSum", "mean": "ReduceMean", "max": "ReduceMax"}.items():
        yield pool, ("If", ("Equal", ("Size", places), 0), _ZEROS, (reduction, ("Gather", _ROWS, places), [0]))


def _unpadded_places() -> _Term:
    start, end = ("Gather", _OFFSETS, _TURN), ("Gather", _OFFSETS, _NEXT)
    index, following = ("Gather", _INDICES, _PLACE), ("Add", _PLACE, 1)
    is_padding = ("Equal", ("If", ("Less", index, 0), ("Add", index, _TABLE_SIZE), index), _PADDING)
    longer = ("If", ("Not", is_padding), ("Concat", _PLACES, ("Reshape", _PLACE, [-1])), _PLACES)
    return "Loop", "", ("Less", start, end), start, [], ("Less", following, end), following, longer


class _Matcher:
    def __init__(self, graph: Graph, body: Graph, known: Mapping[str, str]) -> None:
        self.found: dict[str, str] = {}
        self._graph, self._known = graph, {"": "", **known}
        self._producers = {name: node for inner in body.walk() for node in inner.nodes for name in node.outputs}
        self._varying = {*self._producers, *(name for inner in body.walk() for name in inner.inputs)}

    def matches(self, name: str, term: _Term) -> bool:
        node = self._producers.get(name)
        if isinstance(term, _Free):
            return name not in self._varying and self.found.setdefault(term.field, name) == name
        if isinstance(term, str):
            return self._known.get(name) == term
        if isinstance(term, tuple):
            operands = node and self._operands(node, name, term[0])
            return bool(operands and len(operands) == len(term) - 1 and all(map(self.matches, operands, term[1:])))
        if node and (node.domain, node.op_type) == ("", "CastLike"):
            return self._graph.model.types.get(name, UNKNOWN).dtype == np.int64 and self.matches(node.inputs[0], term)
        constant = self._graph.constants.get(name)
        return constant is not None and constant.dtype == np.int64 and constant.size < 2 and constant.tolist() == term

    def _operands(self, node: Node, output: str, op_type: str) -> list[str] | None:
        """Those of a control-flow node end with what its bodies give."""
        is_plain = all(node.attributes.get(name, value) == value for name, value in _PLAIN.items())
        if node.domain or node.op_type != op_type or not is_plain or (op_type == "Shape") != ("end" in node.attributes):
            return None
        position = node.outputs.index(output)
        if op_type == "If":
            return [*node.inputs, *(node.subgraphs[f"{side}_branch"].outputs[position] for side in ("then", "else"))]
        if op_type == "Loop":
            body = node.subgraphs["body"]
            self._known |= zip(body.inputs[2:], (_PLACE, _PLACES), strict=False)
            return [*node.inputs, *body.outputs] if position == 1 else None
        return [*node.inputs]


def _has_fitting_types(graph: Graph, bags: Bags) -> bool:
    def has(name: str, dtype: type, rank: int) -> bool:
        found = graph.model.types.get(name, UNKNOWN)
        return not name or (found.dtype == dtype and found.shape is not None and len(found.shape) == rank)

    zeros = graph.constants.get(bags.zeros)
    return (
        has(bags.rows, np.float32, 2)
        and all(has(name, np.int64, 1) for name in (bags.offsets, bags.indices, bags.end))
        and all(has(name, np.int64, 0) for name in (bags.count, bags.padding, bags.table_size, bags.last))
        and has(bags.zeros, np.float32, 2)
        and zeros is not None
        and len(zeros) == 1
    )
