"""The register tile of exact 8-bit products, on whichever dot-product instruction the target has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from ort_host.sdk import Array, DType
from ort_host_numba_jit.native import Builder, Pointer, Target, Value, Variable
from ort_host_numba_jit.steps.tiles import Tile
from ort_host_numba_jit.tensors.sizes import Dim

_UNROLL = 2
_PMADDWD = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
_PMADDUBSW = {4: "llvm.x86.ssse3.pmadd.ub.sw.128", 8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}


@dataclass(frozen=True)
class Dot:
    """Adds to each int32 lane the products of 32 bits of `codes` with as many int8 weights, in portable code."""

    codes: DType

    @staticmethod
    def fastest(target: Target, weights: Array) -> Dot:
        """The best that is exact for any codes times this [depth, columns] matrix."""
        if target.is_arm and target.has("dotprod") and target.lanes == 4:
            return NeonDot(np.dtype(np.int8))
        if not target.has({4: "ssse3", 8: "avx2", 16: "avx512bw"}[target.lanes]):
            return Dot(np.dtype(np.int16))
        if target.has("avx512vnni") or (target.has("avxvnni") and target.lanes < 16):
            return VnniDot(np.dtype(np.uint8))
        return BytePairDot(np.dtype(np.uint8)) if _pairs_fit_16_bits(weights) else WordPairDot(np.dtype(np.int16))

    @property
    def group(self) -> int:
        return 4 // self.codes.itemsize

    def add(self, k: Builder, total: Value, codes: Value, weights: Value) -> Value:
        products = codes.astype(np.int32) * weights.astype(np.int32)
        parts = [products.shuffle(range(start, products.lanes, self.group)) for start in range(self.group)]
        return total + sum(parts[1:], parts[0])


class NeonDot(Dot):
    def add(self, k: Builder, total: Value, codes: Value, weights: Value) -> Value:
        return k.intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", np.int32, 4, total, weights, codes)


class VnniDot(Dot):
    def add(self, k: Builder, total: Value, codes: Value, weights: Value) -> Value:
        return k.intrinsic(f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}", np.int32, total.lanes, total, codes, weights)


class BytePairDot(Dot):
    """It saturates if two neighbouring products add up to more than 16 bits."""

    def add(self, k: Builder, total: Value, codes: Value, weights: Value) -> Value:
        return total + widen_pairs(k, byte_pairs(k, codes, weights))


class WordPairDot(Dot):
    def add(self, k: Builder, total: Value, codes: Value, weights: Value) -> Value:
        return total + k.intrinsic(_PMADDWD[total.lanes], np.int32, total.lanes, codes, weights.astype(np.int16))


def byte_pairs(k: Builder, codes: Value, weights: Value) -> Value:
    """The sum of each two neighbouring products, saturated to 16 bits."""
    return k.intrinsic(_PMADDUBSW[codes.lanes // 4], np.int16, codes.lanes // 2, codes, weights)


def widen_pairs(k: Builder, sums: Value) -> Value:
    """The sum of each two neighbouring lanes of 16 bits, in 32."""
    return k.intrinsic(_PMADDWD[sums.lanes // 2], np.int32, sums.lanes // 2, sums, k.constant(1, np.int16, sums.lanes))


def _pairs_fit_16_bits(weights: Array) -> bool:
    """Two weights of one sign may add up to 128, since 255 * 128 < 2**15. Those of opposite signs always do."""
    sums = np.add(weights[:-1:2], weights[1::2], dtype=np.int16)
    return bool(np.abs(sums).max(initial=0) <= 128)


@dataclass(frozen=True)
class IntegerTile(Tile):
    """An element of a panel is a `dot.group` of weights that follow one another in depth, each less `shift`."""

    dtype: ClassVar[DType] = np.dtype(np.int32)

    dot: Dot
    shift: int

    @classmethod
    def of(cls, dot: Dot, shift: int, columns: int, target: Target) -> Self:
        tile = Tile.for_columns(columns, target)
        return cls(tile.rows, tile.vectors, tile.lanes, dot, shift)

    def multiply(
        self,
        k: Builder,
        rows: Sequence[Pointer],
        depth: Sequence[tuple[Dim, Dim]],
        panel: Pointer,
        each_turn: Callable[[], None] = lambda: None,
    ) -> list[list[Value]]:
        """The rows are contiguous, and `depth` is one axis of a fixed number of groups."""
        [(groups, _)] = depth
        zero = k.constant(0, np.int32, self.lanes)
        sums = [[k.variable(zero) for _ in range(self.vectors)] for _ in rows]

        def accumulate(first: Dim, steps: int) -> None:
            for group in (first + step for step in range(steps)):
                self._accumulate(k, sums, rows, group, panel + group * self.width, self.dot.add)

        rest = groups % _UNROLL
        with k.loop(0, groups - rest, _UNROLL) as position:
            each_turn()
            accumulate(position, _UNROLL)
        accumulate(groups - rest, rest)
        return [[total.value for total in totals] for totals in sums]

    def _accumulate(
        self,
        k: Builder,
        sums: Sequence[Sequence[Variable[Value]]],
        rows: Sequence[Pointer],
        group: Dim,
        weights: Pointer,
        add: Callable[[Builder, Value, Value, Value], Value],
    ) -> None:
        """Adds one group of each row times one row of a panel."""
        vectors = self._load(weights, np.int8)
        for row, totals in zip(rows, sums, strict=True):
            codes = row.cast(np.int32)[group].splat(self.lanes).bitcast(self.dot.codes)
            for total, vector in zip(totals, vectors, strict=True):
                total.value = add(k, total.value, codes, vector)

    def _load(self, row: Pointer, dtype: DTypeLike) -> list[Value]:
        return [(row + vector * self.lanes).load(self.lanes).bitcast(dtype) for vector in range(self.vectors)]

    def pack(self, matrix: Array) -> Array:
        return self._pack_groups(shifted(matrix, self.shift))

    def _pack_groups(self, weights: Array) -> Array:
        """From [depth, columns] to [panels, groups, width]. Zeros fill up the last group."""
        group = self.dot.group
        words = np.zeros((-(-len(weights) // group), weights.shape[1], group), np.int8)
        for place in range(group):
            words[: len(weights[place::group]), :, place] = weights[place::group]
        return super().pack(words.view(f"i{group}")[..., 0])

    def unpack(self, packed: Array, shape: Sequence[int]) -> Array:
        depth, columns = shape
        words = np.ascontiguousarray(super().unpack(packed, (packed.shape[1], columns)))
        weights = words[..., None].view(np.int8).swapaxes(1, 2).reshape(-1, columns)
        return weights[:depth].astype(np.int16) + self.shift


def shifted(matrix: Array, shift: int) -> Array:
    """The weights less a number that brings all of them into the range of int8."""
    wrapped: Array = matrix - matrix.dtype.type(shift)
    return wrapped.view(np.int8)
