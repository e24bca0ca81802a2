"""Reads at positions that are data, each checked before it is used."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ort_host.sdk import InvalidArgument
from ort_host_numba_jit.native import Builder, Target, Value
from ort_host_numba_jit.steps.loops import Span, unravel, write_row
from ort_host_numba_jit.steps.step import FusingStep
from ort_host_numba_jit.tensors.sizes import Dim, is_fixed
from ort_host_numba_jit.tensors.views import View, merge_axes

_LARGEST_REPORTED = 1 << 61


@dataclass(frozen=True, eq=False)
class Lookup:
    """Indices into an axis of `size` elements that lie `stride` apart. Negative ones are wrong unless it `wraps`."""

    indices: View
    size: Dim
    stride: Dim
    wraps: bool = True


@dataclass(frozen=True, eq=False)
class Gather(FusingStep):
    """Each element is the one of `data` at its own index, moved on by each lookup. All views have one shape."""

    data: View
    lookups: tuple[Lookup, ...]

    @property
    def units(self) -> Dim:
        return math.prod(self.result.out.shape[:-1])

    @property
    def cycles(self) -> Dim:
        return self.result.out.size // 2 + 20 * self.units

    def finish(self, target: Target, threads: int) -> Self:
        count = len(self.lookups)
        views = merge_axes([self.data, *(lookup.indices for lookup in self.lookups), *self.result.views])
        data, *views = (view if view.rank else view.insert(0) for view in views)
        lookups = tuple(replace(lookup, indices=view) for lookup, view in zip(self.lookups, views, strict=False))
        return replace(self, result=self.result.with_views(views[count:]), data=data, lookups=lookups)

    def emit(self, k: Builder, unit: Value) -> None:
        *rows, columns = self.result.out.shape
        index, stride = unravel(unit, rows), self.data.strides[-1]
        if all(is_fixed(lookup.indices.strides[-1], 0) for lookup in self.lookups):
            row = self.data.at(index) + self._offsets(k, index, Span(k, 0, 1))
            write_row(k, self.result, index, 0, columns, lambda span: span.load(row, stride))
            return

        def read(span: Span) -> Value:
            offsets = self._offsets(k, index, span) + (k.iota(span.lanes, np.int64) + span.column) * stride
            return self.data.at(index).gather(offsets, span.mask)

        write_row(k, self.result, index, 0, columns, read)

    def _offsets(self, k: Builder, index: Sequence[Dim], span: Span) -> Value:
        offsets = k.constant(0, np.int64)
        for lookup in self.lookups:
            given = span.load(lookup.indices.at(index), lookup.indices.strides[-1]).astype(np.int64)
            wrong = (given < (-lookup.size if lookup.wraps else 0)) | (given >= lookup.size)
            with k.when(wrong.any()):
                culprit = k.where(wrong, given, np.iinfo(np.int64).min).max()
                k.fail(k.clip(culprit, -_LARGEST_REPORTED, _LARGEST_REPORTED) * 2 + 1)
            offsets += k.where(given < 0, given + lookup.size, given) * lookup.stride
        return offsets

    def error(self, status: int) -> Exception:
        if status % 2 == 0:
            return super().error(status)
        [size, *others] = (lookup.size for lookup in self.lookups)
        bounds = f" for an axis of size {size}" if is_fixed(size) and not others else ""
        return InvalidArgument(f"index {status // 2} is out of bounds{bounds}")
