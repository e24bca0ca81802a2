"""A tree ensemble as a claim of its own: native code walks the trees, and the host's rules turn votes into outputs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ort_host.sdk import (
    Allocator,
    Array,
    DType,
    GraphViewer,
    InvalidArgument,
    Node,
    SessionContext,
    TreeEnsemble,
    current_run,
)
from ort_host_numba_jit import native
from ort_host_numba_jit.program import Call, Program
from ort_host_numba_jit.rules import ML, find_rule
from ort_host_numba_jit.steps.trees import Walk, keys_of
from ort_host_numba_jit.tensors.sizes import Symbols
from ort_host_numba_jit.tensors.views import View
from ort_host_numba_jit.weights import Weights, constant_view

_OPERATORS = ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")
_NEWEST_VERSION = 5
_WAYS = 8  # Each walk takes a register.
_MOST_CACHED_CALLS = 128


def is_forest(node: Node) -> bool:
    """Whether it is a tree ensemble that no custom kernel serves."""
    return node.domain == ML and node.op_type in _OPERATORS and node.version <= _NEWEST_VERSION and not find_rule(node)


class Forest:
    def __init__(
        self, graph: GraphViewer, context: SessionContext, allocator: Allocator, target: native.Target
    ) -> None:
        [node] = graph.nodes
        self._graph = graph
        self._threads = context.threads
        self._allocator = allocator
        self._target = target
        self._trees = _without_members(TreeEnsemble.of(node))
        self._constant = graph.constant(node.inputs[0])
        self._outputs = [node.outputs.index(name) for name in graph.outputs]
        self._programs: dict[DType, Program] = {}
        self._calls: dict[tuple[tuple[int, ...], DType], Call] = {}

    def __call__(self, x: Array | None = None) -> Sequence[Array]:
        x = self._constant if x is None else x
        assert x is not None
        call = self._calls.get((x.shape, x.dtype)) or self._find_call(x)
        rows = np.ascontiguousarray(x, np.promote_types(x.dtype, np.float32))
        combined = np.empty(*call.outputs[0])
        local = self._allocator.empty((self._threads * call.local_bytes,), np.uint8)
        bases = [0, *map(native.address_of, (local, rows, combined))]
        native.run(call.address, bases, bases[1], call.local_bytes, self._threads, current_run().raise_if_terminated)
        outputs = self._trees.outputs(combined, x.dtype)
        return [outputs[position] for position in self._outputs]

    def _find_call(self, x: Array) -> Call:
        if x.ndim not in (1, 2):
            raise InvalidArgument(f"the input must be one sample or a matrix of samples, but has shape {x.shape}")
        dtype, needed = np.promote_types(x.dtype, np.float32), self._trees.features.max() + 1
        if x.shape[-1] < needed:
            raise InvalidArgument(f"the input has {x.shape[-1]} features, but the trees read {needed}")
        call = (self._programs.get(dtype) or self._compile(dtype)).bind(np.atleast_2d(x).shape)
        assert call is not None
        if len(self._calls) >= _MOST_CACHED_CALLS:
            self._calls.clear()
        self._calls[x.shape, x.dtype] = call
        return call

    def _compile(self, dtype: DType) -> Program:
        symbols, trees = Symbols(), self._trees
        count, length = (symbols.argument(position, 1, least=0) for position in range(2))
        rows = View.dense(dtype, [count, length], argument=0)
        out = View.dense(np.promote_types(dtype, trees.weights.dtype), [count, trees.target_count], argument=1)
        program = Program([_walk(trees, rows, out)], [out], symbols, Weights(self._graph), self._target, self._threads)
        return self._programs.setdefault(dtype, program)


def _walk(trees: TreeEnsemble, rows: View, out: View) -> Walk:
    """Lays the nodes out anew: the two children of each branch side by side, then the roots, then an idle leaf."""
    is_branch = trees.children[:, 0] != np.arange(len(trees.children))
    placed = np.concatenate([trees.children[is_branch, ::-1].ravel(), trees.roots, [0]])
    idle, moves = len(placed) - 1, np.append(is_branch[placed[:-1]], False)
    thresholds = keys_of(trees.thresholds_as(rows.dtype))[placed]
    key_type, never = thresholds.dtype, np.iinfo(thresholds.dtype).max
    # A feature has two keys if some nodes let a missing value pass and others do not.
    questions, positions = np.unique(is_branch * (2 * trees.features + trees.missing_passes), return_inverse=True)
    following = np.where(moves, 2 * (is_branch.cumsum() - 1)[placed], np.arange(len(placed)))
    table = np.array([positions[placed], np.where(moves, thresholds, never), following], key_type)
    groups = -(-len(trees.roots) // _WAYS)
    ways = -(-len(trees.roots) // groups)
    roots = np.minimum(idle - len(trees.roots) + np.arange(groups * ways), idle).reshape(groups, ways)
    votes = trees.weights[placed]
    votes[idle] = trees.no_vote
    is_narrow = votes.shape[1] < trees.target_count
    return Walk(
        out,
        rows,
        constant_view(questions // 2),
        constant_view((questions % 2 == 0).astype(key_type) * never),
        constant_view(roots.astype(key_type)),
        constant_view(table),
        trees.depth,
        constant_view(trees.first_targets[placed].astype(np.uint32)) if is_narrow else None,
        constant_view(votes),
        trees.aggregate,
    )


def _without_members(trees: TreeEnsemble) -> TreeEnsemble:
    """Restates each test of membership as a chain of thresholds, with two new nodes for each member.

    The first asks `x <= member`, and if not goes on to the next greater member. The second asks `x < member`.
    """
    owners, values = trees.member_nodes, trees.member_values
    if not len(owners):
        return trees
    links = len(trees.features) + np.arange(len(owners))
    failed, passed = trees.children[owners].T
    is_last = np.append(owners[1:] != owners[:-1], True)
    is_first = np.roll(is_last, 1)
    added = [np.stack([np.where(is_last, failed, links + 1), links + len(links)], 1), np.stack([passed, failed], 1)]
    children = np.concatenate([trees.children, *added])
    children[owners[is_first]] = links[is_first, None]
    just_below = np.where(values == -np.inf, np.nan, np.nextafter(values, -np.inf))
    copied = np.concatenate([np.arange(len(trees.features)), owners, owners])
    return replace(
        trees,
        features=trees.features[copied],
        thresholds=np.concatenate([trees.thresholds, values, just_below]),
        member_nodes=owners[:0],
        member_values=values[:0],
        missing_passes=np.concatenate([trees.missing_passes, trees.missing_passes[owners], np.zeros_like(is_last)]),
        children=children,
        depth=trees.depth * (2 + int(np.bincount(owners).max())),
        first_targets=trees.first_targets[copied],
        weights=trees.weights[copied],
    )
