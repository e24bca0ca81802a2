"""Functions of one 8-bit tensor."""

from ort_host_numba_jit.ir.steps.base import Step
from ort_host_numba_jit.ir.views import View


class ByTable(Step):
    """Each byte of `out` is the one of `table` at the bits of a code. All three are contiguous, with one axis."""

    out: View
    codes: View
    table: View

    @property
    def reads(self) -> list[View]:
        return [self.codes, self.table]

    @property
    def writes(self) -> list[View]:
        return [self.out]
