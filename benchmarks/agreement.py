"""How far an engine's outputs are from the peer's."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np


def relative_error(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest relative L2 error of any output. A wrong count, shape or type, or a NaN, is infinitely far."""
    if len(actual) != len(expected):
        return math.inf
    return max(map(_output_error, actual, expected))


def _output_error(actual: Any, expected: Any) -> float:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return math.inf
    reference = expected.astype(np.float64)
    distance = float(np.linalg.norm(actual - reference))
    size = float(np.linalg.norm(reference))
    if distance == 0:
        return 0.0
    return distance / size if size > 0 and math.isfinite(distance) else math.inf
