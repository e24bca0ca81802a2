"""How the classifiers and regressors of ai.onnx.ml turn raw scores into their outputs."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from ort_host._process.records import Record
from ort_host.errors import InvalidArgument
from ort_host.ir.graph import Node
from ort_host.ir.types import Array

_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_LABEL_ATTRIBUTES = {"classlabels_strings": object, "classlabels_int64s": np.int64, "classlabels_ints": np.int64}


class Scoring(Record, eq=False):
    """A node's post transform, and its class labels, of which a regressor has none. Scores have a row per sample."""

    NEARLY_ZERO: ClassVar[float] = 1e-7  # SOFTMAX_ZERO gives no share to scores up to this size.
    PROBIT_SHAPE: ClassVar[float] = 0.147

    post_transform: str
    labels: Array

    @classmethod
    def of(cls, node: Node) -> Scoring:
        given = [name for name in _LABEL_ATTRIBUTES if node.attributes.get(name)]
        if node.op_type.endswith("Classifier") and len(given) != 1:
            raise InvalidArgument("a classifier needs class labels, either integers or strings")
        labels = np.array(node.attributes[given[0]], _LABEL_ATTRIBUTES[given[0]]) if given else np.empty(0)
        return cls(named_choice(node, "post_transform", _TRANSFORMS), labels)

    def transform(self, scores: Array) -> Array:
        if self.post_transform == "LOGISTIC":
            return _logistic(scores)
        if self.post_transform == "PROBIT":
            return _probit(scores)
        if self.post_transform == "NONE" or scores.shape[1] == 1:
            return scores
        if self.post_transform == "SOFTMAX_ZERO":
            scores = np.where(np.abs(scores) <= self.NEARLY_ZERO, -np.inf, scores)
        return _softmax(scores)

    def classify(self, scores: Array) -> tuple[Array, Array]:
        """The label with the highest score, and the transformed scores."""
        return self.labels[scores.argmax(axis=1)], self.transform(scores)

    def both_classes(self, score: Array, *, is_probability: bool) -> Array:
        """The two transformed columns of a binary classifier that computes only the second."""
        first = 1 - score if is_probability and self.post_transform != "LOGISTIC" else -score
        scores = np.hstack([first, score])
        return scores if self.post_transform.startswith("SOFTMAX") else self.transform(scores)


def named_choice(node: Node, attribute: str, names: tuple[str, ...]) -> str:
    """An attribute that gives one of some names, or its position among them."""
    value = node.attributes[attribute]
    for position, name in enumerate(names):
        if value in (position, name):
            return name
    raise InvalidArgument(f"{attribute} is {value!r}, but must stand for one of {', '.join(names)}")


def _logistic(scores: Array) -> Array:
    small = np.exp(-np.abs(scores))
    probabilities: Array = np.where(scores < 0, small, 1) / (1 + small)
    return probabilities


def _softmax(scores: Array) -> Array:
    """A row that is all minus infinity gives zeros."""
    peaks = np.maximum(scores.max(axis=1, keepdims=True), np.finfo(scores.dtype).min)
    powers = np.exp(scores - peaks)
    probabilities: Array = powers / np.maximum(powers.sum(axis=1, keepdims=True), 1)
    return probabilities


def _probit(probabilities: Array) -> Array:
    """Winitzki's inverse error function. It is off by up to 0.2%, but it gives the answers of onnxruntime."""
    shape = Scoring.PROBIT_SHAPE
    centred = 2 * probabilities.astype(np.float64) - 1
    logarithm = np.log1p(-centred * centred)
    middle = 2 / (np.pi * shape) + logarithm / 2
    squared = np.sqrt(middle * middle - logarithm / shape) - middle
    quantiles: Array = np.sign(centred) * np.sqrt(2 * squared)
    return quantiles.astype(probabilities.dtype)
