"""Element-wise work on operands that are laid out across the grain of its result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ort_host_numba_jit.native import Builder, Pointer, Target, Value
from ort_host_numba_jit.steps.loops import Span, sweep, unravel, write_row
from ort_host_numba_jit.steps.step import FusingStep
from ort_host_numba_jit.tensors.formulas import Result
from ort_host_numba_jit.tensors.sizes import Dim, ceil_div, hint, is_fixed, minimum
from ort_host_numba_jit.tensors.views import View

_SIDE = 64


@dataclass(frozen=True, eq=False)
class TransposingMap(FusingStep):
    """A `Map` over square blocks of the last two axes. What runs down the columns is first transposed in the cache."""

    @staticmethod
    def of(result: Result, target: Target) -> "TransposingMap | None":
        """Where an operand calls for one. The axes of `result` are in the order of its memory."""
        out = result.out
        if not is_fixed(out.strides[-1], 1) or hint(out.shape[-1]) < target.lanes:
            return None
        for axis in range(out.rank - 1):
            moved = result.with_views([view.move_to_end([axis, out.rank - 1]) for view in result.views])
            if hint(out.shape[axis]) >= target.lanes and any(map(_runs_down, moved.formula.views)):
                return TransposingMap(moved)
        return None

    @property
    def _grid(self) -> list[Dim]:
        *batch, rows, columns = self.result.out.shape
        return [*batch, ceil_div(rows, _SIDE), ceil_div(columns, _SIDE)]

    @property
    def units(self) -> Dim:
        return math.prod(self._grid)

    @property
    def cycles(self) -> Dim:
        return self.result.out.size * (6 + len(self.result.formula.terms)) // 8

    @property
    def local_bytes(self) -> Dim:
        return 4 * _SIDE * _SIDE * sum(map(_runs_down, self.result.formula.views))

    def emit(self, k: Builder, unit: Value) -> None:
        *batch, down, across = unravel(unit, self._grid)
        corner = [*batch, down * _SIDE, across * _SIDE]
        height, width = (minimum(self.result.out.shape[axis] - corner[axis], _SIDE) for axis in (-2, -1))
        spare = k.local("uint32")
        blocks = []
        for view in self.result.views:
            block = View(view.at(corner), view.dtype, view.shape[-2:], view.strides[-2:])
            if _runs_down(view):
                _transpose(k, block, (height, width), spare.cast(view.dtype))
                block = replace(block, buffer=spare.cast(view.dtype), strides=(_SIDE, 1))
                spare += _SIDE * _SIDE
            blocks.append(block)
        with k.loop(height) as row:
            write_row(k, self.result.with_views(blocks), [row], 0, width)


def _runs_down(view: View) -> bool:
    down, across = view.strides[-2:]
    return view.dtype.itemsize == 4 and is_fixed(down, 1) and not (is_fixed(across, 0) or is_fixed(across, 1))


def _transpose(k: Builder, block: View, sizes: Sequence[Dim], out: Pointer) -> None:
    """Columns past the last repeat it."""
    (height, width), lanes = sizes, k.target.lanes
    with k.loop(0, width, lanes) as column:
        starts = [block.at([0, minimum(column + lane, width - 1)]) for lane in range(lanes)]

        def move(span: Span) -> None:
            for number, vector in enumerate(k.transpose([span.load(start) for start in starts])):
                (out + (span.column + number) * _SIDE + column).store(vector)

        sweep(k, 0, height, move)
