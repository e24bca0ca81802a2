"""Attention, and its key-value cache."""

from typing import ClassVar

from ort_host.sdk import Record
from ort_host_numba_jit.ir.formulas import Formula
from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.steps.base import FusingStep, Step
from ort_host_numba_jit.ir.tiles import Tile
from ort_host_numba_jit.ir.views import View


class Attention(FusingStep):
    """A product, a softmax and another product, which only ever holds a few rows of the scores.

    `queries` is [heads..., rows, depth], `keys` [heads..., depth, length] and `values` [heads..., length, columns].
    The keys are first multiplied by `key_scale`. The formula `scores` comes before the softmax, for the scale and the
    mask, and `weights` after it. If `is_masked`, a row whose scores are all minus infinity gets weights of 0 rather
    than NaN. A unit is one of the `chunks` of a head's rows.
    """

    TILES_PER_BLOCK: ClassVar[int] = 4

    queries: View
    keys: View
    values: View
    scores: Formula
    weights: Formula
    is_masked: bool
    key_tile: Tile
    value_tile: Tile
    key_scale: float = 1
    chunks: Dim = 1

    @property
    def operands(self) -> list[View]:
        return [self.queries, self.keys, self.values, *self.scores.views, *self.weights.views]

    @property
    def multiply_adds(self) -> Dim:
        return (self.queries.size + self.result.out.size) * self.keys.shape[-1]

    @property
    def height(self) -> int:
        """The rows of a tile in both products."""
        return min(self.key_tile.rows, self.value_tile.rows)


class Append(Step):
    """Each head gets the rows of `past` before its sequence's start, then those of `new`, and then zeros.

    All three are [batch, heads, rows, size]. No sequence's length may exceed `total`. If it `keeps_rest`, the later
    rows of `past` take the place of the zeros. So they do if `out` is `past` itself.
    """

    out: View
    past: View
    new: View
    starts: View
    lengths: View
    total: Dim
    keeps_rest: bool = False

    @property
    def reads(self) -> list[View]:
        return [self.past, self.new, self.starts, self.lengths]

    @property
    def in_place(self) -> list[tuple[View, View]]:
        return [(self.out, self.past)]

    @property
    def writes(self) -> list[View]:
        return [self.out]


class Cache(Record, eq=False):
    """`past` and `present` are contiguous [batch, heads, rows, size]. The `new` row of each is [batch, heads, size]."""

    present: View
    past: View
    new: View


class Decode(Step):
    """Attention of one new token, which reads each row of the caches once, and copies it as `Append` would.

    `queries` is [batch, heads, group, size], for the group of queries that share a head. They see the new row, which is
    the last of their sequence's length, and those before it: all, or `reach` of them. `scores` is as in `Attention`.

    A unit is a part of a head's rows. In `parts`, [batch, heads, parts, group, size + 2], it leaves the result of each
    query as if there were no other rows, then its peak score, and then the reciprocal of its sum of exponentials.
    """

    parts: View
    queries: View
    keys: Cache
    values: Cache
    lengths: View
    total: Dim
    reach: int | None
    scores: Formula

    @property
    def reads(self) -> list[View]:
        caches = [view for cache in (self.keys, self.values) for view in (cache.past, cache.new)]
        return [self.queries, self.lengths, *caches, *self.scores.views]

    @property
    def writes(self) -> list[View]:
        return [self.parts, self.keys.present, self.values.present]

    @property
    def in_place(self) -> list[tuple[View, View]]:
        return [(cache.present, cache.past) for cache in (self.keys, self.values)]


class JoinParts(FusingStep):
    """From the `parts` that `Decode` left to its result, [batch, heads, group, size]."""

    parts: View

    @property
    def operands(self) -> list[View]:
        return [self.parts]
