"""Toom-Cook's short convolution along one axis, of which Winograd's is made.

Inputs and taps are transformed to values at a few points, multiplied there, and transformed back. The points are 0,
pairs of opposite sign, and infinity.
"""

import math

import numpy as np

from ort_host.sdk import Array, Record


class ToomCook(Record):
    """`points` is even, or is 1 for an axis with one tap."""

    taps: int
    points: int

    @property
    def outputs(self) -> int:
        return self.points - self.taps + 1

    @property
    def pairs(self) -> list[float]:
        """Tangents of evenly spaced angles keep rounding errors low. In sixteenths their powers are exact."""
        return [round(16 * math.tan(math.pi * n / self.points)) / 16 for n in range(1, self.points // 2)]

    def tap_matrix(self) -> Array:
        """From the taps to their values at the points, which also carry the divisors of the interpolation."""
        finite = [0, *(sign * point for point in self.pairs for sign in (1, -1))][: self.points - 1]
        rows = [
            point ** np.arange(self.taps) / math.prod(point - other for other in finite if other != point)
            for point in finite
        ]
        return np.array([*rows, np.eye(self.taps)[-1]])
