"""The transforms of Toom-Cook's short convolution."""

from collections.abc import Sequence

import numpy as np

from ort_host_numba_jit.ir.toom_cook import ToomCook
from ort_host_numba_jit.llvm import Builder, Value


def forward(k: Builder, axes: Sequence[ToomCook], along: int, inputs: Sequence[Value]) -> list[Value]:
    """From `points` neighbouring inputs to their values at the points."""
    axis, evens, odds = axes[along], inputs[::2], inputs[1::2]
    whole = _polynomial(axis.pairs)
    values = [_weighted(k, whole, evens)]
    for point in axis.pairs:
        factors = _polynomial([other for other in axis.pairs if other != point])
        even, odd = _weighted(k, factors, evens[1:]), _weighted(k, factors, odds[:-1])
        values += [k.fma(odd, point, even), k.fma(-odd, point, even)]
    return [*values, _weighted(k, whole, odds)]


def backward(k: Builder, axes: Sequence[ToomCook], along: int, products: Sequence[Value]) -> list[Value]:
    """From the products at the points to the outputs."""
    axis, (at_zero, *paired, at_infinity) = axes[along], products
    pairs = list(zip(paired[::2], paired[1::2], strict=True))
    parts = [a + b for a, b in pairs], [a - b for a, b in pairs]
    outputs = [_weighted(k, [point**n for point in axis.pairs], parts[n % 2]) for n in range(axis.outputs)]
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
