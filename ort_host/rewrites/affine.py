"""Reads arithmetic with constants, and BatchNormalization, as `x * scale + shift`.

A Div counts only if it is by powers of two, since no other reciprocal is exact.
"""

from __future__ import annotations

import numpy as np

from ort_host._process.records import Record
from ort_host.analysis.proofs import FIRST_NUMPY_BROADCAST
from ort_host.ir.graph import Graph, Node
from ort_host.ir.types import Array
from ort_host.rewrites.fold_safety import are_powers_of_two


class Channels(Record):
    """Where a tensor's `count` channels lie: on a negative `axis`, among at least `least_rank` axes."""

    count: int
    axis: int
    least_rank: int
    are_second: bool = False

    def vector(self, constant: Array) -> Array | None:
        """A constant as one number or one for each channel, if broadcasting it changes nothing else."""
        if constant.ndim > self.least_rank:
            return None
        is_per_channel = constant.ndim >= -self.axis and constant.shape[self.axis] == constant.size == self.count
        return constant.astype(np.float64).reshape(-1) if constant.size == 1 or is_per_channel else None


class Affine(Record):
    """Both parts are float64, and hold one number or one for each channel."""

    scale: Array
    shift: Array

    def then(self, other: Affine) -> Affine:
        return Affine(self.scale * other.scale, self.shift * other.scale + other.shift)


UNCHANGED = Affine(np.ones(1), np.zeros(1))


def read_affine(graph: Graph, node: Node, x: str, channels: Channels) -> Affine | None:
    """What a node does to its operand `x`, if that is affine in each channel."""
    others = [graph.constants.get(name) for name in node.inputs if name != x]
    constants = [other for other in others if other is not None and other.dtype.kind == "f"]
    if node.domain or node.opset < FIRST_NUMPY_BROADCAST or not len(constants) == len(others) == len(node.inputs) - 1:
        return None
    if node.op_type == "BatchNormalization":
        return _batch_normalization(node, constants, channels) if node.inputs[0] == x else None
    vector = channels.vector(constants[0]) if len(constants) == 1 else None
    if vector is None:
        return None
    match node.op_type:
        case "Mul":
            return Affine(vector, np.zeros(1))
        case "Div" if node.inputs[0] == x and are_powers_of_two(np.abs(vector)):
            return Affine(1 / vector, np.zeros(1))
        case "Add":
            return Affine(np.ones(1), vector)
        case "Sub":
            return Affine(np.ones(1), -vector) if node.inputs[0] == x else Affine(-np.ones(1), vector)
    return None


def _batch_normalization(node: Node, constants: list[Array], channels: Channels) -> Affine | None:
    is_training = node.attributes.get("training_mode") or any(node.outputs[1:])
    if is_training or not channels.are_second or [found.shape for found in constants] != [(channels.count,)] * 4:
        return None
    scale, bias, mean, variance = (constant.astype(np.float64) for constant in constants)
    factor = scale / np.sqrt(variance + node.attributes["epsilon"])
    return Affine(factor, bias - mean * factor)
