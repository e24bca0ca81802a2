"""float32 numbers that derive from sizes, such as the `ceil(height / stride)` that exporters write."""

from typing import Any, TypeAlias

from ort_host.sdk import Record
from ort_host_numba_jit.ir.arithmetic import is_fixed
from ort_host_numba_jit.ir.sizes import Dim, hint, hold, opaque
from ort_host_numba_jit.runtime.sizes import float_bits, from_bits


class Real(Record, eq=False):
    """One that differs between calls. Each call computes its bits, rounded at every node as a kernel would."""

    bits: Dim


Float: TypeAlias = Real | float | Dim
"""A size stands for a whole number."""


def bits_of(number: Float) -> Dim:
    if isinstance(number, Real):
        return number.bits
    return float_bits(number) if isinstance(number, float) else opaque("float", number)


def computed(operation: str, *operands: Float) -> Float:
    """By one of the `FLOAT_FUNCTIONS`."""
    bits = opaque(operation, *map(bits_of, operands))
    return float(from_bits(bits)) if is_fixed(bits) else Real(bits)


def truncated(number: Float) -> Dim:
    return opaque("int", bits_of(number)) if isinstance(number, Real | float) else number


def settled(number: Float, *, is_factor: bool) -> float | Dim:
    """For an operator's rule. Unless it is a factor of Resize, that ties the lowering to its value."""
    if not isinstance(number, Real):
        return number
    if is_factor:
        return Factor.of(float(from_bits(hint(number.bits))), number.bits)
    return float(from_bits(int(number.bits)))


class Factor(float):
    """A positive float32 that is given with each call. Only as a ratio is it right for every call of its octave."""

    _ratio: tuple[Dim, int]

    @staticmethod
    def of(value: float, bits: Dim) -> float:
        """Any other number, and a whole one, ties the lowering to its value."""
        if not 2**-16 < value < 2**16 or value.is_integer():
            hold(bits)
            return value
        factor, octave = Factor(value), int(bits // 2**23)
        factor._ratio = bits - (octave - 1) * 2**23, 2 ** (150 - octave)
        return factor

    def as_integer_ratio(self) -> tuple[Any, int]:
        return self._ratio
