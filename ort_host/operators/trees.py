"""The three tree operators of ai.onnx.ml, decoded into one flat and validated form."""

from __future__ import annotations

from itertools import repeat

import numpy as np
import numpy.typing as npt

from ort_host._process.records import Record
from ort_host.errors import InvalidArgument
from ort_host.ir.graph import Node
from ort_host.ir.types import Array
from ort_host.operators.scores import Scoring, named_choice

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER, _LEAF = range(8)
_MODES = {
    "BRANCH_LEQ": _LEQ,
    "BRANCH_LT": _LT,
    "BRANCH_GTE": _GTE,
    "BRANCH_GT": _GT,
    "BRANCH_EQ": _EQ,
    "BRANCH_NEQ": _NEQ,
    "LEAF": _LEAF,
}
_ID_LIMIT = 2**31


class TreeEnsemble(Record, eq=False):
    """All trees of a node, in arrays with an entry for each branch and each leaf.

    A row starts at each of `roots` and moves to `children[node, passed]`. It passes a node if its value of
    `features[node]` is at most the node's threshold, or is one of its members, or is NaN where `missing_passes`.
    Every comparison of ONNX is restated exactly in those terms. A leaf is its own child, and every row has reached
    one after `depth` moves. Trees may share nodes.

    A leaf votes `weights[leaf, i]` for the target `first_targets[leaf] + i`. `combine` merges a row's votes for each
    target, starting from `no_vote`, which also fills the gaps in `weights`. `outputs` does all that remains.
    """

    roots: Array
    features: Array
    thresholds: Array  # float64. NaN, which nothing passes, for leaves and for nodes with members.
    member_nodes: Array  # Ascending, with a node repeated for each of its members.
    member_values: Array
    missing_passes: Array
    children: Array
    depth: int
    first_targets: Array
    weights: Array
    target_count: int
    aggregate: str
    base_values: Array
    scoring: Scoring
    lone_class: int | None  # The only one that a binary classifier's leaves vote for.
    is_probability: bool  # Whether that score is one.
    keeps_dtype: bool  # Whether scores have the input's dtype rather than float32.

    @classmethod
    def of(cls, node: Node) -> TreeEnsemble:
        """Decodes a TreeEnsemble, a TreeEnsembleRegressor or a TreeEnsembleClassifier."""
        scoring = Scoring.of(node)
        is_classifier = node.op_type == "TreeEnsembleClassifier"
        aggregate = "SUM" if is_classifier else named_choice(node, "aggregate_function", _AGGREGATES)
        target_count = len(scoring.labels) or node.attributes.get("n_targets", 0)
        if target_count < 1:
            raise InvalidArgument("n_targets must be given, and be at least 1")
        if node.op_type == "TreeEnsemble":
            nodes, votes = _read_by_position(node)
        else:
            nodes, votes = _read_by_id(node, "class" if is_classifier else "target")
        features = np.where(nodes.modes == _LEAF, 0, nodes.features)
        _check_range(features, _ID_LIMIT, "nodes_featureids")
        _check_range(votes.targets, target_count, "the targets of the leaves")
        thresholds, children, missing_passes = _restate_comparisons(nodes)
        first_targets, weights = _tabulate(votes, len(features), target_count, aggregate)
        voted = np.flatnonzero(np.bincount(votes.targets))
        lone_class = int(voted[0]) if len(scoring.labels) == 2 and len(voted) == 1 else None
        return cls(
            nodes.roots,
            features,
            thresholds,
            *_members(nodes),
            missing_passes,
            children,
            _depth(nodes),
            first_targets,
            weights,
            target_count,
            aggregate,
            _base_values(node, target_count, lone_class),
            scoring,
            lone_class,
            is_probability=_holds_probabilities(node, scoring, votes),
            keeps_dtype=node.op_type == "TreeEnsemble",
        )

    @property
    def combine(self) -> np.ufunc:
        return _combination(self.aggregate)[0]

    @property
    def no_vote(self) -> float:
        return _combination(self.aggregate)[1]

    @property
    def tie(self) -> float:
        """The highest score of `lone_class` that gives the first class, though rounding may have tipped a tied vote."""
        return 0.5 + (len(self.roots) + 2) * 2.0**-27 if self.is_probability else 0

    def thresholds_as(self, dtype: npt.DTypeLike) -> Array:
        """The thresholds rounded down, so that every value of a float dtype passes them just as it did."""
        with np.errstate(over="ignore"):
            nearest = self.thresholds.astype(dtype)
            return np.where(nearest > self.thresholds, np.nextafter(nearest, nearest.dtype.type(-np.inf)), nearest)

    def outputs(self, combined: Array, input_dtype: npt.DTypeLike) -> tuple[Array, ...]:
        """The node's outputs, from the combined votes of shape (rows, targets)."""
        if self.aggregate == "AVERAGE":
            combined = combined / len(self.roots)
        elif self.aggregate != "SUM":
            combined = np.where(np.isnan(combined), 0, combined)
        scores = combined + self.base_values
        dtype = input_dtype if self.keeps_dtype else np.float32
        if not len(self.scoring.labels):
            return (self.scoring.transform(scores).astype(dtype, copy=False),)
        labels, scores = self._classify(scores)
        return labels, scores.astype(dtype, copy=False)

    def _classify(self, scores: Array) -> tuple[Array, Array]:
        """Converters store a binary classifier's score for its second class as the only one, usually under id 0."""
        if self.lone_class is None:
            return self.scoring.classify(scores)
        is_second = scores[:, self.lone_class] > np.float64(self.tie)
        labels = self.scoring.labels.take(is_second)
        if self.lone_class == 1:
            return labels, self.scoring.transform(scores)
        return labels, self.scoring.both_classes(scores[:, :1], is_probability=self.is_probability)


class _Nodes(Record):
    """Branches and leaves with ONNX's own modes. `sets` lists the members of each set, ended by NaN."""

    roots: Array
    modes: Array
    features: Array
    splits: Array
    missing_is_true: Array
    children: Array
    sets: Array


class _Votes(Record):
    leaves: Array
    targets: Array
    weights: Array


def _read_by_id(node: Node, prefix: str) -> tuple[_Nodes, _Votes]:
    """The older operators name a node by the id of its tree and its id in that tree."""
    names = node.attributes.get("nodes_modes", ())
    modes = np.fromiter(map(_MODES.get, names, repeat(-1)), np.int8, len(names))
    if not len(modes):
        raise InvalidArgument("nodes_modes is empty, so there are no trees")
    if modes.min() < 0:
        raise InvalidArgument(f"nodes_modes holds {names[modes.argmin()]!r}, which is not one of {', '.join(_MODES)}")
    count = len(modes)
    trees = _integers(node, "nodes_treeids", count)
    index = _NodeIndex(trees, _integers(node, "nodes_nodeids", count))
    branches = np.flatnonzero(modes != _LEAF)
    children = np.arange(count).repeat(2).reshape(count, 2)
    for side, name in enumerate(("nodes_falsenodeids", "nodes_truenodeids")):
        children[branches, side] = index.find(trees[branches], _integers(node, name, count)[branches], name)
    parentless = np.flatnonzero(np.bincount(children[branches].ravel(), minlength=count) == 0)
    roots = parentless[np.sort(np.unique(trees[parentless], return_index=True)[1])]
    features, splits = _integers(node, "nodes_featureids", count), _floats(node, "nodes_values", count)
    nodes = _Nodes(roots, modes, features, splits, _missing_is_true(node, count), children, np.empty(0))

    weights = _floats(node, f"{prefix}_weights")
    vote_trees, vote_nodes, targets = (
        _integers(node, f"{prefix}_{name}", len(weights)) for name in ("treeids", "nodeids", "ids")
    )
    return nodes, _Votes(index.find(vote_trees, vote_nodes, f"{prefix}_nodeids"), targets, weights)


def _read_by_position(node: Node) -> tuple[_Nodes, _Votes]:
    """TreeEnsemble numbers branches and leaves apart. Here the leaves follow the branches."""
    modes, roots, weights = _integers(node, "nodes_modes"), _integers(node, "tree_roots"), _floats(node, "leaf_weights")
    count = len(modes)
    if not len(roots):
        raise InvalidArgument("tree_roots is empty, so there are no trees")
    _check_range(modes, _LEAF, "nodes_modes")
    _check_range(roots, count, "tree_roots")
    leaves = count + np.arange(len(weights))
    sides = []
    for side in ("false", "true"):
        name = f"nodes_{side}nodeids"
        ids, is_leaf = _integers(node, name, count), _integers(node, f"nodes_{side}leafs", count) != 0
        _check_range(ids[is_leaf], len(leaves), name)
        _check_range(ids[~is_leaf], count, name)
        sides.append(np.concatenate([ids + count * is_leaf, leaves]))
    padding = (0, len(leaves))
    nodes = _Nodes(
        roots,
        np.pad(modes, padding, constant_values=_LEAF),
        np.pad(_integers(node, "nodes_featureids", count), padding),
        np.pad(_floats(node, "nodes_splits", count), padding),
        np.pad(_missing_is_true(node, count), padding),
        np.stack(sides, axis=1),
        _floats(node, "membership_values"),
    )
    return nodes, _Votes(leaves, _integers(node, "leaf_targetids", len(leaves)), weights)


class _NodeIndex:
    def __init__(self, trees: Array, ids: Array) -> None:
        _check_range(trees, _ID_LIMIT, "nodes_treeids")
        _check_range(ids, _ID_LIMIT, "nodes_nodeids")
        keys = trees * _ID_LIMIT + ids
        self._order = keys.argsort(kind="stable")
        self._keys = keys[self._order]
        repeated = self._order[1:][self._keys[1:] == self._keys[:-1]]
        if len(repeated):
            raise InvalidArgument(f"tree {trees[repeated[0]]} has more than one node {ids[repeated[0]]}")
        self._trees, self._ids = trees, ids

    def find(self, trees: Array, ids: Array, attribute: str) -> Array:
        found: Array = self._order.take(self._keys.searchsorted(trees * _ID_LIMIT + ids), mode="clip")
        absent = np.flatnonzero((self._trees[found] != trees) | (self._ids[found] != ids))
        if len(absent):
            raise InvalidArgument(f"{attribute} names node {ids[absent[0]]}, which tree {trees[absent[0]]} lacks")
        return found


def _restate_comparisons(nodes: _Nodes) -> tuple[Array, Array, Array]:
    """Thresholds, children and missing rules such that a node only asks `x <= threshold` or `x in members`."""
    modes, splits = nodes.modes, nodes.splits.astype(np.float64)
    just_below = np.where(splits == -np.inf, np.nan, np.nextafter(splits, -np.inf))
    thresholds = np.where((modes == _LT) | (modes == _GTE), just_below, splits)
    thresholds[modes >= _EQ] = np.nan
    negated = (modes == _NEQ) | (((modes == _GT) | (modes == _GTE)) & ~np.isnan(splits))
    children = np.where(negated[:, None], nodes.children[:, ::-1], nodes.children)
    # NaN differs from everything, so onnxruntime sends it down the true branch of BRANCH_NEQ whatever the node says.
    missing_is_true = nodes.missing_is_true | (modes == _NEQ)
    return thresholds, children, missing_is_true != negated


def _members(nodes: _Nodes) -> tuple[Array, Array]:
    owners = np.flatnonzero(nodes.modes == _MEMBER)
    ends = np.isnan(nodes.sets)
    set_count = ends.sum() + (len(ends) > 0 and not ends[-1])
    if set_count != len(owners):
        raise InvalidArgument(f"membership_values holds {set_count} sets, but {len(owners)} nodes test membership")
    equalities = np.flatnonzero(((nodes.modes == _EQ) | (nodes.modes == _NEQ)) & ~np.isnan(nodes.splits))
    member_nodes = np.concatenate([equalities, owners[ends.cumsum()[~ends]]])
    values = np.concatenate([nodes.splits[equalities], nodes.sets[~ends]], dtype=np.float64)
    order = np.lexsort([values, member_nodes])
    return member_nodes[order], values[order]


def _depth(nodes: _Nodes) -> int:
    """Peels off the branches that have no parent left, level by level. Those on a cycle never come off."""
    is_branch = nodes.modes != _LEAF
    parents = np.bincount(nodes.children[is_branch].ravel(), minlength=len(is_branch))
    level = np.flatnonzero(is_branch & (parents == 0))
    depth = 0
    while len(level):
        below, counts = np.unique(nodes.children[level], return_counts=True)
        parents[below] -= counts
        level = below[is_branch[below] & (parents[below] == 0)]
        depth += 1
    if parents.any():
        raise InvalidArgument("a tree has a cycle: one of its nodes is its own descendant")
    return depth


def _tabulate(votes: _Votes, node_count: int, target_count: int, aggregate: str) -> tuple[Array, Array]:
    """The table is only as wide as one leaf needs: a single column for boosted trees, however many classes."""
    lowest = np.full(node_count, target_count)
    np.minimum.at(lowest, votes.leaves, votes.targets)
    width = (votes.targets - lowest[votes.leaves]).max(initial=0) + 1
    first_targets = np.minimum(lowest, target_count - width)
    combine, no_vote = _combination(aggregate)
    weights = np.full(node_count * width, no_vote, votes.weights.dtype)
    combine.at(weights, votes.leaves * width + votes.targets - first_targets[votes.leaves], votes.weights)
    return first_targets, weights.reshape(node_count, width)


def _combination(aggregate: str) -> tuple[np.ufunc, float]:
    if aggregate in ("SUM", "AVERAGE"):
        return np.add, 0.0
    return np.fmin if aggregate == "MIN" else np.fmax, np.nan


def _holds_probabilities(node: Node, scoring: Scoring, votes: _Votes) -> bool:
    """Whether a lone score is a forest's probability, and not the margin of boosted trees, whose sign is the label.

    The leaves of boosted trees may all be positive too, but those trees have a base value or are under LOGISTIC.
    The exception is an XGBoost model that never split, for which onnxmltools stores the prior as a probability.
    Unlike skl2onnx, it writes no hit rates.
    """
    bases = _floats(node, "base_values")
    if not votes.weights.any() and "nodes_hitrates" not in node.attributes and ((bases > 0) & (bases < 1)).all():
        return True
    is_boosted = scoring.post_transform == "LOGISTIC" or bases.size
    return not is_boosted and bool((votes.weights >= 0).all())


def _base_values(node: Node, target_count: int, lone_class: int | None) -> Array:
    """A binary classifier may give a single one, for the class that it stores. Any may give a single 0 for none."""
    values = _floats(node, "base_values")
    if values.tolist() == [0]:
        values = values[:0]
    binary = node.op_type == "TreeEnsembleClassifier" and target_count == 2
    if len(values) not in (0, target_count) and not (binary and len(values) == 1):
        raise InvalidArgument(f"base_values has {len(values)} entries, but there are {target_count} targets")
    absent = target_count - len(values)
    return np.pad(values, (absent, 0) if lone_class == 1 else (0, absent))


def _missing_is_true(node: Node, count: int) -> Array:
    name = "nodes_missing_value_tracks_true"
    return _integers(node, name, count).astype(bool) if node.attributes.get(name) else np.zeros(count, bool)


def _integers(node: Node, name: str, count: int | None = None) -> Array:
    return _sized(np.asarray(node.attributes.get(name, ()), np.int64), name, count)


def _floats(node: Node, name: str, count: int | None = None) -> Array:
    """A list of floats, or a tensor, which keeps its precision. It may be named with `_as_tensor`."""
    values = node.attributes.get(name, ())
    if (tensor := node.attributes.get(f"{name}_as_tensor")) is not None and tensor.size:
        if len(values):
            raise InvalidArgument(f"give either {name} or {name}_as_tensor, not both")
        values = tensor
    is_double = isinstance(values, np.ndarray) and values.dtype == np.float64
    return _sized(np.asarray(values, np.float64 if is_double else np.float32), name, count)


def _sized(values: Array, name: str, count: int | None) -> Array:
    if count is not None and values.size != count:
        raise InvalidArgument(f"{name} has {values.size} entries, but needs {count}")
    return values.ravel()


def _check_range(values: Array, limit: int, name: str) -> None:
    outside = values[(values < 0) | (values >= limit)]
    if len(outside):
        raise InvalidArgument(f"{name} must lie between 0 and {limit - 1}, but one is {outside[0]}")
