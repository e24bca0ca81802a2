"""Work on weights that is done once when they are constant, and in each run when they are not."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ort_host.sdk import Array, Compute, OpKernelInfo
from ort_host_cpu.precision import NARROW_FLOATS, widen

_Prepared = TypeVar("_Prepared")


def are_constant(info: OpKernelInfo, positions: Sequence[int]) -> bool:
    """Whether the inputs at these positions are, other than any that the node omits."""
    given = [position for position, name in enumerate(info.node.inputs) if name and position in positions]
    return all(info.try_get_constant_input(position) is not None for position in given)


def prepared(
    info: OpKernelInfo, positions: Sequence[int], prepare: Callable[..., _Prepared]
) -> Callable[..., _Prepared]:
    """Stands for `prepare`, which takes the inputs at these positions. The kernel must use them for nothing else."""
    if not are_constant(info, positions):
        return prepare
    result = prepare(*map(info.take_constant_input, positions))
    return lambda *_: result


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
