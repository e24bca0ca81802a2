"""Products so shallow that calling a routine, storing its sums and loading them again would take much of the time."""

from collections.abc import Sequence

import numpy as np

from ort_host_numba_jit.ir.arithmetic import ceil_div, is_fixed, product
from ort_host_numba_jit.ir.sizes import is_multiple
from ort_host_numba_jit.ir.steps import ShallowProduct
from ort_host_numba_jit.ir.tiles import IntegerTile
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.indices import IndexCounter, minimum, quotient, share
from ort_host_numba_jit.kernels.integer_tiles import multiply_code_tile
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import Row, Strip
from ort_host_numba_jit.kernels.tiles import UNROLL, multiply_tile
from ort_host_numba_jit.llvm import Builder, Index, Value
from ort_host_numba_jit.llvm.builder import CACHE_LINE
from ort_host_numba_jit.llvm.values import joined


@emits(ShallowProduct)
class ShallowProductKernel:
    """A tile stays within the last axis of the rows. Where that ends, it repeats its last row."""

    def __init__(self, step: ShallowProduct, a: Arguments) -> None:
        tile, kept, depth = step.tile, step.result.out.rank - 1, step.tile_depth
        assert depth is not None
        *_, self.chunks, self.blocks = a.divide([*step.batch, step.chunks, step.blocks], step.cycles)
        self.tile, self.sink, self.right = tile, a.sink(step.result), a.tensor(step.right)
        self.left = a.tensor(step.left.transpose(range(kept)).insert(kept))
        self.rows, self.has_whole_tiles = a.sizes(step.rows), is_multiple(step.rows[-1], tile.rows)
        self.panels, self.last_columns = a.size(step.panels), (int(step.result.out.shape[-1]) - 1) % tile.width + 1
        self.depth = [(a.size(size), a.size(stride)) for size, stride in depth]
        if is_fixed(length := depth[-1][0]) and length < UNROLL:
            self.depth[-1] = length, self.depth[-1][1]

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        tile, (*batch, chunk, block), (*outer, length) = self.tile, unit, self.rows
        grid = [*outer, ceil_div(length, tile.rows)]
        first, last = share(chunk, self.chunks, product(grid))
        fetched = minimum(quotient(tile.width * self.right.start.dtype.itemsize, last - first) + 1, CACHE_LINE)
        with k.loop(*share(block, self.blocks, self.panels)) as panel:
            position, weights = IndexCounter(k, grid, first), self.right.at([*batch, panel])
            ahead = k.variable(self.right.at([*batch, panel + 1]).cast(np.uint8))

            def prefetch() -> None:
                k.prefetch(ahead.value, locality=2)
                ahead.value += fetched

            with k.loop(first, last):
                *index, number = position.next()
                lines = [number * tile.rows + line for line in range(tile.rows)]
                places = [[*batch, *index, n if self.has_whole_tiles else minimum(n, length - 1)] for n in lines]
                rows = [self.left.at(place).cast(tile.dtype) for place in places]
                if isinstance(tile, IntegerTile):
                    sums = multiply_code_tile(k, tile, rows, self.depth, weights, prefetch)
                else:
                    sums = multiply_tile(k, tile, rows, self.depth, weights, prefetch, unroll=1)
                self._finish(k, places, panel, sums)

    def _finish(
        self, k: Builder, places: Sequence[Sequence[Index]], panel: Value, sums: Sequence[Sequence[Value]]
    ) -> None:
        def write(count: int) -> None:
            for place, vectors in zip(places, sums, strict=True):
                self._write(k, place, panel * self.tile.width, count, vectors)

        if is_fixed(self.panels, 1) or self.last_columns == self.tile.width:
            write(self.last_columns)
            return
        with k.when(panel + 1 < self.panels):
            write(self.tile.width)
        with k.otherwise():
            write(self.last_columns)

    def _write(self, k: Builder, place: Sequence[Index], column: Value, count: int, sums: Sequence[Value]) -> None:
        """In strips as wide as can be, since bytes are then narrowed at less cost. LLVM needs powers of two."""
        out, epilogue, lanes = self.sink.out.at(place), Row(k, self.sink.epilogue, place), self.tile.lanes
        while count > 0:
            width = 1 << count.bit_length() - 1
            is_masked = width < min(count, lanes)
            strip = Strip(k, column, lanes, k.first_lanes(count, lanes)) if is_masked else Strip(k, column, width)
            used = ceil_div(strip.lanes, lanes)
            strip.store(out, epilogue(strip, joined(sums[:used]).shuffle(range(strip.lanes))))
            column, count, sums = column + strip.lanes, count - strip.lanes, sums[used:]
