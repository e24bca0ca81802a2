"""The transforms of a patch, as routines that the kernels of all its epilogues share."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ort_host.sdk import DType, Record
from ort_host_numba_jit.ir.arithmetic import Integer
from ort_host_numba_jit.ir.toom_cook import ToomCook
from ort_host_numba_jit.kernels.indices import offset_of
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value

OfLine: TypeAlias = Callable[[Builder, Sequence[ToomCook], int, Sequence[Value]], Sequence[Value]]
"""Takes the axes, the number of one, and the values of a line along it. It may give fewer."""


def steps_of(axes: Sequence[ToomCook], length: int | Integer) -> list[int | Integer]:
    """From one point of a patch to the next along each axis, if each has `length` values."""
    return [length * math.prod(axis.points for axis in axes[number + 1 :]) for number in range(len(axes))]


class Transform(Record):
    """In place, along one axis after another."""

    of_line: OfLine
    axes: Sequence[ToomCook]
    dtype: DType
    lanes: int

    def __repr__(self) -> str:
        return f"{self.of_line.__module__}.{self.of_line.__name__}{self.axes, self.dtype, self.lanes}"

    @staticmethod
    def call(k: Builder, routine: Value, patch: Pointer, length: Index, count: Index) -> None:
        """For the first `count` of each point's `length` values."""
        k.call(routine, k.words(patch.address(), length, count))

    def emit(self, k: Builder) -> None:
        patch, steps, count = k.pointer_at(k.args[0], self.dtype), steps_of(self.axes, k.args[1]), k.args[2]
        counts = [axis.points for axis in self.axes]
        for along in (number for number, axis in enumerate(self.axes) if axis.points > 1):
            counts[along] = 1
            with k.loops(counts) as index, k.loop(0, count, self.lanes) as column:
                start = patch + offset_of(index, steps)
                line = [start + point * steps[along] + column for point in range(self.axes[along].points)]
                values = self.of_line(k, self.axes, along, [point.load(self.lanes) for point in line])
                for point, value in zip(line, values, strict=False):
                    point.store(value)
            counts[along] = len(values)
