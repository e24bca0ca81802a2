"""The table of operators that numba-jit can lower."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from ort_host.sdk import DType, GraphViewer, Node, Record
from ort_host_numba_jit.ir.types import HALVES

MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"

FLOAT32 = frozenset({np.dtype(np.float32)})
FLOATS = FLOAT32 | {np.dtype(np.float64)}
INTEGERS = frozenset(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
NUMBERS = FLOATS | INTEGERS
ALL = NUMBERS | HALVES | {np.dtype(bool)}

# The newest opsets that the rules were written against. A later version of an operator is declined.
_OPSETS = {"": 29, ML: 5, MICROSOFT: 1}

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Rule(Record):
    """How to lower an operator: `function` takes the `Trace`, the inputs, and attributes as keyword-only arguments.

    The first input must have one of `dtypes`. The inputs at the positions in `known` decide shapes or control flow;
    they arrive as object arrays of numbers and sizes. The others arrive as views, and those in `constant` must be
    weights. `check` may give a further reason to decline a node. A rule that `only_views` computes nothing.
    One that `gives_labels` may return `Labels` for an output of strings. One that `moves_labels` only selects or
    arranges the elements of its first input, so it may get their positions in place of strings. One that
    `is_ragged` may return `Ragged` results, and so ends a partition. One with a `counted` input begins a partition, and
    gets the number of its elements that are not zero, as the keyword `count`. One with `when` takes the nodes
    for which that holds away from the rules before it.
    """

    function: Callable[..., Any]
    since: int = 1
    dtypes: Collection[DType] = ALL
    known: Collection[int] = ()
    constant: Collection[int] = ()
    check: Callable[[Node, GraphViewer], str | None] | None = None
    only_views: bool = False
    gives_labels: bool = False
    moves_labels: bool = False
    is_ragged: bool = False
    counted: int | None = None
    when: Callable[[Node], bool] = lambda node: True

    def attributes(self, node: Node) -> dict[str, Any]:
        return {name: node.attributes[name] for name in _keywords(self.function) if name in node.attributes}

    def refuse_types(self, dtypes: Iterable[DType | None]) -> str | None:
        """Why it cannot work on values of these dtypes, the first of which is its first input's."""
        for position, dtype in enumerate(dtypes):
            if dtype is not None and dtype not in (ALL if position else self.dtypes):
                return f"it has no code for this operator on {'strings' if dtype.hasobject else dtype}"
        return None


@cache
def _keywords(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


_RULES: dict[tuple[str, str], list[Rule]] = {}
NODE_RULES: WeakKeyDictionary[Node, Rule] = WeakKeyDictionary()
"""The rules of single nodes, which a session's custom kernels serve."""


def lowers(*op_types: str, domain: str = "", **settings: Any) -> Callable[[_Function], _Function]:
    """Registers a function as the `Rule` of some operators."""

    def register(function: _Function) -> _Function:
        for op_type in op_types:
            _RULES.setdefault((domain, op_type), []).insert(0, Rule(function, **settings))
        return function

    return register


def bodies(graph: GraphViewer, node: Node) -> Iterator[GraphViewer]:
    return (graph.subgraph(node, attribute) for attribute in node.subgraphs)


def counted_input(node: Node) -> str | None:
    rule = find_rule(node)
    return node.inputs[rule.counted] if rule and rule.counted is not None else None


def find_rule(node: Node) -> Rule | None:
    if node in NODE_RULES:
        return NODE_RULES[node]
    rule = next((each for each in _RULES.get((node.domain, node.op_type), ()) if each.when(node)), None)
    return rule if rule and rule.since <= node.version <= _OPSETS[node.domain] else None
