"""Computes once what depends on constants alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ort_host.errors import Error
from ort_host.graph.inference import infer_node
from ort_host.graph.ir import Graph, Node

Evaluate: TypeAlias = Callable[[Graph], Sequence[Any]]

# A result may be this large, or as large as its operands would be in float32.
MAX_FOLDED_BYTES = 64 << 20


def fold_constants(graph: Graph, evaluate: Evaluate) -> None:
    kept = []
    for node in graph.nodes:
        for body in node.subgraphs.values():
            fold_constants(body, evaluate)
        if not _fold(graph, node, evaluate):
            kept.append(node)
    graph.nodes = kept


def _fold(graph: Graph, node: Node, evaluate: Evaluate) -> bool:
    if node.subgraphs or not (node.schema and node.schema.deterministic):
        return False
    if not all(name in graph.constants for name in node.reads):
        return False
    outputs = [name for name in node.outputs if name]
    limit = max(MAX_FOLDED_BYTES, 4 * sum(graph.constants[name].size for name in node.reads))
    infer_node(graph, node)
    if any(_known_bytes(graph, name) > limit for name in outputs):
        return False
    try:
        results = evaluate(graph.extract(node.name, [node], [], outputs))
    except Error:
        return False  # If the node ever runs, it fails again and says why.
    if not all(isinstance(result, np.ndarray) and result.nbytes <= limit for result in results):
        return False
    for name, result in zip(outputs, results, strict=True):
        graph.set_constant(name, result)
    return True


def _known_bytes(graph: Graph, name: str) -> int:
    value_type = graph.model.types[name]
    sizes = [size for size in value_type.shape or () if isinstance(size, int)]
    return math.prod(sizes) * (1 if value_type.dtype is None else value_type.dtype.itemsize)
