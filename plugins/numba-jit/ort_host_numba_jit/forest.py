"""A tree ensemble as a claim of its own: native code walks the trees, and the host's rules turn votes into outputs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ort_host.sdk import Array, DType, GraphViewer, InvalidArgument, Node, SessionContext, TreeEnsemble, current_run
from ort_host_numba_jit import native
from ort_host_numba_jit.partition import MOST_CACHED_CALLS, lowering_lock
from ort_host_numba_jit.program import Call, Program
from ort_host_numba_jit.rules import ML, find_rule
from ort_host_numba_jit.steps.tiles import aligned_zeros
from ort_host_numba_jit.steps.trees import Field, Walk, keys_of
from ort_host_numba_jit.tensors.sizes import Symbols, ceil_div
from ort_host_numba_jit.tensors.views import View
from ort_host_numba_jit.weights import Weights, constant_view

_OPERATORS = ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")
_NEWEST_VERSION = 5
_WAYS = 10  # Each walk takes a register.


def is_forest(node: Node) -> bool:
    """Whether it is a tree ensemble that no custom kernel serves."""
    return node.domain == ML and node.op_type in _OPERATORS and node.version <= _NEWEST_VERSION and not find_rule(node)


class Forest:
    def __init__(self, graph: GraphViewer, context: SessionContext, target: native.Target) -> None:
        [node] = graph.nodes
        self._graph = graph
        self._threads = context.threads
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
        local = np.empty(self._threads * call.local_bytes, np.uint8)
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
        if dtype not in self._programs:
            with lowering_lock:
                self._programs[dtype] = self._programs.get(dtype) or self._compile(dtype)
        call = self._programs[dtype].bind(np.atleast_2d(x).shape)
        assert call is not None
        if len(self._calls) >= MOST_CACHED_CALLS:
            self._calls.clear()
        self._calls[x.shape, x.dtype] = call
        return call

    def _compile(self, dtype: DType) -> Program:
        symbols, trees = Symbols(), self._trees
        count, length = (symbols.argument(position, 1, least=0) for position in range(2))
        rows = View.dense(dtype, [count, length], argument=0)
        out = View.dense(np.promote_types(dtype, trees.weights.dtype), [count, trees.target_count], argument=1)
        return Program([_walk(trees, rows, out)], [out], symbols, Weights(self._graph), self._target, self._threads)


def _walk(trees: TreeEnsemble, rows: View, out: View) -> Walk:
    """Lays the nodes out anew: the two children of each branch side by side, then the roots, then idle leaves."""
    count, is_branch = len(trees.roots), trees.children[:, 0] != np.arange(len(trees.children))
    leaves, children = np.flatnonzero(~is_branch), trees.children[is_branch, ::-1].ravel()
    placed = np.concatenate([children, trees.roots, leaves[[0] * (2 - count % 2)]])
    addresses = np.arange(len(placed)) // 2 * 2 * len(Field) + np.arange(len(placed)) % 2
    thresholds = keys_of(trees.thresholds_as(rows.dtype))
    never = np.iinfo(thresholds.dtype).max
    # A feature has two keys if some nodes let a missing value pass and others do not.
    questions, keys = np.unique(is_branch * (2 * trees.features + trees.missing_passes), return_inverse=True)
    table = np.empty((len(Field), len(placed)), thresholds.dtype)
    table[Field.KEY] = keys[placed]
    table[Field.THRESHOLD] = np.where(is_branch, thresholds, never)[placed]
    table[Field.NEXT] = np.where(is_branch[placed], 2 * len(Field) * (is_branch.cumsum() - 1)[placed], addresses)
    table[Field.VOTES] = (~is_branch).cumsum()[placed]
    table[Field.VOTES, -1] = 0
    pairs = aligned_zeros((len(placed) // 2, len(Field), 2), table.dtype)
    pairs[...] = table.reshape(len(Field), -1, 2).swapaxes(0, 1)
    groups = ceil_div(count, _WAYS)
    roots = np.full((groups, ceil_div(count, groups)), addresses[-1])
    roots.flat[:count] = addresses[len(children) :][:count]
    votes = np.insert(trees.weights[leaves], 0, trees.no_vote, axis=0)
    first_targets = np.insert(trees.first_targets[leaves], 0, 0).astype(np.uint32)
    return Walk(
        out,
        rows,
        constant_view(questions // 2),
        constant_view((questions % 2 == 0).astype(table.dtype) * never),
        constant_view(roots),
        constant_view(pairs),
        trees.depth,
        constant_view(first_targets) if votes.shape[1] < trees.target_count else None,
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
