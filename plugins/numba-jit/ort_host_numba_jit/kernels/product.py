"""Matrix products, of floats or of 8-bit integers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np

from ort_host_numba_jit.ir import sizes
from ort_host_numba_jit.ir.arithmetic import ceil_div, is_fixed, product, round_up
from ort_host_numba_jit.ir.steps import Product
from ort_host_numba_jit.ir.tiles import IntegerTile
from ort_host_numba_jit.ir.types import HALVES
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.code_packing import RowCopier, pack_code_panels
from ort_host_numba_jit.kernels.indices import IndexCounter, how_many, minimum, share, unravel
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import Strip, write_row
from ort_host_numba_jit.kernels.row_products import RowProduct
from ort_host_numba_jit.kernels.tile_routines import FEWEST_WIDENED_TILES, Series, TileProduct, Widened
from ort_host_numba_jit.kernels.tiles import UNROLL, pack_panels
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value


@emits(Product)
class ProductKernel:
    def __init__(self, step: Product, a: Arguments) -> None:
        tile, rows, kept = step.tile, product(step.rows), step.result.out.rank - 1
        a.divide([*step.batch, step.chunks * step.blocks], step.cycles)
        depth, self.copier = step.tile_depth, None
        if depth is None:
            assert isinstance(tile, IntegerTile)
            self.copier = RowCopier(tile, step.left_depth, a)
            depth = [(tile.groups(product(step.left.shape[kept:])), 1)]
        weights = step.right.buffer.dtype if step.is_packed else tile.panel_dtype
        widens = weights in HALVES and not (is_fixed(rows) and rows < FEWEST_WIDENED_TILES * tile.rows)
        self.height, self.width = a.argument(tile.rows), a.argument(tile.width)
        self.width.factor = tile.lanes
        self.multiply = TileProduct(a, tile, rows, depth, weights, prefetches=step.is_packed, widens=widens)
        self.sink, self.right = a.sink(step.result), a.tensor(step.right)
        self.left = a.tensor(step.left.transpose(range(kept)).insert(kept))
        self.dot = tile.dot if isinstance(tile, IntegerTile) else None
        self.centre = a.tensor(step.centre.insert(0)) if step.centre else None
        self.rows, self.columns = a.sizes(step.rows), a.row_length(step.result.out.shape[-1])
        self.chunks = a.argument(step.chunks)
        self.blocks = a.size(step.blocks) if is_fixed(self.columns) else a.argument(step.blocks)
        self.panel_rows, pitch = a.argument(step.depth), step.most_panels_per_block * tile.width
        self.pitch, self.sums = a.argument(pitch), a.local(tile.dtype, tile.rows * pitch)
        self.slabs = _Slabs(step, a) if step.slabs > 1 else None
        block = ceil_div(step.panels, step.blocks) * step.depth * tile.width
        self.packing = None if step.is_packed else (tile, a.local(weights, block))
        self.depth = 0 if step.is_packed else a.row_length(step.right.shape[-2])
        self.widened = a.local(tile.dtype, block) if widens else None
        self.one_row = RowProduct(step, a) if step.may_be_one_row else None

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        (*batch, part), total, width = unit, product(self.rows), self.width
        chunk, block = unravel(part, [self.chunks, self.blocks])
        first_panel, last_panel = share(block, self.blocks, how_many(self.columns, width))
        first_tile, last_tile = share(chunk, self.chunks, how_many(total, self.height))
        panel_count, start = last_panel - first_panel, first_panel * width
        count = self.columns if is_fixed(self.blocks, 1) else minimum(panel_count * width, self.columns - start)
        panels = self._prepare(k, batch, first_panel, last_panel)
        if self.centre and self.dot:
            centre = self.centre.start.load()
            self.multiply.centre_on(centre.astype(np.int32) + self.dot.offset_of(centre.dtype))
        series = Series(panel_count, self.panel_rows * width, 0, width)
        with self.slabs.each(k) if self.slabs else nullcontext(_Slab(self.panel_rows)) as slab:
            weights = panels + slab.first_row * width
            own_rows = minimum(last_tile * self.height, total) - first_tile * self.height
            self.multiply.prefetch(weights + panel_count * slab.rows * width, own_rows)
            reading, writing = (IndexCounter(k, self.rows, first_tile * self.height) for _ in range(2))

            def row_at(line: Value) -> Pointer:
                row = self.left.at([*batch, *reading.next()]) + slab.offset
                return self.copier.copy(k, row, line) if self.copier else row

            with k.loop(first_tile, last_tile) as number:
                height = minimum(total - number * self.height, self.height)
                widened = Widened(self.widened, number - first_tile, last_tile - first_tile) if self.widened else None
                with k.when(self._has_tiles):
                    self.multiply(k, height, row_at, weights, self.sums, self.pitch, series, slab.length, widened)
                if self.one_row:
                    with k.otherwise():
                        self.one_row(k, self.left.at(batch), self.right.at([*batch, 0, start]), self.sums, count)
                if self.slabs:
                    self.slabs.add_up(k, slab, number - first_tile, self.sums, self.pitch)
                with k.when(slab.is_last), k.loop(height) as line:
                    self._write(k, [*batch, *writing.next()], self.sums + line * self.pitch - start, start, count)

    @property
    def _has_tiles(self) -> Value | bool:
        return product(self.rows) != 1 if self.one_row else True

    def _write(self, k: Builder, index: Sequence[Index], sums: Pointer, start: Index, count: Index) -> None:
        """Meanwhile it fetches the rows that the next tile's epilogue touches, which then arrive during its product."""
        tensors = self.sink.tensors if self.rows and not self.dot else []
        dense = [each for each in tensors if is_fixed(each.strides[-1], 1) and not is_fixed(each.strides[-2], 0)]
        following = [each.at([*index[:-1], index[-1] + self.height]) for each in dense]

        def read(strip: Strip) -> Value:
            strip.prefetch(following)
            return strip.load(sums)

        write_row(k, self.sink, index, start, count, read)

    def _prepare(self, k: Builder, batch: Sequence[Index], first: Index, last: Index) -> Pointer:
        """Where a block's panels are."""
        if self.packing is None:
            return self.right.at([*batch, first])
        (tile, spare), matrix, shape = self.packing, self.right.below(batch), (self.depth, self.columns)
        with k.when(self._has_tiles):
            if isinstance(tile, IntegerTile):
                pack_code_panels(k, tile, matrix, shape, [first, last], spare)
            else:
                pack_panels(k, tile, matrix, shape, [first, last], spare)
        return spare


class _Slab(NamedTuple):
    """Some rows of a panel. In a row of the left operand they start at `offset`, and its first axis has `length`."""

    rows: Index
    first_row: Index = 0
    offset: Index = 0
    length: Index | None = None
    is_last: Value | bool = True


class _Slabs:
    """Keeps the sums of a chunk from one slab to the next."""

    def __init__(self, step: Product, a: Arguments) -> None:
        axis, self.tile = step.result.out.rank - 1, step.tile
        size = int(step.left.shape[axis])
        length = round_up(ceil_div(size, step.slabs), UNROLL if axis == step.left.rank - 1 else 1)
        self.size, self.length, self.stride = map(a.argument, (size, length, step.left.strides[axis]))
        self.rows_per_place = a.size(step.depth // size)
        tiles = ceil_div(ceil_div(product(step.rows), self.tile.rows), sizes.maximum(step.chunks, 1))
        self.totals = a.local(self.tile.dtype, tiles * self.tile.rows * self.tile.width)

    def __repr__(self) -> str:
        return repr(vars(self))

    @contextmanager
    def each(self, k: Builder) -> Iterator[_Slab]:
        with k.loop(0, self.size, self.length) as first:
            length = minimum(self.size - first, self.length)
            rows, is_last = self.rows_per_place, first + length == self.size
            yield _Slab(length * rows, first * rows, first * self.stride, length, is_last)

    def add_up(self, k: Builder, slab: _Slab, number: Value, sums: Pointer, pitch: Index) -> None:
        """Adds to a tile's sums those of the slabs before."""
        width = self.tile.width
        with k.loop(self.tile.rows) as line:
            row, kept = sums + line * pitch, self.totals + (number * self.tile.rows + line) * width
            with k.when(slab.first_row != 0):
                row.store(row.load(width) + kept.load(width))
            kept.store(row.load(width))
