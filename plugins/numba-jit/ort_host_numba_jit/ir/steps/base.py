"""What all steps have in common."""

from dataclasses import field

from ort_host.sdk import Record
from ort_host_numba_jit.ir.formulas import Formula, Result
from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.views import View


class Origin(Record):
    """A node of the model, as profiles and as errors call it."""

    name: str
    description: str


class Step(Record, eq=False):
    """The work of one kernel call. `reads` and `writes` must list every view, since the passes know no others."""

    nodes: tuple[Origin, ...] = field(default=(), repr=False, kw_only=True)

    @property
    def reads(self) -> list[View]:
        raise NotImplementedError

    @property
    def writes(self) -> list[View]:
        raise NotImplementedError

    @property
    def in_place(self) -> list[tuple[View, View]]:
        """Pairs of one that it writes and one that it reads, which may turn out to be the same memory."""
        return []

    @property
    def multiply_adds(self) -> Dim:
        """For profiles. Integer ones count as the float32 ones that would keep the processor as busy."""
        return 0


class FusingStep(Step):
    """A step that can take on the element-wise work after it. It fills `result` in rows along the last axis."""

    result: Result

    @property
    def operands(self) -> list[View]:
        """What it reads, apart from its epilogue."""
        return []

    @property
    def reads(self) -> list[View]:
        return [*self.result.formula.views, *self.operands]

    @property
    def writes(self) -> list[View]:
        return [self.result.out]


class ReadingStep(FusingStep):
    """A step that can also take on the element-wise work before it, since it reads each element of `source` once."""

    source: Formula

    @property
    def operands(self) -> list[View]:
        return self.source.views
