"""Fourier transforms."""

from ort_host_numba_jit.ir.steps.base import Step
from ort_host_numba_jit.ir.views import View


class Fourier(Step):
    """The first bins of the spectrum of each frame times a window, computed in float64.

    `frames` is [batch, frames, length, 1 or 2 parts], and `out` [batch, frames, bins, 2]. `roots` has the roots of
    unity as [length, 2], and `radices` the factors of the length.
    """

    out: View
    frames: View
    window: View
    roots: View
    radices: View

    @property
    def reads(self) -> list[View]:
        return [self.frames, self.window, self.roots, self.radices]

    @property
    def writes(self) -> list[View]:
        return [self.out]
