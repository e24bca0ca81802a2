"""What is known of tensors that were made from 8-bit codes, so that their readers can work on the codes instead."""

from dataclasses import replace

import numpy as np

from ort_host.sdk import Array, Record
from ort_host_numba_jit.ir.arithmetic import is_fixed
from ort_host_numba_jit.ir.formulas import Formula
from ort_host_numba_jit.ir.sizes import Dim, identity
from ort_host_numba_jit.ir.views import Buffer, View

UINT8 = np.dtype(np.uint8)


class Quantized(Record, eq=False):
    """A tensor that is `(codes - zero_point) * scale`. `formula` says the same."""

    formula: Formula
    scale: float
    zero_point: int

    @property
    def codes(self) -> View:
        return self.formula.views[0]


class QuantizedWeights(Record, eq=False):
    """Likewise for a constant, with a scale and a zero point for all of it or for each index of `axis`."""

    codes: View
    scales: Array
    zero_points: Array
    axis: int | None


class Codes:
    def __init__(self) -> None:
        self._functions: dict[Buffer, tuple[View, Formula]] = {}
        self._quantized: dict[Buffer, tuple[View, Quantized]] = {}
        self._weights: dict[Buffer, QuantizedWeights] = {}

    def note_function(self, x: View, formula: Formula) -> None:
        self._functions[x.buffer] = x, formula

    def note_quantized(self, x: View, quantized: Quantized) -> None:
        self._quantized[x.buffer] = x, quantized

    def note_weights(self, x: View, weights: QuantizedWeights) -> None:
        """`x` has the layout of the codes."""
        self._weights[x.buffer] = weights

    def function(self, x: View) -> Formula | None:
        """How each element follows from one code, through any number of nodes. The formula has no other view."""
        return _moved(x, *self._functions[x.buffer]) if x.buffer in self._functions else None

    def quantized(self, x: View) -> Quantized | None:
        if x.buffer not in self._quantized:
            return None
        whole, quantized = self._quantized[x.buffer]
        formula = _moved(x, whole, quantized.formula)
        return replace(quantized, formula=formula) if formula else None

    def weights(self, x: View, axis: int) -> QuantizedWeights | None:
        """If `x` is all of some, and their scales differ along no other axis than this."""
        found = self._weights.get(x.buffer)
        if found is None or not x.covers_buffer():
            return None
        codes, own = found.codes, found.axis
        if own is not None and (x.shape[axis], x.strides[axis]) != (codes.shape[own], codes.strides[own]):
            return None
        return replace(
            found, codes=replace(x, buffer=codes.buffer, dtype=codes.dtype), axis=None if own is None else axis
        )


def _moved(x: View, whole: View, formula: Formula) -> Formula | None:
    """The formula of a view, from that of its whole buffer."""
    [codes] = formula.views
    if x.key == whole.key:
        return formula
    if [*map(identity, _steps(codes))] != [*map(identity, _steps(whole))]:
        return None
    return formula.with_views([replace(x, buffer=codes.buffer, dtype=codes.dtype, offset=x.offset + codes.offset)])


def _steps(view: View) -> list[Dim]:
    return [stride for size, stride in zip(view.shape, view.strides, strict=True) if not is_fixed(size, 1)]
