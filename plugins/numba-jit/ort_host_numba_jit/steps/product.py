"""Matrix products. A convolution is one whose left operand is a view of overlapping windows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ort_host_numba_jit.native import Builder, Pointer, Target, Value
from ort_host_numba_jit.steps.loops import Odometer, share, unravel, write_row
from ort_host_numba_jit.steps.step import FusingStep
from ort_host_numba_jit.steps.tiles import Tile
from ort_host_numba_jit.tensors.sizes import Dim, ceil_div, is_fixed, maximum, minimum
from ort_host_numba_jit.tensors.views import View, merge_axes

_BLOCK_BYTES = 128 << 10  # A block of panels, and the next one that is being fetched, stay in the second-level cache.
_BLOCK_COLUMNS = 384
_TILES_PER_CHUNK = 32
_UNITS_PER_THREAD = 16


@dataclass(frozen=True, eq=False)
class Product(FusingStep):
    """The result is [batch..., rows..., columns], and `left` is [batch..., rows..., depth...].

    `right` is [batch..., panels, depth, width] if `is_packed`, and otherwise [batch..., depth, columns].
    A unit is a chunk of the rows times a block of the panels.
    """

    left: View
    right: View
    tile: Tile
    is_packed: bool
    batch_axes: int = 0
    chunks: Dim = 1
    blocks: Dim = 1

    @property
    def _batch(self) -> Sequence[Dim]:
        return self.result.out.shape[: self.batch_axes]

    @property
    def _rows(self) -> Sequence[Dim]:
        return self.result.out.shape[self.batch_axes : -1]

    @property
    def _depth(self) -> Dim:
        return self.right.shape[-2]

    @property
    def _panels(self) -> Dim:
        return ceil_div(self.result.out.shape[-1], self.tile.width)

    @property
    def _block_columns(self) -> int:
        return _BLOCK_COLUMNS // self.tile.width * self.tile.width

    @property
    def units(self) -> Dim:
        return math.prod(self._batch) * self.chunks * self.blocks

    @property
    def cycles(self) -> Dim:
        # Loading the weights takes about as long as using them for three more rows.
        loads = math.prod(self._batch) * (math.prod(self._rows) + 3)
        return loads * self._panels * self.tile.vectors * (self._depth // 2 + 4)

    @property
    def local_bytes(self) -> Dim:
        packed = 0 if self.is_packed else ceil_div(self._panels, self.blocks) * self._depth * self.tile.width
        return 4 * (self.tile.rows * self._block_columns + packed)

    def finish(self, target: Target, threads: int) -> Self:
        [left] = merge_axes([self.left], self.result.out.rank - 1)
        left = left if left.rank >= self.result.out.rank else left.insert(left.rank)
        left, *views = merge_axes([left, *self.result.views], self.batch_axes, self.result.out.rank - 1)
        wanted = ceil_div(1 if threads == 1 else _UNITS_PER_THREAD * threads, math.prod(self._batch))
        fitting = maximum(_BLOCK_BYTES // (4 * self.tile.width * self._depth), 1)
        blocks = ceil_div(self._panels, minimum(fitting, self._block_columns // self.tile.width))
        tiles = ceil_div(math.prod(self._rows), self.tile.rows)
        chunks = maximum(ceil_div(tiles, _TILES_PER_CHUNK), minimum(tiles // 8, ceil_div(wanted, blocks)))
        blocks = maximum(blocks, minimum(self._panels, ceil_div(wanted, chunks)))
        return replace(self, result=self.result.with_views(views), left=left, chunks=chunks, blocks=blocks)

    def emit(self, k: Builder, unit: Value) -> None:
        tile, total, columns = self.tile, math.prod(self._rows), self.result.out.shape[-1]
        *batch, chunk, block = unravel(unit, [*self._batch, self.chunks, self.blocks])
        first_panel, last_panel = share(block, self.blocks, self._panels)
        first_tile, last_tile = share(chunk, self.chunks, ceil_div(total, tile.rows))
        panel_count, start = last_panel - first_panel, first_panel * tile.width
        count = panel_count * tile.width
        if not (is_fixed(columns) and columns % tile.width == 0):
            count = minimum(count, columns - start)
        sums = k.local(tile.dtype)
        panels = self._prepare(k, batch, first_panel, last_panel, sums + tile.rows * self._block_columns)
        prefetch = self._prefetcher(k, panels + panel_count * self._depth * tile.width, last_tile - first_tile)
        depth = list(zip(self.left.shape, self.left.strides, strict=True))[self.result.out.rank - 1 :]
        reading, writing = (Odometer(k, self._rows, first_tile * tile.rows) for _ in range(2))

        with k.loop(first_tile, last_tile) as number:
            height = minimum(total - number * tile.rows, tile.rows)

            def multiply(lines: int) -> None:
                rows = row_pointers(k, lines, height, lambda: self.left.at([*batch, *reading.next()]))
                with k.loop(panel_count) as panel:
                    products = tile.multiply(k, rows, depth, panels + panel * self._depth * tile.width, prefetch)
                    tile.store(products, sums + panel * tile.width, self._block_columns)

            tile.for_each_height(k, height, total, multiply)
            with k.loop(height) as line:
                row = sums + line * self._block_columns - start
                write_row(k, self.result, [*batch, *writing.next()], start, count, lambda span: span.load(row))

    def _prepare(self, k: Builder, batch: Sequence[Dim], first: Dim, last: Dim, spare: Pointer) -> Pointer:
        """Where a block's panels are."""
        if self.is_packed:
            return self.right.at([*batch, first])
        self.tile.emit_pack(k, self.right, batch, first, last, spare)
        return spare

    def _prefetcher(self, k: Builder, following: Pointer, tiles: Dim) -> Callable[[], None]:
        """Fetches the next block of weights evenly while this one is used, so that memory and arithmetic overlap."""
        if not self.is_packed or is_fixed(self.blocks, 1) or is_fixed(math.prod(self._rows), 1):
            return lambda: None
        ahead = k.variable(following.cast(np.uint8))
        step = minimum(ceil_div(16 * self.tile.width // self.tile.vectors, tiles), 64)

        def prefetch() -> None:
            for _ in range(self.tile.vectors):
                k.prefetch(ahead.value, locality=2)
                ahead.value += step

        return prefetch


def row_pointers(k: Builder, lines: int, height: Dim, next_row: Callable[[], Pointer]) -> list[Pointer]:
    """Where each row of a tile starts. Those past `height` do not exist, and repeat the first."""
    rows = [next_row() for _ in range(lines)]
    addresses = [k.where(line < height, row.address(), rows[0].address()) for line, row in enumerate(rows[1:], 1)]
    return [rows[0], *(k.pointer_at(address, rows[0].dtype) for address in addresses)]
