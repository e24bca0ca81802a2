"""Products with weights of a few bits, which have a scale and a zero point for each block of their depth."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ort_host_numba_jit.native import Builder, Pointer, Value
from ort_host_numba_jit.steps.loops import unravel, write_row
from ort_host_numba_jit.steps.product import Product
from ort_host_numba_jit.steps.step import FusingStep
from ort_host_numba_jit.steps.tiles import Tile
from ort_host_numba_jit.tensors.sizes import Dim, minimum
from ort_host_numba_jit.tensors.views import View

_PREFETCH_BYTES = 2048


@dataclass(frozen=True, eq=False)
class Blocks:
    """Each view is [panels, rows, width]. An int32 of `words` holds codes that follow one another in depth.

    `scales` has a row for each block. So have float `zero_points`, and those of uint8 are packed like the codes.
    """

    words: View
    scales: View
    zero_points: View | None
    bits: int

    @property
    def count(self) -> Dim:
        return self.scales.shape[1]

    @property
    def words_per_block(self) -> Dim:
        return self.words.shape[1] // self.count

    @property
    def codes_per_word(self) -> int:
        return 32 // self.bits

    @property
    def depth(self) -> Dim:
        return self.words.shape[1] * self.codes_per_word

    def zero_point(self, k: Builder, panel: Dim, block: Value, column: Dim) -> Value:
        lanes, per_byte = k.target.lanes, 8 // self.bits
        if self.zero_points is None:
            return k.constant(2 ** (self.bits - 1), np.float32)
        if self.zero_points.dtype != np.uint8:
            return self.zero_points.at([panel, block, column]).load(lanes).astype(np.float32)
        packed = self.zero_points.at([panel, block // per_byte, column]).load(lanes).astype(np.int32)
        code: Value = (packed >> (block & (per_byte - 1)).astype(np.int32) * self.bits) & (2**self.bits - 1)
        return code.astype(np.float32)

    def steps(self, k: Builder, word: Value, zero_point: Value) -> Iterator[Value]:
        """Each code of a word less the zero point, exactly. A code is masked where it lies, which saves a shift."""
        for shift in range(0, 32 - self.bits, self.bits):
            code = word & ((2**self.bits - 1) << shift)
            yield k.fma(code.astype(np.float32), 2.0**-shift, -zero_point)
        yield (word.astype(np.uint32) >> (32 - self.bits)).astype(np.int32).astype(np.float32) - zero_point


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockProduct(Product):
    """For many rows: each unit expands its panels into local memory. `right` is the words of `weights`."""

    weights: Blocks

    @property
    def _depth(self) -> Dim:
        return self.weights.depth

    def _prepare(self, k: Builder, batch: Sequence[Dim], first: Dim, last: Dim, spare: Pointer) -> Pointer:
        weights, lanes, width = self.weights, self.tile.lanes, self.tile.width
        with k.loop(first, last) as panel, k.loop(weights.count) as block, k.loop(0, width, lanes) as column:
            scale = weights.scales.at([panel, block, column]).load(lanes)
            zero_point = weights.zero_point(k, panel, block, column)
            with k.loop(block * weights.words_per_block, (block + 1) * weights.words_per_block) as row:
                source = weights.words.at([panel, row, column])
                k.prefetch(source + _PREFETCH_BYTES // 4)
                out = spare + ((panel - first) * self._depth + row * weights.codes_per_word) * width + column
                for number, steps in enumerate(weights.steps(k, source.load(lanes), zero_point)):
                    (out + number * width).store(steps * scale)
        return spare


@dataclass(frozen=True, eq=False)
class ThinBlockProduct(FusingStep):
    """For a small fixed number of rows: weights are expanded in registers. A unit is a panel."""

    left: View
    weights: Blocks
    tile: Tile

    @property
    def units(self) -> Dim:
        return self.weights.words.shape[0]

    @property
    def cycles(self) -> Dim:
        return self.units * self.tile.vectors * self.weights.depth

    def emit(self, k: Builder, unit: Value) -> None:
        *shape, columns = self.result.out.shape
        weights, lanes, width = self.weights, self.tile.lanes, self.tile.width
        count = math.prod(shape)
        rows = [self.left.at(unravel(row, shape)) for row in range(count)]
        totals = k.stack(np.float32, count * width)
        totals.store(k.constant(0, np.float32, count * width))
        with k.loop(weights.count) as block, k.loop(0, width, lanes) as column:
            scale = weights.scales.at([unit, block, column]).load(lanes)
            for row, partial in enumerate(self._block_sums(k, rows, unit, block, column)):
                total = totals + row * width + column
                total.store(k.fma(partial, scale, total.load(lanes)))
        start = unit * width
        with k.loop(count) as line:
            sums = totals + line * width - start
            length = minimum(width, columns - start)
            write_row(k, self.result, unravel(line, shape), start, length, lambda span: span.load(sums))

    def _block_sums(self, k: Builder, rows: Sequence[Pointer], panel: Value, block: Value, column: Dim) -> list[Value]:
        """One vector of each row times a block, before its scale."""
        weights, lanes, stride = self.weights, self.tile.lanes, self.left.strides[-1]
        zero_point = weights.zero_point(k, panel, block, column)
        # Several sums take turns, so that an addition need not wait for the one before it.
        ways = max(4 // len(rows), 1)
        sums = [[k.variable(k.constant(0, np.float32, lanes)) for _ in range(ways)] for _ in rows]
        with k.loop(block * weights.words_per_block, (block + 1) * weights.words_per_block) as position:
            source = weights.words.at([panel, position, column])
            k.prefetch(source + _PREFETCH_BYTES // 4)
            for number, steps in enumerate(weights.steps(k, source.load(lanes), zero_point)):
                for row, totals in zip(rows, sums, strict=True):
                    factor = (row + position * weights.codes_per_word * stride)[number * stride]
                    totals[number % ways].value = k.fma(factor, steps, totals[number % ways].value)
        return [sum((total.value for total in others), first.value) for first, *others in sums]
