"""The guards and size expressions of an executable."""

import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ort_host.sdk import Array, DType, Record

MOST_KNOWN_ELEMENTS = 64
"""The largest tensor that can decide a shape or a branch."""


def float_bits(number: float) -> int:
    """A program computes on integers, so a float32 stands in it as its bits."""
    return int(np.float32(number).view(np.int32))


def from_bits(bits: int) -> np.float32:
    return np.int32(bits).view(np.float32)


def _on_floats(function: np.ufunc) -> Callable[[int, int], int]:
    quietly = np.errstate(all="ignore")(function)
    return lambda *operands: float_bits(quietly(*map(from_bits, operands[: function.nin])))


FLOAT_FUNCTIONS: dict[str, np.ufunc] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Max": np.maximum,
    "Min": np.minimum,
    "Neg": np.negative,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
}
_BEYOND_INTEGERS = 2**64
ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "max": max,
    "min": min,
    "float": lambda size, _: float_bits(size),
    "int": lambda bits, _: int(number) if np.isfinite(number := from_bits(bits)) else _BEYOND_INTEGERS,
    **{name: _on_floats(function) for name, function in FLOAT_FUNCTIONS.items()},
}
_GUARDS: dict[str, Callable[[int, int], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<": operator.lt,
}
_FUNCTIONS = ARITHMETIC | _GUARDS
OPERATION_CODES = {name: code for code, name in enumerate(ARITHMETIC)} | {
    name: -(holds(0, 1) | holds(0, 0) << 1 | holds(1, 0) << 2) for name, holds in _GUARDS.items()
}
"""For native code. That of a guard is negative, and has a bit each for less, equal and greater."""

Signature: TypeAlias = tuple[int, Sequence[tuple[int, DType]]]
"""How many numbers of a call are deciding ones, and the rank and dtype of each input."""


class Deciding(Record):
    """The positions of the inputs that decide a shape or a branch, by their elements or by how many are not zero."""

    known: Sequence[int] = ()
    counted: Sequence[int] = ()

    def numbers(self, inputs: Sequence[Array]) -> list[int]:
        numbers = [count_nonzero(inputs[position]) for position in self.counted] if self.counted else []
        for position in self.known:
            array = inputs[position]
            if array.size <= MOST_KNOWN_ELEMENTS and not array.dtype.hasobject:
                numbers += (array if array.dtype.kind in "iub" else array.view(f"i{array.itemsize}")).ravel().tolist()
        return numbers


def count_nonzero(array: Array) -> int:
    """NumPy counts only bools in vectors."""
    return int(np.count_nonzero(array.astype(bool, copy=False)))


def signature_of(inputs: Sequence[Array], deciding: Sequence[int]) -> Signature:
    return len(deciding), [(array.ndim, array.dtype) for array in inputs]


def describe(inputs: Sequence[Array], threads: int, deciding: Sequence[int]) -> list[int]:
    """The numbers on which a call's sizes depend."""
    return [threads, *(size for array in inputs for size in array.shape), *deciding]


class SizeProgram(Record):
    """Straight-line integer arithmetic over registers, which start out as `registers`."""

    registers: Sequence[int]
    arguments: Sequence[tuple[int, int]]
    """A register, and the position of the call's number that goes into it."""
    instructions: Sequence[tuple[str, int, int, int]]
    """An operator and the registers of its operands and result. A comparison is a guard, and its result is -1."""
    results: Sequence[int]

    def __call__(self, numbers: Sequence[int]) -> tuple[int, ...] | None:
        """The results for a call, or None if it fails a guard."""
        values = list(self.registers)
        for register, position in self.arguments:
            values[register] = numbers[position]
        for name, a, b, result in self.instructions:
            if result >= 0:
                values[result] = _FUNCTIONS[name](values[a], values[b])
            elif not _FUNCTIONS[name](values[a], values[b]):
                return None
        return tuple(map(values.__getitem__, self.results))
