"""Products with weights of a few bits, which have a scale and a zero point for each block of their depth."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from ort_host.sdk import Record
from ort_host_numba_jit.ir.arithmetic import product
from ort_host_numba_jit.ir.steps import BlockProduct, Blocks, ThinBlockProduct
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.indices import minimum, unravel
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import write_row
from ort_host_numba_jit.kernels.operands import Tensor
from ort_host_numba_jit.kernels.product import ProductKernel
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value

_PREFETCH_BYTES = 2048


class BlockReader(Record):
    """`Blocks` in a kernel."""

    words: Tensor
    scales: Tensor
    zero_points: Tensor | None
    bits: int
    count: Index
    words_per_block: int

    @classmethod
    def of(cls, blocks: Blocks, a: Arguments) -> Self:
        count, rows = int(blocks.scales.shape[1]), int(blocks.words.shape[1])
        words, scales, *zero_points = (a.tensor(view, compiled_in=2) for view in blocks.views)
        return cls(words, scales, next(iter(zero_points), None), blocks.bits, a.size(count), rows // count)

    @property
    def codes_per_word(self) -> int:
        return 8 * self.words.dtype.itemsize // self.bits

    def zero_point(self, k: Builder, panel: Index, block: Value, column: Index) -> Value:
        if self.zero_points is None:
            return k.constant(2 ** (self.bits - 1), np.float32)
        return load_zero_points(k, self.zero_points.below([panel]), block, column, self.bits)

    def steps(self, k: Builder, index: Sequence[Index], zero_point: Value) -> Iterator[Value]:
        """Each code of a word less the zero point, exactly. A code is masked where it lies, which saves a shift."""
        source, last = self.words.at(index), (self.codes_per_word - 1) * self.bits
        k.prefetch(source.cast(np.uint8) + _PREFETCH_BYTES)
        word = source.load(k.target.lanes)
        for shift in range(0, last, self.bits):
            code = word & ((2**self.bits - 1) << shift)
            yield k.fma(code.astype(np.float32), 2.0**-shift, -zero_point)
        yield (word.astype(np.uint32) >> last).astype(np.int32).astype(np.float32) - zero_point

    def expand(self, k: Builder, panel: Index, width: int, out: Pointer) -> None:
        """Writes a panel in float32."""
        lanes = k.target.lanes
        with k.loop(self.count) as block, k.loop(0, width, lanes) as column:
            scale = self.scales.at([panel, block, column]).load(lanes)
            zero_point = self.zero_point(k, panel, block, column)
            with k.loop(block * self.words_per_block, (block + 1) * self.words_per_block) as row:
                first = out + row * self.codes_per_word * width + column
                for number, steps in enumerate(self.steps(k, [panel, row, column], zero_point)):
                    (first + number * width).store(steps * scale)

    def multiply(self, k: Builder, rows: Sequence[Pointer], panel: Index, width: int, totals: Pointer) -> None:
        """Writes a few contiguous rows times a panel, which it expands in registers."""
        lanes = k.target.lanes
        totals.store(k.constant(0, np.float32, len(rows) * width))
        with k.loop(self.count) as block, k.loop(0, width, lanes) as column:
            scale = self.scales.at([panel, block, column]).load(lanes)
            for row, partial in enumerate(self._block_sums(k, rows, panel, block, column)):
                total = totals + row * width + column
                total.store(k.fma(partial, scale, total.load(lanes)))

    def _block_sums(
        self, k: Builder, rows: Sequence[Pointer], panel: Index, block: Value, column: Index
    ) -> list[Value]:
        """One vector of each row times a block, before its scale."""
        zero_point = self.zero_point(k, panel, block, column)
        # Several sums take turns, so that an addition need not wait for the one before it.
        ways = max(4 // len(rows), 1)
        sums = [[k.variable(k.constant(0, np.float32, k.target.lanes)) for _ in range(ways)] for _ in rows]
        with k.loop(block * self.words_per_block, (block + 1) * self.words_per_block) as position:
            for number, steps in enumerate(self.steps(k, [panel, position, column], zero_point)):
                for row, totals in zip(rows, sums, strict=True):
                    factor = (row + position * self.codes_per_word)[number]
                    totals[number % ways].value = k.fma(factor, steps, totals[number % ways].value)
        return [sum((total.value for total in others), first.value) for first, *others in sums]


def load_zero_points(k: Builder, panel: Tensor, block: Value, column: Index, bits: int) -> Value:
    """A vector of them in float32."""
    lanes, per_byte = k.target.lanes, 8 // bits
    if panel.dtype != np.uint8:
        return panel.at([block, column]).load(lanes).astype(np.float32)
    packed = panel.at([block // per_byte, column]).load(lanes).astype(np.int32)
    code: Value = (packed >> (block & (per_byte - 1)).astype(np.int32) * bits) & (2**bits - 1)
    return code.astype(np.float32)


@emits(BlockProduct)
class BlockProductKernel(ProductKernel):
    def __init__(self, step: BlockProduct, a: Arguments) -> None:
        super().__init__(step, a)
        self.weights = BlockReader.of(step.weights, a)

    def _prepare(self, k: Builder, batch: Sequence[Index], first: Index, last: Index) -> Pointer:
        assert self.packing
        tile, spare = self.packing
        with k.loop(first, last) as panel:
            self.weights.expand(k, panel, tile.width, spare + (panel - first) * self.panel_rows * tile.width)
        return spare


@emits(ThinBlockProduct)
class ThinBlockProductKernel:
    """A unit is a panel."""

    def __init__(self, step: ThinBlockProduct, a: Arguments) -> None:
        *rows, columns = step.result.out.shape
        panels = step.weights.words.shape[0] * step.is_wanted
        a.divide([panels], panels * step.tile.vectors * step.weights.depth)
        self.rows, self.columns, self.tile = [*map(int, rows)], a.row_length(columns), step.tile
        self.sink, self.left, self.weights = a.sink(step.result), a.tensor(step.left), BlockReader.of(step.weights, a)

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        [panel], width, count = unit, self.tile.width, product(self.rows)
        totals, start = k.stack(np.float32, count * width), panel * width
        self.weights.multiply(k, [self.left.at(unravel(row, self.rows)) for row in range(count)], panel, width, totals)
        with k.loop(count) as line:
            sums = totals + line * width - start
            length = minimum(width, self.columns - start)
            write_row(k, self.sink, unravel(line, self.rows), start, length, lambda strip: strip.load(sums))
