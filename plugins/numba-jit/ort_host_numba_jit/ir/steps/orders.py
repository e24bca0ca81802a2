"""Steps whose results depend on the order of the elements along an axis."""

from ort_host_numba_jit.ir.steps.base import Step
from ort_host_numba_jit.ir.views import View


class Accumulate(Step):
    """Running totals down the last axis but one. Vectors run along the last, in which `out` is contiguous."""

    out: View
    source: View
    operation: str

    @property
    def reads(self) -> list[View]:
        return [self.source]

    @property
    def writes(self) -> list[View]:
        return [self.out]


class TopK(Step):
    """The smallest or `largest` of each row, in order. Of equal ones the earlier comes first, and NaN is largest."""

    values: View
    positions: View
    source: View
    largest: bool

    @property
    def reads(self) -> list[View]:
        return [self.source]

    @property
    def writes(self) -> list[View]:
        return [self.values, self.positions]


class Suppress(Step):
    """For each image and class, the boxes that no better chosen one overlaps too much, from the best on.

    A row of `chosen` is their count, and then as many positions as it has room for. A threshold has one element.
    """

    chosen: View
    boxes: View
    scores: View
    most_overlap: View
    score_threshold: View | None
    is_centred: bool

    @property
    def reads(self) -> list[View]:
        return [self.boxes, self.scores, self.most_overlap, *filter(None, [self.score_threshold])]

    @property
    def writes(self) -> list[View]:
        return [self.chosen]
