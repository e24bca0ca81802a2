"""The register tiles of products, and the panels of columns that they run over."""

from __future__ import annotations

from typing import ClassVar, Self, TypeVar

import numpy as np

from ort_host.sdk import DType, Record
from ort_host_numba_jit.ir.arithmetic import Integer, ceil_div, is_fixed, round_up
from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.target import Target

_Depth = TypeVar("_Depth", int, Dim)

MOST_ROWS = 8  # Each row takes an address register.


class Tile(Record):
    """`rows` by `vectors` sums that stay in registers. A panel is `width` columns, stored one row after another."""

    dtype: ClassVar[DType] = np.dtype(np.float32)
    """That of the sums."""

    rows: int
    vectors: int
    lanes: int

    @classmethod
    def for_columns(cls, columns: Dim, target: Target) -> Tile:
        """The tile that pads the fewest columns. It does not depend on the rows, so weights are packed only once."""
        widths = [2, 3] if target.registers <= 16 else [4, 3, 2, 5]
        vectors, lanes = widths[0], target.lanes * Tile.dtype.itemsize // cls.dtype.itemsize
        if is_fixed(columns):
            padded = {width: round_up(columns, width * lanes) for width in widths}
            vectors = next(width for width in widths if padded[width] <= min(padded.values()) * 1.02)
            vectors = 1 if columns <= lanes else vectors
        # Arm multiplies by one lane of a register, so each row keeps one. On x86 the rows take turns in a single one.
        free = target.registers - vectors
        rows = free // (vectors + 1) if target.is_arm else (free - 1) // vectors
        return cls(min(rows, MOST_ROWS), vectors, lanes)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def panel_dtype(self) -> DType:
        """That of panels which are packed while the model runs."""
        return self.dtype


class DoubleTile(Tile):
    dtype: ClassVar[DType] = np.dtype(np.float64)


class Dot(Record):
    """Adds to each int32 lane the products of 32 bits of `codes` with as many int8 weights, in portable code."""

    codes: DType

    @property
    def group(self) -> int:
        return IntegerTile.dtype.itemsize // self.codes.itemsize

    def offset_of(self, dtype: DType) -> int:
        """What is added to codes of a type, so that they fit."""
        return 0 if np.can_cast(dtype, self.codes) else int(np.iinfo(self.codes).min - np.iinfo(dtype).min)


class NeonDot(Dot):
    """By `sdot`."""


class MatrixDot(Dot):
    """By `usmmla`, which multiplies two rows by two columns, each of 64 bits. So only a whole tile can use it."""

    @property
    def group(self) -> int:
        return 8


class VnniDot(Dot):
    """By `vpdpbusd`."""


class BytePairDot(Dot):
    """By `vpmaddubsw`, which saturates if two neighbouring products add up to more than 16 bits."""


class WordPairDot(Dot):
    """By `vpmaddwd`."""


class IntegerTile(Tile):
    """An element of a panel is a `dot.group` of weights that follow one another in depth, each less `shift`."""

    dtype: ClassVar[DType] = np.dtype(np.int32)

    dot: Dot
    shift: int

    @classmethod
    def of(cls, dot: Dot, shift: int, columns: Dim, target: Target) -> Self:
        tile = Tile.for_columns(columns, target)
        rows = round_up(tile.rows, 2) if isinstance(dot, MatrixDot) else tile.rows
        rows = ceil_div(rows, 2) if type(dot) is Dot else rows  # Its products need registers of their own.
        return cls(rows, tile.vectors, tile.lanes, dot, shift)

    @property
    def panel_dtype(self) -> DType:
        return np.dtype(f"i{self.dot.group}")

    def groups(self, depth: _Depth) -> _Depth:
        """Zeros fill up the depth."""
        return ceil_div(depth, self.dot.group)


class RunTile(IntegerTile):
    """A faster exact product for x86 without VNNI, which adds up several products in 16 bits before it widens them.

    In a run of groups, a 16-bit lane takes two products from each. By Cauchy and Schwarz, their sum is at most the norm
    of those codes times the norm of those weights. Where that fits 16 bits, as it mostly does, the sum is exact.
    Elsewhere each pair is widened at once. If the tile `is_centred`, codes count from a centre that each run is given.
    The few weights with which a single pair could saturate are outliers: they are taken out, and multiplied apart.

    A panel has a row for each group. If centred, one with the sum of each column and one for each run with the sum of
    each lane follow. Then come the limits of the runs, for the mean square of a lane's codes. Last are two rows for
    each turn of outliers. In the first, each vector holds the number of its group, or all hold `END`.
    """

    RUN: ClassVar[int] = 8
    MOST_RUNS: ClassVar[int] = 2048
    END: ClassVar[int] = -1

    is_centred: bool

    def groups(self, depth: _Depth) -> _Depth:
        return max(super().groups(int(depth)), self.RUN)

    def limits_row(self, groups: int | Integer) -> int | Integer:
        return groups + 1 + ceil_div(groups, self.RUN) if self.is_centred else groups

    def outliers_row(self, groups: int | Integer) -> int | Integer:
        return self.limits_row(groups) + ceil_div(groups, self.RUN * self.width)
