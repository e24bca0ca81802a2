"""Toom-Cook's short convolution along one axis, of which Winograd's is made.

Inputs and taps are transformed to values at a few points, multiplied there, and transformed back. The points are 0,
pairs of opposite sign, and infinity.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ort_host.sdk import Array
from ort_host_numba_jit.native import Builder, Value


@dataclass(frozen=True)
class ToomCook:
    """`points` is even, or is 1 for an axis with one tap."""

    taps: int
    points: int

    @property
    def outputs(self) -> int:
        return self.points - self.taps + 1

    @property
    def _pairs(self) -> list[float]:
        """Tangents of evenly spaced angles keep rounding errors low. In sixteenths their powers are exact."""
        return [round(16 * math.tan(math.pi * n / self.points)) / 16 for n in range(1, self.points // 2)]

    def tap_matrix(self) -> Array:
        """From the taps to their values at the points, which also carry the divisors of the interpolation."""
        finite = [0, *(sign * point for point in self._pairs for sign in (1, -1))][: self.points - 1]
        rows = [
            point ** np.arange(self.taps) / math.prod(point - other for other in finite if other != point)
            for point in finite
        ]
        return np.array([*rows, np.eye(self.taps)[-1]])

    def forward(self, k: Builder, inputs: Sequence[Value]) -> list[Value]:
        """From `points` neighbouring inputs to their values at the points."""
        evens, odds = inputs[::2], inputs[1::2]
        whole = _polynomial(self._pairs)
        values = [_weighted(k, whole, evens)]
        for point in self._pairs:
            factors = _polynomial([other for other in self._pairs if other != point])
            even, odd = _weighted(k, factors, evens[1:]), _weighted(k, factors, odds[:-1])
            values += [k.fma(odd, point, even), k.fma(-odd, point, even)]
        return [*values, _weighted(k, whole, odds)]

    def backward(self, k: Builder, products: Sequence[Value]) -> list[Value]:
        """From the products at the points to the outputs."""
        at_zero, *paired, at_infinity = products
        pairs = list(zip(paired[::2], paired[1::2], strict=True))
        parts = [a + b for a, b in pairs], [a - b for a, b in pairs]
        outputs = [_weighted(k, [point**n for point in self._pairs], parts[n % 2]) for n in range(self.outputs)]
        outputs[0] += at_zero
        outputs[-1] += at_infinity
        return outputs


def _polynomial(points: Sequence[float]) -> list[float]:
    """The coefficients, from the lowest on, of the polynomial in x² that vanishes at the points."""
    return [float(factor) for factor in np.atleast_1d(np.poly(np.square(points)))[::-1]]


def _weighted(k: Builder, factors: Sequence[float], values: Sequence[Value]) -> Value:
    # A factor of 1 comes first, where it costs nothing.
    (factor, total), *others = sorted(zip(factors, values, strict=True), key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in others:
        total = k.fma(value, factor, total)
    return total
