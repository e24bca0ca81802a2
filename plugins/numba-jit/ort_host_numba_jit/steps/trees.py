"""Walks tree ensembles without branches, several trees at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import reduce
from operator import or_
from typing import Self

import numpy as np

from ort_host.sdk import Array
from ort_host_numba_jit.native import Builder, Pointer, Target, Value
from ort_host_numba_jit.steps.loops import Span, share, sweep
from ort_host_numba_jit.steps.step import Step
from ort_host_numba_jit.tensors.sizes import Dim, ceil_div, maximum, minimum, round_up
from ort_host_numba_jit.tensors.views import View

_BLOCK_BYTES = 64 << 10
_FEWEST_BLOCK_ROWS = 8
_FIRST_LEVELS = 10
_FURTHER_LEVELS = 3


class Field(IntEnum):
    """A walk goes on to the `NEXT` node, or to its sibling if the key is greater. A leaf leads to itself."""

    KEY = 0
    THRESHOLD = 1
    NEXT = 2
    VOTES = 3


def keys_of(thresholds: Array) -> Array:
    """Unsigned integers in the order of the floats. That of NaN is 0, below all others."""
    bits = (thresholds + 0).view(f"i{thresholds.itemsize}")
    keys = bits ^ ((bits >> (8 * bits.itemsize - 1)) | np.iinfo(bits.dtype).min)
    return np.where(np.isnan(thresholds), 0, keys).astype(f"u{bits.itemsize}")


def _key(x: Value) -> Value:
    """As in `keys_of`. Adding 0 turns -0 into 0."""
    bits = (x + 0).bitcast(f"i{x.dtype.itemsize}")
    return (bits ^ ((bits >> (8 * x.dtype.itemsize - 1)) | np.iinfo(bits.dtype).min)).astype(f"u{x.dtype.itemsize}")


@dataclass(frozen=True, eq=False)
class Walk(Step):
    """Combines the votes of all trees for each of `rows`. A unit is a block of rows.

    A row is first turned into keys: one for each of `features`, with `missing_keys` in the place of NaN. `table` is
    [pairs of siblings, `Field`, 2], and a node is the flat position of its first field. `roots` is [groups, trees that
    are walked together].
    """

    out: View
    rows: View
    features: View
    missing_keys: View
    roots: View
    table: View
    depth: int
    first_targets: View | None
    votes: View
    aggregate: str
    blocks: Dim = 1

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.out,)

    @property
    def _row_bytes(self) -> int:
        return int(self.missing_keys.size * self.missing_keys.dtype.itemsize)

    @property
    def units(self) -> Dim:
        return self.blocks

    @property
    def cycles(self) -> Dim:
        return self.rows.shape[0] * (2 * self.roots.size * (self.depth + 2) + self._row_bytes)

    @property
    def local_bytes(self) -> Dim:
        return ceil_div(self.rows.shape[0], self.blocks) * self._row_bytes

    def finish(self, target: Target, threads: int) -> Self:
        # Each block reads all the trees, so there are as few as the cache and the threads allow.
        count = self.rows.shape[0]
        blocks = round_up(ceil_div(count, max(_BLOCK_BYTES // self._row_bytes, _FEWEST_BLOCK_ROWS)), threads)
        return replace(self, blocks=maximum(minimum(blocks, count // _FEWEST_BLOCK_ROWS), 1))

    def emit(self, k: Builder, unit: Value) -> None:
        first, last = share(unit, self.units, self.rows.shape[0])
        keys, key_count = k.local(self.missing_keys.dtype), self.missing_keys.size
        no_vote = k.constant(np.nan if self.aggregate in ("MIN", "MAX") else 0, self.out.dtype)
        with k.loop(first, last) as row:
            self._write_keys(k, self.rows.at([row]), keys + (row - first) * key_count)
            with k.loop(self.out.shape[1]) as target:
                self.out.at([row, target]).store(no_vote)
        with k.loop(self.roots.shape[0]) as group, k.loop(first, last) as row:
            self._vote(k, self._leaves(k, group, keys + (row - first) * key_count), self.out.at([row]))

    def _write_keys(self, k: Builder, row: Pointer, keys: Pointer) -> None:
        with k.loop(self.features.size) as position:
            x = row[self.features.at([position]).load()]
            keys[position] = k.where(x != x, self.missing_keys.at([position]).load(), _key(x))

    def _leaves(self, k: Builder, group: Value, keys: Pointer) -> list[Value]:
        """The row of `votes` that each tree of a group chooses."""
        walks = [k.variable(self.roots.at([group, way]).load()) for way in range(self.roots.shape[1])]

        def read(node: Value, field: Field) -> Value:
            return (self.table.at([]) + node)[2 * field]

        def descend(levels: Dim) -> None:
            with k.loop(levels):
                for walk in walks:
                    is_greater = read(walk.value, Field.THRESHOLD) < keys[read(walk.value, Field.KEY)]
                    walk.value = (read(walk.value, Field.NEXT) + is_greater.astype(self.table.dtype)).astype(np.int64)

        if self.depth <= _FIRST_LEVELS:
            descend(self.depth)
        else:
            levels = k.variable(_FIRST_LEVELS)
            with k.loop_while(lambda: levels.value > 0):
                descend(levels.value)
                moves = [walk.value ^ read(walk.value, Field.NEXT).astype(np.int64) for walk in walks]
                levels.value = k.where(reduce(or_, moves) != 0, _FURTHER_LEVELS, 0)
        return [read(walk.value, Field.VOTES).astype(np.int64) for walk in walks]

    def _vote(self, k: Builder, leaves: Sequence[Value], totals: Pointer) -> None:
        if self.first_targets is None:
            self._combine(k, leaves, totals)
            return
        for leaf in leaves:
            self._combine(k, [leaf], totals + self.first_targets.at([leaf]).load())

    def _combine(self, k: Builder, leaves: Sequence[Value], totals: Pointer) -> None:
        """In the order of the trees, on which the rounding, and so a tie between two classes, depends."""

        def combine(span: Span) -> None:
            total = span.load(totals)
            for leaf in leaves:
                vote = span.load(self.votes.at([leaf])).astype(total.dtype)
                if self.aggregate in ("MIN", "MAX"):
                    wins = vote < total if self.aggregate == "MIN" else vote > total
                    total = k.where(wins | (total != total), vote, total)
                else:
                    total += vote
            span.store(totals, total)

        width = self.votes.shape[1]
        if width <= k.target.lanes:
            combine(Span(k, 0, width))
        else:
            sweep(k, 0, width, combine)
