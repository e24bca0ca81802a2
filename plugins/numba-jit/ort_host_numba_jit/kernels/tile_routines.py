"""The innermost loops of all products, as routines that are compiled once and called by many kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ort_host.sdk import DType, Record
from ort_host_numba_jit.ir.arithmetic import ceil_div, is_fixed
from ort_host_numba_jit.ir.sizes import Dim, at_least, is_multiple
from ort_host_numba_jit.ir.target import Target
from ort_host_numba_jit.ir.tiles import MOST_ROWS, IntegerTile, RunTile, Tile
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.indices import how_many, minimum
from ort_host_numba_jit.kernels.integer_tiles import multiply_code_tile
from ort_host_numba_jit.kernels.run_tiles import RunRows
from ort_host_numba_jit.kernels.tiles import UNROLL, multiply_tile, store_tile
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value
from ort_host_numba_jit.llvm.builder import CACHE_LINE
from ort_host_numba_jit.llvm.objects import module_of

FEWEST_WIDENED_TILES = 8
_FETCHED_BYTES = 2 * CACHE_LINE  # Processors fetch lines in pairs.
_MANY_SUMS = 24
_MANY_TILES = 64  # Beside them, the rows that the last one lacks cost nothing.


class _Word(IntEnum):
    """A routine's `args`. Its `bases` are the size and the stride of each summed axis."""

    PANEL = 0
    OUT = 1
    PITCH = 2
    LENGTH = 3
    """Of the first summed axis."""
    COUNT = 4
    PANEL_STEP = 5
    ROW_STEP = 6
    OUT_STEP = 7
    AHEAD = 8
    AHEAD_STEP = 9
    CENTRE = 10
    COPY = 11
    ROWS = 12


class Series(NamedTuple):
    """Several products in one call: how many, and how far the panel, the rows and the sums move on after each."""

    length: Index = 1
    panel_step: Index = 0
    row_step: Index = 0
    """Always 0 for a `RunTile`, which measures its rows once."""
    out_step: Index = 0


class Widened(NamedTuple):
    """Widening weights of half precision takes turns from the multiplications.

    So the first of several `tiles` leaves them in `panels` as float32, and the other whole ones read those.
    """

    panels: Pointer
    tile: Value
    tiles: Index


class _Routine(Record):
    """Multiplies `height` rows by a panel and stores the sums, for each of a series."""

    tile: Tile
    height: int
    weights: DType
    outer_axes: int
    length: int | None
    """Of the last summed axis, if that is compiled in."""
    unroll: int
    is_unrolled_evenly: bool
    is_contiguous: bool
    prefetches: bool
    copies: bool = False

    def emit(self, k: Builder) -> None:
        first, out, pitch, length, count, panel_step, row_step, out_step, start, step, centre, copy = (
            k.args[word] for word in range(_Word.ROWS)
        )
        sizes = [length, *(k.bases[2 * axis] for axis in range(1, self.outer_axes + 1))]
        *outer, (length, stride) = ((size, k.bases[2 * axis + 1]) for axis, size in enumerate(sizes))
        length.factor = self.unroll if self.is_unrolled_evenly else 1
        ahead = k.variable(k.pointer_at(start, np.uint8))
        own_step = minimum(how_many(step * self.height, self.tile.rows), _FETCHED_BYTES) if self.prefetches else 0

        def prefetch() -> None:
            for _ in range(_fetches_per_turn(self.tile, self.unroll) if self.prefetches else 0):
                k.prefetch(ahead.value, locality=2)
                ahead.value += own_step

        rows = [k.pointer_at(k.args[_Word.ROWS + row], self.tile.dtype) for row in range(self.height)]
        runs = RunRows(k, self.tile, rows, length, prefetch, centre) if isinstance(self.tile, RunTile) else None
        with k.loop(count) as number:
            panel = k.pointer_at(first, self.weights) + number * panel_step
            outs = [k.pointer_at(out, self.tile.dtype) + (row * pitch + number * out_step) for row in range(len(rows))]
            moved = [row + number * row_step for row in rows]
            depth = [*outer, (self.length or length, 1 if self.is_contiguous else stride)]
            if runs:
                runs.multiply(panel, outs)
            elif isinstance(self.tile, IntegerTile):
                store_tile(outs, multiply_code_tile(k, self.tile, moved, depth, panel, prefetch))
            else:
                widened = k.pointer_at(copy, self.tile.dtype) + number * panel_step if self.copies else None
                store_tile(outs, multiply_tile(k, self.tile, moved, depth, panel, prefetch, widened, self.unroll))
        k.args[_Word.AHEAD] = ahead.value.address()


class TileProduct:
    """How a kernel multiplies tiles. What sets one product apart from another stays out of that kernel's code.

    The product has `rows` in all, or any number for None. `depth` has the size of each summed axis, and the stride of
    a row along it. One that `is_rare` gets the code that compiles soonest.
    """

    def __init__(
        self,
        a: Arguments,
        tile: Tile,
        rows: Dim | None,
        depth: Sequence[tuple[Dim, Dim]],
        weights: DType,
        *,
        prefetches: bool = False,
        widens: bool = False,
        is_rare: bool = False,
    ) -> None:
        (length, stride), unroll = depth[-1], 1 if is_rare else _unroll(tile, a.target)

        def routine(height: int) -> _Routine:
            own = UNROLL if height == 1 and unroll > 1 else unroll
            fixed, is_even = length if is_fixed(length) and length < own else None, own > 1 and is_multiple(length, own)
            shape = len(depth) - 1, fixed, own, is_even, is_fixed(stride, 1)
            return _Routine(tile, height, weights, *shape, prefetches and height > 1)

        heights = _heights(tile, rows)
        routines = {height: module_of(routine(height), a.target) for height in heights}
        chosen = [min((h for h in heights if h >= lines), default=heights[-1]) for lines in range(1, tile.rows + 1)]
        self._rows = a.argument(tile.rows)
        turn_bytes = unroll * tile.width * weights.itemsize
        self._fetched = a.argument(tile.rows * turn_bytes // _fetches_per_turn(tile, unroll))
        whole = routine(tile.rows)
        widening = [replace(whole, copies=True), replace(whole, weights=tile.dtype)] if widens else []
        self._routines = a.table([*map(routines.__getitem__, chosen), *(module_of(r, a.target) for r in widening)])
        self._depth = a.table([size for axis in depth for size in axis])
        self._length = a.argument(depth[0][0])
        self._words = a.stack(np.int64, _Word.ROWS + MOST_ROWS)

    def __repr__(self) -> str:
        return repr(vars(self))

    def prefetch(self, following: Pointer, rows: Index) -> None:
        """Fetches as many weights as the next `rows` read while they do, so that memory and arithmetic overlap.

        Each tile's part goes by its height, or a low one would wait for memory while the others leave it idle.
        """
        self._words[_Word.AHEAD] = following.address()
        self._words[_Word.AHEAD_STEP] = how_many(self._fetched, rows)

    def centre_on(self, code: Value) -> None:
        """For a tile that `is_centred`."""
        self._words[_Word.CENTRE] = code.astype(np.int64)

    def __call__(
        self,
        k: Builder,
        height: Index,
        row_at: Callable[[Value], Pointer],
        panel: Pointer,
        out: Pointer,
        pitch: Index,
        series: Series = Series(),  # noqa: B008
        length: Index | None = None,
        widened: Widened | None = None,
    ) -> None:
        """Asks `row_at` for each of up to a tile's rows in turn. It may store sums for the whole tile.

        `length` cuts the first summed axis short.
        """
        words, address, choice = self._words, panel.address(), height - 1
        if widened:
            words[_Word.COPY] = widened.panels.address()
            pays = (k.variable(widened.tiles).value >= FEWEST_WIDENED_TILES) & (height == self._rows)
            address = k.where(pays & (widened.tile > 0), widened.panels.address(), address)
            choice = k.where(pays, self._rows + minimum(widened.tile, 1), choice)
        given = [address, out.address(), pitch, self._length if length is None else length, *series]
        for position, word in enumerate(given):
            words[position] = word
        with k.loop(height) as line:
            words[_Word.ROWS + line] = row_at(line).address()
        with k.loop(height, self._rows) as line:
            words[_Word.ROWS + line] = words[_Word.ROWS]
        k.call(self._routines[choice], words, self._depth)


def _unroll(tile: Tile, target: Target) -> int:
    """A step of a large tile is long enough to hide most of the loop's own cost. Arm loads for four steps at once."""
    if isinstance(tile, IntegerTile):
        return 1
    return UNROLL // 2 if target.is_x86 and tile.rows * tile.vectors >= _MANY_SUMS else UNROLL


def _fetches_per_turn(tile: Tile, unroll: int) -> int:
    if isinstance(tile, IntegerTile):
        return 1
    return max(ceil_div(tile.vectors * unroll, UNROLL), unroll * tile.width * tile.dtype.itemsize // _FETCHED_BYTES)


def _heights(tile: Tile, rows: Dim | None) -> list[int]:
    """The few heights that a product with this many rows has routines for."""
    if rows is None:
        return sorted({1, *range(2, tile.rows, 2), tile.rows})
    if at_least(rows, _MANY_TILES * tile.rows):
        return [tile.rows]
    if is_fixed(rows):
        return sorted({min(rows, tile.rows), rows % tile.rows} - {0})
    return sorted({*range(2, tile.rows, 2), tile.rows, *([] if at_least(rows, 2) else [1])})
