"""The register tile of exact 8-bit products, on whichever dot-product instruction the target has."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ort_host_numba_jit.ir.tiles import BytePairDot, Dot, IntegerTile, MatrixDot, NeonDot, VnniDot, WordPairDot
from ort_host_numba_jit.kernels.indices import offset_of
from ort_host_numba_jit.kernels.tiles import Depth
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value, Variable

Sums: TypeAlias = Sequence[Sequence[Variable[Value]]]
_Add: TypeAlias = Callable[[Builder, Value, Value, Value], Value]

_USMMLA = "llvm.aarch64.neon.usmmla.v4i32.v16i8"
_PMADDWD = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
_PMADDUBSW = {4: "llvm.x86.ssse3.pmadd.ub.sw.128", 8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}


def multiply_code_tile(
    k: Builder, tile: IntegerTile, rows: Sequence[Pointer], depth: Depth, panel: Pointer, each_turn: Callable[[], None]
) -> list[list[Value]]:
    """As `multiply_tile`. The last axis of `depth` counts contiguous groups, and the others' strides count codes."""
    *outer, (groups, _) = depth
    kind = {NeonDot: NeonRows, MatrixDot: MatrixRows}.get(type(tile.dot), IntegerRows)
    whole = kind(k, tile, rows, groups, each_turn)
    sums, cursor = whole.zeros(), k.variable(panel)
    with k.loops([size for size, _ in outer]) as index:
        offset = offset_of(index, [stride for _, stride in outer])
        moved = [(row.cast(tile.dot.codes) + offset).cast(tile.dtype) for row in rows]
        kind(k, tile, moved, groups, each_turn).add_groups(sums, cursor.value, 0, groups, partial(add_dot, tile.dot))
        cursor.value += groups * tile.width
    return whole.vectors(sums)


class IntegerRows:
    """Some contiguous rows of codes, as int32."""

    def __init__(
        self, k: Builder, tile: IntegerTile, rows: Sequence[Pointer], groups: Index, each_turn: Callable[[], None]
    ) -> None:
        self.k, self.tile, self.rows, self.groups, self.each_turn = k, tile, rows, groups, each_turn

    def sums(self, starts: Sequence[Value]) -> Sums:
        return [[self.k.variable(start) for start in starts] for _ in self.rows]

    def zeros(self) -> Sums:
        return self.sums([self.k.constant(0, self.tile.dtype, self.tile.lanes)] * self.tile.vectors)

    def vectors(self, sums: Sums) -> list[list[Value]]:
        """Those of each row."""
        return [[total.value for total in totals] for totals in sums]

    def load(self, row: Pointer, dtype: DTypeLike) -> list[Value]:
        lanes = self.tile.lanes
        return [(row + vector * lanes).load(lanes).bitcast(dtype) for vector in range(self.tile.vectors)]

    def add_groups(self, sums: Sums, panel: Pointer, first: Index, last: Index, add: _Add) -> None:
        with self.k.loop(first, last) as group:
            self.each_turn()
            self.add_row(sums, [group] * self.tile.vectors, panel + group * self.tile.width, add)

    def add_row(self, sums: Sums, groups: Sequence[Index], weights: Pointer, add: _Add) -> None:
        """Adds a group of each row times each vector in one row of a panel."""
        vectors = self.load(weights, f"i{weights.dtype.itemsize // self.tile.dot.group}")
        for row, totals in zip(self.rows, sums, strict=True):
            codes = {id(group): row[group].splat(self.tile.lanes).bitcast(self.tile.dot.codes) for group in groups}
            for total, vector, group in zip(totals, vectors, groups, strict=True):
                total.value = add(self.k, total.value, codes[id(group)], vector)


class NeonRows(IntegerRows):
    """Loads a vector of groups from each row, since `sdot` can take its codes from any lane."""

    def add_groups(self, sums: Sums, panel: Pointer, first: Index, last: Index, add: _Add) -> None:
        lanes = self.tile.lanes
        rest = last - ((last - first) & (lanes - 1))
        with self.k.loop(first, rest, lanes) as group:
            rows, start = [(row + group).load(lanes) for row in self.rows], panel + group * self.tile.width
            for lane in range(lanes):
                self.each_turn()
                vectors = self.load(start + lane * self.tile.width, np.int8)
                for row, totals in zip(rows, sums, strict=True):
                    codes = row.shuffle([lane] * lanes).bitcast(self.tile.dot.codes)
                    for total, vector in zip(totals, vectors, strict=True):
                        total.value = add(self.k, total.value, codes, vector)
                self.k.settle([total.value for totals in sums for total in totals])
        super().add_groups(sums, panel, rest, last, add)


class MatrixRows(IntegerRows):
    """Each vector of sums is a square of two rows by two columns. A last row without a partner pairs with itself."""

    def zeros(self) -> Sums:
        zero = self.k.constant(0, np.int32, 4)
        return [[self.k.variable(zero) for _ in range(self.tile.width // 2)] for _ in self.rows[::2]]

    def add_groups(self, sums: Sums, panel: Pointer, first: Index, last: Index, add: _Add) -> None:
        k, rows = self.k, [row.cast(panel.dtype) for row in self.rows]
        pairs = list(zip(rows[::2], [*rows[1::2], rows[-1]], strict=False))
        with k.loop(first, last) as group:
            self.each_turn()
            codes = [upper[group].splat(2).with_lane(1, lower[group]).bitcast(np.uint8) for upper, lower in pairs]
            for number, totals in enumerate(zip(*sums, strict=True)):
                weights = (panel + group * self.tile.width + 2 * number).load(2).bitcast(np.int8)
                for total, pair in zip(totals, codes, strict=True):
                    total.value = k.intrinsic(_USMMLA, np.int32, 4, total.value, pair, weights)

    def vectors(self, sums: Sums) -> list[list[Value]]:
        rows = [
            [left.shuffle(places, right) for left, right in zip(squares[::2], squares[1::2], strict=True)]
            for squares in super().vectors(sums)
            for places in ([0, 1, 4, 5], [2, 3, 6, 7])
        ]
        return rows[: len(self.rows)]


def codes_for(dot: Dot, codes: Value) -> Value:
    """In the type that it takes, with its offset."""
    return codes.astype(dot.codes) ^ dot.offset_of(codes.dtype)


def add_dot(dot: Dot, k: Builder, total: Value, codes: Value, weights: Value) -> Value:
    lanes = total.lanes
    match dot:
        case NeonDot():
            return k.intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", np.int32, lanes, total, weights, codes)
        case VnniDot():
            return k.intrinsic(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", np.int32, lanes, total, codes, weights)
        case BytePairDot():
            return total + word_pairs(k, byte_pairs(k, codes, weights))
        case WordPairDot():
            return total + word_pairs(k, codes, weights.astype(np.int16))
    wide = f"i{2 * dot.codes.itemsize}"
    sums = (codes.astype(wide) * weights.astype(wide)).astype(np.int32)
    while sums.lanes > lanes:
        sums = sums.shuffle(range(0, sums.lanes, 2)) + sums.shuffle(range(1, sums.lanes, 2))
    return total + sums


def byte_pairs(k: Builder, codes: Value, weights: Value) -> Value:
    """The sum of each two neighbouring products, saturated to 16 bits."""
    return k.intrinsic(_PMADDUBSW[codes.lanes // 4], np.int16, codes.lanes // 2, codes, weights)


def word_pairs(k: Builder, words: Value, factors: Value | None = None) -> Value:
    """The sum of each two neighbouring products of 16 bits, in 32."""
    lanes = words.lanes // 2
    return k.intrinsic(
        _PMADDWD[lanes], np.int32, lanes, words, k.constant(1, np.int16, words.lanes) if factors is None else factors
    )
