"""Arithmetic on sizes and positions inside a kernel. What is known when compiling is worked out then."""

from collections.abc import Sequence

import numpy as np

from ort_host_numba_jit.ir.arithmetic import is_fixed
from ort_host_numba_jit.llvm import Builder, Index, Value, values


def maximum(a: Index, b: Index) -> Index:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else values.maximum(*_as_values(a, b))


def minimum(a: Index, b: Index) -> Index:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else values.minimum(*_as_values(a, b))


def quotient(a: Index, b: Index) -> Index:
    """Of sizes, which are never negative. That saves the code for signs, and so time to compile."""
    return a // b if isinstance(a, int) and isinstance(b, int) else values.size_quotient(*_as_values(a, b))


def how_many(size: Index, step: Index) -> Index:
    """The steps that cover a size."""
    return quotient(size + step - 1, step)


def _as_values(*indices: Index) -> list[Value]:
    return values.unify(next(index.function for index in indices if isinstance(index, Value)), *indices)


def offset_of(index: Sequence[Index], strides: Sequence[Index]) -> Index:
    """`index` is filled up with zeros."""
    offset: Index = 0
    for place, stride in zip(index, strides, strict=False):
        if not (is_fixed(place, 0) or is_fixed(stride, 0)):
            step = place if is_fixed(stride, 1) else place * stride
            offset = step if is_fixed(offset, 0) else offset + step
    return offset


def unravel(flat: Index, shape: Sequence[Index]) -> list[Index]:
    """The index of the element with a flat position. The first axis takes whatever is left."""
    index: list[Index] = []
    for size in reversed(shape[1:]):
        outer = flat if is_fixed(size, 1) else quotient(flat, size)
        index.append(0 if is_fixed(size, 1) else flat - outer * size)
        flat = outer
    return [flat, *reversed(index)] if shape else []


class IndexCounter:
    """Counts through the indices of a shape without dividing."""

    def __init__(self, k: Builder, shape: Sequence[Index], start: Index) -> None:
        self._k = k
        self._shape = shape
        self._digits = [k.variable(digit) for digit in unravel(start, shape)]

    def next(self) -> list[Value]:
        index = [digit.value for digit in self._digits]
        carry: Index = 1
        for axis in reversed(range(len(index))):
            raised = index[axis] + carry
            if axis:
                wraps = raised == self._shape[axis]
                raised, carry = self._k.where(wraps, 0, raised), wraps.astype(np.int64)
            self._digits[axis].value = raised
        return index


def share(part: Index, parts: Index, total: Index) -> tuple[Index, Index]:
    """The start and end of one of several nearly equal parts."""
    return (0, total) if is_fixed(parts, 1) else (quotient(total * part, parts), quotient(total * (part + 1), parts))


def is_within(place: Index, size: Index) -> Value:
    """Whether `0 <= place < size`, in one comparison. At least one of them is a `Value`."""
    place, size = _as_values(place, size)
    return place.astype(np.uint64) < size.astype(np.uint64)
