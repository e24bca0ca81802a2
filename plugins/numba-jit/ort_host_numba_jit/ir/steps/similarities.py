"""Steps that compare samples with a model's own: distances, support vector machines and the search for a key."""

from ort_host_numba_jit.ir.steps.base import FusingStep, Step
from ort_host_numba_jit.ir.views import View


class Distances(FusingStep):
    """The squared distance from each of `rows` to each vector, in float64. `panels` is [panels, features, vectors]."""

    rows: View
    panels: View

    @property
    def operands(self) -> list[View]:
        return [self.rows, self.panels]


class Decisions(Step):
    """Weighted sums of the `kernel` function of each of `rows` and the vectors in `panels`, as for `Distances`.

    `spans` is [sums, parts, 3]. A part has its first vector, its number of vectors, and its row of `coefficients`.
    """

    out: View
    rows: View
    panels: View
    coefficients: View
    spans: View
    kernel: str
    gamma: float
    constant: float
    degree: float

    @property
    def reads(self) -> list[View]:
        return [self.rows, self.panels, self.coefficients, self.spans]

    @property
    def writes(self) -> list[View]:
        return [self.out]


class Coupling(Step):
    """Class probabilities from `chances`, which is [rows, classes, classes]: how each fares against each other one."""

    out: View
    chances: View

    @property
    def reads(self) -> list[View]:
        return [self.chances]

    @property
    def writes(self) -> list[View]:
        return [self.out]


class Search(Step):
    """For each of `sought`, the answer at the place of the last equal one of the ascending `keys`. All have one axis.

    Two more `answers` are for a number that is no key, unless that `is_refused`, and for NaN.
    """

    out: View
    sought: View
    keys: View
    answers: View
    is_refused: bool

    @property
    def reads(self) -> list[View]:
        return [self.sought, self.keys, self.answers]

    @property
    def writes(self) -> list[View]:
        return [self.out]
