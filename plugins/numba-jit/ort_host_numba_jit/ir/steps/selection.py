"""Steps that choose elements by their values."""

from ort_host_numba_jit.ir.steps.base import Step
from ort_host_numba_jit.ir.views import View


class Locate(Step):
    """Each column of `places` is the index of an element that is not zero, in order. It has one for each of them."""

    places: View
    source: View

    @property
    def reads(self) -> list[View]:
        return [self.source]

    @property
    def writes(self) -> list[View]:
        return [self.places]


class Distinct(Step):
    """The `length` distinct `values` of a vector, in the order in which they appear unless it `sorts` them.

    `firsts` has where each appears first, `counts` how often, and `inverse` which of them each element is. Both zeros
    are one value, and so are all NaNs. `spare` has four words for each element, and four more.
    """

    values: View
    firsts: View
    inverse: View
    counts: View
    length: View
    source: View
    spare: View
    sorts: bool

    @property
    def reads(self) -> list[View]:
        return [self.source]

    @property
    def writes(self) -> list[View]:
        return [self.values, self.firsts, self.inverse, self.counts, self.length, self.spare]
