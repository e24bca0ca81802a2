"""Products with weights of a few bits in integers, for which each block of the other operand is rounded to 8 bits."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from ort_host.sdk import DType, Record
from ort_host_numba_jit.ir.arithmetic import ceil_div, is_fixed, product
from ort_host_numba_jit.ir.sizes import at_least
from ort_host_numba_jit.ir.steps import IntegerBlockProduct, QuantizeBlocks
from ort_host_numba_jit.ir.tiles import BytePairDot, Dot, NeonDot, Tile
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.block_product import load_zero_points
from ort_host_numba_jit.kernels.indices import IndexCounter, minimum, share
from ort_host_numba_jit.kernels.integer_tiles import add_dot, byte_pairs, word_pairs
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import write_row
from ort_host_numba_jit.kernels.operands import Tensor
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value, Variable
from ort_host_numba_jit.llvm.builder import CACHE_LINE
from ort_host_numba_jit.llvm.objects import module_of

_RUN = 32  # Codes that are unrolled. So many products of 4 bits by 8 also add up within 16 bits.
_PREFETCH_BYTES = 8192
_BYTES_PER_CYCLE = 8


@emits(QuantizeBlocks)
class QuantizeBlocksKernel:
    """A unit is a row. NaN or infinity in a block makes its scale so, and with that every result of the row."""

    def __init__(self, step: QuantizeBlocks, a: Arguments) -> None:
        a.divide(step.values.shape[:-1], step.values.size // 2)
        self.out, self.values = a.tensor(step.out), a.tensor(step.values)
        self.size, self.bits, self.count = step.block_size, step.bits, a.size(step.values.shape[-1] // step.block_size)

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        lanes, planes = min(self.size, _RUN), 8 // self.bits
        order = np.arange(lanes).reshape(-1, 4, planes).mT.ravel().tolist()
        with k.loop(self.count) as block:
            source, out = self.values.at([*unit, block * self.size]), self.out.at([*unit, block * (self.size // 4 + 2)])
            peaks, sums = (k.variable(k.constant(0, np.int32, lanes)) for _ in range(2))
            with k.loop(0, self.size, lanes) as column:  # Among the bits of magnitudes, NaN is the greatest.
                peaks.value = k.maximum(peaks.value, abs((source + column).load(lanes)).bitcast(np.int32))
            peak = peaks.value.max().bitcast(np.float32)
            with k.loop(0, self.size, lanes) as column:
                codes = k.nearest_int32((source + column).load(lanes) / k.where(peak == 0, 1, peak) * 127)
                (out.cast(np.int8) + column).store(codes.astype(np.int8).shuffle(order))
                sums.value += codes
            out.cast(np.float32)[self.size // 4] = peak / 127
            out[self.size // 4 + 1] = sums.value.sum() * -(2 ** (self.bits - 1))


class _Word(IntEnum):
    """A routine's `args`."""

    WORDS = 0
    SCALES = 1
    ZERO_POINTS = 2
    PANELS = 3
    BLOCKS = 4
    OUT = 5
    ROWS = 6


class _Routine(Record):
    """Multiplies `height` rows by some panels. Sums of floats stay in memory, which leaves the registers to a block."""

    tile: Tile
    height: int
    pitch: int
    dot: Dot
    bits: int
    block_size: int
    scales: DType
    zero_points: DType | None

    def emit(self, k: Builder) -> None:
        first_words, first_scales, first_zero_points, panels, blocks, first_out = (k.args[w] for w in range(_Word.ROWS))
        rows = [k.pointer_at(k.args[_Word.ROWS + row], np.int32) for row in range(self.height)]
        lanes, width = self.tile.lanes, self.tile.width
        columns, words = range(0, width, lanes), k.variable(k.pointer_at(first_words, np.int32))
        with k.loop(panels) as panel:
            outs = [
                k.pointer_at(first_out, np.float32) + (panel * width + row * self.pitch) for row in range(len(rows))
            ]
            for out in outs:
                out.store(k.constant(0, np.float32, width))
            with k.loop(blocks) as block:
                records = [row + block * (self.block_size // 4 + 2) for row in rows]
                sums = self._block_sums(k, records, words)
                scales = k.pointer_at(first_scales, self.scales) + (panel * blocks + block) * width
                k.prefetch(scales + _PREFETCH_BYTES * 8 // (self.block_size * self.bits))
                for vector, column in enumerate(columns):
                    scale = (scales + column).load(lanes)
                    shift = self._shift(k, first_zero_points, panel, blocks, block, column)
                    for out, record, totals in zip(outs, records, sums, strict=True):
                        total = totals[vector].value.astype(np.float32)
                        total = total if shift is None else k.fma(shift, self._start(record).astype(np.float32), total)
                        factor = scale * record.cast(np.float32)[self.block_size // 4]
                        (out + column).store(k.fma(total, factor, (out + column).load(lanes)))

    def _start(self, record: Pointer) -> Value:
        return record[self.block_size // 4 + 1]

    def _shift(self, k: Builder, first: Value, panel: Value, blocks: Value, block: Value, column: int) -> Value | None:
        """How much more of a block's start its zero points ask for than the middle code does."""
        if self.zero_points is None:
            return None
        rows = ceil_div(blocks * self.bits, 8) if self.zero_points == np.uint8 else blocks
        own = Tensor(k.pointer_at(first, self.zero_points) + panel * rows * self.tile.width, (self.tile.width, 1))
        return load_zero_points(k, own, block, column, self.bits) * 2.0 ** (1 - self.bits) - 1

    def _block_sums(
        self, k: Builder, records: Sequence[Pointer], words: Variable[Pointer]
    ) -> list[list[Variable[Value]]]:
        """Moves `words` on by a block."""
        lanes, run = self.tile.lanes, min(self.block_size, _RUN)
        is_signed = self.bits == 8 and isinstance(self.dot, NeonDot)
        starts = [k.constant(0, np.int32) if is_signed else self._start(record) for record in records]
        sums = [[k.variable(start.splat(lanes)) for _ in range(self.tile.vectors)] for start in starts]
        with k.loop(0, self.block_size // 4, run // 4) as group:
            length, rows = run * self.bits // 32 * self.tile.width, [record + group for record in records]
            for line in range(0, 4 * length, CACHE_LINE):
                k.prefetch(words.value.cast(np.uint8) + (line + _PREFETCH_BYTES))
            if isinstance(self.dot, BytePairDot):
                for shift in range(0, self.bits, 4):  # Whole bytes could saturate, so they come in halves.
                    pairs = [[k.variable(k.constant(0, np.int16, 2 * lanes)) for _ in totals] for totals in sums]
                    self._add_run(k, pairs, rows, words.value, shift, min(self.bits, 4))
                    factors = k.constant(1 << shift, np.int16, 2 * lanes)
                    for total, pair in zip(_flat(sums), _flat(pairs), strict=True):
                        total.value += word_pairs(k, pair.value, factors)
            else:
                self._add_run(k, sums, rows, words.value, 0, self.bits, flip=0x80 * is_signed)
            words.value += length
        return sums

    def _add_run(
        self,
        k: Builder,
        sums: Sequence[Sequence[Variable[Value]]],
        rows: Sequence[Pointer],
        words: Pointer,
        shift: int,
        bits: int,
        flip: int = 0,
    ) -> None:
        """Takes `bits` of each weight, from `shift` on."""
        lanes, planes = self.tile.lanes, 8 // self.bits
        for group in range(min(self.block_size, _RUN) // 4):
            word, plane = divmod(group, planes)
            vectors = [(words + word * self.tile.width + v * lanes).load(lanes) for v in range(self.tile.vectors)]
            vectors = [each.bitcast(np.uint8) if k.target.is_arm else each for each in vectors]  # x86 shifts no bytes.
            weights = [(each >> shift + plane * self.bits).bitcast(np.uint8) & 2**bits - 1 ^ flip for each in vectors]
            for row, totals in zip(rows, sums, strict=True):
                codes = self._codes(row, group)
                for total, vector in zip(totals, weights, strict=True):
                    if isinstance(self.dot, BytePairDot):
                        total.value += byte_pairs(k, vector, codes)
                    elif isinstance(self.dot, NeonDot):
                        total.value = add_dot(self.dot, k, total.value, codes, vector)
                    else:
                        total.value = add_dot(self.dot, k, total.value, vector, codes)
            if self.height > 1 or type(self.dot) is Dot:
                k.settle([total.value.bitcast(np.int32) for total in _flat(sums)])

    def _codes(self, row: Pointer, group: int) -> Value:
        """In every lane. `sdot` takes them from any lane of a vector, so one load serves four groups."""
        lanes = self.tile.lanes
        if isinstance(self.dot, NeonDot):
            return (row + (group - group % lanes)).load(lanes).shuffle([group % lanes] * lanes).bitcast(np.int8)
        return row[group].splat(lanes).bitcast(np.int8)


def _flat(sums: Sequence[Sequence[Variable[Value]]]) -> list[Variable[Value]]:
    return [total for totals in sums for total in totals]


@emits(IntegerBlockProduct)
class IntegerBlockProductKernel:
    def __init__(self, step: IntegerBlockProduct, a: Arguments) -> None:
        tile, weights, rows = step.tile, step.weights, product(step.rows)
        vectors = step.panels * tile.vectors * weights.depth
        cycles = vectors * rows // 4 + vectors * tile.lanes * weights.bits // (8 * _BYTES_PER_CYCLE)
        self.chunks, self.blocks = a.divide([step.chunks, step.blocks], cycles)
        self.tile, self.pitch, count = tile, step.most_panels_per_block * tile.width, int(weights.scales.shape[1])
        form = step.dot, weights.bits, weights.depth // count, weights.scales.buffer.dtype
        zero_points = weights.zero_points.buffer.dtype if weights.zero_points else None
        heights = [tile.rows if at_least(rows, 2) else 1, 1 if is_fixed(rows, 1) else tile.rows]
        self.routines = a.table(
            [module_of(_Routine(tile, h, self.pitch, *form, zero_points), a.target) for h in heights]
        )
        self.weights, self.count = [a.tensor(view) for view in weights.views], a.argument(count)
        self.sink, self.left = a.sink(step.result), a.tensor(step.left)
        self.rows, self.columns = a.sizes(step.rows), a.row_length(step.result.out.shape[-1])
        self.sums = a.local(np.float32, tile.rows * self.pitch)

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        tile, total, (chunk, block) = self.tile, product(self.rows), unit
        first_panel, last_panel = share(block, self.blocks, ceil_div(self.columns, tile.width))
        first_tile, last_tile = share(chunk, self.chunks, ceil_div(total, tile.rows))
        start, words = first_panel * tile.width, k.stack(np.int64, _Word.ROWS + tile.rows)
        count = minimum(last_panel * tile.width, self.columns) - start
        for position, tensor in enumerate(self.weights):
            words[position] = tensor.at([first_panel]).address()
        words[_Word.PANELS], words[_Word.BLOCKS] = last_panel - first_panel, self.count
        words[_Word.OUT] = self.sums.address()
        reading, writing = (IndexCounter(k, self.rows, first_tile * tile.rows) for _ in range(2))
        with k.loop(first_tile, last_tile) as number:
            height = minimum(total - number * tile.rows, tile.rows)
            with k.loop(height) as line:
                words[_Word.ROWS + line] = self.left.at(reading.next()).address()
            with k.loop(height, tile.rows) as line:
                words[_Word.ROWS + line] = words[_Word.ROWS]
            k.call(self.routines[minimum(height - 1, 1)], words, words)
            with k.loop(height) as line:
                row = self.sums + line * self.pitch - start
                write_row(k, self.sink, writing.next(), start, count, lambda strip: strip.load(row))
