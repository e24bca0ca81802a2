"""Steps that combine the elements of a row, or of several axes."""

from typing import Literal

from ort_host.sdk import DType
from ort_host_numba_jit.ir.steps.base import ReadingStep, Step
from ort_host_numba_jit.ir.views import Shape, View


class Reduce(ReadingStep):
    """Combines the elements of `source` with an operation. Its axes are those of the result and then `extent`.

    Vectors run along the reduced axes if the elements lie closest there, and otherwise `across` the result's last.
    """

    operation: str
    dtype: DType
    extent: Shape
    across: bool = False


class Softmax(ReadingStep):
    """Along the last axis. The kind "masked" gives zeros rather than NaN for a row that is all minus infinity."""

    kind: Literal["plain", "masked", "log"] = "plain"


class Normalize(ReadingStep):
    """Scales each row to a root mean square of 1, after taking off its mean if `centred`."""

    epsilon: float
    centred: bool


class Extremes(Step):
    """Each row of `out` gets the least and the greatest of 0 and a part of `values`. A NaN reaches one of the two."""

    out: View
    values: View

    @property
    def reads(self) -> list[View]:
        return [self.values]

    @property
    def writes(self) -> list[View]:
        return [self.out]
