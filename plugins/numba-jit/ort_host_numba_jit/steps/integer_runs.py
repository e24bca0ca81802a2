"""A faster exact 8-bit product for x86 without VNNI, which adds up several products in 16 bits before it widens them.

In a run of four groups, a 16-bit lane takes two products from each. Whatever the codes, its sum lies in a range of 255
times the magnitudes of those eight weights. If that fits 16 bits, a start value that centres the range makes the sum
exact. The few weights that break this bound are outliers: they are taken out, and multiplied apart.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ort_host.sdk import Array
from ort_host_numba_jit.native import Builder, Pointer, Value
from ort_host_numba_jit.steps.integer_tiles import IntegerTile, byte_pairs, shifted, widen_pairs
from ort_host_numba_jit.steps.tiles import Tile, aligned_zeros
from ort_host_numba_jit.tensors.sizes import Dim

_GROUPS = 4
_RUN = 4 * _GROUPS
_MOST_MAGNITUDE = 256
_MOST_PAIR = 128
_DEPTH_PER_OUTLIER = 32
_FEWEST_ROWS = 3  # With fewer, reading the start values costs more than they save.
_END = -1


@dataclass(frozen=True)
class RunTile(IntegerTile):
    """A panel has a row for each group, one of start values for each run, and one that makes up for all of those.

    Then come two rows for each group of outliers. The first holds the number of the group, or `_END`.
    """

    def suits(self, weights: Array) -> bool:
        """Whether these shifted weights are whole runs, with few outliers in every panel."""
        if len(weights) % _RUN:
            return False
        by_column = _has_outliers(_by_lane(weights)).sum((0, 1))
        by_panel = np.add.reduceat(by_column, range(0, len(by_column), self.width))
        return bool(by_panel.max() <= len(weights) // _DEPTH_PER_OUTLIER)

    def multiply(
        self,
        k: Builder,
        rows: Sequence[Pointer],
        depth: Sequence[tuple[Dim, Dim]],
        panel: Pointer,
        each_turn: Callable[[], None] = lambda: None,
    ) -> list[list[Value]]:
        [(groups, _)] = depth
        if len(rows) < _FEWEST_ROWS:
            products = super().multiply(k, rows, depth, panel, each_turn)
        else:
            products = self._multiply_runs(k, rows, groups, panel, each_turn)
        sums = [[k.variable(product) for product in line] for line in products]
        outliers = k.variable(panel + _outliers_row(groups) * self.width)
        with k.loop_while(lambda: outliers.value[0] != _END):
            self._accumulate(k, sums, rows, outliers.value[0], outliers.value + self.width, self.dot.add)
            outliers.value += 2 * self.width
        return [[total.value for total in line] for line in sums]

    def _multiply_runs(
        self, k: Builder, rows: Sequence[Pointer], groups: int, panel: Pointer, each_turn: Callable[[], None]
    ) -> list[list[Value]]:
        # The 16-bit sums fill the registers. Going through an address keeps the 32-bit ones out of them.
        memory = k.pointer_at(k.stack(np.int32, len(rows) * self.width).address(), np.int32)
        for row in range(len(rows)):
            (memory + row * self.width).store((panel + (_outliers_row(groups) - 1) * self.width).load(self.width))
        totals = [[memory + row * self.width + v * self.lanes for v in range(self.vectors)] for row in range(len(rows))]
        with k.loop(groups // _GROUPS) as run:
            each_turn()
            starts = self._load(panel + groups * self.width + run * self.width, np.int16)
            sums = [[k.variable(start) for start in starts] for _ in rows]
            for group in (run * _GROUPS + step for step in range(_GROUPS)):
                self._accumulate(k, sums, rows, group, panel + group * self.width, _add_narrow)
            for line, places in zip(sums, totals, strict=True):
                for partial, place in zip(line, places, strict=True):
                    place.store(place.load(self.lanes) + widen_pairs(k, partial.value))
        return [[place.load(self.lanes) for place in places] for places in totals]

    def pack(self, matrix: Array) -> Array:
        weights = np.ascontiguousarray(shifted(matrix, self.shift))
        outliers = [_list_groups(panel) for panel in self._pack_groups(_take_outliers(weights))]
        centres = 255 * _by_lane(weights).sum((-2, -1), np.int32) // 2
        starts = np.ascontiguousarray(-centres.swapaxes(1, 2), np.int16).view(np.int32)[..., 0]
        offsets = np.vstack([starts, centres.sum((0, 1), np.int32)])
        kept = np.concatenate([self._pack_groups(weights), Tile.pack(self, offsets)], axis=1)
        panels, height, width = kept.shape
        packed = aligned_zeros((panels, height + max(map(len, outliers)), width), kept.dtype)
        packed[:, :height] = kept
        for panel, listed in zip(packed, outliers, strict=True):
            panel[height:][: len(listed)] = listed
        return packed

    def unpack(self, packed: Array, shape: Sequence[int]) -> Array:
        groups = shape[0] // 4
        words = packed[:, :groups].copy()
        for panel, listed in zip(words, packed[:, _outliers_row(groups) :], strict=True):
            # Rows past the end are zeros, and so change nothing.
            np.bitwise_or.at(panel, listed[:-1:2, 0], listed[1::2])
        return super().unpack(words, shape)


def _outliers_row(groups: int) -> int:
    return groups + groups // _GROUPS + 1


def _add_narrow(k: Builder, total: Value, codes: Value, weights: Value) -> Value:
    return total + byte_pairs(k, codes, weights)


def _by_lane(weights: Array) -> Array:
    """As [runs, the 2 lanes of a column, columns, groups, the 2 weights of a pair]."""
    return weights.reshape(-1, _GROUPS, 2, 2, weights.shape[1]).transpose(0, 2, 4, 1, 3)


def _has_outliers(lanes: Array) -> Array:
    wide = lanes.astype(np.int16)
    saturates = np.abs(wide[..., 0] + wide[..., 1]).max(-1) > _MOST_PAIR
    found: Array = saturates | (np.abs(wide).sum((-2, -1), np.int16) > _MOST_MAGNITUDE)
    return found


def _take_outliers(weights: Array) -> Array:
    """Moves the largest weights of each lane to a new matrix, until the lane keeps its bounds."""
    outliers = np.zeros_like(weights)
    source, target = _by_lane(weights), _by_lane(outliers)
    lanes = np.array(np.nonzero(_has_outliers(source)))
    while lanes.size:
        largest = np.abs(source[*lanes].astype(np.int16)).reshape(-1, 2 * _GROUPS).argmax(1)
        places = (*lanes, *np.divmod(largest, 2))
        target[places], source[places] = source[places], 0
        lanes = lanes[:, _has_outliers(source[*lanes])]
    return outliers


def _list_groups(outliers: Array) -> Array:
    """The rows that end a panel. The two weights of a pair are listed apart, so that they cannot saturate."""
    halves = np.concatenate([outliers & 0x00FF00FF, outliers & ~0x00FF00FF])
    used = np.flatnonzero(halves.any(axis=1))
    rows = np.full((2 * len(used) + 1, outliers.shape[1]), _END, outliers.dtype)
    rows[:-1:2], rows[1::2] = used[:, None] % len(outliers), halves[used]
    return rows
