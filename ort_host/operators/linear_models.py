"""The linear models and support vector machines of ai.onnx.ml, decoded and validated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ort_host._process.records import Record
from ort_host.errors import InvalidArgument
from ort_host.ir.graph import Node
from ort_host.ir.types import Array
from ort_host.operators.scores import Scoring

_KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")


class LinearModel(Record, eq=False):
    """A sample's scores are its products with the rows of `weights`, plus `offsets`, rounded to float32.

    A classifier that `is_binary` has only the score of its second class. A regressor may give only `signs`, 1 or -1.
    """

    weights: Array
    offsets: Array
    scoring: Scoring
    is_binary: bool = False
    signs: bool = False

    @classmethod
    def of(cls, node: Node, features: object = None) -> LinearModel:
        """Reads a linear operator, or an SVM without support vectors.

        Coefficients beyond those for the declared `features` are spare. With none declared, a short row is a mistake.
        """
        scoring, coefficients = Scoring.of(node), node.attributes.get("coefficients", ())
        if node.op_type.startswith("SVM"):
            weights = _matrix(coefficients, len(scoring.labels) or 1, "coefficients")
            rho = node.attributes.get("rho", ())[: 1 if len(scoring.labels) else None]
            return cls(weights, _sized(rho, 1, "rho").astype(np.float32), scoring, signs=_gives_signs(node))
        intercepts = node.attributes.get("intercepts", ())
        is_binary = len(scoring.labels) == 2 and len(intercepts) == 1
        count = 1 if is_binary else len(scoring.labels) or node.attributes["targets"]
        weights = _matrix(
            coefficients[: count * features if isinstance(features, int) else None], count, "coefficients"
        )
        offsets = _sized(intercepts or [0] * len(weights), count, "intercepts")
        return cls(weights, offsets.astype(np.float32), scoring, is_binary)


class SupportVectorMachine(Record, eq=False):
    """As libsvm stores it. A sample's similarity to each of `vectors` is the `kernel` function, in float64.

    The vectors of a class lie between two of `bounds`, and have a row of `coefficients` against each other class. Two
    classes, taken in the order of `np.triu_indices`, are decided by their weighted similarities plus one of `offsets`:
    the first wins if that is positive. With `slopes`, its chance is `1 / (1 + exp(decision * slope + shift))`.

    A regressor has one row of coefficients for all vectors, and may give only `signs`, 1 or -1.
    """

    LEAST_CHANCE: ClassVar[float] = 1e-7
    # libsvm stops coupling the chances early, so its answers need the same limits.
    COUPLING_TOLERANCE: ClassVar[float] = 0.005
    COUPLING_SWEEPS: ClassVar[int] = 100

    kernel: str
    gamma: float
    constant: float
    degree: float
    vectors: Array
    bounds: Array
    coefficients: Array
    offsets: Array
    slopes: Array
    shifts: Array
    scoring: Scoring
    signs: bool

    @classmethod
    def of(cls, node: Node) -> SupportVectorMachine | LinearModel:
        """One without support vectors is linear."""
        attributes, scoring = node.attributes, Scoring.of(node)
        classes = len(scoring.labels)
        counts = attributes.get("vectors_per_class", ()) if classes else [attributes["n_supports"]]
        if not any(counts):
            return LinearModel.of(node)
        pairs, rows = (classes * (classes - 1) // 2, classes - 1) if classes else (1, 1)
        offsets = _sized(attributes.get("rho", ()), pairs, "rho")
        has_chances = attributes.get("prob_a") or attributes.get("prob_b")
        slopes, shifts = (
            _sized(attributes.get(name, ()), pairs if has_chances else 0, name) for name in ("prob_a", "prob_b")
        )
        _sized(counts, classes or 1, "vectors_per_class")
        if min(counts) < 0:
            raise InvalidArgument(
                f"{'vectors_per_class' if classes else 'n_supports'} holds the negative count {min(counts)}"
            )
        coefficients = attributes.get("coefficients", ())
        _sized(coefficients, rows * sum(counts), "coefficients")
        if (kernel := attributes["kernel_type"]) not in _KERNELS:
            raise InvalidArgument(f"kernel_type is {kernel!r}, but must be one of {', '.join(_KERNELS)}")
        gamma, constant, degree = _sized(attributes.get("kernel_params") or (0, 0, 0), 3, "kernel_params").tolist()
        return cls(
            kernel,
            gamma,
            constant,
            degree,
            _matrix(attributes.get("support_vectors", ()), sum(counts), "support_vectors").astype(np.float64),
            np.cumsum([0, *counts]),
            _matrix(coefficients, rows, "coefficients").astype(np.float64),
            offsets,
            slopes,
            shifts,
            scoring,
            _gives_signs(node),
        )


def _gives_signs(node: Node) -> bool:
    return bool(node.attributes.get("one_class"))


def _matrix(values: Sequence[float], rows: int, attribute: str) -> Array:
    if rows < 1 or not values or len(values) % rows:
        raise InvalidArgument(f"{attribute} has {len(values)} entries, which do not make {rows} rows of equal length")
    return np.array(values, np.float32).reshape(rows, -1)


def _sized(values: Sequence[float], length: int, attribute: str) -> Array:
    if len(values) != length:
        raise InvalidArgument(f"{attribute} has {len(values)} entries, but needs {length}")
    return np.array(values, np.float64)
