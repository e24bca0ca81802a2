"""Chooses the tile for matrices of 8-bit weights, and lays them out for it. They are [batch..., depth..., columns]."""

import math
from collections.abc import Sequence

import numpy as np

from ort_host.sdk import Array, DType, Record
from ort_host_numba_jit.frontend.panels import Panels, aligned_zeros
from ort_host_numba_jit.ir.arithmetic import ceil_div, round_up
from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.target import Target
from ort_host_numba_jit.ir.tiles import BytePairDot, Dot, IntegerTile, MatrixDot, NeonDot, RunTile, VnniDot, WordPairDot

_MOST_PAIR = 128  # Two weights of one sign may add up to this, since 255 * 128 < 2**15.
_SAMPLED_PANELS = 4
# What four weights in depth cost, in vector instructions for each vector of sums.
_WORD_PAIR_COST, _BYTE_PAIR_COST, _OUTLIER_COST = 4.2, 3, 3.5
_RUN_COST, _LONG_RUN_COST, _MEASURING_COST = 2.4, 4, 0.6  # Where its sum fits 16 bits, and where it does not.
_LARGE_SQUARE = 60**2  # Few runs of codes have a larger mean square.


def study(
    array: Array, target: Target, zero_point: int, batch_axes: int, is_centred: bool
) -> tuple[IntegerTile, Array]:
    """The fastest tile that is exact for any codes times these weights, and their columns' sums as it packs them."""
    fits = int(array.min()) - zero_point >= -128 and int(array.max()) - zero_point <= 127
    shift = zero_point if fits else _middle(array.dtype)
    weights = _shifted(array, shift).reshape(math.prod(array.shape[:batch_axes]), -1, array.shape[-1])
    has_matrices = target.has("i8mm") and target.lanes == 4
    dot = MatrixDot(np.dtype(np.uint8)) if has_matrices else fastest_dot(target, weights.swapaxes(0, 1))
    tile = IntegerTile.of(dot, shift, array.shape[-1], target)
    runs = RunTile(tile.rows, tile.vectors, tile.lanes, BytePairDot(np.dtype(np.uint8)), shift, is_centred)
    if isinstance(tile.dot, BytePairDot | WordPairDot) and runs.groups(weights.shape[1]) <= runs.RUN * runs.MOST_RUNS:
        tile = min(tile, runs, key=lambda candidate: _cost(candidate, weights[0]))
    return tile, weights.sum(1, np.int32).reshape(*array.shape[:batch_axes], -1)


def fastest_dot(target: Target, weights: Array) -> Dot:
    """For weights whose first axis is the depth."""
    dot = exact_dot(target)
    if not isinstance(dot, WordPairDot):
        return dot
    saturates = np.abs(np.add(weights[:-1:2], weights[1::2], dtype=np.int16)).max(initial=0) > _MOST_PAIR
    return dot if saturates else BytePairDot(np.dtype(np.uint8))


def exact_dot(target: Target) -> Dot:
    """For any weights."""
    if target.is_arm and target.has("dotprod") and target.lanes == 4:
        return NeonDot(np.dtype(np.int8))
    if not target.has({4: "ssse3", 8: "avx2", 16: "avx512bw"}[target.lanes]):
        return Dot(np.dtype(np.int16))
    if target.has("avx512vnni") or (target.has("avxvnni") and target.lanes < 16):
        return VnniDot(np.dtype(np.uint8))
    return WordPairDot(np.dtype(np.int16))


def exact_tile(target: Target, dtype: DType, columns: Dim) -> IntegerTile:
    """For any weights of a type."""
    return IntegerTile.of(exact_dot(target), _middle(dtype), columns, target)


def _middle(dtype: DType) -> int:
    return 128 * (dtype == np.uint8)


def _cost(tile: IntegerTile, matrix: Array) -> float:
    depth, columns = matrix.shape
    if not isinstance(tile, RunTile):
        return float(depth / 4 * (_WORD_PAIR_COST if isinstance(tile.dot, WordPairDot) else _BYTE_PAIR_COST))
    sample = _padded(matrix[None, :, : _SAMPLED_PANELS * tile.width], tile)
    turns = (_take_outliers(tile, sample)[:, ::2, 0] == tile.END).argmax(1).mean()
    fitting = np.mean(np.minimum(_limits(tile, _by_lane(tile, sample)) / _LARGE_SQUARE, 1))
    group = fitting * _RUN_COST + (1 - fitting) * _LONG_RUN_COST + _MEASURING_COST * tile.width / columns
    return float(tile.groups(depth) * group + _OUTLIER_COST * turns)


class IntegerPanels(Record):
    """To [batch..., panels, rows, width], with the rows that the tile describes."""

    tile: IntegerTile
    batch_axes: int = 0

    def pack(self, array: Array) -> Array:
        batch = array.shape[: self.batch_axes]
        weights = _padded(_shifted(array, self.tile.shift).reshape(math.prod(batch), -1, array.shape[-1]), self.tile)
        packed = _pack_runs(self.tile, weights) if isinstance(self.tile, RunTile) else _pack_groups(self.tile, weights)
        return packed.reshape(*batch, -1, *packed.shape[1:])

    def unpack(self, packed: Array, shape: Sequence[int]) -> Array:
        batch, depth = math.prod(shape[: self.batch_axes]), math.prod(shape[self.batch_axes : -1])
        groups, packed = self.tile.groups(depth), packed.reshape(-1, *packed.shape[-2:])
        if isinstance(self.tile, RunTile):
            outliers, packed = packed[:, self.tile.outliers_row(groups) :], packed[:, :groups].copy()
            panels, turns, columns = np.nonzero(outliers[:, 1::2])
            packed[panels, outliers[panels, 2 * turns, columns], columns] |= outliers[panels, 2 * turns + 1, columns]
        words = np.ascontiguousarray(packed.swapaxes(0, 1)).reshape(groups, -1, 1)
        weights = words.view(np.int8).swapaxes(1, 2).reshape(groups * self.tile.dot.group, batch, -1)
        return weights[:depth, :, : shape[-1]].swapaxes(0, 1).reshape(shape).astype(np.int16) + self.tile.shift


def _shifted(matrix: Array, shift: int) -> Array:
    """The weights less a number that brings all of them into the range of int8."""
    wrapped: Array = matrix - matrix.dtype.type(shift) if shift else matrix
    return wrapped.view(np.int8)


def _padded(matrices: Array, tile: IntegerTile) -> Array:
    """As one new matrix, in which zeros fill up the depth, and the columns of each to whole panels."""
    count, depth, columns = matrices.shape
    joined = np.zeros((tile.groups(depth) * tile.dot.group, count, round_up(columns, tile.width)), np.int8)
    joined[:depth, :, :columns] = matrices.swapaxes(0, 1)
    return joined.reshape(len(joined), -1)


def _pack_groups(tile: IntegerTile, weights: Array) -> Array:
    group = tile.dot.group
    words = np.stack([weights[place::group] for place in range(group)], -1)
    return Panels(tile).pack(words.view(f"i{group}")[..., 0])


def _pack_runs(tile: RunTile, weights: Array) -> Array:
    outliers, groups = _take_outliers(tile, weights), len(weights) // 4
    runs, limits_row = ceil_div(groups, tile.RUN), tile.limits_row(groups)
    packed = aligned_zeros((len(outliers), tile.outliers_row(groups) + outliers.shape[1], tile.width), tile.dtype)
    packed[:, :groups], packed[:, tile.outliers_row(groups) :] = _pack_groups(tile, weights), outliers
    lanes = _by_lane(tile, weights)
    if tile.is_centred:
        sums = np.ascontiguousarray(lanes.sum((1, 3), np.int16).swapaxes(1, 2)).view(np.int32)[..., 0]
        packed[:, groups:limits_row] = Panels(tile).pack(np.vstack([weights.sum(0, np.int32), sums]))
    packed.reshape(len(packed), -1)[:, limits_row * tile.width :][:, :runs] = _limits(tile, lanes)
    return packed


def _by_lane(tile: RunTile, weights: Array) -> Array:
    """As [runs, groups, the 2 lanes of a column, the 2 weights of a pair, columns]."""
    return np.pad(weights, [(0, -len(weights) % (4 * tile.RUN)), (0, 0)]).reshape(-1, tile.RUN, 2, 2, weights.shape[1])


def _limits(tile: RunTile, lanes: Array) -> Array:
    """For each panel and run."""
    squares = np.square(lanes, dtype=np.int16).sum((1, 3), np.int32).reshape(len(lanes), 2, -1, tile.width).max((1, 3))
    limits: Array = np.iinfo(np.int16).max ** 2 // (2 * tile.RUN * np.maximum(squares.T, 1))
    return limits


def _take_outliers(tile: RunTile, weights: Array) -> Array:
    """Clears the larger weight of each pair that could saturate, and gives the rows that end each panel."""
    pairs, columns = np.nonzero(np.abs(np.add(weights[::2], weights[1::2], dtype=np.int16)) > _MOST_PAIR)
    first, second = (np.abs(weights[2 * pairs + place, columns].astype(np.int16)) for place in (0, 1))
    depths, groups = 2 * pairs + (second > first), len(weights) // 4
    # Each vector has a list of its own, of the groups in which it has outliers.
    is_listed = np.zeros((weights.shape[1] // tile.lanes, groups), bool)
    is_listed[columns // tile.lanes, depths // 4] = True
    turns = is_listed.cumsum(1).reshape(-1, tile.vectors, groups) - 1
    ends, (panels, places) = turns[..., -1].max(1) + 1, np.divmod(columns, tile.width)
    rows = np.zeros((len(turns), 2 * ends.max() + 1, tile.width), tile.dtype)
    rows[np.arange(len(rows)), 2 * ends] = tile.END
    turn = turns[panels, places // tile.lanes, depths // 4]
    rows.reshape(*rows.shape[:2], tile.vectors, -1)[panels, 2 * turn, places // tile.lanes] = depths[:, None] // 4
    rows.view(np.int8)[panels, 2 * turn + 1, 4 * places + depths % 4] = weights[depths, columns]
    weights[depths, columns] = 0
    return rows
