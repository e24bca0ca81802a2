"""Sequences, which are lists that no kernel changes, and optionals, which are None when empty."""

from typing import Any

import numpy as np

from ort_host.sdk import Array, InvalidArgument, normalize_axis, split_sizes
from ort_host_cpu.kernels.slicing import concat, cut
from ort_host_cpu.operands import integers, scalar
from ort_host_cpu.registry import kernels


@kernels.op("SequenceEmpty", since=11)
@kernels.op("SequenceConstruct", since=11)
def construct(*tensors: Array) -> list[Array]:
    return list(tensors)


@kernels.op("SequenceLength", since=11)
def length(sequence: list[Array]) -> Array:
    return np.array(len(sequence), np.int64)


@kernels.op("SequenceAt", since=11)
def at(sequence: list[Array], position: Array) -> Array:
    return sequence[_index(position, len(sequence), len(sequence) - 1)]


@kernels.op("SequenceInsert", since=11)
def insert(sequence: list[Array], tensor: Array, position: Array | None = None) -> list[Array]:
    index = len(sequence) if position is None else _index(position, len(sequence), len(sequence))
    return [*sequence[:index], tensor, *sequence[index:]]


@kernels.op("SequenceErase", since=11)
def erase(sequence: list[Array], position: Array | None = None) -> list[Array]:
    index = _index(np.array(-1) if position is None else position, len(sequence), len(sequence) - 1)
    return [*sequence[:index], *sequence[index + 1 :]]


def _index(position: Array, count: int, last: int) -> int:
    index: int = scalar(position, "the position")
    if not -count <= index <= last:
        raise InvalidArgument(f"index {index} is outside the bounds [{-count}, {last}] of the sequence")
    return index + count if index < 0 else index


@kernels.op("SplitToSequence", since=11)
def split_to_sequence(x: Array, split: Array | None = None, *, axis: int, keepdims: int) -> list[Array]:
    axis = normalize_axis(axis, x.ndim)
    size = x.shape[axis]
    if split is None:
        return [part if keepdims else part.squeeze(axis) for part in cut(x, axis, [1] * size)]
    if split.ndim:
        return cut(x, axis, split_sizes(size, split.size, integers(split)))
    if (chunk := split.item()) < 1:
        raise InvalidArgument(f"split must be at least 1, not {chunk}")
    return cut(x, axis, [min(chunk, size - start) for start in range(0, size, chunk)])


@kernels.op("ConcatFromSequence", since=11)
def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: int) -> Array:
    if not sequence:
        raise InvalidArgument("the sequence is empty")
    return np.stack(sequence, normalize_axis(axis, sequence[0].ndim + 1)) if new_axis else concat(*sequence, axis=axis)


@kernels.op("Optional", since=15)
def optional(value: Any = None) -> Any:
    return value


@kernels.op("OptionalHasElement", since=15)
def has_element(value: Any = None) -> Array:
    return np.array(value is not None)


@kernels.op("OptionalGetElement", since=15)
def get_element(value: Any) -> Any:
    if value is None:
        raise InvalidArgument("the optional is empty")
    return value
