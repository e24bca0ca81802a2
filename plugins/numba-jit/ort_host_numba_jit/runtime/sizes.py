"""The guards and size expressions of an executable."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, count
from typing import NamedTuple, TypeAlias

import numpy as np

from ort_host.sdk import Array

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
_MOST_REMEMBERED_CHANGES = 8

_Decoded: TypeAlias = list[tuple[Callable[[int, int], int], int, int, int]]
_shape_of = operator.attrgetter("shape")


class Deciding(NamedTuple):
    """The positions of the inputs that decide a shape or a branch, by their elements or by how many are not zero."""

    known: Sequence[int] = ()
    counted: Sequence[int] = ()


def count_nonzero(array: Array) -> int:
    """NumPy counts only bools in vectors."""
    return int(np.count_nonzero(array.astype(bool, copy=False)))


def describe(inputs: Sequence[Array], deciding: Deciding, threads: int) -> list[int]:
    """The numbers on which a call's sizes depend: the threads, every dimension, the counts and the known elements."""
    numbers = [threads, *chain.from_iterable(map(_shape_of, inputs))]
    numbers += [count_nonzero(inputs[position]) for position in deciding.counted]
    for position in deciding.known:
        array = inputs[position]
        if array.size <= MOST_KNOWN_ELEMENTS and not array.dtype.hasobject:
            numbers += (array if array.dtype.kind in "iub" else array.view(f"i{array.itemsize}")).ravel().tolist()
    return numbers


@dataclass(frozen=True)
class SizeProgram:
    """Straight-line integer arithmetic over registers, which start out as `registers`."""

    registers: Sequence[int]
    arguments: Sequence[tuple[int, int]]
    """A register, and the position of the call's number that goes into it."""
    instructions: Sequence[tuple[str, int, int, int]]
    """An operator and the registers of its operands and result. A comparison is a guard, and its result is -1."""
    results: Sequence[int]

    def __call__(self, numbers: Sequence[int]) -> tuple[int, ...] | None:
        """The results for a call, or None if it fails a guard."""
        values = self.evaluate(numbers, self.registers, self.decoded)
        return None if values is None else tuple(map(values.__getitem__, self.results))

    def evaluate(self, numbers: Sequence[int], start: Sequence[int], instructions: _Decoded) -> list[int] | None:
        """The registers after some of the instructions."""
        values = list(start)
        for register, position in self.arguments:
            values[register] = numbers[position]
        for function, a, b, result in instructions:
            if result >= 0:
                values[result] = function(values[a], values[b])
            elif not function(values[a], values[b]):
                return None
        return values

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "decoded"}

    @cached_property
    def decoded(self) -> _Decoded:
        functions = {**ARITHMETIC, **_GUARDS}
        return [(functions[name], a, b, result) for name, a, b, result in self.instructions]


class Reevaluator:
    """Runs only what depends on the numbers that differ from the last call's, as a decoder's one length does."""

    def __init__(self, program: SizeProgram) -> None:
        self._program = program
        self._results = operator.itemgetter(*program.results)
        self._last: tuple[Sequence[int], Sequence[int]] | None = None
        """The numbers and the registers of a call that passed the guards."""
        self._affected: dict[tuple[int, ...], _Decoded] = {}

    def __call__(self, numbers: Sequence[int]) -> tuple[int, ...] | None:
        """What the program gives."""
        program, last = self._program, self._last
        if last is None:
            values = program.evaluate(numbers, program.registers, program.decoded)
        else:
            changed = tuple(compress(count(), map(operator.ne, numbers, last[0])))
            values = program.evaluate(numbers, last[1], self._affected_by(changed))
        if values is None:
            return None
        self._last = numbers, values
        results: tuple[int, ...] = self._results(values)
        return results

    def _affected_by(self, changed: tuple[int, ...]) -> _Decoded:
        if (affected := self._affected.get(changed)) is not None:
            return affected
        if len(self._affected) >= _MOST_REMEMBERED_CHANGES:
            return self._program.decoded
        positions, affected = set(changed), []
        stale = {register for register, position in self._program.arguments if position in positions}
        for instruction in self._program.decoded:
            _, a, b, result = instruction
            if a in stale or b in stale:
                affected.append(instruction)
                stale.add(result)
        self._affected[changed] = affected
        return affected
