"""A product, a softmax and another product as one kernel, which only ever holds a few rows of the scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ort_host_numba_jit.native import Builder, Pointer, Target, Value
from ort_host_numba_jit.steps.loops import Row, share, sweep, unravel, write_row
from ort_host_numba_jit.steps.rows import exponentiate, store_with_peak, whole
from ort_host_numba_jit.steps.step import FusingStep
from ort_host_numba_jit.steps.tiles import Tile
from ort_host_numba_jit.tensors.formulas import Formula
from ort_host_numba_jit.tensors.sizes import Dim, ceil_div, maximum, minimum, round_up
from ort_host_numba_jit.tensors.views import View


@dataclass(frozen=True, eq=False)
class Attention(FusingStep):
    """`queries` is [heads..., rows, depth], `keys` [heads..., depth, length] and `values` [heads..., length, columns].

    The formula `scores` comes before the softmax, for the scale and the mask, and `weights` after it.
    A unit is a chunk of one head's rows.
    """

    queries: View
    keys: View
    values: View
    scores: Formula
    weights: Formula
    key_tile: Tile
    value_tile: Tile
    chunks: Dim = 1

    @property
    def _height(self) -> int:
        return min(self.key_tile.rows, self.value_tile.rows)

    @property
    def _padded(self) -> tuple[Dim, Dim]:
        """The length and the columns, in whole panels."""
        length, columns = self.values.shape[-2:]
        return round_up(length, self.key_tile.width), round_up(columns, self.value_tile.width)

    @property
    def _local_sizes(self) -> list[Dim]:
        """Of the packed keys, the packed values, a tile's scores and its sums."""
        (depth, length), (padded_length, padded_columns) = self.keys.shape[-2:], self._padded
        return [depth * padded_length, length * padded_columns, *(self._height * size for size in self._padded)]

    @property
    def units(self) -> Dim:
        return math.prod(self.queries.shape[:-2]) * self.chunks

    @property
    def cycles(self) -> Dim:
        per_score = (self.queries.shape[-1] + self.values.shape[-1]) // 16 + 2
        return math.prod(self.queries.shape[:-2]) * (self.queries.shape[-2] + 8) * self.keys.shape[-1] * per_score

    @property
    def local_bytes(self) -> Dim:
        return 4 * sum(self._local_sizes)

    def finish(self, target: Target, threads: int) -> Self:
        *heads, rows, _ = self.queries.shape
        wanted = ceil_div(1 if threads == 1 else 4 * threads, math.prod(heads))
        return replace(self, chunks=maximum(minimum(wanted, rows // (4 * self._height)), 1))

    def emit(self, k: Builder, unit: Value) -> None:
        *heads, total, depth = self.queries.shape
        *head, chunk = unravel(unit, [*heads, self.chunks])
        (length, columns), (padded_length, padded_columns) = self.values.shape[-2:], self._padded
        sizes = self._local_sizes
        keys, values, scores, sums = (k.local(np.float32) + sum(sizes[:number]) for number in range(4))
        scales = k.stack(np.float32, self._height)
        self.key_tile.emit_pack(k, self.keys, head, 0, padded_length // self.key_tile.width, keys)
        self.value_tile.emit_pack(k, self.values, head, 0, padded_columns // self.value_tile.width, values)

        with k.loop(*share(chunk, self.chunks, ceil_div(total, self._height))) as number:
            first = number * self._height
            height = minimum(total - first, self._height)
            lines = [minimum(line, height - 1) for line in range(self._height)]
            queries = [self.queries.at([*head, first + line]) for line in lines]
            query_depth = (depth, self.queries.strides[-1])
            self._multiply(k, self.key_tile, queries, height, query_depth, keys, scores, padded_length)
            with k.loop(height) as line:
                scales[line] = self._softmax(k, [*head, first + line], scores + line * padded_length)
            weights = [scores + line * padded_length for line in lines]
            self._multiply(k, self.value_tile, weights, height, (length, 1), values, sums, padded_columns)
            with k.loop(height) as line:
                row, scale = sums + line * padded_columns, scales[line]
                write_row(k, self.result, [*head, first + line], 0, columns, lambda span: span.load(row) * scale)

    def _multiply(
        self,
        k: Builder,
        tile: Tile,
        rows: Sequence[Pointer],
        height: Dim,
        depth: tuple[Dim, Dim],
        panels: Pointer,
        out: Pointer,
        columns: Dim,
    ) -> None:
        def multiply(lines: int) -> None:
            with k.loop(0, columns, tile.width) as column:
                tile.store(tile.multiply(k, rows[:lines], [depth], panels + column * depth[0]), out + column, columns)

        replace(tile, rows=self._height).for_each_height(k, height, self.queries.shape[-2], multiply)

    def _softmax(self, k: Builder, index: Sequence[Dim], row: Pointer) -> Value:
        """Turns a row of products into weights. Returns the factor that they still lack."""
        length, scores = self.keys.shape[-1], Row(k, self.scores, index)
        peak = store_with_peak(k, lambda span: scores(span, whole(span).load(row)), row, length)
        scale = exponentiate(k, row, length, peak)
        if self.weights.is_plain:
            return scale
        weights = Row(k, self.weights, index)
        sweep(k, 0, length, lambda span: whole(span).store(row, weights(span, whole(span).load(row) * scale)))
        return k.constant(1, np.float32)
