"""Rewrites that pay off for every provider. None changes a result beyond rounding."""

from ort_host.graph.ir import Graph
from ort_host.graph.rewrites.constant_folding import Evaluate, fold_constants
from ort_host.graph.rewrites.dead_nodes import remove_dead_nodes

__all__ = ["optimize"]


def optimize(graph: Graph, level: int, evaluate: Evaluate) -> None:
    """Applies the rewrites of a `GraphOptimizationLevel` to a typed top graph and its subgraphs."""
    if level == 0:
        return
    remove_dead_nodes(graph)
    fold_constants(graph, evaluate)
    remove_dead_nodes(graph)
