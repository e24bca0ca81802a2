"""Constant operands of matrix products, brought once into a form that BLAS reads."""

from typing import Any

import numpy as np

from ort_host.sdk import Array, Compute, OpKernelInfo
from ort_host_cpu.precision import NARROW_FLOATS, widen


def with_prepared_weights(info: OpKernelInfo, compute: Compute, *positions: int) -> Compute:
    """Calls `compute` with its constants at `positions` widened and dense. Most are already, and cost nothing."""
    prepared = {}
    for position in positions:
        weights = info.try_get_constant_input(position)
        if weights is not None and not _is_ready(weights):
            info.take_constant_input(position)
            prepared[position] = np.require(widen(weights), requirements=["C", "A"])

    def call(*inputs: Any) -> Any:
        return compute(*[prepared.get(position, value) for position, value in enumerate(inputs)])

    return call if prepared else compute


def _is_ready(weights: Array) -> bool:
    is_dense = weights.flags.c_contiguous or (weights.ndim == 2 and weights.flags.f_contiguous)
    return is_dense and weights.flags.aligned and weights.dtype not in NARROW_FLOATS
