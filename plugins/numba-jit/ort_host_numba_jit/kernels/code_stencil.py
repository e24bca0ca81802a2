"""Depthwise convolutions of 8-bit codes, on an instruction that adds up four products."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ort_host_numba_jit.ir.steps import CodeStencil
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.indices import is_within, minimum
from ort_host_numba_jit.kernels.integer_tiles import add_dot, codes_for
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import Strip
from ort_host_numba_jit.kernels.stencil import PixelTile, StencilKernel
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value, Variable
from ort_host_numba_jit.llvm.values import joined


class _Group(NamedTuple):
    """The rows of the source that share a word of weights. Those outside it have their byte set in `missing`."""

    rows: Sequence[Pointer]
    missing: Value


@emits(CodeStencil)
class CodeStencilKernel(StencilKernel):
    """It interleaves rows, so that each lane holds the codes of one channel that lie above one another."""

    def __init__(self, step: CodeStencil, a: Arguments) -> None:
        super().__init__(step, a)
        self.dot, self.height, self.fill = step.dot, step.windows[0].kernel, a.tensor(step.fill.insert(0))
        # Bytes are shuffled and narrowed at less cost if they fill more of a vector.
        is_wide = a.target.registers > 16 and step.result.out.shape[-1] >= 2 * a.target.lanes
        self.lanes = a.target.lanes * (1 + is_wide)

    def _each_strip(self, k: Builder, body: Callable[[Strip], None]) -> None:
        """The last overlaps the one before it."""
        with k.loop(0, self.channels, self.lanes) as column:
            body(Strip(k, minimum(column, self.channels - self.lanes), self.lanes))

    def _tile(self, k: Builder, index: Sequence[Index]) -> PixelTile:
        (batch, output, first), (down, across), size = index, self.windows, self.dot.group
        top, left = output * down.stride - down.before, first * across.stride - across.before
        places = [top + row * down.dilation for row in range(self.height)]
        groups = [self._group(k, batch, places[row : row + size], left) for row in range(0, self.height, size)]
        fill = codes_for(self.dot, self.fill.start.load()).splat(size * self.lanes)

        def tile(strip: Strip) -> list[Value]:
            start = k.variable(k.constant(0, np.int32, strip.lanes))
            weights = [self._weights(k, strip, number, group, fill, start) for number, group in enumerate(groups)]
            totals = [k.variable(start.value) for _ in range(self.pixels)]
            for group, taps in zip(groups, weights, strict=True):
                for offset, uses in self._uses(totals, taps):
                    codes = k.variable(fill)
                    with k.when(offset in self.inside or is_within(left + offset, self.sizes[1])):
                        rows = [strip.load(row + offset * self.source.strides[-2]) for row in group.rows]
                        codes.value = codes_for(self.dot, _interleaved(rows))
                    for total, tap in uses:
                        total.value = self._add(k, total.value, codes.value, tap)
            return [total.value for total in totals]

        return tile

    def _group(self, k: Builder, batch: Index, places: Sequence[Index], left: Index) -> _Group:
        inside = [is_within(place, self.sizes[0]) for place in places]
        rows = [self.source.at([batch, k.where(*choice, 0), left]) for choice in zip(inside, places, strict=True)]
        missing = reduce(operator.or_, (k.where(each, 0, 0xFF << 8 * row) for row, each in enumerate(inside)))
        return _Group(rows, missing.astype(np.int32))

    def _weights(
        self, k: Builder, strip: Strip, number: int, group: _Group, fill: Value, start: Variable[Value]
    ) -> list[Value]:
        """Those of each column. For missing rows they are 0, and what those add is in `start`."""
        assert self.weights is not None
        taps = [k.variable(strip.load(self.weights.at([number, column]))) for column in range(self.last.kernel)]
        with k.when(group.missing != 0):
            for tap in taps:
                start.value = self._add(k, start.value, fill, tap.value & group.missing)
                tap.value &= ~group.missing
        return [tap.value for tap in taps]

    def _add(self, k: Builder, total: Value, codes: Value, weights: Value) -> Value:
        parts = (each.split(self.lanes // k.target.lanes) for each in (total, codes, weights.bitcast(np.int8)))
        return joined([add_dot(self.dot, k, *part) for part in zip(*parts, strict=True)])


def _interleaved(rows: Sequence[Value]) -> Value:
    """The last one stands in for those that are missing from four."""
    lanes = rows[0].lanes
    return joined(rows).shuffle([min(row, len(rows) - 1) * lanes + lane for lane in range(lanes) for row in range(4)])
