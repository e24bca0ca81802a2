"""The register tile of every float32 product, and the panels of columns that it runs over."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ort_host.sdk import Array, DType
from ort_host_numba_jit.native import Builder, Pointer, Target, Value
from ort_host_numba_jit.steps.loops import Span
from ort_host_numba_jit.tensors.sizes import Dim, is_fixed, minimum, round_up
from ort_host_numba_jit.tensors.views import View

_UNROLL = 4
_MOST_ROWS = 8  # Each row takes an address register.
_SUMS_IN_FLIGHT = 8  # Two FMA units with a latency of four cycles.


@dataclass(frozen=True)
class Tile:
    """`rows` by `vectors` sums that stay in registers. A panel is `width` columns, stored one row after another."""

    dtype: ClassVar[DType] = np.dtype(np.float32)

    rows: int
    vectors: int
    lanes: int

    @staticmethod
    def for_columns(columns: Dim, target: Target) -> Tile:
        """The tile that pads the fewest columns. It does not depend on the rows, so weights are packed only once."""
        widths = [2, 3] if target.registers <= 16 else [4, 3, 2]
        vectors = widths[0]
        if is_fixed(columns):
            least = min(round_up(columns, width * target.lanes) for width in widths)
            vectors = next(width for width in widths if round_up(columns, width * target.lanes) <= least * 1.02)
            vectors = 1 if columns <= target.lanes else vectors
        return Tile(min((target.registers - 1 - vectors) // vectors, _MOST_ROWS), vectors, target.lanes)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def for_each_height(self, k: Builder, left: Dim, total: Dim, body: Callable[[int], None]) -> None:
        """Calls `body` with the smallest of a few tile heights that holds `left` of a product's `total` rows."""
        if is_fixed(total):
            heights = sorted({min(total, self.rows), total % self.rows} - {0})
        else:
            heights = sorted({*range(2, self.rows, 2), self.rows})
        for lower, height in zip([0, *heights], heights, strict=False):
            with k.when((left > lower) & (left <= height)):
                body(height)

    def multiply(
        self,
        k: Builder,
        rows: Sequence[Pointer],
        depth: Sequence[tuple[Dim, Dim]],
        panel: Pointer,
        each_turn: Callable[[], None] = lambda: None,
    ) -> list[list[Value]]:
        """The vectors of each row of `rows` times a panel. `depth` has the size and stride of each summed axis."""
        # A low tile has too few sums to keep the processor busy, so it keeps several sets of them.
        ways = min(max(_SUMS_IN_FLIGHT // (len(rows) * self.vectors), 1), _UNROLL)
        zero = k.constant(0, np.float32, self.lanes)
        sums = [[[k.variable(zero) for _ in range(self.vectors)] for _ in rows] for _ in range(ways)]
        cursor = k.variable(panel)
        *outer, (length, stride) = depth

        def accumulate(offset: Dim, steps: int, starts: Sequence[Dim] = (0,)) -> None:
            for turn, step in enumerate(start + step for start in starts for step in range(steps)):
                first = cursor.value + step * self.width
                weights = [(first + vector * self.lanes).load(self.lanes) for vector in range(self.vectors)]
                for row, totals in zip(rows, sums[turn % ways], strict=True):
                    factor = (row + offset)[step * stride]
                    for total, weight in zip(totals, weights, strict=True):
                        total.value = k.fma(factor, weight, total.value)
            cursor.value += steps * self.width

        with ExitStack() as loops:
            base = sum(loops.enter_context(k.loop(size)) * step for size, step in outer)
            rest = length & (_UNROLL - 1)
            # One row waits for memory, which delivers faster when it is read in two places at once.
            streams = 2 if len(rows) == 1 else 1
            part = (length - rest) // streams
            with k.loop(0, part, _UNROLL // streams) as position:
                each_turn()
                accumulate(base + position * stride, _UNROLL // streams, [0, part][:streams])
            cursor.value += (streams - 1) * part * self.width
            if is_fixed(rest):
                accumulate(base + (length - rest) * stride, rest)
            else:
                with k.loop(length - rest, length) as position:
                    accumulate(base + position * stride, 1)
        return [
            [sum((way[row][v].value for way in sums[1:]), sums[0][row][v].value) for v in range(self.vectors)]
            for row in range(len(rows))
        ]

    def store(self, sums: Sequence[Sequence[Value]], out: Pointer, stride: Dim) -> None:
        for row, vectors in enumerate(sums):
            for number, vector in enumerate(vectors):
                (out + row * stride + number * self.lanes).store(vector)

    def pack(self, matrix: Array) -> Array:
        """From [..., depth, columns] to [..., panels, depth, width]."""
        *batch, depth, columns = matrix.shape
        whole, rest = divmod(columns, self.width)
        packed = aligned_zeros((*batch, whole + bool(rest), depth, self.width), matrix.dtype)
        panels = matrix[..., : columns - rest].reshape(*batch, depth, whole, self.width)
        packed[..., :whole, :, :] = panels.swapaxes(-2, -3)
        if rest:
            packed[..., whole, :, :rest] = matrix[..., columns - rest :]
        return packed

    def unpack(self, packed: Array, shape: Sequence[int]) -> Array:
        return packed.swapaxes(-2, -3).reshape(*shape[:-1], -1)[..., : shape[-1]]

    def emit_pack(self, k: Builder, matrix: View, batch: Sequence[Dim], first: Dim, last: Dim, out: Pointer) -> None:
        """Packs the panels from `first` up to `last` of a matrix that was computed."""
        depth, columns = matrix.shape[-2:]
        with k.loop(first * self.vectors, last * self.vectors) as vector:
            column = vector * self.lanes
            strip = out + (vector // self.vectors - first) * depth * self.width + vector % self.vectors * self.lanes
            if is_fixed(matrix.strides[-2], 1) and is_fixed(depth) and depth % self.lanes == 0:
                self._pack_transposed(k, matrix, batch, column, strip)
                return
            with k.when(column + self.lanes <= columns):
                self._pack_strip(k, matrix, batch, Span(k, column, self.lanes), strip)
            with k.otherwise():
                span = Span(k, column, self.lanes, k.first_lanes(columns - column, self.lanes))
                self._pack_strip(k, matrix, batch, span, strip)

    def _pack_strip(self, k: Builder, matrix: View, batch: Sequence[Dim], span: Span, strip: Pointer) -> None:
        with k.loop(matrix.shape[-2]) as row:
            (strip + row * self.width).store(span.load(matrix.at([*batch, row]), matrix.strides[-1]))

    def _pack_transposed(self, k: Builder, matrix: View, batch: Sequence[Dim], column: Dim, strip: Pointer) -> None:
        """Columns past the last repeat it."""
        starts = [matrix.at([*batch, 0, minimum(column + lane, matrix.shape[-1] - 1)]) for lane in range(self.lanes)]
        with k.loop(0, matrix.shape[-2], self.lanes) as row:
            for number, vector in enumerate(k.transpose([(start + row).load(self.lanes) for start in starts])):
                (strip + (row + number) * self.width).store(vector)


def aligned_zeros(shape: Sequence[int], dtype: np.dtype[np.generic]) -> Array:
    """An array that starts on a cache line."""
    size = int(np.prod(shape)) * dtype.itemsize
    padded = np.zeros(size + 64, np.uint8)
    return padded[-padded.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
