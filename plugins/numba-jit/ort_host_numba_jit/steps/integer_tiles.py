"""The register tile of exact 8-bit products, on whichever dot-product instruction the target has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ort_host.sdk import Array, DType
from ort_host_numba_jit.native import Builder, Pointer, Target, Value
from ort_host_numba_jit.steps.tiles import Tile
from ort_host_numba_jit.tensors.sizes import Dim

_UNROLL = 4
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
        pairs = k.intrinsic(_PMADDUBSW[total.lanes], np.int16, 2 * total.lanes, codes, weights)
        ones = k.constant(1, np.int16, pairs.lanes)
        return total + k.intrinsic(_PMADDWD[total.lanes], np.int32, total.lanes, pairs, ones)


class WordPairDot(Dot):
    def add(self, k: Builder, total: Value, codes: Value, weights: Value) -> Value:
        return total + k.intrinsic(_PMADDWD[total.lanes], np.int32, total.lanes, codes, weights.astype(np.int16))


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

    @staticmethod
    def of(dot: Dot, shift: int, columns: int, target: Target) -> IntegerTile:
        tile = Tile.for_columns(columns, target)
        # Without a single instruction for it, a dot product needs two more registers.
        spare = 1 if isinstance(dot, NeonDot | VnniDot) else 3
        rows = min(tile.rows, (target.registers - spare - tile.vectors) // tile.vectors)
        return IntegerTile(rows, tile.vectors, tile.lanes, dot, shift)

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
            for step in range(steps):
                start = panel + first * self.width + step * self.width
                weights = [(start + v * self.lanes).load(self.lanes).bitcast(np.int8) for v in range(self.vectors)]
                for row, totals in zip(rows, sums, strict=True):
                    codes = (row.cast(np.int32) + first)[step].splat(self.lanes).bitcast(self.dot.codes)
                    for total, weight in zip(totals, weights, strict=True):
                        total.value = self.dot.add(k, total.value, codes, weight)

        rest = groups % _UNROLL
        with k.loop(0, groups - rest, _UNROLL) as position:
            each_turn()
            accumulate(position, _UNROLL)
        accumulate(groups - rest, rest)
        return [[total.value for total in totals] for totals in sums]

    def pack(self, matrix: Array) -> Array:
        """From [depth, columns] to [panels, groups, width]. Zeros fill up the last group."""
        group, weights = self.dot.group, shifted(matrix, self.shift)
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
