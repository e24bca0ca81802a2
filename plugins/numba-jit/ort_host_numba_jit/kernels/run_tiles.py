"""The integer tile that sums runs of products in 16 bits, wherever the codes are small enough."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ort_host_numba_jit.ir.arithmetic import ceil_div
from ort_host_numba_jit.ir.tiles import RunTile
from ort_host_numba_jit.kernels.indices import minimum
from ort_host_numba_jit.kernels.integer_tiles import IntegerRows, Sums, add_dot, byte_pairs, word_pairs
from ort_host_numba_jit.kernels.tiles import store_tile
from ort_host_numba_jit.llvm import Builder, Pointer, Value

_FEWEST_ROWS = 3  # With fewer, reading the weights is what takes time.
_ROUNDS = [([0, 2, 8, 10, 4, 6, 12, 14], 1)] * 2 + [([0, 1, 2, 3, 8, 9, 10, 11], 4)]


class RunRows(IntegerRows):
    tile: RunTile

    def __init__(
        self,
        k: Builder,
        tile: RunTile,
        rows: Sequence[Pointer],
        groups: Value,
        each_turn: Callable[[], None],
        centre: Value,
    ) -> None:
        super().__init__(k, tile, rows, groups, each_turn)
        self._add, self._centre = partial(add_dot, tile.dot), centre
        self._squares = k.stack(np.int32, tile.MOST_RUNS) if len(rows) >= _FEWEST_ROWS else None
        if self._squares:
            with k.loop(ceil_div(groups, tile.RUN)) as run:
                self._squares[run] = self._mean_square(run)

    def multiply(self, panel: Pointer, outs: Sequence[Pointer]) -> None:
        k, tile = self.k, self.tile
        starts = [k.constant(0, tile.dtype, tile.lanes)] * tile.vectors
        if tile.is_centred and self._squares:
            columns = self.load(panel + self.groups * tile.width, tile.dtype)
            starts = [total * self._centre.astype(tile.dtype) for total in columns]
        sums, outliers = self.sums(starts), k.variable(panel + tile.outliers_row(self.groups) * tile.width)
        with k.loop_while(lambda: outliers.value[0] != tile.END):
            groups = [outliers.value[vector * tile.lanes] for vector in range(tile.vectors)]
            self.add_row(sums, groups, outliers.value + tile.width, self._add)
            outliers.value += 2 * tile.width
        if not self._squares:
            self.add_groups(sums, panel, 0, self.groups, self._add)
        store_tile(outs, self.vectors(sums))
        if self._squares:
            limits = panel + tile.limits_row(self.groups) * tile.width
            with k.loop(ceil_div(self.groups, tile.RUN)) as run:
                self._add_run(panel, run, self._squares[run] <= limits[run], outs)

    def _add_run(self, panel: Pointer, run: Value, fits: Value, outs: Sequence[Pointer]) -> None:
        k, tile, first = self.k, self.tile, run * self.tile.RUN
        last, starts = minimum(first + tile.RUN, self.groups), [k.constant(0, np.int16, 2 * tile.lanes)] * tile.vectors
        lanes, factor = panel + (self.groups + 1 + run) * tile.width, (-self._centre).astype(np.int16)
        with k.when(fits):
            if tile.is_centred:
                starts = [total * factor for total in self.load(lanes, np.int16)]
            sums = self.sums(starts)
            self.each_turn()
            self.add_row(sums, [first] * tile.vectors, panel + first * tile.width, _add_narrow)
            self.add_groups(sums, panel, first + 1, last, _add_narrow)
            self._add_to(outs, sums, partial(word_pairs, k))
        with k.otherwise():
            if tile.is_centred:
                sums = self.sums([word_pairs(k, each, factor.splat(each.lanes)) for each in self.load(lanes, np.int16)])
            else:
                sums = self.zeros()
            self.add_groups(sums, panel, first, last, self._add)
            self._add_to(outs, sums, lambda total: total)

    def _add_to(self, outs: Sequence[Pointer], sums: Sums, widen: Callable[[Value], Value]) -> None:
        for out, totals in zip(outs, sums, strict=True):
            for vector, total in enumerate(totals):
                place = out + vector * self.tile.lanes
                place.store(place.load(self.tile.lanes) + widen(total.value))

    def _mean_square(self, run: Value) -> Value:
        """At least that of the codes of any lane and row. A last, shorter run is measured with groups before it."""
        first = minimum(run * self.tile.RUN, self.groups - self.tile.RUN)
        means = [self._pair_means((row + first).load(self.tile.RUN)) for row in self.rows]
        # Each round halves the groups of a row, and leaves two vectors' worth in one.
        for places, distance in _ROUNDS:
            partners = [place + distance for place in places]
            pairs = zip(means[::2], [*means[1::2], means[-1]], strict=False)
            means = [_mean(a.shuffle(places, b), a.shuffle(partners, b)) for a, b in pairs]
        [all_rows] = means
        return all_rows.bitcast(np.uint16).max().astype(np.int32)

    def _pair_means(self, groups: Value) -> Value:
        codes = groups.bitcast(np.uint8)
        if self.tile.is_centred:
            centre = self._centre.astype(np.uint8)
            codes = self.k.maximum(codes, centre) - self.k.minimum(codes, centre)
        low, high = codes.bitcast(np.uint16) & 0xFF, codes.bitcast(np.uint16) >> 8
        return _mean(low * low, high * high)


def _mean(a: Value, b: Value) -> Value:
    """Of each lane of 16 bits, rounded up. The result has the lanes of groups."""
    first, second = (each.bitcast(np.uint16).astype(np.uint32) for each in (a, b))
    return ((first + second + 1) >> 1).astype(np.uint16).bitcast(np.int32)


def _add_narrow(k: Builder, total: Value, codes: Value, weights: Value) -> Value:
    return total + byte_pairs(k, codes, weights)
