"""Steps that are taken again and again."""

import numpy as np

from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.steps.base import Step
from ort_host_numba_jit.ir.views import View, constant_view


class Turn(Step):
    """Adds 1 to `counter`. It leaves the `Repeat` that it is in if that reaches `trips`, or `condition` is false."""

    counter: View
    trips: Dim
    condition: View

    @property
    def reads(self) -> list[View]:
        return [self.counter, self.condition]

    @property
    def writes(self) -> list[View]:
        return [self.counter]


class Repeat(Step):
    """Takes its steps over and over, until `turn` leaves. None of them is a `Repeat`.

    Only `carry` writes what outlasts a turn. It overwrites what `body` reads, so the two are never fused.
    """

    turn: Turn
    body: tuple[Step, ...]
    carry: tuple[Step, ...]

    @property
    def steps(self) -> list[Step]:
        return [self.turn, *self.body, *self.carry]

    @property
    def reads(self) -> list[View]:
        return [view for step in self.steps for view in step.reads]

    @property
    def writes(self) -> list[View]:
        return [view for step in self.steps for view in step.writes]


class Barrier(Step):
    """Stands for `later` steps while those before them are fused, so that what they read is kept. It has no kernel."""

    later: tuple[Step, ...]

    @property
    def reads(self) -> list[View]:
        return [view for step in self.later for view in step.reads]

    @property
    def writes(self) -> list[View]:
        """Something other than scratch memory, or fusion would drop it as unused."""
        return [constant_view(np.empty(0))]
