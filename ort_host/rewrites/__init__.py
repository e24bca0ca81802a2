"""Rewrites that pay off for every provider. None changes a type, a shape or an exact result."""

from ort_host.ir.graph import Graph
from ort_host.rewrites.appended_sequences import scan_appended_sequences
from ort_host.rewrites.bags import pool_bags_at_once
from ort_host.rewrites.branches import inline_constant_if
from ort_host.rewrites.constant_folding import ConstantFolder, Evaluate
from ort_host.rewrites.dead_nodes import remove_dead_nodes
from ort_host.rewrites.functions import spell_out_contrib
from ort_host.rewrites.fusions import fuse_spelled_operators
from ort_host.rewrites.identities import IdentityFinder
from ort_host.rewrites.shape_sources import ShapeSourceFinder
from ort_host.rewrites.subexpressions import SubexpressionMerger
from ort_host.rewrites.sweep import sweep
from ort_host.rewrites.weight_conversions import FolderOfAllButWeights
from ort_host.rewrites.weight_folding import fold_into_weights

__all__ = ["BASIC", "optimize"]

BASIC, _EXTENDED = 1, 2


def optimize(graph: Graph, level: int, evaluate: Evaluate, *, runs_contrib: bool) -> None:
    """Applies the rewrites of a `GraphOptimizationLevel` to a typed top graph and its subgraphs."""
    spell_out_contrib(graph)
    if level < BASIC:
        return
    remove_dead_nodes(graph)
    folder = FolderOfAllButWeights(ConstantFolder(graph, evaluate))
    sweep(graph, [inline_constant_if, IdentityFinder(graph), ShapeSourceFinder(), SubexpressionMerger(), folder])
    folder.finish(graph)
    pool_bags_at_once(graph)
    scan_appended_sequences(graph)
    remove_dead_nodes(graph)
    # Fusions come first, because folding a GELU's last factor into the next weights would hide the GELU.
    if level >= _EXTENDED:
        fuse_spelled_operators(graph, runs_contrib=runs_contrib)
    fold_into_weights(graph)
    remove_dead_nodes(graph)
