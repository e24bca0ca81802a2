"""Lays computed 8-bit codes out for an integer tile: as rows on its left, and as panels on its right."""

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from ort_host_numba_jit.ir.arithmetic import ceil_div, is_fixed, product, round_up
from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.tiles import IntegerTile
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.indices import minimum, offset_of, quotient
from ort_host_numba_jit.kernels.integer_tiles import codes_for
from ort_host_numba_jit.kernels.loops import Strip, strip_mine
from ort_host_numba_jit.kernels.operands import Tensor
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value
from ort_host_numba_jit.llvm.builder import CACHE_LINE


class RowCopier:
    """Gathers the codes of a row, such as a convolution's window, in the type that the tile takes."""

    def __init__(self, tile: IntegerTile, depth: Sequence[tuple[Dim, Dim]], a: Arguments) -> None:
        *outer, (length, stride) = depth
        self.outer = [a.size(size) for size, _ in outer], [a.size(step) for _, step in outer]
        self.stride, self.dot = a.compiled_in(stride), tile.dot
        widest, self.overlaps = tile.lanes * tile.dot.group if is_fixed(stride, 1) else 1, is_fixed(length)
        self.lanes = min(widest, 1 << length.bit_length() - 1) if is_fixed(length) else widest
        self.length = length if is_fixed(length) and length <= 2 * self.lanes else a.argument(length)
        pitch = round_up(tile.groups(product(size for size, _ in depth)) * tile.dot.group, CACHE_LINE) + CACHE_LINE
        self.pitch, self.rows = a.argument(pitch), a.local(tile.dot.codes, tile.rows * pitch)

    def __repr__(self) -> str:
        return repr(vars(self))

    def copy(self, k: Builder, row: Pointer, line: Value) -> Pointer:
        """In a run of fixed length, the last vector overlaps the one before it."""
        start, (shape, strides) = self.rows + line * self.pitch, self.outer
        out = k.variable(start)
        with k.loops(shape) as index:
            source, last = row + offset_of(index, strides), self.length - self.lanes

            def move(strip: Strip) -> None:
                strip.whole.store(out.value, codes_for(self.dot, strip.load(source, self.stride)))

            if self.overlaps:
                strip_mine(k, 0, round_up(last, self.lanes), move, self.lanes)
                move(Strip(k, last, self.lanes))
            else:
                strip_mine(k, 0, self.length, move, self.lanes)
            out.value += self.length
        return start


def pack_code_panels(
    k: Builder, tile: IntegerTile, matrix: Tensor, shape: Sequence[Index], panels: Sequence[Index], out: Pointer
) -> None:
    """As `pack_panels`. One stride of the matrix is 1. What the panels hold past its last column is undefined."""
    (depth, columns), (first, last) = shape, panels
    size = ceil_div(depth, tile.dot.group) * tile.width
    pack = _pack_rows if is_fixed(matrix.strides[1], 1) else _pack_columns
    with k.loop(first, last) as panel:
        start = panel * tile.width
        own = Tensor(matrix.at([0, start]), matrix.strides)
        pack(k, tile, own, depth, minimum(columns - start, tile.width), out + (panel - first) * size)


def _pack_rows(k: Builder, tile: IntegerTile, matrix: Tensor, depth: Index, count: Index, out: Pointer) -> None:
    group = tile.dot.group
    with k.loop(ceil_div(depth, group)) as number:
        rows = [matrix.at([minimum(number * group + place, depth - 1)]).cast(np.uint8) for place in range(group)]
        kept = ~(-1 << (8 * k.minimum(depth - number * group, group)).astype(out.dtype))

        def pack(strip: Strip) -> None:
            codes = (strip.load(row).astype(out.dtype) << 8 * place for place, row in enumerate(rows))
            words = (reduce(operator.or_, codes).bitcast(np.uint8) ^ tile.shift).bitcast(out.dtype)
            strip.whole.store(out + number * tile.width, words & kept)

        strip_mine(k, 0, count, pack)


def _pack_columns(k: Builder, tile: IntegerTile, matrix: Tensor, depth: Index, count: Index, out: Pointer) -> None:
    lanes, group = tile.lanes, tile.dot.group
    with k.loop(0, count, lanes) as column:
        starts = [matrix.at([0, minimum(column + lane, count - 1)]).cast(np.uint8) for lane in range(lanes)]

        def pack(strip: Strip) -> None:
            words = [(strip.load(start, fill=tile.shift) ^ tile.shift).bitcast(out.dtype) for start in starts]
            target = out + quotient(strip.column, group) * tile.width + column
            for number, moved in enumerate(k.transpose(words)):
                with k.when(strip.mask is None or strip.column + number * group < depth):
                    (target + number * tile.width).store(moved)

        strip_mine(k, 0, depth, pack, lanes * group)
